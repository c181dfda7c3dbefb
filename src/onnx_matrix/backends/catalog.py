"""Resolve a backend's name to a `Backend`, by merging the files that declare it."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from onnx_matrix.backends.backend import INTERNAL_KEYS, Backend, map_library_paths
from onnx_matrix.backends.releases import select_release
from onnx_matrix.cases.selection import compile_pattern
from onnx_matrix.config import toml
from onnx_matrix.config.project import Project
from onnx_matrix.system.declarations import (
    DEFAULTS_DIRECTORY,
    read_declarations,
    read_script_header,
)
from onnx_matrix.system.errors import UsageError, resolve_name
from onnx_matrix.system.files import format_path
from onnx_matrix.system.secrets import Secrets, shorten_urls
from onnx_matrix.system.versions import BackendName

_BACKEND_NAME = re.compile(r"\w[\w.+-]*")
_MODULE_REFERENCE = re.compile(r"[^\W\d]\w*(\.\w+)*(:[\w.]+)?")
_PATH_PREFIXES = (".", "/", "~/")
_FILE_REFERENCE = re.compile(r".+\.py(:[\w.]+)?")


class _Layer(NamedTuple):
    """The keys that one file sets for a backend."""

    table: dict[str, Any]
    directory: Path  # The base of its relative paths.
    location: str  # For error messages.


_Catalog = dict[str, list[_Layer]]  # By the backend's name; later layers override earlier ones.


def list_built_in_names() -> list[str]:
    """Return the sorted names of the built-in backends."""
    return sorted(read_declarations(DEFAULTS_DIRECTORY))


def list_backend_names(project: Project) -> list[str]:
    """Return the sorted names of the built-in backends and those of `project`."""
    return sorted(_load_catalog(project))


def list_backends(project: Project) -> list[Backend]:
    """Return the built-in backends and those of `project`, sorted by name."""
    catalog = _load_catalog(project)
    return [_make_declared_backend(catalog, name) for name in sorted(catalog)]


def find_backend(project: Project, name: str, interpreter: str = "") -> Backend:
    """Return the backend for `name`: a declared name, NAME@RELEASE, a module or a file.

    With `interpreter`, the backend runs there and nothing is installed. Raise UsageError for an
    unknown name or an invalid declaration.
    """
    family, release = BackendName.parse(name)
    if family != name and not _FILE_REFERENCE.fullmatch(name):
        if interpreter:
            raise UsageError(f"{name} names a release to install, and --python installs nothing")
        return select_release(find_backend(project, family), release)
    catalog = _load_catalog(project)
    is_code = _FILE_REFERENCE.fullmatch(name) or (
        _MODULE_REFERENCE.fullmatch(name) and (interpreter or "." in name)
    )
    if name.casefold() not in catalog and (is_code or ":" in name):
        backend = _make_backend_from_code(catalog, name)
    else:
        file = project.root / "adapters" / f"{name.replace('-', '_')}_backend.py"
        if name.casefold() not in catalog and file.is_file():
            raise UsageError(
                f'{format_path(file)} is no backend until it has a "# /// script" header'
            )
        backend = _make_declared_backend(catalog, resolve_name("backend", name, catalog))
    return msgspec.structs.replace(backend, interpreter=interpreter or backend.interpreter)


def read_header_settings(project: Project, file: Path) -> dict[str, Any]:
    """Return the keys in the script header of `file`, with those that it inherits, validated."""
    with toml.raise_as_usage_error():
        header = read_script_header(file)
    layers = [_Layer(header, file.parent, format_path(file))]
    return _merge_layers(_load_catalog(project) | {str(file): layers}, [str(file)])


def resolve_record_name(project: Project, name: str, recorded_names: list[str]) -> str:
    """Return the name of the record directory of the backend `name`.

    A name in `recorded_names` is returned unchanged, even if no such backend is declared.
    """
    return name if name in recorded_names else find_backend(project, name).name


def _load_catalog(project: Project) -> _Catalog:
    """Return each backend's layers: built-in files, project files, then pyproject.toml."""
    layers = defaultdict(list)
    with toml.raise_as_usage_error():
        for root in dict.fromkeys([DEFAULTS_DIRECTORY, project.root]):
            for name, (file, table) in read_declarations(root).items():
                layers[name].append(_Layer(table, file.parent, format_path(file)))
    for key, table in project.settings.backends.items():
        location = f"{project.settings_location}.backends.{key}"
        layers[key.casefold()].append(_Layer(table, project.root, location))
    return dict(layers)


def _make_backend_from_code(catalog: _Catalog, target: str) -> Backend:
    """Return the backend for the module or file `target`, with the keys in the file's header."""
    name = re.sub(r"[^\w.+-]", ".", Path(target).name.replace(".py:", ":").removesuffix(".py"))
    adapter = _resolve_code_reference(target, Path.cwd(), "backend")
    location = format_path(Path(adapter).resolve())
    for declared_name, layers in catalog.items():
        if any(layer.location == location for layer in layers):
            return _make_declared_backend(catalog, declared_name)
    if name.casefold() in list_built_in_names():
        name += ".py"  # It must not share that backend's records and expectations.
    with toml.raise_as_usage_error():
        header = read_script_header(file) if (file := _parse_file_reference(adapter)) else {}
    if not file or not header:
        return Backend(name=name, adapter=adapter)
    if not target.endswith(".py"):
        header["adapter"] = adapter
    # The key is its path, since the file may have the name of the backend that it extends.
    keys = _merge_layers(
        catalog | {adapter: [_Layer(header, file.parent, format_path(file))]}, [adapter]
    )
    return Backend(**keys, name=name)


def _make_declared_backend(catalog: _Catalog, name: str) -> Backend:
    """Return the backend that `catalog` declares as `name`. Raise UsageError if it is invalid."""
    location = catalog[name][-1].location
    if not _BACKEND_NAME.fullmatch(name):
        raise UsageError(f"{location}: a backend's name takes letters, digits and . + - _ only")
    keys = _merge_layers(catalog, [name])
    if keys.get("command"):
        keys["adapter"] = keys["command"][0]
    if "adapter" not in keys:
        raise UsageError(
            f"{location}: give it a command, an adapter, as in adapter = "
            '"my.backend", or a backend to start from, as in extends = "ort-cpu"'
        )
    return Backend(**keys, name=name)


def _merge_layers(catalog: _Catalog, chain: list[str]) -> dict[str, Any]:
    """Return the merged keys of the backend `chain[-1]`, including those that it inherits.

    Each backend in `chain` extends the next one. A cycle raises UsageError.
    """
    merged: dict[str, Any] = {}
    for table, directory, location in catalog[chain[-1]]:
        layer = toml.convert_table({"adapter": "", **table, "name": ""}, Backend, location)
        if internal_keys := table.keys() & INTERNAL_KEYS:
            raise UsageError(f'{location}: unknown key "{min(internal_keys)}".')
        if layer.extends:
            parent = resolve_name("backend", layer.extends, catalog)
            if parent in chain:
                raise UsageError(
                    f"{location}: {' extends '.join([*chain, parent])}, which is a cycle"
                )
            merged = _merge_layers(catalog, [*chain, parent]) | {"default": False}
        if table.keys() & {"adapter", "options", "device", "command", "transform"}:
            merged.pop("script", None)  # It would not reproduce this backend.
        if "command" in table and "adapter" in table:
            raise UsageError(f"{location}: give it an adapter or a command, and not both")
        if table.keys() & {"command", "transform"}:
            for key in ("levels", "lossy"):  # They configure the runtime's optimiser.
                merged.pop(key, None)
        if table.keys() & {"adapter", "command"}:
            merged.pop("command", None)
            merged.pop("oldest_release", None)
        if "command" in table:
            merged.pop("options", None)  # A program takes none, and they were for an adapter.
        # A built-in table serves every release, so its values are not checked against this one.
        is_built_in = directory == DEFAULTS_DIRECTORY / "adapters"
        inherited = (
            ("levels", "lossy") if "adapter" in table else merged.get("inherited_tables", ())
        )
        merged["inherited_tables"] = tuple(
            key
            for key in ("levels", "lossy")
            if (is_built_in if key in table else key in inherited)
        )
        if "package" in table and table["package"] != merged.get("package"):
            merged.pop("releases", None)
            merged.pop("oldest_release", None)
        if "requirements" in table:
            merged.pop("pins", None)  # They belong to the requirements that are being replaced.
        overrides = {key: getattr(layer, key) for key in table if key != "name"}
        overrides |= _resolve_layer(layer, directory, location)
        for key, value in overrides.items():
            if key in merged and key in ("options", "env", "include", "exclude", "xfail"):
                value = merged[key] | value
            elif key in merged and key == "rules":
                value = merged[key] + value
            merged[key] = value
    return merged


def _resolve_layer(layer: Backend, directory: Path, location: str) -> dict[str, Any]:
    """Validate `layer` beyond its types, and return its non-empty keys that need normalizing.

    Paths are resolved from `directory`. An invalid value raises UsageError, with `location` as its
    prefix.
    """
    try:
        rule_patterns = [text for rule in layer.rules for text in rule.include]
        for text in (*rule_patterns, *layer.include, *layer.exclude, *layer.xfail, *layer.refusals):
            compile_pattern(text)
        json.dumps(layer.option_tables, default=_reject_date)
        if not re.fullmatch(r"(?!CUDA:).*|CUDA:[0-9]+", layer.device.upper()):
            raise UsageError(f'device "{layer.device}" has no valid index, as in "CUDA:1"')
        if layer.transform and ":" not in layer.transform:
            raise UsageError(
                f'transform "{layer.transform}" names no function, as in file.py:optimise'
            )
        references = {
            key: getattr(layer, key)
            for key in ("adapter", "set_up", "tear_down", "only_ops", "transform")
        }
        resolved = {
            **{
                key: _resolve_code_reference(reference, directory, key)
                for key, reference in references.items()
                if reference and isinstance(reference, str)
            },
            **_resolve_library_paths(layer, directory),
            "command": _resolve_command(layer.command, directory),
            "version_command": _resolve_command(layer.version_command, directory),
            "requirements": tuple(
                _resolve_requirement(item, directory) for item in layer.requirements
            ),
            "npm": tuple(
                _resolve_path(item, directory) if item.startswith(_PATH_PREFIXES) else item
                for item in (item.removeprefix("file:") for item in layer.npm)
            ),
            "pins": tuple(str(Requirement(pin)) for pin in layer.pins),
            "python": _normalize_python_specifier(layer.python),
            "oldest_release": layer.oldest_release and str(Version(layer.oldest_release)),
            "releases": tuple(
                msgspec.structs.replace(item, python=_normalize_python_specifier(item.python))
                for item in layer.releases
            ),
            "interpreter": str(directory / Path(layer.interpreter).expanduser())
            if "/" in layer.interpreter
            else "",
            "device": layer.device.upper() if layer.device != "CPU" else "",
        }
    except (UsageError, InvalidRequirement, InvalidSpecifier, InvalidVersion) as error:
        error_lines = shorten_urls(Secrets().redact(str(error))).splitlines()
        raise UsageError(
            f"{location}: {' in '.join(line.strip() for line in error_lines[:2])}"
        ) from error
    return {key: value for key, value in resolved.items() if value}


def _resolve_library_paths(layer: Backend, directory: Path) -> dict[str, Any]:
    """Return the keys of `layer` that hold options, with libraries resolved from `directory`."""

    def resolve_paths(options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` with absolute paths."""
        return map_library_paths(options, lambda path: str(directory / Path(path).expanduser()))

    return {
        "options": resolve_paths(layer.options),
        "rules": tuple(
            msgspec.structs.replace(rule, options=resolve_paths(rule.options))
            for rule in layer.rules
        ),
        "levels": {name: resolve_paths(options) for name, options in layer.levels.items()},
        "lossy": {name: resolve_paths(options) for name, options in layer.lossy.items()},
    }


def _resolve_command(arguments: tuple[str, ...], directory: Path) -> tuple[str, ...]:
    """Return `arguments` with each one that names a file in `directory` made absolute.

    The command then works from any working directory.
    """
    return tuple(
        os.path.abspath(directory / argument)  # noqa: PTH100
        if argument.startswith(("./", "../"))
        or ((index or "/" in argument) and os.path.isfile(directory / argument))  # noqa: PTH113
        else argument
        for index, argument in enumerate(arguments)
    )


def _reject_date(value: object) -> None:
    """Raise UsageError for `value`, a TOML date or time, which JSON cannot encode."""
    raise UsageError(f"options take no dates or times. Put {value} in quotes.")


def _resolve_code_reference(target: str, directory: Path, key: str) -> str:
    """Return the code reference `target`, with any file path resolved from `directory`.

    Raise UsageError, which names `key`, if it is malformed or its file is missing.
    """
    if file := _parse_file_reference(target):
        if not (directory / file).is_file():
            raise UsageError(f'{key} "{target}": there is no file {format_path(directory / file)}')
        return str(directory / target)
    if not _MODULE_REFERENCE.fullmatch(target):
        raise UsageError(f'{key} "{target}" is neither package.module[:Class] nor file.py[:Class]')
    return target


def _parse_file_reference(target: str) -> Path | None:
    """Return the path in a `target` such as file.py:Class, or None if it names no file."""
    if not _FILE_REFERENCE.fullmatch(target):
        return None
    return Path(target if target.endswith(".py") else target.rpartition(":")[0])


def _resolve_requirement(text: str, directory: Path) -> str:
    """Return the requirement `text` normalized, or its path resolved from `directory`."""
    # As a URL, a rebuilt wheel or an edited directory would not be installed again.
    if match := re.fullmatch(r"[\w.-]+ *@ *(file:[^\s#]+)", text):
        return _resolve_path(unquote(urlsplit(match[1]).path), directory)
    if match := re.fullmatch(r"[\w.-]+ *@ *([^:;#]+)", text):
        return _resolve_path(match[1].strip(), directory)
    if re.search(r"\] *@ *(file:|[./])", text):
        raise UsageError(f'"{text}": give the path alone, and list the packages of its extras')
    is_path = text.startswith(_PATH_PREFIXES) or (text.endswith(".whl") and "://" not in text)
    return _resolve_path(text, directory) if is_path else str(Requirement(text))


def _resolve_path(text: str, directory: Path) -> str:
    """Return the path `text` resolved from `directory`, with "~" expanded."""
    return str((directory / Path(text).expanduser()).resolve())


def _normalize_python_specifier(text: str) -> str:
    """Return `text` as a Python version specifier, in which "3.12" means "==3.12.*"."""
    return str(SpecifierSet(f"=={text}.*" if re.fullmatch(r"\d+(\.\d+)?", text) else text))
