"""Recurrent layers, and the other layers that carry a state along a sequence."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .registry import OPERATORS, operator
from .tensor import Tensor, concatenate, to_list
from .windows import conv

Activation = Callable[[Tensor], Tensor]

_FLOAT32 = np.dtype(np.float32)
# The parameters that each activation takes.
_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), ("alpha", "beta")),
}
# The activations that are not operators.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda x, alpha=1, beta=0: x * alpha + beta,
    "ScaledTanh": lambda x, alpha=1, beta=1: (x * beta).apply_smooth(np.tanh) * alpha,
}


def _clip_input(x: Tensor, attributes: dict[str, Any]) -> Tensor:
    """Return the input `x` of an activation, limited by the clip in `attributes`."""
    if (limit := attributes.get("clip")) is None:
        return x
    return OPERATORS["Clip"](x, -limit, limit)  # type: ignore[no-any-return]


def _run_rnn_cell(
    gates: Tensor,
    state: Any,
    r: Tensor,
    r_bias: Tensor,
    functions: list[Activation],
    **attributes: Any,
) -> Any:
    """Return the next [H] of an RNN."""
    return [functions[0](_clip_input(gates + state[0] @ r + r_bias, attributes))]


def _run_gru_cell(
    gates: Tensor,
    state: list[Tensor],
    r: Tensor,
    r_bias: Tensor,
    functions: list[Activation],
    **attributes: Any,
) -> Any:
    """Return the next [H] of a GRU."""
    (h,), n = state, r.shape[0]
    update_and_reset = functions[0](
        _clip_input(gates[:, : 2 * n] + h @ r[:, : 2 * n] + r_bias[: 2 * n], attributes)
    )
    z, reset, r, r_bias = (
        update_and_reset[:, :n],
        update_and_reset[:, n:],
        r[:, 2 * n :],
        r_bias[2 * n :],
    )
    recurrent = (
        reset * (h @ r + r_bias)
        if attributes.get("linear_before_reset")
        else (reset * h) @ r + r_bias
    )
    candidate = functions[1](_clip_input(gates[:, 2 * n :] + recurrent, attributes))
    return [(z.coerce_operand(1) - z) * candidate + z * h]


def _run_lstm_cell(
    gates: Tensor,
    state: list[Tensor],
    r: Tensor,
    r_bias: Tensor,
    functions: list[Activation],
    **attributes: Any,
) -> Any:
    """Return the next [H, C] of an LSTM."""
    (h, c), n, peepholes = state, r.shape[0], attributes["peepholes"]
    gates = gates + h @ r + r_bias
    i, o, f, candidate = (gates[:, index * n : (index + 1) * n] for index in range(4))
    if peepholes is not None:
        i, f = i + peepholes[:n] * c, f + peepholes[2 * n :] * c
    i = functions[0](_clip_input(i, attributes))
    is_coupled = attributes.get("input_forget")
    leave_open(is_coupled, "ONNX gives no formula for the input_forget attribute of LSTM.")
    f = i.coerce_operand(1) - i if is_coupled else functions[0](_clip_input(f, attributes))
    c = f * c + i * functions[1](_clip_input(candidate, attributes))
    is_clipped = leave_open(
        "clip" in attributes and c.max_abs > attributes["clip"],
        "ONNX does not say whether LSTM's clip applies to the cell state.",
        2,
    )
    o = functions[0](
        _clip_input(o if peepholes is None else o + peepholes[n : 2 * n] * c, attributes)
    )
    return [o * functions[2](_clip_input(c, attributes) if is_clipped or is_bounding() else c), c]


def _make_activations(names: list[str], attributes: dict[str, Any]) -> list[Activation]:
    """Return a function for each of `names`, with the alphas and betas of `attributes`."""
    # Exporters write the names in any case.
    canonical_names = {name.lower(): name for name in _ACTIVATION_PARAMETERS}
    names = [canonical_names[name.lower()] for name in names]
    parameters: list[dict[str, float]] = [{} for _ in names]
    for key in ("alpha", "beta"):
        values = attributes.get(f"activation_{key}", [])
        users = [index for index, name in enumerate(names) if key in _ACTIVATION_PARAMETERS[name]]
        require(not is_bounding() or not values or len(set(names)) == 1)
        require(not is_bounding() or (len(values) >= len(users) and bool(values) == bool(users)))
        leave_open(
            any(names[index] in _ACTIVATIONS for index in users[len(values) :]),
            f"ONNX gives no default {key} for the activations Affine and ScaledTanh.",
        )
        consumed = dict(zip(users, values, strict=False))
        positional = {index: values[index] for index in users if index < len(values)}
        is_positional = leave_open(
            consumed != positional,
            "ONNX does not say whether an activation without an alpha or a beta consumes one.",
            2,
        )
        for index, value in (positional if is_positional else consumed).items():
            parameters[index][key] = value
    return [
        functools.partial(_ACTIVATIONS.get(name) or OPERATORS[name], **keywords)
        for name, keywords in zip(names, parameters, strict=True)
    ]


def _zero_rows(x: Tensor, is_zero: Any) -> Tensor:
    """Return the matrix `x` with zeros in each row where `is_zero` is true."""
    return x.with_data(np.where(is_zero[:, None], 0, x.data))


def _register_recurrent_operator(
    name: str, cell: Callable[..., Any], gate_count: int, default_activations: list[str]
) -> None:
    """Register the operator `name`, which runs `cell` at each time step in each direction.

    `cell` takes the projected input, the state, the transposed recurrence weights, their bias and
    the activations.
    """

    @operator(name)
    def run_layer(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        *optional_inputs: Any,
        output_names: list[str],
        **attributes: Any,
    ) -> list[Tensor]:
        bias, lengths, *initial, peepholes = (*optional_inputs, *[None] * 5)[:5]
        initial, direction = (
            initial[: 1 + (gate_count == 4)],
            attributes.get("direction", "forward"),
        )
        if attributes.get("layout"):
            x, initial = x.transpose(1, 0, 2), [s and s.transpose(1, 0, 2) for s in initial]
        (step_count, batch, width), n, direction_count = (
            x.shape,
            r.shape[-1],
            1 + (direction == "bidirectional"),
        )
        require(direction in ("forward", "reverse", "bidirectional") and step_count)
        require(not is_bounding() or (x.data.size and "hidden_size" in attributes))
        require(r.shape == (direction_count, gate_count * attributes.get("hidden_size", n), n))
        require(
            w.shape == (direction_count, gate_count * n, width)
            and all(s.shape == (direction_count, batch, n) for s in initial if s)
        )
        require(not peepholes or peepholes.shape == (direction_count, 3 * n))
        bias = bias or Tensor(np.zeros((direction_count, 2 * gate_count * n)), x.dtype)
        ends = np.full(batch, step_count) if lengths is None else np.array(to_list(lengths))
        require(bias.shape == (direction_count, 2 * gate_count * n))
        require(ends.shape == (batch,) and ((ends >= 0) & (ends <= step_count)).all())
        keeps_state = leave_open(
            (ends < (step_count if output_names[0] else 1)).any(),
            f"ONNX does not say whether {name} outputs zeros or its state after sequence_lens.",
            2,
        )
        names = attributes.get("activations", default_activations * direction_count)
        function_count = direction_count * len(default_activations)
        # The default in RNN's schema lists two activations, even for one direction.
        require(len(names) == function_count if is_bounding() else len(names) >= function_count)
        functions, results = _make_activations(names, attributes), []
        for direction_index in range(direction_count):
            state = [
                s[direction_index] if s else Tensor(np.zeros((batch, n)), x.dtype) for s in initial
            ]
            projected, hidden = (
                x @ w[direction_index].transpose(1, 0) + bias[direction_index, : gate_count * n],
                {},
            )
            cell_arguments = (
                r[direction_index].transpose(1, 0),
                bias[direction_index, gate_count * n :],
                functions[direction_index * len(default_activations) :],
            )
            for step in range(step_count)[
                :: -1 if direction_index or direction == "reverse" else 1
            ]:
                next_state = cell(
                    projected[step],
                    state,
                    *cell_arguments,
                    peepholes=peepholes and peepholes[direction_index],
                    **attributes,
                )
                is_active = (step < ends)[:, None]
                state = [
                    a.with_data(np.where(is_active, a.data, b.data), b)
                    for a, b in zip(next_state, state, strict=True)
                ]
                hidden[step] = state[0] if keeps_state else _zero_rows(state[0], step >= ends)
            state = state if keeps_state else [_zero_rows(item, ends == 0) for item in state]
            results.append(
                [concatenate(map(hidden.__getitem__, range(step_count)), 0, np.stack), *state]
            )
        y, *last = (
            concatenate(parts, -3, np.stack).as_inexact() for parts in zip(*results, strict=True)
        )
        if attributes.get("layout"):
            return [y.transpose(2, 0, 1, 3), *(item.transpose(1, 0, 2) for item in last)]
        return [y, *last]


_register_recurrent_operator("RNN", _run_rnn_cell, 1, ["Tanh"])
_register_recurrent_operator("GRU", _run_gru_cell, 3, ["Sigmoid", "Tanh"])
_register_recurrent_operator("LSTM", _run_lstm_cell, 4, ["Sigmoid", "Tanh", "Tanh"])


@operator("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Any = None,
    decay: Any = None,
    beta: Any = None,
    *,
    output_count: int,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0,
    chunk_size: int = 64,  # It does not change the result.
) -> list[Tensor]:
    require(not is_bounding() and update_rule in ("linear", "gated", "delta", "gated_delta"))
    require(bool(decay) == ("gated" in update_rule) and bool(beta) == ("delta" in update_rule))
    require(not v_num_heads or (q_num_heads == kv_num_heads and v_num_heads % kv_num_heads == 0))
    (batch, step_count, _), head_count = query.shape, v_num_heads or kv_num_heads

    def split_heads(x: Tensor, count: int) -> Tensor:
        """Return `x` in float32, as [batch, steps, count, 1, head size]."""
        return x.as_type(_FLOAT32).reshape(batch, step_count, count, 1, x.shape[2] // count)

    key_heads = np.arange(head_count) // (head_count // kv_num_heads)
    k, v = split_heads(key, kv_num_heads)[:, :, key_heads], split_heads(value, head_count)
    group_size, key_size, value_size = q_num_heads // kv_num_heads, k.shape[4], v.shape[4]
    q = query.as_type(_FLOAT32).reshape(batch, step_count, kv_num_heads, group_size, key_size)
    q, state_shape = q[:, :, key_heads], (batch, head_count, key_size, value_size)
    initial = past_state or Tensor(np.zeros(state_shape), query.dtype)
    require(initial.shape == state_shape)
    gates = decay and split_heads(decay, head_count).apply_smooth(np.exp, 1e-30)
    rates = beta and split_heads(beta, beta.shape[2])
    state = initial.as_type(_FLOAT32)
    rows = np.empty((batch, step_count, head_count, group_size, value_size))
    trajectory = np.empty((batch, step_count if output_count > 2 else 0, *state_shape[1:]))
    for step in range(step_count):
        update = v[:, step]
        if gates:
            state = state * gates[:, step].transpose(0, 1, 3, 2)
        if rates:
            update = rates[:, step] * (update - k[:, step] @ state)
        state = state + k[:, step].transpose(0, 1, 3, 2) * update
        rows[:, step] = (q[:, step] @ state).data
        if output_count > 2:
            trajectory[:, step] = state.data
    y = Tensor(rows, _FLOAT32, 0, False) * (scale or key_size**-0.5)
    return [
        y.reshape(batch, step_count, head_count * group_size * value_size).as_type(query.dtype),
        state.as_type(initial.dtype),
        state.with_data(trajectory).as_type(initial.dtype),
    ]


@operator("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    w: Tensor,
    bias: Any = None,
    past_state: Any = None,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    require(not is_bounding() and activation in ("none", "silu", "swish") and dilation >= 1)
    batch, channel_count, length = x.shape
    state_shape = (batch, channel_count, (w.shape[2] - 1) * dilation)
    history = past_state or Tensor(np.zeros(state_shape), x.dtype)
    require(history.shape == state_shape and w.shape[:2] == (channel_count, 1))
    padded = concatenate([history, x], 2)
    y = conv(padded, w, bias, channel_count, dilations=[dilation]) if x.data.size else x
    return [y if activation == "none" else OPERATORS["Swish"](y), padded[:, :, length:]]
