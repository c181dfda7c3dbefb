"""Smooth functions of one tensor, and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .casts import convert_type, round_to_integers
from .conditions import is_bounding, leave_open, require
from .elementwise import compute_abs, leave_nan_open
from .error_function import compute_erf, compute_erfc
from .registry import OPERATORS, operator
from .simulation import FLOAT32_ROUNDOFF, Array, get_simulation
from .tensor import Function, Tensor, check_broadcast

_MAX_ANGLE = 100  # Beyond this, the range reduction of correct runtimes exceeds the bound.
_MAX_SOFTPLUS_INPUT = 10  # Its exponential is finite in every type.
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _get_erf_magnitude() -> float:
    """Return the `min_magnitude` of erf, which the error bound has a margin for already.

    A common approximation raises a polynomial to the 16th power, and with it its rounding errors.
    """
    return 1 if is_bounding() else 2


def _compute_celu(x: Array, alpha: float = 1) -> Array:
    negative_part = alpha * np.expm1(x / alpha)
    return np.maximum(0, x) + np.minimum(0, negative_part)


def _compute_hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    positive_part = np.maximum(0, alpha * x + beta)
    return np.minimum(1, positive_part)


def _compute_sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _compute_gelu(x: Array, approximate: str = "none") -> Array:
    # 1 + tanh and 1 + erf would cancel for a negative x.
    if approximate == "tanh":
        return x * _compute_sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    require(approximate == "none")
    return x / 2 * compute_erfc(x / -math.sqrt(2))


def _compute_selu(x: Array, alpha: float = 1.6732632, gamma: float = 1.050701) -> Array:
    return gamma * np.where(x > 0, x, alpha * np.expm1(x))


def _limit_angle(function: Function) -> Function:
    """Return the trigonometric `function`, changed to have no bound beyond `_MAX_ANGLE`."""
    return lambda x: (
        np.where(np.abs(x) <= _MAX_ANGLE, function(x), np.nan) if is_bounding() else function(x)
    )


def _make_smooth_operator(
    function: Function, min_magnitude: float = 1, clamps: bool = False
) -> Callable[..., Tensor]:
    """Return an operator that applies `function` through `Tensor.apply_smooth`.

    `clamps` is true if its definition takes a minimum or a maximum.
    """

    def apply_function(x: Tensor, **attributes: Any) -> Tensor:
        require("consumed_inputs" not in attributes)  # An attribute of opset 1.
        if clamps:
            leave_nan_open(x)
        gain = math.prod(
            max(1, abs(item)) for item in attributes.values() if isinstance(item, float)
        )
        return x.apply_smooth(
            functools.partial(function, **attributes) if attributes else function,
            min_magnitude * gain,
        )

    return apply_function


_SMOOTH_FUNCTIONS: dict[str, Function] = {
    "Sin": _limit_angle(np.sin),
    "Cos": _limit_angle(np.cos),
    "Tan": _limit_angle(np.tan),
    "Log": np.log,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sigmoid": _compute_sigmoid,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Selu": _compute_selu,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Swish": lambda x, alpha=1: x * _compute_sigmoid(alpha * x),
    "Elu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x), x),
}
OPERATORS.update(
    {name: _make_smooth_operator(function) for name, function in _SMOOTH_FUNCTIONS.items()}
)
OPERATORS.update(
    Exp=_make_smooth_operator(np.exp, 1e-30),
    Sqrt=_make_smooth_operator(np.sqrt, 0),
    Reciprocal=lambda x: x.coerce_operand(1) / x,
    Celu=_make_smooth_operator(_compute_celu, clamps=True),
    HardSigmoid=_make_smooth_operator(_compute_hard_sigmoid, clamps=True),
)


def _allow_float32_constants(y: Tensor) -> Tensor:
    """Return `y` with the error of a function body whose constants are float32 for any type."""
    if (simulation := get_simulation()) and y.dtype == np.float64:
        return y.with_data(simulation.add_error(y.data, 0, FLOAT32_ROUNDOFF / 2))
    return y


@operator("Gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    y = x.apply_smooth(lambda data: _compute_gelu(data, approximate), _get_erf_magnitude())
    return _allow_float32_constants(y) if approximate == "tanh" else y


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return _allow_float32_constants(
        x.apply_smooth(lambda data: data * np.clip(data / 6 + 0.5, 0, 1))
    )


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    if x.format.is_float or is_bounding():
        return x.apply_smooth(compute_erf, _get_erf_magnitude())
    leave_open(x.data.any(), "ONNX does not say how Erf of an integer is rounded.")
    return Tensor.from_array(compute_erf(x.data.astype(float)).astype(np.float32), x.dtype)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    if is_bounding():
        return x.apply_smooth(
            lambda data: np.log1p(np.exp(np.where(data < _MAX_SOFTPLUS_INPUT, data, np.nan)))
        )
    y = x.apply_smooth(lambda data: np.logaddexp(0, data))
    overflows = (x.data > math.log(x.format.high)) & (x.data < math.inf)
    reason = "ONNX defines Softplus as ln(exp(x) + 1), in which exp overflows."
    if leave_open(overflows.any(), reason, 2):
        return y.with_data(np.where(overflows, np.inf, y.data))
    return y


@operator("SwiGLU")
def swiglu(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    require(a.shape == b.shape)
    gate: Tensor = OPERATORS["Swish"](a, alpha=alpha)
    return gate * b


@operator("GeGLU")
def geglu(a: Tensor, b: Tensor, approximate: str = "none") -> Tensor:
    require(not is_bounding() and a.shape == b.shape and a.dtype == b.dtype)
    dtype = np.dtype(np.float32) if a.dtype.itemsize < 4 else a.dtype
    gate = gelu(convert_type(a, dtype), approximate)
    return (gate * convert_type(b, dtype)).as_type(a.dtype)


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    leave_nan_open(x)
    return x.with_data(np.maximum(x.data, 0))


@operator("Clip")
def clip(
    x: Tensor, low: Any = None, high: Any = None, version: int = 13, **attributes: float
) -> Tensor:
    require(not is_bounding() or x.max_abs < math.inf)
    # An omitted bound is the dtype's limit, or that of float32 where the bounds are attributes.
    limit = min(x.format.high, _FLOAT32_MAX) if version == 6 else x.format.high
    data, bounds = x.data, []
    for bound, function, default in (
        (attributes.get("min", low), np.maximum, -limit),
        (attributes.get("max", high), np.minimum, limit),
    ):
        if bound is not None:
            operand = x.coerce_operand(bound)
            require(operand.rank == 0 or not is_bounding())
            bounds.append(operand.reshape())
            data = function(data, bounds[-1].data)
        elif x.format.is_float and not is_bounding():
            exceeds = np.any(data > default if default > 0 else data < default)
            reason = "ONNX does not say whether an omitted bound of Clip limits an infinity."
            if exceeds and not leave_open(True, reason, 2):
                data = function(data, default)
    leave_nan_open(x, *bounds)
    leave_open(
        version < 13 and len(bounds) == 2 and bounds[0].data > bounds[1].data,
        "Before opset 13, ONNX does not say what Clip gives if min exceeds max.",
    )
    return x.with_data(data, *bounds)


@operator("PRelu", "LeakyRelu")
def leaky_relu(x: Tensor, alpha: Any = 0.01) -> Tensor:
    slope = x.coerce_operand(alpha)
    if is_bounding():
        check_broadcast(slope, x.shape)  # Exporters also write a slope of a higher rank.
    negative_part = x.with_data(np.minimum(x.data, 0)) * slope
    return x.with_data(np.where(x.data < 0, negative_part.data, x.data), negative_part)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1) -> Tensor:
    leave_nan_open(x)
    return x.with_data(np.where(OPERATORS["Greater"](x, x.coerce_operand(alpha)).data, x.data, 0))


@operator("Shrink")
def shrink(x: Tensor, bias: float = 0, lambd: float = 0.5) -> Tensor:
    if is_bounding():
        require(lambd >= 0)
        is_kept = OPERATORS["Greater"](compute_abs(x), x.coerce_operand(lambd)).data
        thresholded = x.with_data(np.where(is_kept, x.data, 0))
        return thresholded - Tensor(np.sign(thresholded.data), x.dtype) * bias
    leave_nan_open(x)
    threshold = x.coerce_operand(lambd).data if x.format.is_float else lambd
    signs = np.where(x.data < -threshold, -1.0, x.data > threshold)
    kept = x.with_data(np.where(signs != 0, x.data, 0))
    if x.format.is_float:
        return kept - Tensor(signs, x.dtype) * bias
    if not bias:
        return kept
    reason = "ONNX does not say how Shrink rounds an integer with a fractional bias."
    return round_to_integers(kept.data - signs * bias, x.dtype, reason)
