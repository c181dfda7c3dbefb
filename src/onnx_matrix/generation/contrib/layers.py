"""Operator generators for activations, fused products and normalisations."""

from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.contrib.registry import PREFIX, register_contrib
from onnx_matrix.generation.layers.windows import draw_conv_parameters, draw_image
from onnx_matrix.generation.values import FLOAT32, INT32, TILE_SIZES

_WIDTHS = (2, 3, *(size for size in TILE_SIZES if size <= 65))
# The parameters of each activation that may be fused.
_ACTIVATIONS: dict[str, list[float]] = {
    **{name: [] for name in ("Relu", "Sigmoid", "Tanh")},
    "LeakyRelu": [0.25],
    "HardSigmoid": [0.25, 0.375],
}


def _draw_hidden_states(builder: Builder, op: str) -> Value:
    """Create an input for `op` of the shape [batch, sequence, width]."""
    shape = [builder.draw_int(1, 2), builder.draw_int(1, 3), builder.choose(*_WIDTHS)]
    return builder.make_input(shape, builder.draw_dtype(op), "quarters")


def _make_feature_weights(builder: Builder, x: Value, probability: float = 1) -> Value | None:
    """Create with `probability` a weight for each index of the last axis of `x`."""
    return builder.draw_optional(builder.make_weights(x.shape[-1:], x.dtype), probability)


@register_contrib("Gelu QuickGelu BiasGelu FastGelu ScaledSiLU")
def _generate_activation(builder: Builder, op: str) -> None:
    """Add an activation, with a bias or a scale if it takes one."""
    x, name = builder.draw_operand(op, 1, 4), op.removeprefix(PREFIX)
    if name == "ScaledSiLU":
        parameter = builder.draw_optional(
            builder.make_weights((), builder.choose(x.dtype, FLOAT32))
        )
    else:
        parameter = _make_feature_weights(builder, x, {"BiasGelu": 1, "FastGelu": 0.6}.get(name, 0))
    builder.add_node(op, x, parameter)


@register_contrib("FusedMatMul TransposeMatMul")
def _generate_fused_matmul(builder: Builder, op: str) -> None:
    """Add a scaled product, each of whose factors may be transposed."""
    rows, depth, columns = (builder.choose(1, 2, 3, 5, 17) for _ in range(3))
    batch_dims, dtype = builder.choose([], [], [2], [2, 3]), builder.draw_dtype(op)
    factors, attributes = [], {}
    has_batched_weights = builder.draw_bool(0.6)
    for side, dims in (("A", [rows, depth]), ("B", [depth, columns])):
        attributes[f"trans{side}"] = is_transposed = builder.choose(0, 1)
        first, second = dims[::-1] if is_transposed else dims
        shape = [*batch_dims * (side == "A" or has_batched_weights), first, second]
        if batch_dims and has_batched_weights and "Fused" in op and builder.draw_bool(0.3):
            attributes[f"transBatch{side}"], shape = 1, [first, *batch_dims, second]
        factors.append((builder.make_input if side == "A" else builder.make_weights)(shape, dtype))
    builder.add_node(op, *factors, **attributes)


@register_contrib("FusedGemm")
def _generate_fused_gemm(builder: Builder, op: str) -> None:
    """Add a Gemm with an activation."""
    x, is_transposed = builder.draw_operand(op, 2, 2), builder.choose(0, 1)
    columns, activation = builder.choose(*_WIDTHS), builder.choose(*_ACTIVATIONS)
    parameters = zip(
        ("activation_alpha", "activation_beta"), _ACTIVATIONS[activation], strict=False
    )
    builder.add_node(
        op,
        x,
        builder.make_weights((x.shape[1], columns)[:: 1 - 2 * is_transposed], x.dtype),
        builder.draw_optional(builder.make_weights([columns], x.dtype)),
        transB=is_transposed,
        activation=activation,
        **dict(parameters),
    )


@register_contrib("FusedConv")
def _generate_fused_conv(builder: Builder, op: str) -> None:
    """Add a convolution with an activation."""
    x, activations = draw_image(builder, op), {**_ACTIVATIONS, "Clip": [-1.0, 2.0]}
    weight_shape, attributes = draw_conv_parameters(builder, op, x)
    activation = builder.choose(*activations)
    builder.add_node(
        op,
        x,
        builder.make_weights(weight_shape, x.dtype),
        builder.draw_optional(builder.make_weights(weight_shape[:1], x.dtype)),
        activation=activation,
        activation_params=activations[activation] or None,
        **attributes,
    )


@register_contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _generate_skip_normalization(builder: Builder, op: str) -> None:
    """Add a normalisation of a residual sum, which may be an output too."""
    x = _draw_hidden_states(builder, op)
    skip_shape = builder.choose(x.shape, x.shape, x.shape[1:], (1, *x.shape[1:]))
    builder.add_node(
        op,
        x,
        builder.make_random_value(skip_shape, x.dtype, "quarters", 0.2),
        _make_feature_weights(builder, x),
        *(_make_feature_weights(builder, x, 0.5) for _ in range(1 if "Simplified" in op else 2)),
        outputs=builder.choose([True], [True, False, False, True]),
    )


def add_biased_skip_normalization(builder: Builder) -> None:
    """Add a linear layer and a SkipLayerNormalization, into which an optimiser moves the bias."""
    x = _draw_hidden_states(builder, op := f"{PREFIX}SkipLayerNormalization")
    weights = builder.make_weights(x.shape[-1:] * 2, x.dtype, "small")
    y = builder.add_node("MatMul", x, weights)
    y = builder.add_node("Add", y, _make_feature_weights(builder, x))
    builder.add_node(
        op,
        *builder.random.sample([x, y], 2),
        _make_feature_weights(builder, x),
        _make_feature_weights(builder, x, 0.8),
        outputs=builder.choose([True], [True], [True, False, False, True]),
    )


@register_contrib("EmbedLayerNormalization")
def _generate_embedding(builder: Builder, op: str) -> None:
    """Add an EmbedLayerNormalization node, at random with segments, a mask and positions."""
    shape, width = (builder.draw_int(1, 3), builder.draw_int(1, 4)), builder.choose(*_WIDTHS)
    dtype, has_segments = builder.draw_dtype(op, 2), builder.draw_bool(0.6)

    def make_ids(count: int, probability: float = 1) -> Value | None:
        ids = np.resize(builder.random.choices(range(count), k=12), shape)
        return builder.draw_optional(builder.make_value(ids, INT32, 0), probability)

    words, positions, segments = (builder.make_weights([n, width], dtype) for n in (5, 4, 2))
    is_token = np.arange(shape[1]) < [[builder.draw_int(1, shape[1])] for _ in range(shape[0])]
    builder.add_node(
        op,
        *(make_ids(5), make_ids(2, has_segments)),
        *(words, positions, segments if has_segments else None),
        *(_make_feature_weights(builder, words) for _ in range(2)),
        builder.draw_optional(builder.make_value(is_token, INT32, 0)),
        make_ids(4, 0.4),
        outputs=builder.draw_int(2, 3),
    )


@register_contrib("GatedAdd GatedRMSNorm LinearAttentionGate")
def _generate_gate(builder: Builder, op: str) -> None:
    """Add an operator that gates hidden states with a second input of their shape."""
    x = _draw_hidden_states(builder, op)
    other, width = builder.make_input(x.shape, x.dtype, "quarters"), x.shape[-1]
    if op.endswith("Add"):
        builder.add_node(op, x, other, builder.make_input([*x.shape[:-1], 1], x.dtype))
    elif op.endswith("Norm"):
        group_size = width // 2 if width % 2 == 0 and builder.draw_bool(0.5) else width
        builder.add_node(op, x, builder.make_weights([group_size], x.dtype), other)
    else:
        parameters, has_rate = (
            [builder.make_weights([width], FLOAT32) for _ in range(2)],
            builder.draw_bool(0.5),
        )
        builder.add_node(op, x, *parameters, other if has_rate else None, outputs=1 + has_rate)


@register_contrib("BranchwiseRMSNorm HyperConnectionPreMix HyperConnectionPostMix")
def _generate_stream_operator(builder: Builder, op: str) -> None:
    """Add an operator on several residual streams, which have an axis or are flattened."""
    rows, count, width = builder.draw_int(1, 3), builder.draw_int(2, 4), builder.choose(*_WIDTHS)
    dtype, is_flat = builder.draw_dtype(op), builder.draw_bool(0.5)
    x = builder.make_input(
        [rows, count * width] if is_flat else [rows, count, width], dtype, "quarters"
    )
    mix_dtype = builder.choose(dtype, FLOAT32)
    gates = builder.make_input([rows, count, *builder.choose((), (1,), (width,))], mix_dtype)
    inputs: list[Any] = [gates]
    if op.endswith("Norm"):
        shape = builder.choose([width], [count, width], [count * width])
        inputs = [builder.draw_optional(builder.make_weights(shape, mix_dtype), 0.8)]
    elif op.endswith("PostMix"):
        mix = builder.draw_optional(builder.make_input([rows, count, count], mix_dtype))
        inputs = [builder.make_input([rows, width], dtype), gates, mix]
    builder.add_node(op, x, *inputs, num_branches=count if is_flat else None)
