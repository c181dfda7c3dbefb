"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable

import numpy as np

from .casts import round_to_integers
from .conditions import is_bounding, leave_open, require
from .registry import NAN_OPERATORS, OPERATORS, operator
from .simulation import Array, get_simulation
from .tensor import (
    Function,
    Tensor,
    make_integer_tensor,
    make_rounded_tensor,
    simulate_rounding,
    sum_products,
)

_MAX_EXPONENT = 64  # An integer other than 0 and ±1 overflows at this power.


def is_exact_run() -> bool:
    """Return whether the exact run of a simulation is active."""
    simulation = get_simulation()
    return simulation is not None and simulation.sample_index is None


def leave_nan_open(*operands: Tensor) -> None:
    """State that the result is open if one of `operands`, which are put in order, has a NaN."""
    leave_open(
        is_exact_run() and any(x.format.is_float and np.isnan(x.data).any() for x in operands),
        "ONNX does not say what a NaN gives in a minimum, a maximum, a threshold or a sort.",
    )


def _make_step_operator(function: Function) -> Callable[[Tensor], Tensor]:
    """Return an operator for the piecewise constant `function`."""
    return lambda x: Tensor(x.apply_discontinuous(function), x.dtype)


def _make_bitwise_operator(function: Function) -> Callable[..., Tensor]:
    return lambda *operands: Tensor(function(*(x.data for x in operands)), operands[0].dtype)


def _make_comparison_operator(function: Function) -> Callable[[Tensor, Tensor], Tensor]:
    """Return an operator for `function`, which has no bound if rounding could change its result."""

    def compare_operands(a: Tensor, b: Tensor) -> Tensor:
        if is_bounding() and not (a.is_exact and b.is_exact):
            (a - b).apply_discontinuous(np.sign)
        return Tensor.from_array(function(a.data, b.data))

    return compare_operands


def _make_extremum_operator(function: Function) -> Callable[..., Tensor]:
    """Return a variadic operator that reduces its inputs with np.maximum or np.minimum."""

    def select_extremum(*inputs: Tensor) -> Tensor:
        leave_nan_open(*inputs)
        return inputs[0].with_data(functools.reduce(function, (x.data for x in inputs)), *inputs)

    return select_extremum


_COMPARISONS: dict[str, Function] = {
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}
OPERATORS.update(
    {name: _make_comparison_operator(function) for name, function in _COMPARISONS.items()}
)
NAN_OPERATORS.update(_COMPARISONS)
OPERATORS.update(
    Floor=_make_step_operator(np.floor),
    Ceil=_make_step_operator(np.ceil),
    Round=_make_step_operator(np.rint),
    Max=_make_extremum_operator(np.maximum),
    Min=_make_extremum_operator(np.minimum),
    Add=Tensor.__add__,
    Sub=Tensor.__sub__,
    Mul=Tensor.__mul__,
    Neg=Tensor.__neg__,
    Sum=lambda first, *others: sum(others, first),
    Mean=lambda *terms: (OPERATORS["Sum"](*terms) / len(terms)).as_inexact(),
)
for _names, _function in {
    ("Not", "BitwiseNot"): np.invert,
    ("And", "BitwiseAnd"): np.bitwise_and,
    ("Or", "BitwiseOr"): np.bitwise_or,
    ("Xor", "BitwiseXor"): np.bitwise_xor,
}.items():
    operator(*_names)(_make_bitwise_operator(_function))


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    leave_nan_open(x)
    return Tensor(x.apply_discontinuous(np.sign), x.dtype)


@operator("Abs")
def compute_abs(x: Tensor) -> Tensor:
    if is_bounding():
        return (-x).with_data(np.abs(x.data))
    if x.dtype.kind == "i":  # The minimum integer overflows.
        return x * Tensor(np.sign(x.data), x.dtype)
    return x.with_data(np.abs(x.data))


def _get_integer_divisor(b: Tensor) -> Array:
    """Return the data of `b` with 1 for each 0, for which the result is open."""
    leave_open(not b.data.all(), "ONNX does not say what an integer division by zero gives.")
    return np.where(b.data == 0, 1, b.data)


@operator("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    if a.format.is_float:
        return a / b
    divisor = _get_integer_divisor(b)
    quotient = (a.data - np.fmod(a.data, divisor)) // divisor
    if np.any(overflows := (a.data == a.format.low) & (divisor == -1)):
        return make_integer_tensor(np.where(overflows, -a.data.astype(object), quotient), a.dtype)
    return Tensor(quotient, a.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, fmod: int = 0, version: int = 13) -> Tensor:
    function = np.fmod if fmod else np.mod
    simulation = get_simulation()
    if not a.format.is_float:
        if not simulation:
            div(a, b)  # The minimum integer divided by -1 overflows.
        return Tensor(function(a.data, _get_integer_divisor(b)), a.dtype)
    if not simulation:
        require(fmod and b.data.all() and b.max_abs < math.inf and a.granularity and b.granularity)
        require(a.max_abs < 256 * min(a.granularity, b.granularity))
        return make_rounded_tensor(np.fmod(a.data, b.data), a.dtype, 0)
    remainder = a.with_data(function(a.data, b.data), b)
    if fmod and version < 28:
        return remainder  # ONNX requires C's fmod, which is exact.
    # ONNX's formula subtracts a multiple of `b`, which is rounded.
    multiple = np.nan_to_num(a.data - remainder.data, posinf=0, neginf=0)
    rounded = simulate_rounding(simulation, multiple, a.dtype, remainder.is_exact)
    return remainder + rounded.with_data(multiple - rounded.data)


@operator("Pow")
def power(a: Tensor, b: Tensor) -> Tensor:
    if is_bounding():
        require(b.is_exact and b.max_abs <= _MAX_EXPONENT and a.max_abs < math.inf)
    if a.format.is_float:
        base = a.with_data(np.broadcast_arrays(a.data, b.data)[0])
        return base.apply_smooth(lambda x: x ** b.data.astype(float), 0)
    is_natural = (b.data >= 0) & (b.data % 1 == 0)
    if not is_bounding():
        return _simulate_integer_power(a, b, is_natural)
    require(is_natural.all())
    result = make_integer_tensor(
        a.data.astype(object) ** b.data.astype(int).astype(object), a.dtype
    )
    require(not b.format.is_float or result.max_abs <= 2048)
    return result


def _simulate_integer_power(a: Tensor, b: Tensor, is_natural: Array) -> Tensor:
    """Return the integers `a` to the power `b`. `is_natural` is where `b` is an integer >= 0."""
    exponents = np.where(is_natural, b.data, 0)
    # A larger exponent matters only through its parity, unless the result overflows anyway.
    exponents = np.where(exponents > _MAX_EXPONENT, _MAX_EXPONENT + exponents % 2, exponents)
    powers = sum_products(np.power, 1, a, Tensor.from_array(exponents, a.dtype))
    others = np.where(is_natural, 0, a.data.astype(float) ** b.data.astype(float))
    reason = "ONNX does not say how Pow rounds a fraction for an integer base."
    rounded = round_to_integers(others, a.dtype, reason)
    return powers.with_data(np.where(is_natural, powers.data, rounded.data))


@operator("BitShift")
def bit_shift(x: Tensor, y: Tensor, direction: str, version: int = 28) -> Tensor:
    require(direction in ("LEFT", "RIGHT"))
    is_in_range = np.all((y.data >= 0) & (y.data < 8 * x.dtype.itemsize))
    require(not is_bounding() or (is_in_range and (x.data >= 0).all()))
    leave_open(
        version < 28 and not is_in_range,
        "Before opset 28, ONNX does not say what a shift by the type's width or more gives.",
    )
    return Tensor(
        (np.left_shift if direction == "LEFT" else np.right_shift)(x.data, y.data), x.dtype
    )


@operator("IsNaN", accepts_nan=True)
def is_nan(x: Tensor) -> Tensor:
    return Tensor.from_array(np.isnan(x.data))


@operator("IsInf", accepts_nan=True)
def is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return Tensor.from_array(
        np.isinf(x.data) & (np.where(x.data < 0, detect_negative, detect_positive) > 0)
    )


@operator("Where", accepts_nan=True)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return a.with_data(np.where(condition.data, a.data, b.data), b)
