"""Read the files that declare backends. Each function raises ValueError for an invalid file.

This module must not import from onnx_matrix: sessions.py loads it by path, with runpy.
"""

import re
import tomllib
from pathlib import Path
from typing import Any

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# adapters/, suites/ and expectations/ are inside the package in a wheel, and at a checkout's root.
DEFAULTS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "defaults"
    if (_PACKAGE_DIRECTORY / "defaults").is_dir()
    else _PACKAGE_DIRECTORY.parents[1]
)

Table = dict[str, Any]

_HEADER_START = re.compile(r"^# /// script[ \t]*\n", re.MULTILINE)
_HEADER_BODY = re.compile(r"((?:#.*\n)*)# ///[ \t]*$", re.MULTILINE)
_KEY_BY_SCRIPT_FIELD = {"dependencies": "requirements", "requires-python": "python"}


def read_declarations(root: Path) -> dict[str, tuple[Path, Table]]:
    """Return the file and the keys of each backend that `root/adapters` declares, by name."""
    declarations = {}
    for path in sorted(root.glob("adapters/*_backend.py")):
        if keys := read_script_header(path):
            declarations[path.stem.removesuffix("_backend").replace("_", "-").casefold()] = (
                path,
                keys,
            )
    for path in sorted(root.glob("adapters/*.toml")):
        keys, name = read_toml(path), path.stem.casefold()
        # A project's adapters/ directory may also have TOML files for other programs.
        is_built_in = root != DEFAULTS_DIRECTORY and name in read_declarations(DEFAULTS_DIRECTORY)
        if keys.keys() & {"adapter", "extends", "command"} or is_built_in or name in declarations:
            declarations[name] = path, declarations.get(name, (path, {}))[1] | keys
    return declarations


def is_onnx_matrix_checkout(root: Path) -> bool:
    """Return whether `root` is a checkout of onnx-matrix, whose files are the built-in ones."""
    return (
        root == DEFAULTS_DIRECTORY or (root / "src" / _PACKAGE_DIRECTORY.name / "worker").is_dir()
    )


def read_script_header(adapter: Path) -> Table:
    """Return the keys in the inline script metadata (PEP 723) of `adapter`, or {} without any."""
    # A Python file may declare another encoding, so only a file with a header must be UTF-8.
    text = read_text(adapter) if b"# /// script" in adapter.read_bytes() else ""
    if not (start := _HEADER_START.search(text)):
        return {}
    if not (body := _HEADER_BODY.match(text, start.end())):
        raise ValueError(f'{adapter}: "# /// script" takes only comment lines, and then "# ///"')
    padding = "\n" * text.count("\n", 0, start.end())  # Keeps line numbers in errors.
    header = _parse_toml(padding + re.sub(r"(?m)^# ?", "", body[1]), adapter)
    keys = {
        _KEY_BY_SCRIPT_FIELD.get(key, key): value for key, value in header.items() if key != "tool"
    }
    tool_table = get_tool_table(header, adapter) or {}
    if duplicate_keys := keys.keys() & tool_table.keys():
        raise ValueError(f"{adapter}: its header gives the {min(duplicate_keys)} twice")
    return {"adapter": adapter.name, **keys, **tool_table}


def get_tool_table(document: Table, path: Path) -> Table | None:
    """Return `[tool.onnx-matrix]` of `document`, or None. `path` is for error messages.

    The name matches in any letter case, and with an underscore for the hyphen.
    """
    tools = document.get("tool")
    for key, table in tools.items() if isinstance(tools, dict) else ():
        if key.casefold().replace("_", "-") == "onnx-matrix":
            if not isinstance(table, dict):
                raise ValueError(f"{path}: tool.{key} must be a table")
            return table
    return None


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file `path`, without any byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error


def read_toml(path: Path) -> Table:
    """Return the parsed content of the TOML file `path`."""
    return _parse_toml(read_text(path), path)


def _parse_toml(text: str, path: Path) -> Table:
    """Parse `text` as TOML. `path` is for error messages."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: not valid TOML: {error}") from error
    except RecursionError as error:
        raise ValueError(
            f"{path}: nested beyond the limit on levels of tables and arrays"
        ) from error
