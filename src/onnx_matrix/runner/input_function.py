"""Turns `--inputs file.py:function` into a directory of data sets."""

import atexit
import itertools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.user_code import make_user_backend
from onnx_matrix.cases.selection import Selection, split_function_reference
from onnx_matrix.config.project import find_project
from onnx_matrix.system.cache import reserve_temporary_directory
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.text import format_byte_size

_MAX_DATA_SET_COUNT, _MAX_TOTAL_BYTES = 20_000, 4 * 10**9
# By the function and the digest of its code. All backends and models of a command share one call.
_directories: dict[tuple[str, str], Path] = {}


def resolve_input_function(selection: Selection, timeout: float | None = None) -> Selection:
    """Return `selection` with any function in its `inputs` replaced by the data that it yields.

    The data is deleted when this process exits. Raise UsageError if the function fails.
    """
    if not selection.cases or not split_function_reference(selection.inputs):
        return selection
    # These import numpy, which listing the suites does not need.
    from onnx_matrix.execution.client import BackendError
    from onnx_matrix.execution.user_code import format_user_failure

    backend = make_user_backend(find_project(), "--inputs", selection.inputs, timeout)
    key = selection.inputs, backend.options["digest"]
    if key not in _directories:
        with ExitStack() as stack:
            directory = stack.enter_context(reserve_temporary_directory())() / "inputs"
            try:
                _write_data_sets(backend, directory)
            except BackendError as error:
                raise UsageError(
                    f"--inputs {backend.name}: {format_user_failure(error)}"
                ) from error
            atexit.register(stack.pop_all().close)
        _directories[key] = directory
    return replace(selection, inputs=str(_directories[key]), has_input_function=True)


def _write_data_sets(backend: Backend, directory: Path) -> None:
    """Write each data set that the function of `backend` yields to a file in `directory`."""
    from onnx_matrix.execution.session import count_bytes
    from onnx_matrix.execution.user_code import open_user_function

    directory.mkdir()
    total_bytes = 0
    with open_user_function(backend) as get_next_item:
        for index in itertools.count():
            if not (item := get_next_item([])):
                break
            total_bytes += count_bytes(item)
            if index == _MAX_DATA_SET_COUNT or total_bytes > _MAX_TOTAL_BYTES:
                raise UsageError(
                    f"--inputs {backend.name}: it yields more than the limit of "
                    f"{_MAX_DATA_SET_COUNT:,} data sets or {format_byte_size(_MAX_TOTAL_BYTES)}"
                )
            _write_arrays(item[0], directory / f"item_{index}.npz")
    if not index:
        raise UsageError(f"--inputs {backend.name}: it yields nothing")


def _write_arrays(arrays: dict[str, Any], path: Path) -> None:
    """Write `arrays` to the .npz file `path`. `np.savez` would reject a name such as "file"."""
    import zipfile  # These are deferred, to keep start-up fast.

    import numpy as np

    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            # The format has only numpy's own types. Each model casts floats to its type.
            is_narrow_float = array.dtype.kind != "f" and "float" in array.dtype.name
            dtype = str if array.dtype == object else np.float32 if is_narrow_float else array.dtype
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(dtype), allow_pickle=False)
