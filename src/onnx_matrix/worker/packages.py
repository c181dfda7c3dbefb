"""Lists the packages in the worker's environment, and hashes the code that a backend imports."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

_CODE_SUFFIX = re.compile(r"\.(py|pyd|dylib|so(\.\d+)*)$")
# These lines of a RECORD depend on the installation path, or do not depend on the code.
_IGNORED_RECORD_LINE = re.compile(r"\.\./|__editable__|[^,]*(\.dist-info/|\.pth,|\.pyc,)")
_resolve_directory = functools.cache(os.path.realpath)


def find_distributions() -> dict[str, tuple[str, metadata.Distribution]]:
    """Return (version, distribution) by normalized name, for each installed distribution.

    Of two with the same name, the one that comes first on `sys.path` is returned.
    """
    distributions_by_name = {}
    for distribution in reversed(list(metadata.distributions())):
        # Parsing the whole file, as `Distribution.metadata` does, would take most of the start-up.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{key}: *(\S+)", text, re.M) for key in ("Name", "Version"))
        key = re.sub(r"[-_.]+", "-", name[1]).lower() if name else "?"
        distributions_by_name[key] = version[1] if version else "?", distribution
    return dict(sorted(distributions_by_name.items()))


def find_shadowing_file(distribution: metadata.Distribution) -> str:
    """Return the path of a file that is imported instead of a module of `distribution`, or ""."""
    install_directory = Path(str(distribution.locate_file(""))).resolve()
    record = distribution.read_text("RECORD") or ""
    for name in sorted(set(re.findall(r"^(\w+)(?:/__init__)?\.(?:py|[\w.-]*so),", record, re.M))):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not Path(file).resolve().is_relative_to(install_directory):
            return str(file)
    return ""


def is_built_from_directory(distribution: metadata.Distribution) -> bool:
    """Return whether `distribution` was installed from a local source directory."""
    return '"dir_info"' in (distribution.read_text("direct_url.json") or "")


def compute_code_digest(installed: dict[str, metadata.Distribution]) -> str:
    """Return a digest of the `installed` packages, and of code imported from outside them."""
    digest = hashlib.sha256()
    editable_modules = []
    for name, distribution in installed.items():
        if name != "onnx-matrix":
            lines = (distribution.read_text("RECORD") or "").splitlines()
            digest.update(
                repr(
                    sorted(line for line in lines if not _IGNORED_RECORD_LINE.match(line))
                ).encode()
            )
            if is_built_from_directory(distribution):
                # Hash its executables too, without the environment's path in their shebangs.
                for path in sorted(distribution.files or ()):
                    if path.parts[0] == ".." and Path(path.locate()).is_file():
                        digest.update(path.read_binary().replace(os.fsencode(sys.prefix), b""))
            if '"editable"' in (distribution.read_text("direct_url.json") or ""):
                editable_modules += (distribution.read_text("top_level.txt") or name).split()
    for name, file, is_installed in sorted(set(_iterate_code_files(editable_modules))):
        # RECORD has the hash of an installed file. Its size shows if another was copied over it.
        content = str(file.stat().st_size).encode() if is_installed else file.read_bytes()
        digest.update(name.encode(errors="replace") + hashlib.sha256(content).digest())
    return digest.hexdigest()[:16]


def _iterate_code_files(editable_modules: list[str]) -> Iterator[tuple[str, Path, bool]]:
    """Yield (name, path, whether it is in site-packages) for each code file of the backend.

    These are the imported modules, `editable_modules`, the loaded native libraries and the modules
    on PYTHONPATH, without the standard library and onnx-matrix.
    """
    site_prefixes = _list_prefixes(*site.getsitepackages(), site.USER_SITE or "/-")
    stdlib_prefixes = _list_prefixes(*map(sysconfig.get_path, ("stdlib", "platstdlib")))
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if hasattr(module, "__dict__")
    }
    # A backend may import its runtime only when it prepares the first model.
    for name in {name.replace("-", "_") for name in editable_modules} - files.keys():
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
        files[name] = spec.origin if spec else None
    files |= {Path(library).name: library for library in _list_native_libraries()}
    for directory in map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
        files |= {
            path.stem: str(path) for path in directory.glob("*") if _CODE_SUFFIX.search(path.name)
        }
        files |= {path.parent.name: str(path) for path in directory.glob("*/__init__.py")}
    for name, location in files.items():
        is_onnx_matrix = name.partition(".")[0] in ("__main__", "onnx_matrix", "onnx_matrix_worker")
        if (
            is_onnx_matrix
            or not isinstance(location, str)
            or not (file := _resolve_file(location)).is_file()
        ):
            continue
        if str(file).startswith(site_prefixes):
            if not name.startswith("_"):
                yield name, file, True
        elif str(file).startswith(stdlib_prefixes):
            continue
        elif file.name != "__init__.py":
            yield name, file, False
        elif "." not in name:
            for member in file.parent.rglob("*"):
                if _CODE_SUFFIX.search(member.name) and member.is_file():
                    yield f"{name}/{member.relative_to(file.parent)}", member, False


def _list_prefixes(*directories: str) -> tuple[str, ...]:
    """Return how the paths in `directories` start, which is faster than `is_relative_to`."""
    return tuple(f"{Path(directory).resolve()}{os.sep}" for directory in directories)


def _resolve_file(location: str) -> Path:
    """Return `location` without symbolic links. Each directory is resolved only once."""
    directory, name = os.path.split(location)
    path = Path(_resolve_directory(directory), name)
    return path.resolve() if path.is_symlink() else path


def _list_native_libraries() -> set[str]:
    """Return the paths of the loaded shared libraries, except the system's and Python's."""
    maps = Path("/proc/self/maps")
    paths = re.findall(
        r" (/.*\.so[.\d]*)$", maps.read_text(errors="replace") if maps.exists() else "", re.M
    )
    return {
        path
        for path in paths
        if not path.startswith(("/lib", "/usr/lib", sys.base_prefix + "/lib/"))
    }
