"""Operators that read or write elements by index, or find indices."""

import math
from typing import Any

import numpy as np

from .casts import convert_type
from .conditions import UndefinedError, is_bounding, leave_open, require
from .elementwise import leave_nan_open
from .movement import to_shape
from .registry import operator
from .simulation import ROUNDING_DEVIATION, Array, Simulation, get_simulation
from .tensor import Tensor, normalize_axis, sum_products, to_list, to_scalar

Index = tuple[Array, ...]  # Arrays of one shape, for the leading axes of a tensor.
_MERGED_ROUNDOFFS = 512  # It exceeds the magnified errors that the inputs of Unique have.
_EXTREMA = {"max": np.maximum, "min": np.minimum}


def _normalize_indices(indices: Tensor, size: Any, allows_negative: bool = True) -> Array:
    """Return `indices` as non-negative values. Raise UndefinedError if one is out of range."""
    data = indices.data
    allows_negative |= not is_bounding()  # Runtimes accept them at every opset.
    if not ((data < size) & (data >= (-size if allows_negative else 0))).all():
        raise UndefinedError("an index is out of range")
    return np.where(data < 0, data + size, data)


@operator("Gather", accepts_nan=True)
def gather(x: Tensor, indices: Tensor, *, version: int, axis: int = 0) -> Tensor:
    axis, data = normalize_axis(axis, x.rank), np.asarray(x.data)
    normalized = _normalize_indices(indices, x.shape[axis], version >= 11)
    if data.flags.c_contiguous and data.flags.aligned:
        return x.with_data(data.take(normalized, axis))
    # `take` would first copy the whole table, which may be mapped from a file.
    return x.with_data(np.asarray(data[(slice(None),) * axis + (normalized, ...)], order="C"))


def _make_element_index(
    x: Tensor, indices: Tensor, axis: int, allows_negative: bool = True
) -> Index:
    """Return the numpy index into `x` for the `indices` of GatherElements or ScatterElements."""
    require(indices.rank == x.rank)
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    require(
        all(n <= m for other_axis, (n, m) in sizes if other_axis != normalize_axis(axis, x.rank))
    )
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = _normalize_indices(indices, x.shape[axis], allows_negative)
    return tuple(np.broadcast_arrays(*index))


@operator("GatherElements", accepts_nan=True)
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x[_make_element_index(x, indices, axis)]


def _make_nd_index(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Index:
    """Return the numpy index into `x` for the `indices` of GatherND or ScatterND."""
    depth = indices.shape[-1]
    require(
        1 <= depth <= x.rank - batch_dims and indices.shape[:batch_dims] == x.shape[:batch_dims]
    )
    require(batch_dims < indices.rank)
    normalized = _normalize_indices(indices, np.array(x.shape[batch_dims : batch_dims + depth]))
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return tuple(np.broadcast_arrays(*batches, *np.moveaxis(normalized, -1, 0)))


@operator("GatherND", accepts_nan=True)
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    return x[_make_nd_index(x, indices, batch_dims)]


def _apply_at(function: Any, data: Array, index: Index, values: Array) -> Array:
    """Return a copy of `data` with the ufunc `function` applied for each of `values`."""
    function.at(data := np.array(data), index, values)
    return data


def _scatter_updates(x: Tensor, index: Index, updates: Tensor, reduction: str) -> Tensor:
    """Return a copy of `x` with `updates` combined into it at `index` by `reduction`."""
    require(updates.shape == (*index[0].shape, *x.shape[len(index) :]))
    simulation = get_simulation()
    if reduction == "none":
        data = np.array(x.data)
        data[index] = updates.data
        written = data[index]
        leave_open(
            # A NaN differs from itself, but is no conflict.
            np.any(
                (written != updates.data) & ((written == written) | (updates.data == updates.data))
            )
            if simulation
            else _count_updates(x, index).max(initial=0) > 1,
            "ONNX does not say which of several updates to one element is kept.",
        )
        return x.with_data(data, updates)
    require(simulation or x.dtype != object)
    if x.dtype == bool:
        require(simulation)
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction in _EXTREMA:
        leave_nan_open(x, updates)
        return x.with_data(_apply_at(_EXTREMA[reduction], x.data, index, updates.data), updates)
    counts = _count_updates(x, index)
    if simulation:
        return _simulate_accumulation(simulation, x, index, updates, reduction, counts)
    max_repeats = int(counts.max(initial=0))
    if reduction == "add":
        return x + sum_products(
            lambda v: _apply_at(np.add, np.zeros(x.shape, v.dtype), index, v), max_repeats, updates
        )
    require(reduction == "mul" and max_repeats <= 4)
    factors = updates.with_data(_apply_at(np.multiply, np.ones_like(x.data), index, updates.data))
    max_error_product = math.prod([updates] * max_repeats, start=x.coerce_operand(1))
    return x * factors.with_data(factors.data, max_error_product)


def _count_updates(x: Tensor, index: Index) -> Array:
    """Return how often `index` selects each element of `x`, in a shape that broadcasts to it."""
    shape = (*x.shape[: len(index)], *[1] * (x.rank - len(index)))
    return _apply_at(np.add, np.zeros(shape, np.intp), index, 1)


def _simulate_accumulation(
    simulation: Simulation, x: Tensor, index: Index, updates: Tensor, reduction: str, counts: Array
) -> Tensor:
    """Return `x` with `updates` applied by "add", "mul" or "mean". Each element has `counts`."""
    require(x.dtype != object and x.dtype != bool)
    ufunc = {"add": np.add, "mean": np.add, "mul": np.multiply}[reduction]

    def accumulate(data: Array, values: Array) -> Array:
        return _apply_at(ufunc, data, index, values)

    if not x.format.is_float:
        if reduction != "mean":
            return sum_products(accumulate, 2, x, updates)
        totals = accumulate(x.data.astype(object), updates.data.astype(object))
        return Tensor.from_array(totals // (counts + 1).astype(object), x.dtype)
    y = x.with_data(data := accumulate(x.data, updates.data), updates)
    magnitudes = accumulate(np.abs(x.data), np.abs(updates.data))
    unit = min(x.granularity, updates.granularity) if ufunc is np.add else y.granularity
    if not magnitudes.max(initial=0) <= unit * x.format.max_exact_integer:
        if simulation.is_rounding and x.dtype.itemsize <= 4:
            data = accumulate(*(item.data.astype(np.float32) for item in (x, updates))).astype(
                float
            )
        # Each update rounds a partial result, whose terms may not have cancelled yet.
        partial = np.hypot(data, magnitudes / np.sqrt(counts + 1)) / math.sqrt(2)
        deviations = ROUNDING_DEVIATION * x.format.simulated_roundoff * np.sqrt(counts) * partial
        noisy = simulation.add_error(data, 0, np.nan_to_num(deviations, posinf=0))
        y = Tensor(noisy, x.dtype, 0, False)
    if reduction == "mean":
        y /= Tensor(counts + 1.0, x.dtype)
    return y.with_data(np.where(counts, y.data, x.data))


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    version: int,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    return _scatter_updates(
        x, _make_element_index(x, indices, axis, version >= 11), updates, reduction
    )


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if not indices.shape[-1] and not is_bounding():  # An empty tuple selects the whole tensor.
        index = (np.zeros(indices.shape[:-1], int),)
        return _scatter_updates(x[None], index, updates, reduction)[0]
    return _scatter_updates(x, _make_nd_index(x, indices), updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    past: Tensor, update: Tensor, starts: Any = None, axis: int = -2, mode: str = "linear"
) -> Tensor:
    require(mode in ("linear", "circular"))
    axis = normalize_axis(axis, past.rank)
    data, update_data = np.moveaxis(past.data, axis, 1).copy(), np.moveaxis(update.data, axis, 1)
    require(
        axis and update_data.shape[1] <= data.shape[1] and update_data.shape[2:] == data.shape[2:]
    )
    for row, values, start in zip(
        data, update_data, [0] * len(data) if starts is None else to_list(starts), strict=True
    ):
        indices = start + np.arange(len(values))
        require(start >= 0)
        row[indices % len(row) if mode == "circular" else indices] = values
    return past.with_data(np.moveaxis(data, 1, axis), update)


@operator("Compress", accepts_nan=True)
def compress(x: Tensor, condition: Tensor, axis: Any = None) -> Tensor:
    require(x.rank and len(to_list(condition)) <= (x.data.size if axis is None else x.shape[axis]))
    return x.with_data(np.compress(condition.data, x.data, axis))


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    if not x.rank:
        reason = "ONNX's text gives NonZero of a scalar no rows, and runtimes give it one."
        return non_zero(x.reshape(1))[: 1 - leave_open(True, reason, 2)]
    is_set = x.data != "" if x.dtype == object else convert_type(x, np.dtype(bool)).data
    return Tensor.from_array(np.nonzero(is_set), np.int64)


@operator("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, version: int, axis: int = -1
) -> Tensor:
    classes = convert_type(indices, np.dtype(np.int64)).data
    if is_bounding():
        count = int(depth.data.item())
        require(count < 1000 and depth.is_exact and indices.rank)
    else:
        count = to_shape([to_scalar(convert_type(depth, np.dtype(np.int64))), classes.size])[0]
    require(count > 0 and values.shape == (2,))
    reason = "Before opset 11, ONNX both forbids a negative index of OneHot and gives it no class."
    if not leave_open(version < 11 and np.any(classes < 0), reason, 2):
        classes = np.where(classes < 0, classes + count, classes)
    is_hot = classes[..., None] == np.arange(count)
    return values[np.moveaxis(is_hot, -1, normalize_axis(axis, is_hot.ndim)).astype(int)]


@operator("Unique")
def unique(x: Tensor, axis: Any = None, sorted: int = 1) -> list[Tensor]:
    require(not is_bounding() or (x.is_exact and x.rank and x.data.size))
    leave_nan_open(x)
    keys = data = np.asarray(x.data + 0.0 if x.format.is_float else x.data)  # -0.0 becomes 0.0.
    if (simulation := get_simulation()) and not x.is_exact and x.format.is_float:
        simulation.has_rounded = True
        step = _MERGED_ROUNDOFFS * x.format.simulated_roundoff * x.max_abs
        if simulation.is_rounding and 0 < step < np.inf:  # Close values may have become equal.
            keys = np.rint(data / step) + 0.0
    if x.dtype == object:  # numpy cannot compare slices of objects.
        keys = np.unique(data, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    index_outputs = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return [
        x.with_data(data.take(first[order], axis)),
        *(Tensor.from_array(item, np.int64) for item in index_outputs),
    ]
