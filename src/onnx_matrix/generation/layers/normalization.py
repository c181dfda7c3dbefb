"""Operator generators for normalization."""

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import FLOAT32
from onnx_matrix.reference.conditions import require


def add_batch_normalization(builder: Builder, x: Value) -> Value:
    """Add a BatchNormalization of `x`, occasionally in training mode."""
    require(x.rank >= 2)
    channel_parameters = [
        builder.make_random_value(x.shape[1:2], x.dtype, distribution, 0.95)
        for distribution in ("quarters", "quarters", "quarters", "positive")
    ]
    training_mode = builder.draw_optional(1, 0.15 * (builder.opset >= 14))
    return builder.add_node(
        "BatchNormalization",
        x,
        *channel_parameters,
        training_mode=training_mode,
        outputs=3 if training_mode else 1,
    )


register_generator("BatchNormalization")(
    lambda builder, op: add_batch_normalization(builder, builder.draw_operand(op, 2))
)


def _draw_normalization_input(builder: Builder, op: str, min_rank: int) -> Value:
    """Return an input for `op`, occasionally with a large mean, which exposes cancellation."""
    x = builder.draw_operand(op, min_rank, 4)
    return builder.make_random_value(x.shape, x.dtype, "large", 0) if builder.draw_bool(0.15) else x


@register_generator("InstanceNormalization GroupNormalization")
def _generate_channel_normalization(builder: Builder, op: str) -> None:
    """Add a normalisation with a scale and a bias for each channel."""
    x = _draw_normalization_input(builder, op, 3)
    group_count = builder.choose(1, x.shape[1], 2 - x.shape[1] % 2)
    builder.add_node(
        op,
        x,
        builder.draw_value_like(x, x.shape[1:2]),
        builder.draw_value_like(x, x.shape[1:2]),
        num_groups=group_count,
    )


@register_generator("LayerNormalization RMSNormalization")
def _generate_layer_normalization(builder: Builder, op: str) -> None:
    """Add a normalisation over the trailing axes."""
    x = _draw_normalization_input(builder, op, 1)
    axis = builder.draw_optional(builder.draw_axis(x.rank), 0.6)
    shape = x.shape[-1 if axis is None else axis :]
    scale, bias = (
        builder.draw_value_like(
            x, builder.draw_broadcast_shape(shape, False) if builder.draw_bool(0.25) else shape
        )
        for _ in range(2)
    )
    is_layer_normalization = op == "LayerNormalization"
    builder.add_node(
        op,
        x,
        scale,
        builder.draw_optional(bias, 0.6 * is_layer_normalization),
        axis=axis,
        outputs=builder.choose(1, 1, 3) if is_layer_normalization else 1,
    )


@register_generator("MeanVarianceNormalization")
def _generate_mean_variance_normalization(builder: Builder, op: str) -> None:
    """Add a float32 MeanVarianceNormalization node."""
    x = builder.draw_operand(op, 1, 4)
    axes = [axis % x.rank for axis in builder.draw_axes(x.rank)]
    require(x.dtype == FLOAT32)  # The operator's function body is valid for no other type.
    builder.add_node(op, x, axes=axes, epsilon=None)
