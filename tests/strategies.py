"""Hypothesis strategies that generate any ONNX value."""

import math

import ml_dtypes
import numpy as np
import onnx
from hypothesis import strategies as st

DTYPES = [
    onnx.helper.tensor_dtype_to_np_dtype(data_type)
    for data_type in onnx.TensorProto.DataType.values()
    if data_type != onnx.TensorProto.UNDEFINED
]


def get_used_bits_per_byte(dtype):
    """Return how many bits of each byte an element of `dtype` uses."""
    if dtype == bool:
        return 1
    info = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    return min(8, info(dtype).bits)


@st.composite
def tensors(draw, dtype=None, min_side=0):
    """Draw a tensor of `dtype`, or of any type, with any bit pattern, including NaN payloads."""
    dtype = draw(st.sampled_from(DTYPES)) if dtype is None else dtype
    shape = draw(st.lists(st.integers(min_side, 3), max_size=3))
    size = math.prod(shape)
    if dtype == object:
        texts = draw(st.lists(st.text(max_size=5), min_size=size, max_size=size))
        return np.array(texts, dtype=object).reshape(shape)
    raw_bytes = draw(st.binary(min_size=size * dtype.itemsize, max_size=size * dtype.itemsize))
    mask = (1 << get_used_bits_per_byte(dtype)) - 1
    return (np.frombuffer(raw_bytes, np.uint8) & mask).view(dtype).reshape(shape)


values = st.recursive(
    tensors() | st.none(),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.integers(-(2**63), 2**63 - 1), children, max_size=3)
        | st.dictionaries(st.text(max_size=3), children, max_size=3)
    ),
    max_leaves=5,
)


def make_comparable(value):
    """Return a form of `value` that is equal only for the same structure, types and bits."""
    if isinstance(value, np.ndarray):
        data = value.tolist() if value.dtype == object else value.tobytes()
        return value.dtype, value.shape, data
    if isinstance(value, dict):
        return {key: make_comparable(item) for key, item in value.items()}
    return [make_comparable(item) for item in value] if isinstance(value, list) else value
