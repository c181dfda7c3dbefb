"""The ai.onnx.ml operators that scale, replace, select and concatenate features."""

import math
from collections.abc import Sequence

import numpy as np

from ..conditions import is_bounding, leave_open, require
from ..registry import operator
from ..tensor import Tensor, concatenate
from .operands import FLOAT32, read_floats, select_attribute


@operator("ai.onnx.ml.Scaler")
def scaler(x: Tensor, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    require(len(offset) == len(scale))
    shape = _get_parameter_shape(x, len(scale))
    x = x if x.format.is_float else x.as_type(FLOAT32)
    offsets, scales = (
        read_floats(item).as_type(x.dtype).reshape(*shape) for item in (offset, scale)
    )
    return ((x - offsets) * scales).as_type(FLOAT32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Tensor, norm: str = "MAX") -> Tensor:
    require(x.rank in (1, 2) and norm in ("MAX", "L1", "L2"))
    x, axes = x.as_type(FLOAT32), (x.rank - 1,)
    if norm == "MAX":
        leave_open(
            np.isnan(x.data).any(), "ONNX does not say whether Normalizer's MAX skips a NaN."
        )
        divisors = x.with_data(x.data.max(axes, keepdims=True, initial=-np.inf))
        # ONNX divides by the maximum, and scikit-learn by the largest magnitude.
        require(
            not is_bounding() or (divisors.data == np.abs(x.data).max(axes, keepdims=True)).all()
        )
    elif norm == "L1":
        divisors = x.with_data(np.abs(x.data)).sum(axes)
    else:
        divisors = (x * x).sum(axes).apply_smooth(np.sqrt, 0)
    require(not is_bounding() or x.is_exact or divisors.data.all())
    return x / divisors.with_data(np.where(divisors.data == 0, 1, divisors.data))


@operator("ai.onnx.ml.Imputer", accepts_nan=True)
def imputer(
    x: Tensor,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = select_attribute((imputed_value_floats, float), (imputed_value_int64s, np.int64))
    require(x.is_exact or not is_bounding())
    require(x.format.is_float == bool(imputed_value_floats))
    require(x.format.is_float or x.format.low <= values.min() <= values.max() <= x.format.high)
    values = values.astype(x.data.dtype).reshape(_get_parameter_shape(x, len(values)))
    replaced = replaced_value_float if x.format.is_float else replaced_value_int64
    is_replaced = np.isnan(x.data) if math.isnan(replaced) else x.array == replaced
    return x.with_data(np.where(is_replaced, values, x.data))


@operator("ai.onnx.ml.Binarizer", is_discontinuous=True)
def binarizer(x: Tensor, threshold: float = 0) -> Tensor:
    return Tensor.from_array(x.data > threshold, x.dtype)


@operator("ai.onnx.ml.ArrayFeatureExtractor", accepts_nan=True)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    require(x.rank and (indices.data >= 0).all())
    # Converters rely on a vector giving a matrix of one row.
    return x.with_data(np.atleast_2d(x.data).take(indices.data.ravel(), -1))


@operator("ai.onnx.ml.FeatureVectorizer", accepts_nan=True)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    require(len(inputdimensions) in (0, len(inputs)))
    parts = []
    for index, x in enumerate(inputs):
        data = np.atleast_2d(x.data)
        column_count = math.prod(data.shape[1:])
        size = inputdimensions[index] if inputdimensions else column_count
        leave_open(
            size != column_count,
            "ONNX does not say what FeatureVectorizer gives if inputdimensions is not the size.",
        )
        data = data.reshape(len(data), column_count)[:, :size]
        data = np.pad(data, ((0, 0), (0, size - data.shape[1])))
        parts.append(x.with_data(data).as_type(FLOAT32))
    return concatenate(parts, 1)


def _get_parameter_shape(x: Tensor, value_count: int) -> tuple[int, ...]:
    """Return the shape of `value_count` values: one for all features of `x`, or one for each."""
    require(value_count == 1 or x.shape[-1:] == (value_count,))
    return () if value_count == 1 else (value_count,)
