"""Operators that combine elements along axes: reductions, sorting and softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .casts import round_fractions, round_to_integers
from .conditions import UndefinedError, is_bounding, leave_open, require
from .elementwise import compute_abs, is_exact_run, leave_nan_open
from .movement import to_vector
from .registry import OPERATORS, operator
from .simulation import FLOAT32_ROUNDOFF, ROUNDING_DEVIATION, Array, Simulation, get_simulation
from .tensor import (
    Tensor,
    compute_max_abs,
    concatenate,
    make_integer_tensor,
    make_rounded_tensor,
    normalize_axes,
    normalize_axis,
    simulate_rounding,
    sum_products,
    to_scalar,
)

Axes = tuple[int, ...]


def _reduce_extremum(x: Tensor, axes: Axes, is_max: bool) -> Tensor:
    """Return the maximum or minimum of `x` over `axes`, keeping them with length 1."""
    number_format = x.format
    low, high = (
        (-math.inf, math.inf) if number_format.is_float else (number_format.low, number_format.high)
    )
    function = np.maximum if is_max else np.minimum
    return x.with_data(
        function.reduce(x.data, axes, keepdims=True, initial=low if is_max else high)
    )


def _reduce_product(x: Tensor, axes: Axes) -> Tensor:
    """Return the product over `axes`. It has no bound if any order of factors overflows.

    The error bound covers underflow in any order.
    """
    count = math.prod(x.shape[axis] for axis in axes)
    if simulation := get_simulation():
        if not x.format.is_float:
            return sum_products(lambda data: data.prod(axes, data.dtype, keepdims=True), count, x)
        product = x.data.prod(axes, keepdims=True)
        return simulate_rounding(simulation, product, x.dtype, x.is_exact, max(1, count - 1))
    magnitudes = np.abs(x.data, dtype=float)
    max_partial_product = compute_max_abs(np.maximum(magnitudes, 1).prod(axes))
    require(max_partial_product < x.format.high / 2 and count <= 64)
    if not x.format.is_float:
        return make_integer_tensor(np.asarray(x.data, object).prod(axes, keepdims=True), x.dtype)
    data = x.data.prod(axes, keepdims=True)
    error = compute_max_abs((magnitudes + x.error).prod(axes, keepdims=True) - np.abs(data))
    return make_rounded_tensor(
        data, x.dtype, error + max_partial_product * x.format.flush_threshold, rounding_count=count
    )


def _reduce_mean(x: Tensor, axes: Axes) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.format.is_float and (count or is_bounding()):
        return x.mean(axes)
    total = x.sum(axes)
    if not count:
        leave_open(
            total.data.size or is_bounding(), "ONNX does not specify the mean of no elements."
        )
        return total
    # An even quotient is split off, so that float64 holds the rest and rounds it alike.
    sums = np.asarray(total.data, object)
    even_part = np.asarray(abs(sums) // (2 * count) * 2 * np.sign(sums), object)
    rest = np.asarray((sums - even_part * count) / count, float)
    reason = "ONNX does not say which way the mean of integers is rounded."
    rounded = np.asarray(round_fractions(rest, reason), int).astype(object)
    return make_integer_tensor(even_part + rounded, x.dtype)


def _compute_shifted_exp(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """Return the maximum over `axes`, `x` minus it, and the exponential of that (0 for -inf)."""
    maximum, is_masked = _reduce_extremum(x, axes, True), np.isneginf(x.data)
    if simulation := get_simulation():
        simulation.detect_masked_rows(maximum.data, x.format.simulated_roundoff)
        # Subtracting a maximum of -inf would make a NaN of each element, which is masked.
        differences = x - maximum.with_data(np.where(np.isneginf(maximum.data), 0, maximum.data))
        exponentials = differences.apply_smooth(np.exp, 1e-30)
        if is_masked.any():
            exponentials = exponentials.with_data(np.where(is_masked, 0, exponentials.data))
        return maximum, differences, exponentials
    differences = x.with_data(np.where(is_masked, maximum.data, x.data)) - maximum
    exponentials = differences.apply_smooth(np.exp, 1e-30)
    return maximum, differences, exponentials.with_data(np.where(is_masked, 0, exponentials.data))


def _compute_log_total(exponentials: Tensor, axes: Axes) -> Tensor:
    """Return the logarithm of the sum over `axes` of the `exponentials` of shifted values."""
    logarithm = exponentials.sum(axes).apply_smooth(np.log)
    if not is_exact_run():
        return logarithm
    # The largest term is 1, and adding the others to it would lose those that are tiny.
    is_one = exponentials.data == 1
    others = np.where(is_one, 0, exponentials.data).sum(axes, keepdims=True)
    return logarithm.with_data(np.log1p(others + (is_one.sum(axes, keepdims=True) - 1)))


def _reduce_log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    require(x.format.is_float)
    if np.isneginf(x.data).all():
        return Tensor(np.full(x.data.sum(axes, keepdims=True).shape, -np.inf), x.dtype)
    maximum, _, exponentials = _compute_shifted_exp(x, axes)
    y = maximum + _compute_log_total(exponentials, axes)
    return y.with_data(np.where(np.isposinf(maximum.data), np.inf, y.data))


def _reduce_integers_as_floats(name: str, x: Tensor, axes: Axes) -> Tensor:
    """Return Reduce`name` of the integers `x`, for a `name` whose result is not an integer."""
    with Simulation().activate():
        data = _REDUCERS[name](Tensor.from_array(x.data, float), axes).data
    reason = f"ONNX does not say how Reduce{name} rounds for integers."
    # Its function body casts each exponential back to an integer.
    leave_open(
        name == "LogSumExp" and x.data.size,
        "ONNX does not say in which type ReduceLogSumExp exponentiates integers.",
    )
    return round_to_integers(data, x.dtype, reason)


_REDUCERS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": Tensor.sum,
    "Mean": _reduce_mean,
    "Prod": _reduce_product,
    "Max": lambda x, axes: _reduce_extremum(x, axes, True),
    "Min": lambda x, axes: _reduce_extremum(x, axes, False),
    "L1": lambda x, axes: compute_abs(x).sum(axes),
    "L2": lambda x, axes: compute_root((x * x).sum(axes)),
    "SumSquare": lambda x, axes: (x * x).sum(axes),
    "LogSum": lambda x, axes: x.sum(axes).apply_smooth(np.log),
    "LogSumExp": _reduce_log_sum_exp,
}


def compute_root(x: Tensor, degree: float = 2) -> Tensor:
    """Return the `degree`th root of `x`, a sum that no rounding can make negative."""
    return x.apply_smooth(lambda value: np.maximum(value, 0) ** (1 / degree), 0)


def _make_reduce_operator(name: str) -> Callable[..., Tensor]:
    """Return the operator Reduce`name`, for a key `name` of `_REDUCERS`."""

    def reduce_axes(
        x: Tensor,
        axes: Any = None,
        *,
        version: int,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        reduced_axes = tuple(normalize_axes(() if axes is None else to_vector(axes), x.rank))
        if not reduced_axes and not noop_with_empty_axes:
            reduced_axes = tuple(range(x.rank))
        is_empty = not all(x.shape[axis] for axis in reduced_axes)
        leave_open(
            is_empty and version < 18 and name not in ("Sum", "Prod", "L1", "L2", "SumSquare"),
            "Before opset 18, ONNX specifies an empty reduction only for sums and products.",
        )
        if name in ("Max", "Min"):
            leave_nan_open(x)
        if name in ("L2", "LogSum", "LogSumExp") and not (x.format.is_float or is_bounding()):
            y = _reduce_integers_as_floats(name, x, reduced_axes)
        else:
            y = _REDUCERS[name](x, reduced_axes)
        return y if keepdims else y.with_data(np.squeeze(y.data, reduced_axes))

    return reduce_axes


OPERATORS.update({f"Reduce{name}": _make_reduce_operator(name) for name in _REDUCERS})


def _find_top_indices(x: Tensor, axis: int, count: int, is_largest: bool) -> Any:
    """Return the indices of the `count` largest or smallest values along `axis`, in order.

    The lower index wins an exact tie. There is no bound if rounding could change the order.
    """
    data = np.moveaxis(x.data, normalize_axis(axis, x.rank), -1)
    require(count <= data.shape[-1])
    leave_nan_open(x)
    if count == 1 and not is_bounding():
        return (np.argmax if is_largest else np.argmin)(x.data, axis, keepdims=True)
    keys = (-data if x.format.is_float else ~data) if is_largest else data
    order = np.argsort(keys, kind="stable")
    if is_bounding() and not x.is_exact:
        leading_keys = np.take_along_axis(keys, order[..., : count + 1], -1)
        gaps = np.diff(leading_keys)
        require((gaps > 2 * x.tolerance).all())
    return np.moveaxis(order[..., :count], -1, axis).astype(np.int64)


def _make_arg_operator(is_largest: bool) -> Callable[..., Tensor]:
    """Return ArgMax if `is_largest`, and otherwise ArgMin."""

    def find_indices(
        x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            indices = (
                x.shape[axis]
                - 1
                - _find_top_indices(x.with_data(np.flip(x.data, axis)), axis, 1, is_largest)
            )
        else:
            indices = _find_top_indices(x, axis, 1, is_largest)
        return Tensor.from_array(indices if keepdims else indices.squeeze(axis))

    return find_indices


OPERATORS.update(ArgMax=_make_arg_operator(True), ArgMin=_make_arg_operator(False))


@operator("TopK")
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    (count,) = to_vector(k) if isinstance(k, Tensor) else [k]
    require(count > 0 if is_bounding() else count >= 0)
    leave_open(not sorted and count > 1, "ONNX does not specify the order of an unsorted TopK.")
    indices = _find_top_indices(x, axis, count, bool(largest))
    return [x.with_data(np.take_along_axis(x.data, indices, axis)), Tensor.from_array(indices)]


def _get_step_deviation(x: Tensor) -> float:
    """Return the relative error of one step of an accumulation of `x`, in at least float32."""
    return ROUNDING_DEVIATION * min(x.format.simulated_roundoff, FLOAT32_ROUNDOFF)


def _round_accumulated(data: Array, dtype: Any) -> Tensor:
    """Return the inexact `data` of an accumulation, rounded if `dtype` is narrower than that."""
    return Tensor(data, np.dtype(np.float32) if dtype.itemsize < 4 else dtype, 0, False).as_type(
        dtype
    )


def _simulate_running_sum(simulation: Simulation, rows: Tensor) -> Tensor:
    """Return the cumulative sum of `rows`, in which each rounding error stays in all later sums."""
    if simulation.is_rounding and rows.dtype.itemsize <= 4:
        simulation.has_rounded = True
        return _round_accumulated(rows.data.cumsum(0, np.float32).astype(float), rows.dtype)
    sums = rows.data.cumsum(0)
    errors = np.nan_to_num(simulation.add_error(sums, _get_step_deviation(rows)) - sums)
    return _round_accumulated(sums + errors.cumsum(0), rows.dtype)


def _simulate_running_product(simulation: Simulation, rows: Tensor) -> Tensor:
    """Return the cumulative product of `rows`."""
    if not rows.format.is_float:
        return sum_products(lambda data: data.cumprod(0, data.dtype), rows.shape[0], rows)
    y = simulate_rounding(simulation, rows.data.cumprod(0), rows.dtype, rows.is_exact)
    if y.is_exact:
        return y
    factors = simulation.add_error(rows.data, _get_step_deviation(rows))
    return _round_accumulated(factors.cumprod(0), rows.dtype)


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, axis: int = 0) -> Tensor:
    if not (simulation := get_simulation()):
        raise UndefinedError
    data = np.logaddexp.accumulate(x.data, normalize_axis(axis, x.rank))
    # Each step rounds an exponential, a logarithm and the running result.
    walk = simulation.add_error(np.zeros(x.shape), 0, _get_step_deviation(x)).cumsum(axis)
    scale = np.nan_to_num(np.hypot(data, 2), posinf=0)
    return _round_accumulated(data + walk * scale, x.dtype)


def _make_cumulative_operator(is_sum: bool) -> Callable[..., Tensor]:
    """Return CumSum if `is_sum`, and otherwise CumProd."""

    def accumulate_axis(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis_index = normalize_axis(to_scalar(axis), x.rank)
        rows = x.with_data(np.moveaxis(x.data, axis_index, 0)[:: -1 if reverse else 1])
        if exclusive and not is_bounding():  # The last row is unused, so it cannot overflow.
            rows = rows.with_data(np.concatenate([rows.data[:-1], np.zeros_like(rows.data[:1])]))
        count = rows.shape[0]
        if is_sum:
            y = sum_products(lambda data: data.cumsum(0, data.dtype), count, rows)
            if (simulation := get_simulation()) and x.format.is_float and not y.is_exact:
                y = _simulate_running_sum(simulation, rows)
        elif simulation := get_simulation():
            y = _simulate_running_product(simulation, rows)
        else:
            y = concatenate(
                [rows[:0], *(_reduce_product(rows[: n + 1], (0,)) for n in range(count))], 0
            )
        if exclusive:
            y = y.with_data(np.concatenate([np.full_like(y.data[:1], not is_sum), y.data[:-1]]))
        return y.with_data(np.moveaxis(y.data[:: -1 if reverse else 1], 0, axis_index))

    return accumulate_axis


OPERATORS.update(CumSum=_make_cumulative_operator(True), CumProd=_make_cumulative_operator(False))


def compute_softmax(x: Tensor, axis: int) -> Tensor:
    exponentials = _compute_shifted_exp(x, (axis,))[2]
    return exponentials / exponentials.sum((axis,))


def compute_log_softmax(x: Tensor, axis: int) -> Tensor:
    require(not is_bounding() or x.max_abs < math.inf)
    _, differences, exponentials = _compute_shifted_exp(x, (axis,))
    return differences - _compute_log_total(exponentials, (axis,))


def _compute_hardmax(x: Tensor, axis: int) -> Tensor:
    return Tensor.from_array(
        np.indices(x.shape, sparse=True)[axis] == _find_top_indices(x, axis, 1, True), x.dtype
    )


def _make_softmax_operator(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """Return an operator that applies `function` along an axis as each Softmax version does."""

    def apply_function(x: Tensor, version: int, axis: int | None = None) -> Tensor:
        axis_index = normalize_axis((-1 if version >= 13 else 1) if axis is None else axis, x.rank)
        if not x.data.size:
            return x
        if version >= 13:
            return function(x, axis_index)
        # Before opset 13, these work on the input as a matrix that is split at the axis.
        return function(x.reshape(math.prod(x.shape[:axis_index]), -1), 1).reshape(*x.shape)

    return apply_function


OPERATORS.update(
    Softmax=_make_softmax_operator(compute_softmax),
    LogSoftmax=_make_softmax_operator(compute_log_softmax),
    Hardmax=_make_softmax_operator(_compute_hardmax),
)
