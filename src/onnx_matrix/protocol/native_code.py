"""The conventions for native libraries and software drivers that the host and adapters share.

adapters/native_code.py is a link to this file, so it must import nothing from onnx-matrix.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

LIBRARY_OPTIONS = ("provider_library", "custom_op_library")
SOFTWARE_GPU_VARIABLE = "ONNX_MATRIX_SOFTWARE_GPU"
_SYSTEM_LIBRARY = re.compile(r"(/usr)?/lib(32|64)?/")


def is_library_path(reference: str) -> bool:
    """Return whether `reference`, a value of a library option, is a path and not a package."""
    return bool(re.search(r"/|\.(dll|dylib|so(\.\d+)*)$", reference))


def is_system_library(path: str) -> bool:
    """Return whether `path` is in one of the operating system's directories of libraries."""
    return bool(_SYSTEM_LIBRARY.match(path))


def list_linked_libraries(path: str) -> list[Path]:
    """Return the libraries that the program or library at `path` links, except the system's."""
    if not shutil.which("ldd"):
        return []
    output = subprocess.run(["ldd", path], capture_output=True).stdout
    # A line has no "NAME => " if the library is linked by its path, or is in the current directory.
    names = re.findall(r"(?m)^\t(?:.* => )?(.*) \(0x", os.fsdecode(output))
    libraries = (Path(name).absolute() for name in names if not is_system_library(name))
    return [library for library in libraries if library.is_file()]  # The vDSO has no file.


def is_software_gpu_requested(overrides: dict[str, str] | None = None) -> bool:
    """Return whether the environment, with `overrides`, asks for a software driver."""
    value = {**os.environ, **(overrides or {})}.get(SOFTWARE_GPU_VARIABLE, "")
    return value.strip().lower() in ("1", "true", "yes", "on")
