"""Converts values that ONNX Runtime's Python API cannot accept or return as numpy arrays."""

from __future__ import annotations

import ctypes
import math
import re
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

SMALL_TYPE = re.compile(r"bfloat16|float[468]_?e|int[24]\b")
_ONLY_TENSORS_MESSAGE = (
    "with an output of a type that numpy lacks, the Python API takes and returns only tensors"
)


def has_small_type(value: Any) -> bool:
    """Return whether `value` is an array of bfloat16, or of a float or integer type numpy lacks."""
    return isinstance(value, np.ndarray) and bool(SMALL_TYPE.search(value.dtype.type.__name__))


def convert_to_ort(array: Any) -> Any:
    """Return `array` as an OrtValue.

    Types that numpy lacks are copied as ONNX's raw bytes, which is how ORT stores them.
    """
    if not isinstance(array, np.ndarray):
        raise NotImplementedError(_ONLY_TENSORS_MESSAGE)
    if array.dtype.kind in "OUS":
        return _convert_strings_to_ort(array)
    if not has_small_type(array):
        return ort.OrtValue.ortvalue_from_numpy(array)
    # This method was added in 1.20, together with support for ONNX's element types in the next one.
    if not hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
        raise NotImplementedError(f"this release's Python API takes no {array.dtype.name} input")
    tensor = onnx.numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _convert_strings_to_ort(array: Any) -> Any:
    """Return the string `array` as an OrtValue, by running a model with one Constant.

    The Python API can return a string OrtValue, but cannot construct one.
    """
    value = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.STRING, array.shape)
    node = onnx.helper.make_node("Constant", [], ["y"], value=onnx.numpy_helper.from_array(array))
    graph = onnx.helper.make_graph([node], "g", [], [value])
    opsets = [onnx.helper.make_opsetid("", 13)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=7)
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run_with_ort_values(None, {})[0]


def convert_from_ort(value: Any) -> Any:
    """Return the OrtValue `value` as an array."""
    if not value.is_tensor():
        raise NotImplementedError(_ONLY_TENSORS_MESSAGE)
    if not SMALL_TYPE.search(value.data_type()):
        return value.numpy()
    # OrtValue.tensor_size_in_bytes needs 1.23. A type's name starts with its bit width.
    bit_width = int(re.findall(r"\d+", value.data_type())[0])
    raw = ctypes.string_at(value.data_ptr(), (math.prod(value.shape()) * bit_width + 7) // 8)
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return onnx.numpy_helper.to_array(tensor)
