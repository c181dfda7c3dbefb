"""Chooses how many times a prepared model is run."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from onnx_matrix.cases.case import MAX_SMALL_MODEL_NODES
from onnx_matrix.cases.content import DataSet

_LARGE_ELEMENT_COUNT = 1 << 16
_MAX_RACE_ELEMENT_COUNT = 64 * _LARGE_ELEMENT_COUNT
_RACE_RUN_COUNT = 20
_EXPANDING_OPS = ("Expand", "Tile", "ConstantOfShape")


def choose_run_count(graph: onnx.GraphProto, data_sets: list[DataSet]) -> int:
    """Return `Case.runs`. Large tensors use parallel kernels, whose races may be rare."""
    shape_names = {
        node.input[-1] for node in graph.node if node.op_type in _EXPANDING_OPS and node.input
    }
    element_counts = [
        *_get_element_counts([[data.inputs, data.overrides, data.outputs] for data in data_sets]),
        *(math.prod(tensor.dims) for tensor in graph.initializer),
        *(
            math.prod(onnx.numpy_helper.to_array(tensor).ravel().tolist())
            for tensor in graph.initializer
            if tensor.name in shape_names
            and tensor.data_type == tensor.INT64
            and (tensor.raw_data or tensor.int64_data)
        ),
    ]
    if (max_element_count := max(element_counts, default=0)) < _LARGE_ELEMENT_COUNT:
        return 1
    is_fast = (
        len(graph.node) <= MAX_SMALL_MODEL_NODES and max_element_count <= _MAX_RACE_ELEMENT_COUNT
    )
    return _RACE_RUN_COUNT if is_fast else 2


def _get_element_counts(value: Any) -> Iterator[int]:
    """Yield the size of each tensor in `value`, which may be nested lists and dicts."""
    if isinstance(value, np.ndarray):
        yield value.size
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _get_element_counts(item)
