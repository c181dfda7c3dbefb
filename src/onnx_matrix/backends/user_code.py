"""Describes the user's functions and source models as backends, which gives each an environment."""

import hashlib
from pathlib import Path

from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.catalog import find_backend, read_header_settings
from onnx_matrix.cases.selection import split_function_reference
from onnx_matrix.config.project import Project
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import compute_file_digest, find_imported_files, format_path

_WORKER_PACKAGE = "onnx_matrix_worker.worker"
_ADAPTERS = {
    "--original": f"{_WORKER_PACKAGE}.source_model:SourceModel",
    "--inputs": f"{_WORKER_PACKAGE}.user_functions:InputFunction",
    "--metric": f"{_WORKER_PACKAGE}.user_functions:MetricFunction",
}
_ENVIRONMENT_KEYS = ("requirements", "pins", "python", "interpreter", "env", "timeout", "memory_gb")
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")


def is_source_reference(location: str) -> bool:
    """Return whether the `--original` at `location` is a source model, and no ONNX model."""
    return bool(split_function_reference(location)) or location.casefold().endswith(
        (".pt2", *_PICKLE_SUFFIXES)
    )


def make_user_backend(project: Project, flag: str, target: str, timeout: float | None) -> Backend:
    """Return the backend that runs `target`, the argument of the option `flag`.

    A script header gives its environment. Without one, a source model gets that of the backend
    `torch`, and another function that of onnx-matrix. Raise UsageError if `target` is invalid.
    """
    path, function_name = split_function_reference(target) or (Path(target), None)
    prefix = f"{flag} {format_path(Path(target))}"
    if not path.is_file():
        raise UsageError(f"{prefix}: there is no file {format_path(path)}")
    if function_name is None and (flag != "--original" or path.suffix.casefold() != ".pt2"):
        hint = "or a .pt2 file from torch.export.save" if flag == "--original" else "and its limits"
        raise UsageError(f"{prefix}: give a function, as in file.py:function, {hint}")
    if function_name == "":
        raise UsageError(f"{prefix}: name a function, as in {path.name}:function")
    settings = read_header_settings(project, path) if function_name else {}
    if flag == "--original" and settings.keys().isdisjoint({"requirements", "interpreter"}):
        torch = find_backend(project, "torch")
        settings = {key: getattr(torch, key) for key in _ENVIRONMENT_KEYS} | settings
    files = find_imported_files(path) if function_name else [path]
    digest = hashlib.sha256(" ".join(map(compute_file_digest, files)).encode()).hexdigest()[:16]
    backend = Backend(
        name=Path(target).name.replace("@", "."),
        adapter=_ADAPTERS[flag],
        options={"target": target, "digest": digest},
        **{key: settings[key] for key in _ENVIRONMENT_KEYS if key in settings},
    )
    return replace(backend, timeout=timeout or backend.timeout)
