"""Compute digests of a backend's code and settings, which bind a record to what it tested."""

import functools
import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from onnx_matrix.backends.backend import Backend, map_library_paths
from onnx_matrix.protocol.native_code import list_linked_libraries
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.files import compute_file_digest, find_imported_files
from onnx_matrix.system.processes import log_command
from onnx_matrix.worker.libraries import list_directory_libraries

_BUILT_IN_ADAPTERS = DEFAULTS_DIRECTORY / "adapters"
_CODE_SUFFIX = re.compile(r"\.(py|[cm]?js|wasm|node|jar|sh|dylib|so(\.\d+)*)$")
# The key of a directory that a backend writes to. The libraries there are its compiled models.
_OUTPUT_KEY = re.compile(r"(?i)cache|dump|output|(?<![a-z])(te?mp(?!l)|(work|out).?dir)")


def compute_backend_digests(backend: Backend) -> dict[str, str]:
    """Return a digest of each non-empty part of `backend` that its version does not identify."""
    references = (*([] if backend.command else [backend.adapter]), *backend.hooks.values())
    files = (Path(reference.partition(":")[0]) for reference in references)
    program = [shutil.which(argument) or argument for argument in backend.command[:1]]
    user_files = [
        file for file in files if file.is_file() and not file.is_relative_to(_BUILT_IN_ADAPTERS)
    ]
    archives = [
        path for path in map(Path, backend.requirements) if path.is_absolute() and path.is_file()
    ]
    options = strip_library_directories(backend.options)
    rules = [
        (rule.include, rule.suites, strip_library_directories(rule.options))
        for rule in backend.rules
        if rule.options
    ]
    dependencies = map(str, _list_command_dependencies(backend.command))
    parts = {
        "adapter": [
            compute_file_digest(file)
            for user_file in user_files
            for file in find_imported_files(user_file)
        ],
        "libraries": [
            compute_file_digest(file)
            for user_file in user_files[:1]
            for file in sorted(user_file.parent.glob("*.so*"))
            if file.is_file()
        ],
        "library directories": _compute_directory_digests(backend),
        "command": [
            compute_file_digest(Path(argument)) if Path(argument).is_file() else argument
            for argument in (*program, *backend.command[1:], *backend.npm, *dependencies)
        ],
        "transform": Path(backend.transform).name,
        "refusals": backend.refusals,
        "wheel": [compute_file_digest(path) for path in archives],
        "URLs": [backend.secrets.redact(text) for text in backend.requirements if "://" in text],
        "hooks": {name: Path(reference).name for name, reference in backend.hooks.items()},
        "options": [options, rules] if options or rules else None,
        "env": backend.env,
    }
    # An adapter's script header may contain the backend's secrets.
    has_secrets = backend.env or backend.public_options != backend.options
    secret_parts = {"command", "options", "env", *(["adapter"] if has_secrets else [])}
    return {
        name: _compute_digest(value, name in secret_parts) for name, value in parts.items() if value
    }


def strip_library_directories(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with file names for the libraries' paths. Their content identifies them."""
    return map_library_paths(options, os.path.basename)


def _compute_directory_digests(backend: Backend) -> list[tuple[str, str]]:
    """Return the name and the digest of each library in the input directories of `backend`."""
    settings = (value for key, value in backend.string_settings if not _OUTPUT_KEY.search(key))
    compute_digest = functools.cache(compute_file_digest)  # A library has several symbolic links.
    return [(x.name, compute_digest(x.resolve())) for x in list_directory_libraries(settings)]


def _list_command_dependencies(command: tuple[str, ...]) -> list[Path]:
    """Return the files that `command` may run or load.

    These are the code and executables in its files' directories, and the non-system libraries that
    its program links.
    """
    dependencies: set[Path] = set()
    for file in map(Path, command):
        if not (file.is_absolute() and file.is_file()) or file.is_relative_to(_BUILT_IN_ADAPTERS):
            continue
        dependencies.update(find_imported_files(file) if file.suffix == ".py" else ())
        dependencies.update(
            sibling
            for sibling in file.parent.iterdir()
            if sibling.is_file()
            and (_CODE_SUFFIX.search(sibling.name) or os.access(sibling, os.X_OK))
            if file.parent not in map(Path, os.get_exec_path())
        )
    if command and (program := shutil.which(command[0])):
        log_command(["ldd", program])
        dependencies.update(list_linked_libraries(program))
    return sorted(dependencies)


def _compute_digest(value: Any, may_be_secret: bool) -> str:
    """Return a hexadecimal digest of `value`.

    With `may_be_secret` it is slow and short, so that a brute-force search is costly and ambiguous.
    """
    text = json.dumps(value, sort_keys=True, default=str).encode()
    if may_be_secret:
        return hashlib.scrypt(text, salt=b"onnx-matrix", n=2**13, r=8, p=1, dklen=4).hex()
    return hashlib.sha256(text).hexdigest()[:16]
