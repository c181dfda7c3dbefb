"""The `onnx` export format: model.onnx, test_data_set_N/*.pb, and the tolerance in data.json."""

import json
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases import model_files
from onnx_matrix.cases.case import DEFAULT_ATOL, DEFAULT_RTOL, Allowance, Case
from onnx_matrix.cases.content import CaseData, ModelFile
from onnx_matrix.cases.decoders.call_files import write_calls
from onnx_matrix.exports import CaseWriter
from onnx_matrix.protocol.data_files import write_data_set

_SUITE_ALLOWANCE = Allowance(reason="A correct backend may miss this tolerance by rounding.")


def open_writer() -> AbstractContextManager[CaseWriter]:
    """Return a context manager of the function that writes a case."""
    return nullcontext(_write_case)


def _write_case(case: Case, case_data: CaseData, directory: Path) -> None:
    """Write the model, external data, data sets and settings of `case` to `directory`."""
    if isinstance(case_data.model, ModelFile):
        source = Path(case_data.model.path)
        shutil.copyfile(source, directory / "model.onnx")
        model = model_files.read_graph(source)
        for location in model_files.detach_external_data(model):
            (directory / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.parent / location, directory / location)
    else:
        (directory / "model.onnx").write_bytes(case_data.model)
        model = onnx.load_model_from_string(case_data.model)
    for index, data_set in enumerate(case_data.data_sets):
        data_set_directory = directory / f"test_data_set_{index}"
        unknown_indices = [
            output_index
            for output_index, rule in data_set.allowed.items()
            if rule.get("is_unknown")
        ]
        write_data_set(
            data_set_directory,
            model.graph,
            data_set.overrides or data_set.inputs,
            data_set.outputs,
            unknown_indices,
        )
        if data_set.labels:
            _write_labels(data_set.labels, data_set_directory / "labels.npz")
    write_calls(directory, case_data.data_sets)
    has_own_tolerance = (case.rtol, case.atol) != (DEFAULT_RTOL, DEFAULT_ATOL)
    if has_own_tolerance and not (case.requires_verification or case.allowance):
        case = replace(case, allowance=_SUITE_ALLOWANCE)  # Or it would be read as an owner's rule.
    (directory / "data.json").write_text(json.dumps(case.settings))


def _write_labels(labels: dict[str, Any], path: Path) -> None:
    """Write `labels`, whose keys are output names or "", to the .npz file `path`."""
    arrays: dict[str, Any] = {
        f"labels.{name}" if name else "labels": array.astype(str)
        if array.dtype == object
        else array
        for name, value in labels.items()
        for array in [np.asarray(value)]
    }
    np.savez(path, **arrays)
