"""Finds and hashes the native libraries that a backend loads for its settings, such as a plugin."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..protocol.messages import Start
from ..protocol.native_code import is_system_library, list_linked_libraries

_LIBRARY_NAME = re.compile(r"(?:lib)?(.+?)(?:\.so(?:\.\d+)*|\.dylib)")
_ABSOLUTE_LIBRARY_PATH = re.compile(rb"\0(/[^\0\n]{1,1024}\.so[.\d]*)(?=\0)")
# A setting may be a list, a series of `key=value`, or JSON.
_SETTING_SEPARATOR = re.compile(r"""\s*[:;,=|"'\[\]{}\n]\s*""")


def compute_library_digests(adapter: Any, request: Start) -> dict[str, str]:
    """Return a digest of each library that the settings in `request` name, by file name.

    Those are what the adapter's `list_libraries` gives, and what any other setting names. A digest
    also covers the libraries that the file links or may open, except the system's.
    """
    option_sets = [request.options, *(request.required_options or {}).values()]
    plugins = dict.fromkeys(
        Path(path)
        for options in (option_sets if hasattr(adapter, "list_libraries") else ())
        for path in adapter.list_libraries(request.device, **options)
    )
    paths, resolved = list(plugins), {path.resolve() for path in plugins}
    for path in find_setting_libraries(request.setting_values, [x.parent for x in plugins]):
        if path.resolve() not in resolved:
            resolved.add(path.resolve())
            paths.append(path)
    digests: dict[str, Any] = {}
    for path in paths:
        digest = digests.setdefault(path.name, hashlib.sha256())
        for content in _read_with_dependencies(path):
            digest.update(content)
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def may_name_library(setting: str) -> bool:
    """Return whether `setting` has the file name of a library, or the path of one."""
    return any(_LIBRARY_NAME.fullmatch(x) or _is_library(x) for x in _split_settings([setting]))


def select_library_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of `variables` whose value has a name with a library's suffix, sorted."""
    return {
        name: value
        for name, value in sorted(variables.items())
        if any(map(_LIBRARY_NAME.fullmatch, _split_settings([value])))
    }


def find_setting_libraries(
    settings: Iterable[str], plugin_directories: Sequence[Path] = ()
) -> list[Path]:
    """Return the libraries that `settings` name by path, or by file name in LD_LIBRARY_PATH.

    If there are `plugin_directories`, a name may also be in those, and lack its prefix and suffix.
    """
    words = _split_settings(settings)
    directories = [Path(), *plugin_directories, *_list_search_directories()]
    candidates = (os.path.join(x, word) for x in directories for word in words)  # noqa: PTH118
    libraries = [Path(path) for path in candidates if _is_library(path)]
    for directory in directories[1:] if plugin_directories else ():
        libraries += (
            file
            for file, stem in _iterate_libraries(directory)
            if stem in words or f"lib{stem}" in words
        )
    return list(dict.fromkeys(libraries))


def list_directory_libraries(settings: Iterable[str]) -> list[Path]:
    """Return the libraries in each directory that `settings` name, except the system's."""
    directories = filter(os.path.isdir, _split_settings(settings))
    return [file for name in directories for file, _ in _iterate_libraries(Path(name))]


def _split_settings(settings: Iterable[str]) -> list[str]:
    """Return each of `settings` and its parts, without duplicates."""
    parts = (x for setting in settings for x in (setting, *_SETTING_SEPARATOR.split(setting)))
    return list(dict.fromkeys(filter(None, parts)))


def _is_library(path: str) -> bool:
    """Return whether `path` is a readable file with a library's suffix, or an ELF shared object."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113
        return False
    if _LIBRARY_NAME.fullmatch(path):
        return True
    with Path(path).open("rb") as file:
        header = file.read(18)
    return header.startswith(b"\x7fELF") and header[16:] in (b"\3\0", b"\0\3")  # ET_DYN


def _list_search_directories() -> list[Path]:
    """Return the directories of LD_LIBRARY_PATH, except the system's."""
    names = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return [Path(name) for name in names if not is_system_library(f"{name}/")]


def _iterate_libraries(directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield each library in `directory` and its name without prefix and suffix.

    A directory of the system's has none.
    """
    for file in () if is_system_library(f"{directory}/") else sorted(directory.glob("*")):
        if (match := _LIBRARY_NAME.fullmatch(file.name)) and _is_library(str(file)):
            yield file, match[1]


def _read_with_dependencies(path: Path) -> Iterator[bytes]:
    """Yield the content of `path`, and of the libraries that it links or may open, recursively."""
    files = [path, *list_linked_libraries(str(path))]
    seen = {file.resolve() for file in files}
    for file in files:  # The list grows.
        yield (content := file.read_bytes())
        for opened in _list_named_libraries(content, file.absolute().parent):
            if opened.resolve() not in seen:
                added = [opened, *list_linked_libraries(str(opened))]
                files += (item for item in added if item.resolve() not in seen)
                seen.update(item.resolve() for item in added)


def _list_named_libraries(content: bytes, directory: Path) -> list[Path]:
    """Return the libraries whose names are strings in `content`, as arguments of dlopen are.

    They are in `directory`, in LD_LIBRARY_PATH, or at an absolute path. The string may lack the
    prefix "lib" and the suffix, which a loader for several platforms adds. It may also be the name
    of an environment variable whose value names the library.
    """
    paths = map(os.fsdecode, _ABSOLUTE_LIBRARY_PATH.findall(content))
    libraries = [Path(path) for path in paths if _is_library(path)]
    for item in (directory, *_list_search_directories()):
        for file, name in _iterate_libraries(item):
            stem = os.fsencode(name)
            names = (b"\0%s\0" % stem, b"lib%s\0" % stem, stem + b".so", stem + b".dylib")
            libraries += [file] * any(name in content for name in names)
    for name, value in select_library_variables(os.environ).items():
        if b"\0%s\0" % os.fsencode(name) in content:
            libraries += find_setting_libraries([value], [directory])
    return [file for file in libraries if not is_system_library(str(file))]
