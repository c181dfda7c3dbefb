"""Operator generators for convolution and pooling."""

import math
from typing import Any

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.windows import Window


def draw_image(builder: Builder, op: str, rank: int = 0) -> Value:
    """Return an (N, C, spatial...) input for `op`, of `rank`, or of rank 3 to 5 if that is 0."""
    if (
        builder.operand_pool
        and builder.draw_bool(0.4)
        and builder.operand_pool[-1].rank in ([rank] if rank else [3, 4, 5])
    ):
        return builder.operand_pool[-1]
    rank = rank or builder.choose(3, 4, 4, 4, 4, 5)
    max_spatial_size = {3: 9, 4: 48 if builder.is_large else 7, 5: 4}[rank]
    channels = builder.choose(1, 2, 2, 3, 4, 4, 8 if builder.draw_bool(0.5) else 16)
    shape = [
        builder.choose(1, 1, 2, 0 if builder.draw_bool(0.1) else 1),
        channels,
        *(builder.draw_int(1, max_spatial_size) for _ in range(rank - 2)),
    ]
    return builder.make_operand(op, shape, 0.03)


def draw_window_attributes(
    builder: Builder, op: str, spatial_shape: tuple[int, ...]
) -> dict[str, Any]:
    """Return a random kernel shape, strides, dilations and padding for `op`."""
    schema_attributes = builder.get_schema(op).attributes
    kernel_shape = (
        [builder.draw_int(1, min(3, size + 1)) for size in spatial_shape]
        if builder.draw_bool(0.85)
        else [1] * len(spatial_shape)
    )
    attributes: dict[str, Any] = {
        "kernel_shape": kernel_shape,
        "strides": builder.draw_optional([builder.choose(1, 2, 2, 3) for _ in spatial_shape]),
        "dilations": builder.draw_optional(
            [builder.choose(1, 2) for _ in spatial_shape], 0.3 * ("dilations" in schema_attributes)
        ),
    }
    if builder.draw_bool(0.25) and "auto_pad" in schema_attributes:
        return attributes | {
            "auto_pad": builder.choose("SAME_UPPER", "SAME_LOWER", "VALID"),
            "ceil_mode": None,
        }
    begin_pads = [builder.draw_int(0, kernel_size - ("Pool" in op)) for kernel_size in kernel_shape]
    end_pads = (
        begin_pads
        if builder.draw_bool(0.5)
        else [builder.draw_int(0, kernel_size - 1) for kernel_size in kernel_shape]
    )
    return attributes | {"pads": builder.draw_optional(begin_pads + end_pads, 0.6)}


def draw_conv_parameters(builder: Builder, op: str, x: Value) -> tuple[list[int], dict[str, Any]]:
    """Return a random weight shape and attributes for the convolution `op` of `x`."""
    require(x.rank >= 3 and x.shape[1])
    attributes, channels = draw_window_attributes(builder, op, x.shape[2:]), x.shape[1]
    group = builder.choose(1, 1, 1, channels, 2 - channels % 2)
    channels_per_group, kernel_shape = (
        builder.choose(1, 1, 2, 3, 8 // min(8, group)),
        attributes["kernel_shape"],
    )
    channel_dims = (
        [channels, channels_per_group]
        if op == "ConvTranspose"
        else [channels_per_group * group, channels // group]
    )
    return [*channel_dims, *kernel_shape], attributes | {
        "group": group if group > 1 else None,
        "kernel_shape": builder.draw_optional(kernel_shape, 0.7),
    }


def add_conv(builder: Builder, x: Value, op: str = "Conv") -> Value:
    """Add a Conv or ConvTranspose of `x` with random weights, attributes and optional bias."""
    weight_shape, attributes = draw_conv_parameters(builder, op, x)
    channels = weight_shape[0]
    if op == "ConvTranspose":
        strides, channels = (
            attributes["strides"] or [1] * (x.rank - 2),
            weight_shape[1] * (attributes["group"] or 1),
        )
        attributes["output_padding"] = builder.draw_optional(
            [builder.draw_int(0, stride - 1) for stride in strides], 0.4
        )
        if not attributes.get("pads") and builder.draw_bool(0.25):
            attributes["output_shape"] = [
                size * stride - builder.draw_int(0, 1)
                for size, stride in zip(x.shape[2:], strides, strict=True)
            ]
    return builder.add_node(
        op,
        x,
        builder.make_random_value(weight_shape, x.dtype, constant_probability=0.9),
        builder.draw_optional(
            builder.make_random_value([channels], x.dtype, constant_probability=0.9), 0.6
        ),
        **attributes,
    )


def add_pool(builder: Builder, op: str, x: Value) -> Value:
    """Add the pooling operator `op` on `x`, or on distinct new values if it outputs indices."""
    require(x.rank >= 3)
    has_indices = op == "MaxPool" and builder.opset >= 8 and builder.draw_bool(0.25)
    x = builder.draw_value_like(x, distribution="normal") if has_indices else x
    return builder.add_node(
        op, x, outputs=1 + has_indices, **draw_window_attributes(builder, op, x.shape[2:])
    )


register_generator("Conv ConvTranspose")(
    lambda builder, op: add_conv(builder, draw_image(builder, op), op)
)
register_generator("MaxPool AveragePool LpPool")(
    lambda builder, op: add_pool(builder, op, draw_image(builder, op))
)
register_generator("GlobalAveragePool GlobalMaxPool GlobalLpPool LRN")(
    lambda builder, op: builder.add_node(op, draw_image(builder, op))
)


@register_generator("MaxUnpool")
def _generate_max_unpool(builder: Builder, op: str) -> None:
    """Add a MaxUnpool node, and the MaxPool node that produces its values and indices."""
    kernel_shape = [builder.draw_int(1, 3) for _ in range(builder.draw_int(1, 2))]
    shape = [
        builder.draw_int(1, 2),
        builder.draw_int(1, 2),
        *(kernel_size * builder.draw_int(1, 3) for kernel_size in kernel_shape),
    ]
    attributes: dict[str, Any] = {"kernel_shape": kernel_shape, "strides": kernel_shape}
    x = builder.make_random_value(shape, builder.draw_dtype(op), "normal", 0)
    builder.add_node(
        op,
        *builder.add_multi_output_node("MaxPool", x, outputs=2, storage_order=None, **attributes),
        **attributes,
    )


@register_generator("Col2Im")
def _generate_col2im(builder: Builder, op: str) -> None:
    """Add a Col2Im node whose input has one column for each window position."""
    image_shape = tuple(builder.draw_int(2, 4) for _ in range(builder.choose(2, 2, 3)))
    attributes = {
        key: value
        for key, value in draw_window_attributes(builder, op, image_shape).items()
        if value
    }
    block_shape = attributes.pop("kernel_shape")
    shape = [
        builder.draw_int(1, 2),
        builder.draw_int(1, 2) * math.prod(block_shape),
        math.prod(Window(image_shape, block_shape, **attributes).output_shape),
    ]
    builder.add_node(
        op,
        builder.make_random_value(shape, builder.draw_dtype(op), constant_probability=0.1),
        image_shape=image_shape,
        block_shape=block_shape,
        **attributes,
    )
