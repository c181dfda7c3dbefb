"""The QLinear operators, each of which dequantizes, applies a float operator and quantizes."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..conditions import require
from ..registry import operator
from ..simulation import get_simulation
from ..tensor import Tensor, concatenate
from .standard import call_standard, squeeze_scalar

_POOL_ATTRIBUTES = {"auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"}


@operator("com.microsoft.DequantizeLinear")
def dequantize_linear(x: Tensor, scale: Tensor, zero: Any = None, /, *, axis: int = 1) -> Any:
    parameters = squeeze_scalar(scale), squeeze_scalar(zero)
    return call_standard("DequantizeLinear", x, *parameters, axis=axis)


@operator("com.microsoft.QuantizeLinear")
def quantize_linear(x: Tensor, scale: Tensor, zero: Any = None, /, *, axis: int = 1) -> Any:
    parameters = squeeze_scalar(scale), squeeze_scalar(zero)
    return call_standard("QuantizeLinear", x, *parameters, axis=axis)


def quantize_result(y: Tensor, scale: Tensor, zero: Tensor | None, dtype: Any) -> Any:
    """Return the float result `y` of a fused kernel, quantized to `dtype`.

    It counts as inexact, since a kernel may add the zero point first and so round a tie either way.
    """
    require(scale.data.size == 1)
    return quantize_linear(y.as_inexact(), scale, zero or Tensor.from_array(0, dtype))


def _register_binary_operator(op: str) -> None:
    """Register QLinear`op`, for the standard operator `op` of two inputs."""

    @operator(f"com.microsoft.QLinear{op}")
    def apply_binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        /,
    ) -> Any:
        operands = dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero)
        return quantize_result(call_standard(op, *operands), scale, zero, a.dtype)


def _register_unary_operator(op: str, attribute_names: set[str]) -> Callable[..., Any]:
    """Return a decorator that registers QLinear`op`, given its float function of one tensor."""

    def register_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @operator(f"com.microsoft.QLinear{op}")
        def apply_unary(
            x: Tensor,
            x_scale: Tensor,
            x_zero: Tensor | None,
            scale: Tensor,
            zero: Tensor | None = None,
            /,
            **attributes: Any,
        ) -> Any:
            require(attributes.keys() <= attribute_names)
            y = function(dequantize_linear(x, x_scale, x_zero), **attributes)
            return quantize_result(y, scale, zero, x.dtype)

        return function

    return register_function


_register_binary_operator("Add")
_register_binary_operator("Mul")


@_register_unary_operator("Sigmoid", set())
def _compute_sigmoid(x: Tensor) -> Any:
    return call_standard("Sigmoid", x)


@_register_unary_operator("LeakyRelu", {"alpha"})
def _compute_leaky_relu(x: Tensor, alpha: float = 0.01) -> Any:
    return call_standard("LeakyRelu", x, alpha=alpha)


@_register_unary_operator("Softmax", {"axis", "opset"})
def _compute_softmax(x: Tensor, opset: int = 0, axis: int = -1) -> Any:
    require(opset)
    y, simulation = call_standard("Softmax", x, version=opset, axis=axis), get_simulation()
    return y.with_data(simulation.add_table_gain(y.data)) if simulation else y


@_register_unary_operator("ReduceMean", {"axes", "keepdims"})
def _compute_mean(x: Tensor, **attributes: Any) -> Any:
    return call_standard("ReduceMean", x, **attributes)


def _apply_pool(op: str, x: Tensor, channels_last: int, **attributes: Any) -> Any:
    """Return the standard pooling operator `op` of `x`, whose channels may be its last axis."""
    if not channels_last:
        return call_standard(op, x, **attributes)
    y = call_standard(op, x.with_data(np.moveaxis(x.data, -1, 1)), **attributes)
    return y.with_data(np.moveaxis(y.data, 1, -1))


@_register_unary_operator("AveragePool", {"channels_last", *_POOL_ATTRIBUTES})
def _compute_average_pool(x: Tensor, channels_last: int = 0, **attributes: Any) -> Any:
    require("kernel_shape" in attributes)
    return _apply_pool("AveragePool", x, channels_last, **attributes)


@_register_unary_operator("GlobalAveragePool", {"channels_last"})
def _compute_global_average_pool(x: Tensor, channels_last: int = 0) -> Any:
    return _apply_pool("GlobalAveragePool", x, channels_last)


def _requantize_input(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor
) -> Any:
    """Return `x` with `scale` and `zero` as its parameters, which is `x` if they are unchanged."""
    require(all((x, x_scale, x_zero, scale, zero)))
    if (x_scale.data.item(), x_zero.data.item()) == (scale.data.item(), zero.data.item()):
        return x
    return quantize_result(dequantize_linear(x, x_scale, x_zero), scale, zero, x.dtype)


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Tensor, zero: Tensor, /, *inputs: Tensor, axis: int) -> Tensor:
    parts = [
        _requantize_input(x, x_scale, x_zero, scale, zero)
        for x, x_scale, x_zero in itertools.batched(inputs, 3, strict=True)
    ]
    return concatenate(parts, axis)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    /,
) -> Any:
    return call_standard(
        "Where",
        condition,
        _requantize_input(a, a_scale, a_zero, scale, zero),
        _requantize_input(b, b_scale, b_zero, scale, zero),
    )
