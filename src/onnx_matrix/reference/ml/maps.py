"""The ai.onnx.ml operators that convert between maps and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..conditions import leave_open, require
from ..registry import operator
from ..sequences import MapValue, SequenceValue
from ..tensor import Tensor
from .operands import FLOAT32, select_labels, to_matrix

_CAST_DTYPES = {"TO_FLOAT": FLOAT32, "TO_INT64": np.dtype(np.int64), "TO_STRING": np.dtype(object)}


@operator("ai.onnx.ml.ZipMap", accepts_nan=True)
def zip_map(
    x: Tensor, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> SequenceValue:
    x, keys = to_matrix(x), select_labels(classlabels_int64s, classlabels_strings).tolist()
    require(x.shape[1] == len(keys))
    leave_open(len(set(keys)) < len(keys), "ONNX does not define ZipMap for a repeated key.")
    rows: tuple[Any, ...] = tuple(
        MapValue(x.dtype, dict(zip(keys, map(x.with_data, row), strict=True))) for row in x.data
    )
    return SequenceValue(x.dtype, rows)


@operator("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    x: MapValue, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Tensor:
    keys = select_labels(int64_vocabulary, string_vocabulary).tolist()
    require(all(isinstance(key, str) == bool(string_vocabulary) for key in x.entries))
    # Keys outside the vocabulary are skipped, as in the estimators that converters translate.
    return _gather_entries(x, keys)[np.newaxis]


@operator("ai.onnx.ml.CastMap")
def cast_map(
    x: MapValue, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    require(map_form in ("DENSE", "SPARSE"))
    keys = sorted(x.entries)
    dtype = _CAST_DTYPES[cast_to]
    values = _cast_values(_gather_entries(x, keys), dtype)
    if map_form == "SPARSE":
        require(all(0 <= key < max_map for key in keys))
        entries = {key: values.with_data(values.data[index, ...]) for index, key in enumerate(keys)}
        values = _gather_entries(MapValue(dtype, entries), range(max_map))
    reason = "ONNX says that CastMap gives a vector, but runtimes give a matrix of one row."
    return values if leave_open(True, reason, 2) else values[np.newaxis]


def _gather_entries(x: MapValue, keys: Sequence[Any]) -> Tensor:
    """Return the values of `x` at `keys` as a vector, with zero for each absent key."""
    dtype = FLOAT32 if x.dtype is None else x.dtype  # An empty map carries no value type.
    is_string = dtype == np.dtype(object)
    leave_open(
        is_string and any(key not in x.entries for key in keys),
        "ONNX does not say which string stands for a key that a map lacks.",
    )
    zeros = Tensor.from_array(np.full(len(keys), "" if is_string else 0, dtype))
    for index, key in enumerate(keys):
        if key in x.entries:
            zeros.data[index] = x.entries[key].data.item()
    return zeros.with_data(zeros.data, *x.entries.values())


def _cast_values(values: Tensor, dtype: Any) -> Tensor:
    """Return the vector of floats or strings `values` as `dtype`."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "O":
        leave_open(values.data.size, "ONNX does not say how CastMap formats a float.")
        return Tensor.from_array([f"{value:f}" for value in values.data], dtype)
    if dtype == FLOAT32:
        return Tensor.from_array(values.data.astype(float)).as_type(FLOAT32)
    if values.dtype.kind == "O" and all(x.strip().lstrip("+-").isdecimal() for x in values.data):
        return Tensor.from_array(list(map(int, values.data)), dtype)
    numbers = values.data.astype(float)
    leave_open(
        values.dtype.kind == "O" or not (np.abs(numbers) < 2.0**63).all(),
        "ONNX does not say what CastMap gives for a value that it cannot convert to int64.",
    )
    return Tensor.from_array(numbers.astype(dtype))
