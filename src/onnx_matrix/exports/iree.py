"""The `iree` export format: model.mlir, raw tensors, and a flag file for `iree-run-module`."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData
from onnx_matrix.comparison.tensors import describe_value
from onnx_matrix.config.project import find_project
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.execution.session import Session
from onnx_matrix.exports import CaseWriter, UnsupportedCaseError
from onnx_matrix.records.causes import summarize_message

# IREE's integers are signless.
_ELEMENT_TYPES = {
    "bool": "i1",
    "bfloat16": "bf16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@contextmanager
def open_writer() -> Iterator[CaseWriter]:
    """Yield the function that writes a case, with an IREE worker that converts its model."""
    worker = Worker(find_backend(find_project(), "iree"))
    try:
        yield functools.partial(_write_case, worker)
    finally:
        worker.stop_process(grace_seconds=2)


def _write_case(worker: Worker, case: Case, case_data: CaseData, directory: Path) -> None:
    """Write `case` to `directory`. Raise UnsupportedCaseError if IREE's files cannot express it."""
    if len(case_data.data_sets) > 1:
        raise UnsupportedCaseError("it has several data sets, and a flag file holds one")
    (data_set,) = case_data.data_sets
    if data_set.outputs is None or data_set.allowed or data_set.overrides:
        raise UnsupportedCaseError("it has no one right answer to compare with")
    flags = []
    for flag, prefix, values in (
        ("input", "input", data_set.inputs),
        ("expected_output", "output", data_set.outputs),
    ):
        for index, value in enumerate(values):
            flags.append(f"--{flag}={_format_tensor_type(value)}=@{prefix}_{index}.bin\n")
            (directory / f"{prefix}_{index}.bin").write_bytes(value.tobytes())
    (directory / "run_module_io_flags.txt").write_text("".join(flags))
    try:
        (directory / "model.mlir").write_bytes(
            Session(worker, case, case_data.model).convert_model()
        )
    except BackendError as error:
        raise UnsupportedCaseError(
            f"IREE's importer fails: {summarize_message(error.message)}"
        ) from error


def _format_tensor_type(value: Any) -> str:
    """Return IREE's type of `value`, such as `2x3xf32`, or raise UnsupportedCaseError."""
    if not isinstance(value, np.ndarray) or value.dtype.name not in _ELEMENT_TYPES:
        raise UnsupportedCaseError(f"a flag file cannot describe {describe_value(value)}")
    return "x".join([*map(str, value.shape), _ELEMENT_TYPES[value.dtype.name]])
