"""The ai.onnx.ml operators that look up each element in a list of keys."""

from collections.abc import Sequence

import numpy as np

from ..conditions import leave_open, require
from ..registry import operator
from ..simulation import Array
from ..tensor import Tensor
from .operands import FLOAT32, convert_once, select_attribute, select_labels

_NOT_FOUND = -1  # As an index, it selects a default that follows the values.


@operator("ai.onnx.ml.OneHotEncoder", is_discontinuous=True)
def one_hot_encoder(
    x: Tensor, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Tensor:
    categories, queries = select_labels(cats_int64s, cats_strings), x.array
    require((categories.dtype == object) == (x.dtype == object))
    is_representable = np.abs(queries) < 2.0**63 if x.format.is_float else True
    first, last = _find_keys(categories, queries.astype(categories.dtype))
    indices = np.where(is_representable, _choose_repeated_key(last, first), _NOT_FOUND)
    require(zeros or (indices != _NOT_FOUND).all())
    return Tensor.from_array(indices[..., np.newaxis] == np.arange(len(categories)), FLOAT32)


@operator("ai.onnx.ml.CategoryMapper")
def category_mapper(
    x: Tensor,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    require(len(cats_int64s) == len(cats_strings))
    integers, strings = select_labels(cats_int64s, ()), select_labels((), cats_strings)
    keys, values = (strings, integers) if x.dtype == object else (integers, strings)
    first, last = _find_keys(keys, x.data)
    default = default_int64 if x.dtype == object else default_string
    return _take_values(values, default, _choose_repeated_key(last, first))


@operator("ai.onnx.ml.LabelEncoder", accepts_nan=True, is_discontinuous=True)
def label_encoder(
    x: Tensor,
    version: int,
    classes_strings: Sequence[str] = (),
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array = (),
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array = None,
) -> Tensor:
    if version == 1:
        indices = range(len(classes_strings))
        return category_mapper(x, indices, classes_strings, default_int64, default_string)
    keys = select_attribute(
        (keys_floats, FLOAT32), (keys_int64s, np.int64), (keys_strings, object), (keys_tensor, None)
    )
    values = select_attribute(
        (values_floats, FLOAT32),
        (values_int64s, np.int64),
        (values_strings, object),
        (values_tensor, None),
    )
    require(keys.dtype == x.dtype and keys.ndim == 1 and keys.shape == values.shape)
    default = {"f": default_float, "i": default_int64, "O": default_string}[values.dtype.kind]
    if default_tensor is not None:
        require(default_tensor.dtype == values.dtype)
        default = default_tensor.item()
    first, last = _find_keys(keys, x.array)
    if version >= 4:
        return _take_values(values, default, last)
    if x.format.is_float:
        bitwise = _find_keys(keys.view(np.int32), x.array.view(np.int32))
        reason = (
            "LabelEncoder 2 compares floats by their bits, but runtimes equate 0 and -0, or NaNs."
        )
        if leave_open(not np.array_equal(bitwise, (first, last)), reason, 2):
            first, last = bitwise
    return _take_values(values, default, _choose_repeated_key(first, last))


def _find_keys(keys: Array, queries: Array) -> tuple[Array, Array]:
    """Return the first and the last index in `keys` of each of `queries`. NaN matches NaN."""
    order, sorted_keys = convert_once(_sort_keys, keys)
    starts, stops = (sorted_keys.searchsorted(queries, side) for side in ("left", "right"))
    is_found = starts < stops
    return (
        np.where(is_found, order.take(starts, mode="clip"), _NOT_FOUND),
        np.where(is_found, order[stops - 1], _NOT_FOUND),
    )


def _sort_keys(keys: Array) -> tuple[Array, Array]:
    """Return the stable order of `keys`, and the keys in that order."""
    order = keys.argsort(stable=True)
    return order, keys[order]


def _choose_repeated_key(usual_indices: Array, other_indices: Array) -> Array:
    """Return the indices of the current reading. The two differ where a key is repeated."""
    reason = "ONNX does not say which occurrence of a repeated key or category applies."
    is_open = (usual_indices != other_indices).any()
    return other_indices if leave_open(is_open, reason, 2) else usual_indices


def _take_values(values: Array, default: object, indices: Array) -> Tensor:
    """Return `values` at `indices`, and `default` where a key was not found."""
    table = np.append(values, np.array([default], values.dtype))
    return Tensor.from_array(table[indices], values.dtype)
