"""Operators that rearrange or create elements."""

import itertools
import math
from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .registry import NAN_OPERATORS, OPERATORS, get_dtype, operator
from .simulation import ROUNDING_DEVIATION, Array, Simulation, get_simulation
from .tensor import (
    Tensor,
    concatenate,
    get_format,
    normalize_axes,
    normalize_axis,
    to_list,
    to_scalar,
)

_MAX_ELEMENTS = 1 << 28  # A tensor of that size takes 2 GB in each run.
_MAX_RANGE_LENGTH = 1e5  # While bounding.


def to_vector(value: Any) -> list[Any]:
    """Return `to_list(value)`. A simulation also accepts a scalar, which exporters write."""
    is_scalar = isinstance(value, Tensor) and not value.rank and not is_bounding()
    return to_list(value.reshape(1) if is_scalar else value)


def to_shape(value: Any) -> list[int]:
    """Return `value` as a list of sizes. Raise UndefinedError if one is negative or too large."""
    sizes = to_vector(value)
    count = math.prod(max(1, n) for n in sizes) if is_bounding() else math.prod(sizes)
    require(min(sizes, default=0) >= 0 and count <= _MAX_ELEMENTS)
    return sizes


def _make_zero(x: Tensor) -> Tensor:
    """Return the default element of the dtype of `x`, as a scalar."""
    return Tensor.from_array("", object) if x.dtype == object else x.coerce_operand(0)


OPERATORS.update(
    Identity=lambda x: x,
    Size=lambda x: Tensor.from_array(x.data.size, np.int64),
    Shape=lambda x, start=0, end=None: Tensor.from_array(x.shape[start:end], np.int64),
)
NAN_OPERATORS.update(("Identity", "Size", "Shape"))


@operator("Concat", accepts_nan=True)
def concat(*parts: Tensor, axis: int) -> Tensor:
    if not is_bounding():  # Exporters write empty parts whose other dimensions do not match.
        parts = tuple(x for x in parts if x.data.size) or parts
    return concatenate(parts, normalize_axis(axis, parts[0].rank))


@operator("Constant")
def constant(**attributes: Any) -> Tensor:
    ((key, value),) = attributes.items()
    require(not is_bounding() or (key != "sparse_value" and "string" not in key))
    dtypes = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return Tensor.from_array(value, dtypes.get(key.removesuffix("s")))


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, value: Array = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return Tensor.from_array(np.full(to_shape(shape), value.reshape(())))


@operator("EyeLike")
def eye_like(x: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return Tensor.from_array(np.eye(rows, columns, k), get_dtype(dtype) if dtype else x.dtype)


@operator("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 0) -> Tensor:
    first, last, step = map(to_scalar, (start, limit, delta))
    require(step)
    if simulation := get_simulation():
        if start.format.is_float:
            dtype = start.dtype if start.dtype.itemsize > 2 else get_dtype(stash_type or 1)
            data, is_exact = _simulate_float_range(simulation, first, last, step, dtype)
            y = Tensor(data, dtype, 0, is_exact and start.is_exact and delta.is_exact)
            return y.as_type(start.dtype)
        (length,) = to_shape([len(range(first, last, step))])
        return Tensor.from_array(first + step * np.arange(length), start.dtype)
    require(not stash_type and (limit - start).is_exact)
    require(abs((last - first) / step) < _MAX_RANGE_LENGTH)
    count = Tensor.from_array(np.arange(max(0, -((first - last) // step))), start.dtype)
    result = start + count * delta
    require(result.is_exact)
    return result


def _simulate_float_range(
    simulation: Simulation, first: float, last: float, step: float, dtype: Any
) -> tuple[Array, bool]:
    """Return the values of Range, computed in `dtype`, and whether every formula gives them."""
    span = float(dtype.type(last - first))
    quotients = span / step, float(dtype.type(span / step)), (last - first) / step
    lengths = [max(0, math.ceil(quotient)) for quotient in quotients]
    reason = "ONNX does not say in which precision Range computes its number of elements."
    (length,) = to_shape([lengths[leave_open(len(set(lengths)) > 1, reason, len(lengths))]])
    offsets = step * np.arange(length)
    data = first + offsets
    # ONNX's text multiplies, and its function body adds `step` repeatedly.
    sums = np.where(np.arange(length), step, first).astype(dtype).cumsum(dtype=dtype).astype(float)
    if np.array_equal(sums, data):
        return data, True
    deviation = ROUNDING_DEVIATION * get_format(dtype).simulated_roundoff
    if (simulation.sample_index or 0) % 2:
        data = sums
    return simulation.add_error(data, deviation, deviation * offsets), False


@operator("Reshape", accepts_nan=True)
def reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = [
        x.shape[axis] if not n and not allowzero else n for axis, n in enumerate(to_vector(shape))
    ]
    require(min(sizes, default=0) >= -1)
    return x.reshape(*sizes)


@operator("Flatten", accepts_nan=True)
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    require(-x.rank <= axis <= x.rank)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", accepts_nan=True)
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is not None and not to_vector(axes):
        require(not is_bounding())
        reason = "ONNX does not say whether Squeeze takes empty axes as omitted."
        axes = [] if leave_open(1 in x.shape, reason, 2) else None
    indices = None if axes is None else tuple(normalize_axes(to_vector(axes), x.rank))
    return x.with_data(np.squeeze(x.data, indices))


@operator("Unsqueeze", accepts_nan=True)
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = to_vector(axes)
    return x.with_data(np.expand_dims(x.data, tuple(normalize_axes(axes, x.rank + len(axes)))))


@operator("Transpose", accepts_nan=True)
def transpose(x: Tensor, perm: Any = None) -> Tensor:
    return x.with_data(x.data.transpose(perm))


@operator("Expand", accepts_nan=True)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.with_data(np.broadcast_to(x.data, np.broadcast_shapes(x.shape, to_shape(shape))))


@operator("Tile", accepts_nan=True)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    require(len(to_shape(repeats)) == x.rank)
    return x.with_data(np.tile(x.data, to_vector(repeats)))


@operator("Split", accepts_nan=True)
def split(
    x: Tensor, split: Any = None, *, output_count: int, axis: int = 0, num_outputs: int = 0
) -> Any:
    require(not isinstance(split, Tensor) or not split.format.is_float)  # As in opset 1.
    length = x.shape[normalize_axis(axis, x.rank)]
    if split is None or not (is_bounding() or to_vector(split)):
        part_length = -(-length // output_count)
        last_length = length - part_length * (output_count - 1)
        require(last_length == part_length or num_outputs)
        leave_open(
            length and last_length <= 0,
            "ONNX does not say what Split gives if no element is left for its last output.",
        )
        split = np.diff(np.minimum(part_length * np.arange(output_count + 1), length)).tolist()
    sizes = to_shape(split) if is_bounding() else to_vector(split)
    require(sum(sizes) == length and len(sizes) == output_count and min(sizes, default=0) >= 0)
    ranges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(*[slice(None)] * (axis % x.rank), slice(*pair))] for pair in ranges]


@operator("Slice", accepts_nan=True)
def slice_(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, index = to_vector(starts), [slice(None)] * x.rank
    axes = normalize_axes(range(len(starts)) if axes is None else to_vector(axes), x.rank)
    steps = [1] * len(starts) if steps is None else to_vector(steps)
    for axis, start, end, step in zip(axes, starts, to_vector(ends), steps, strict=True):
        if is_bounding():
            require(step > 0 or (start >= -x.shape[axis] and end < 2**31 - 1))
        # With a negative step, ONNX clamps a start before index 0, and numpy does not.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]


@operator("Pad", accepts_nan=True)
def pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Tensor:
    axes, pads = normalize_axes(range(x.rank) if axes is None else axes, x.rank), to_list(pads)
    fill, data = _make_zero(x) if value is None else x.coerce_operand(value), x.data
    require(len(pads) == 2 * len(axes) and mode in ("constant", "reflect", "edge", "wrap"))
    require(not is_bounding() or (fill.rank == 0 and x.rank))
    for axis, low, high in zip(axes, pads, pads[len(axes) :], strict=False):
        size = x.shape[axis]
        require(0 <= size + low + high <= _MAX_ELEMENTS)
        require(min(low, high) >= -size or not is_bounding())
        if not low and not high:
            continue
        indices = np.arange(-low, size + high)
        if mode == "constant":
            fill_shape = (*data.shape[:axis], 1, *data.shape[axis + 1 :])
            fill_slice = np.full(fill_shape, fill.data.reshape(()), data.dtype)
            data = np.concatenate([data, fill_slice], axis)
            indices[(indices < 0) | (indices >= size)] = size
        elif indices.size or is_bounding():
            indices = _find_padding_sources(size, low, high, mode)
        data = data.take(indices, axis)
    return x.with_data(data, fill)


def _find_padding_sources(size: int, low: int, high: int, mode: str) -> Array:
    """Return the index that each element of an axis of `size` copies, once it is padded."""

    def fold_indices(start: int, end: int) -> Array:
        """Return the indices if only those from `start` to `end` may be read."""
        indices, count = np.arange(-low, size + high) - start, end - start
        if mode == "reflect" and count > 1:
            return start + count - 1 - np.abs(count - 1 - indices % (2 * count - 2))
        return start + (indices % count if mode == "wrap" else indices.clip(0, count - 1))

    require(size)
    if is_bounding():
        require(max(low, high) <= 0 or min(low, high) >= 0)
        require(mode != "reflect" or max(low, high) < size)
    start, end, uncropped = max(0, -low), size + min(0, high), fold_indices(0, size)
    leave_open(
        start >= end and max(low, high) > 0,
        "ONNX does not say what Pad copies if it crops every element.",
    )
    cropped = fold_indices(start, end) if start < end else uncropped
    reason = "ONNX does not say whether Pad may copy elements that it crops."
    return uncropped if leave_open(np.any(cropped != uncropped), reason, 2) else cropped


@operator("CenterCropPad", accepts_nan=True)
def center_crop_pad(x: Tensor, shape: Tensor, axes: Any = None) -> Tensor:
    axes = normalize_axes(range(x.rank) if axes is None else axes, x.rank)
    changes = [size - x.shape[axis] for axis, size in zip(axes, to_shape(shape), strict=True)]
    lows = [int(change / 2) for change in changes]
    return pad(
        x, [*lows, *(change - low for change, low in zip(changes, lows, strict=True))], None, axes
    )


@operator("Trilu", accepts_nan=True)
def trilu(x: Tensor, k: Any = None, upper: int = 1) -> Tensor:
    require(x.rank >= 2)
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    is_kept = (np.greater_equal if upper else np.less_equal)(columns - rows, to_scalar(k) or 0)
    return x.with_data(np.where(is_kept, x.data, _make_zero(x).data))


@operator("DepthToSpace", accepts_nan=True)
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    require(c % b**2 == 0 and mode in ("DCR", "CRD"))
    return blocks.reshape(n, c // b**2, h * b, w * b)


@operator("SpaceToDepth", accepts_nan=True)
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    require(h % b == w % b == 0 and mode in ("DCR", "CRD"))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return (
        x.reshape(n, c, h // b, b, w // b, b)
        .transpose(*order)
        .reshape(n, c * b * b, h // b, w // b)
    )


@operator("ReverseSequence", accepts_nan=True)
def reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require({batch_axis, time_axis} == {0, 1} and lengths.shape == (x.shape[batch_axis],))
    require(x.rank >= 2)
    rows = x.data.swapaxes(0, batch_axis).copy()
    for row, length in zip(rows, to_list(lengths), strict=True):
        require((1 if is_bounding() else 0) <= length <= len(row))
        row[:length] = row[:length][::-1].copy()
    return x.with_data(rows.swapaxes(0, batch_axis))
