"""Checks that a backend's outputs can serve as expected outputs."""

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.degenerate_outputs import iterate_leaves, list_nonempty_tensors
from onnx_matrix.comparison.tolerance import is_inexact, widen_tensor
from onnx_matrix.comparison.values import convert_map_values
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.pipeline import execute_once
from onnx_matrix.protocol import wire


def compute_valid_outputs(worker: Worker, case: Case, content: CaseData) -> Outputs | None:
    """Return the outputs of `worker` for `content`, or None if they cannot be expected outputs."""
    data_sets = [data_set._replace(outputs=None) for data_set in content.data_sets]
    outputs = execute_once(worker, case, content._replace(data_sets=data_sets)).outputs
    return None if validate_outputs(outputs, content) else convert_map_values(outputs)


def validate_outputs(outputs: Outputs | None, content: CaseData) -> str:
    """Return why a backend's `outputs` cannot serve as expected outputs, or "" if they can."""
    if outputs is None:
        return "it computes nothing"
    if any(len(values) != len(content.output_names) for values in outputs) or any(
        isinstance(item, wire.OpaqueValue) for item in iterate_leaves(outputs)
    ):
        return "its outputs are not those of the model"
    tensors = list_nonempty_tensors(outputs)
    if tensors and all(is_inexact(item) and np.isnan(widen_tensor(item)).all() for item in tensors):
        return "all its outputs are NaN"
    return ""
