"""Matrix products of 8-bit operands with a scale, and an LSTM with 8-bit weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..conditions import is_bounding, require
from ..registry import operator
from ..simulation import Array, compute_once, get_simulation
from ..tensor import Tensor, check_broadcast, concatenate, make_rounded_tensor
from .qlinear import quantize_result
from .standard import call_standard, squeeze_scalar


def _center_levels(x: Tensor, zero: Tensor | None, is_transposed: int = 0) -> Array:
    """Return the integers `x`, optionally transposed, minus `zero` in float64."""
    require(not x.format.is_float and (x.is_exact or not is_bounding()))
    levels = x.data.T if is_transposed else x.data
    return np.subtract(levels, squeeze_scalar(zero).data if zero else 0, dtype=float)


def _multiply_levels(a: Array, b: Array, dtype: Any) -> Tensor:
    """Return the product of the integer matrices `a` and `b`, as the float `dtype`.

    It counts as inexact, since a runtime may dequantize both and multiply them as floats.
    """
    if is_bounding():
        return make_rounded_tensor(a, dtype, 0) @ make_rounded_tensor(b, dtype, 0)
    return Tensor(a, dtype, 0, False) @ Tensor(b, dtype)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    /,
) -> Tensor:
    require(not a_zero or a_zero.data.size == 1)
    weights = compute_once(_center_levels, b, b_zero)
    y = _multiply_levels(_center_levels(a, a_zero), weights, a_scale.dtype)
    y = y * squeeze_scalar(a_scale) * squeeze_scalar(b_scale)
    return y + check_broadcast(bias, y.shape) if bias else y


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    /,
) -> Tensor:
    if a.data.any():
        levels, a_scale, a_zero = call_standard("DynamicQuantizeLinear", a)
    else:  # Any scale gives the same product.
        levels, a_scale, a_zero = Tensor.from_array(a.data, np.uint8), a.coerce_operand(1), None
    return matmul_integer_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    /,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    require(a.rank == b.rank == 2 and a_scale.data.size == 1 and bool(scale) == bool(zero))
    weights = compute_once(_center_levels, b, b_zero, transB)
    y = _multiply_levels(_center_levels(a, a_zero, transA), weights, a_scale.dtype)
    if c:
        y = y + check_broadcast(c.as_type(y.dtype), y.shape)
    y = y * (squeeze_scalar(a_scale) * squeeze_scalar(b_scale) * alpha)
    return quantize_result(y, scale, zero, zero.dtype) if scale and zero else y


def _dequantize_gate_weights(weights: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Return the `weights` of a DynamicQuantizeLSTM as floats, in the layout of a standard LSTM."""
    scale, zero = (x.reshape(weights.shape[0], 1, -1) for x in (scale, zero))
    return Tensor((_center_levels(weights, zero) * scale.data).mT, scale.dtype, 0, False)


def _allow_dynamic_quantization(x: Tensor) -> Tensor:
    """Return `x`, which a runtime may quantize to 8 bits over the range of all or some of it."""
    simulation = get_simulation()
    assert simulation
    step = (x.data.max(initial=0) - x.data.min(initial=0)) / 255
    return Tensor(simulation.add_quantization_error(x.data, step), x.dtype, 0, False)


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    /,
    *,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> list[Tensor]:
    """Run a standard LSTM one step at a time, so that its hidden state can be quantized.

    The specification does not say which parts of `x` and of that state share a scale.
    """
    w = compute_once(_dequantize_gate_weights, w, w_scale, w_zero)
    r = compute_once(_dequantize_gate_weights, r, r_scale, r_zero)
    x, (step_count, batch_size, _) = _allow_dynamic_quantization(x), x.shape
    require(w.shape[0] == 1 + (direction == "bidirectional"))
    ends = lengths.data if lengths else np.full(batch_size, step_count)
    zeros = Tensor(np.zeros((1, batch_size, hidden_size)), x.dtype)
    attributes: dict[str, Any] = {"hidden_size": hidden_size, "input_forget": input_forget}
    if clip is not None:
        attributes["clip"] = clip
    results = []
    for index in range(w.shape[0]):
        part = slice(index, index + 1)
        if activations:
            attributes["activations"] = list(activations[3 * index : 3 * index + 3])
        h, c = (state[part] if state else zeros for state in (initial_h, initial_c))
        hidden_states = [zeros] * step_count
        for step in range(step_count)[:: -1 if index or direction == "reverse" else 1]:
            layer_inputs = x[step : step + 1], w[part], r[part], bias and bias[part], None
            state_inputs = _allow_dynamic_quantization(h), c, peepholes and peepholes[part]
            _, next_h, next_c = call_standard("LSTM", *layer_inputs, *state_inputs, **attributes)
            is_active = (step < ends)[:, None]
            h, c, hidden_states[step] = (
                new.with_data(np.where(is_active, new.data, old.data))
                for new, old in ((next_h, h), (next_c, c), (next_h, zeros))
            )
        results.append((concatenate(hidden_states, 0, np.stack), h, c))
    return [concatenate(parts, -3) for parts in zip(*results, strict=True)]
