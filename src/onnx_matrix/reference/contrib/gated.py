"""Gates, and the operators that mix or normalize the residual streams of a language model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..conditions import require
from ..registry import operator
from ..tensor import Tensor, check_broadcast
from .normalization import simplified_layer_normalization
from .standard import call_standard

_FLOAT32 = np.dtype(np.float32)


def _apply_silu(x: Tensor) -> Any:
    return x * call_standard("Sigmoid", x)


_GATE_ACTIVATIONS: dict[str, Callable[[Tensor], Any]] = {
    "silu": _apply_silu,
    "swish": _apply_silu,
    "sigmoid": lambda x: call_standard("Sigmoid", x),
}


@operator("com.microsoft.ScaledSiLU")
def scaled_silu(x: Tensor, scale: Tensor | None = None, /, *, alpha: float = 1) -> Any:
    factor = scale.reshape().as_type(_FLOAT32) if scale else alpha
    return _apply_silu((x.as_type(_FLOAT32) * factor).as_type(x.dtype))


@operator("com.microsoft.GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, /) -> Tensor:
    """The input gate_weight is not implemented."""
    require(x.shape == y.shape and gate.shape == (*x.shape[:-1], 1))
    return x + y * gate


@operator("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None, /
) -> list[Tensor]:
    require(bias.shape == scale.shape == a.shape[-1:] and (not b or b.shape == a.shape))
    decay = scale * call_standard("Softplus", a.as_type(_FLOAT32) + bias)
    return [decay.as_type(a.dtype), *([call_standard("Sigmoid", b)] if b else [])]


@operator("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, /, *, activation: str = "silu", epsilon: float = 1e-5
) -> Any:
    require(gate.shape == x.shape and x.shape[-1] % scale.shape[0] == 0)
    groups = x.reshape(-1, scale.shape[0])
    y = simplified_layer_normalization(groups, scale.as_type(_FLOAT32), epsilon=epsilon)[0]
    gates = _GATE_ACTIVATIONS[activation](gate.as_type(_FLOAT32))
    return (y.reshape(*x.shape) * gates).as_type(x.dtype)


def _group_streams(x: Tensor, branch_count: int) -> Tensor:
    """Return `x` in float32 as [..., branches, hidden]. A `branch_count` of 0 keeps its shape."""
    require(x.rank >= 2 or branch_count)
    return (x.reshape(*x.shape[:-1], branch_count, -1) if branch_count else x).as_type(_FLOAT32)


def _expand_gates(gates: Tensor, streams: Tensor) -> Tensor:
    """Return `gates`, one for each branch or each feature, in float32 to broadcast to `streams`."""
    gates = gates[..., np.newaxis] if gates.shape == streams.shape[:-1] else gates
    require(gates.shape[:-1] == streams.shape[:-1])
    return check_broadcast(gates, streams.shape).as_type(_FLOAT32)


@operator("com.microsoft.BranchwiseRMSNorm")
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, /, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Tensor:
    streams = _group_streams(x, num_branches)
    weights = streams.coerce_operand(1)
    if scale:
        branch_count, width = streams.shape[-2:]
        require(scale.shape in ((width,), (branch_count, width), (branch_count * width,)))
        weights = scale.reshape(-1, width).as_type(_FLOAT32)
    y = simplified_layer_normalization(streams, weights, epsilon=epsilon)[0]
    return y.reshape(*x.shape).as_type(x.dtype)


@operator("com.microsoft.HyperConnectionPreMix")
def hyper_connection_pre_mix(
    x: Tensor, gates: Tensor, /, *, num_branches: int = 0, reduction_scale: float = 1
) -> Tensor:
    streams = _group_streams(x, num_branches)
    gates = gates.reshape(*streams.shape) if gates.shape == x.shape else gates
    y = (streams * _expand_gates(gates, streams)).sum((streams.rank - 2,), keepdims=False)
    return (y * reduction_scale).as_type(x.dtype)


@operator("com.microsoft.HyperConnectionPostMix")
def hyper_connection_post_mix(
    x: Tensor, block: Tensor, gates: Tensor, mix: Tensor | None = None, /, *, num_branches: int = 0
) -> Tensor:
    streams = _group_streams(x, num_branches)
    *batch_dims, branch_count, width = streams.shape
    require(block.shape == (*batch_dims, width))
    injected = _expand_gates(gates, streams) * block.as_type(_FLOAT32)[..., np.newaxis, :]
    if mix:
        require(mix.shape == (*batch_dims, branch_count, branch_count))
        streams = mix.with_data(mix.data.mT).as_type(_FLOAT32) @ streams
    return (streams + injected).reshape(*x.shape).as_type(x.dtype)
