"""Activations, and matrix products and convolutions that are fused with a neighbouring node."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..conditions import is_bounding, require
from ..registry import operator
from ..tensor import Tensor, check_broadcast
from .standard import call_standard

# The activations that may be fused, with their attributes in the order of `activation_params`.
_ACTIVATION_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
_CONV_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}


@operator("com.microsoft.Gelu")
def gelu(x: Tensor, /) -> Any:
    return call_standard("Gelu", x)


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor, /) -> Any:
    return call_standard("Gelu", x + bias.reshape(x.shape[-1]))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None, /) -> Any:
    return call_standard("Gelu", x + bias.reshape(x.shape[-1]) if bias else x, approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, /, *, alpha: float = 1.702) -> Any:
    return x * call_standard("Sigmoid", x * alpha)


def _transpose_operand(x: Tensor, transposes_matrix: int, transposes_batch: int) -> Tensor:
    """Return an operand of FusedMatMul, after the transpositions that its attributes request."""
    require(not transposes_batch or x.rank >= 3)
    data = np.moveaxis(x.data, 0, -2) if transposes_batch else x.data
    return x.with_data(data.mT if transposes_matrix and x.rank > 1 else data)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    /,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    require(not (transBatchA or transBatchB) or a.rank == b.rank)
    y = _transpose_operand(a, transA, transBatchA) @ _transpose_operand(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


def _apply_activation(y: Tensor, activation: str, attributes: dict[str, float]) -> Any:
    """Return the standard operator `activation` of `y`, or `y` itself if that is ""."""
    if not activation:
        return y
    require(attributes.keys() <= set(_ACTIVATION_ATTRIBUTES[activation]))
    return call_standard(activation, y, **attributes)


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Any:
    y = call_standard("Gemm", a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    values = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    attributes = {name: value for name, value in values.items() if value is not None}
    return _apply_activation(y, activation, attributes)


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Any:
    require(attributes.keys() <= _CONV_ATTRIBUTES)
    y = call_standard("Conv", x, w, bias, **attributes)
    if residual:
        require(not is_bounding() or residual.shape == y.shape)
        y = y + check_broadcast(residual, y.shape)
    names = _ACTIVATION_ATTRIBUTES.get(activation, ())
    return _apply_activation(y, activation, dict(zip(names, activation_params, strict=False)))
