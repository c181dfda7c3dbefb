"""Operators on sequences and optionals."""

from typing import Any, NamedTuple

import numpy as np

from .conditions import is_bounding, require
from .movement import split as split_
from .registry import OPERATORS, get_dtype, operator
from .tensor import Tensor, concatenate, normalize_axis, to_list, to_scalar


class SequenceValue(NamedTuple):
    """An ONNX sequence of tensors of `dtype`, which is None for an empty input."""

    dtype: Any
    items: tuple[Tensor, ...] = ()


class OptionalValue(NamedTuple):
    """An ONNX optional. `value` is None if it is empty."""

    dtype: Any
    value: Any


class MapValue(NamedTuple):
    """An ONNX map from Python integers or strings to scalar tensors of `dtype`."""

    dtype: Any
    entries: dict[Any, Tensor]


def _normalize_position(
    sequence: SequenceValue, position: Any, default: int, past_end: int = 0
) -> int:
    """Return `position`, or else `default`, as a non-negative index into `sequence`.

    Raise UndefinedError if it is out of range. The range is longer by `past_end`.
    """
    index, count = default if position is None else int(to_scalar(position)), len(sequence.items)
    require(-count <= index < count + past_end)
    return index + count if index < 0 else index


OPERATORS.update(
    SequenceEmpty=lambda dtype=1: SequenceValue(get_dtype(dtype)),
    SequenceConstruct=lambda *items: SequenceValue(items[0].dtype, items),
    SequenceLength=lambda sequence: Tensor.from_array(len(sequence.items), np.int64),
    SequenceAt=lambda sequence, position: sequence.items[
        _normalize_position(sequence, position, 0)
    ],
)


@operator("Optional")
def optional(value: Any = None, type: Any = None) -> OptionalValue:
    if is_bounding():
        require(value is not None and type is None)
    return OptionalValue(None if value is None else value.dtype, value)


def _get_element(value: Any) -> Any:
    """Return the element of an optional, which may be None, or else `value` itself."""
    return value.value if isinstance(value, OptionalValue) else value


@operator("OptionalHasElement")
def optional_has_element(value: Any = None) -> Tensor:
    return Tensor.from_array(_get_element(value) is not None)


@operator("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    require(_get_element(value) is not None)
    return _get_element(value)


@operator("SequenceInsert")
def sequence_insert(sequence: SequenceValue, item: Tensor, position: Any = None) -> SequenceValue:
    require(sequence.dtype is None or item.dtype == sequence.dtype)
    index = _normalize_position(sequence, position, len(sequence.items), past_end=1)
    return SequenceValue(item.dtype, (*sequence.items[:index], item, *sequence.items[index:]))


@operator("SequenceErase")
def sequence_erase(sequence: SequenceValue, position: Any = None) -> SequenceValue:
    index = _normalize_position(sequence, position, -1)
    return SequenceValue(sequence.dtype, (*sequence.items[:index], *sequence.items[index + 1 :]))


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Any = None, axis: int = 0, keepdims: int = 1
) -> SequenceValue:
    sizes = 1 if split is None else to_list(split) if split.rank else to_scalar(split)
    length = x.shape[normalize_axis(axis, x.rank)]
    if isinstance(sizes, int):
        require(sizes > 0 and (length or not is_bounding()))
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    parts = split_(x, sizes, output_count=len(sizes), axis=axis) if sizes or length else []
    if split is None and not keepdims:
        parts = [part.with_data(part.data.squeeze(axis)) for part in parts]
    return SequenceValue(x.dtype, tuple(parts))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: SequenceValue, axis: int, new_axis: int = 0) -> Tensor:
    if new_axis:
        return concatenate(sequence.items, axis, np.stack)
    return concatenate(sequence.items, axis)
