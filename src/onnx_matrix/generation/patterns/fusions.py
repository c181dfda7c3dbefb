"""Patterns of a layer with neighbours that an optimiser may fuse into it."""

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.layers.normalization import add_batch_normalization
from onnx_matrix.generation.layers.windows import add_conv, add_pool, draw_image
from onnx_matrix.generation.movement import add_pad, add_transpose
from onnx_matrix.generation.patterns.parts import (
    add_activation,
    add_binary,
    add_cast,
    add_consumer,
    make_weight,
)
from onnx_matrix.generation.reductions import add_gemm, add_matmul
from onnx_matrix.generation.values import FLOAT32
from onnx_matrix.reference.conditions import require


def add_matmul_fusion(builder: Builder) -> None:
    """Add a Gemm or MatMul with neighbours that optimisers fuse into it."""
    x = (
        builder.draw_operand("Gemm", 2, 2)
        if builder.draw_bool(0.6)
        else builder.draw_operand("MatMul", 1, 4)
    )
    if builder.draw_bool(0.5):
        x = add_transpose(builder, x)
    if builder.draw_bool(0.25):
        x = add_binary(builder, builder.choose("Mul", "Div"), x, builder.choose(2, 0.5, 3))
    y = add_gemm(builder, x) if x.rank == 2 and builder.draw_bool(0.45) else add_matmul(builder, x)
    for _ in range(builder.draw_int(1, 2)):
        epilogue = builder.choose("Add", "Add", "Sum", "scale", "activation", "Transpose", "norm")
        if epilogue in ("Add", "Sum"):
            y = add_binary(builder, epilogue, y, make_weight(builder, y, y.shape[-1:]))
        elif epilogue == "scale":
            y = add_binary(builder, builder.choose("Mul", "Div"), y, builder.choose(2, 0.5, 3))
        else:
            y = {
                "activation": add_activation,
                "Transpose": add_transpose,
                "norm": add_batch_normalization,
            }[epilogue](builder, y)


def add_conv_fusion(builder: Builder) -> None:
    """Add a convolution with neighbours that optimisers fuse into it."""
    x = draw_image(builder, "Conv")
    if builder.draw_bool(0.15):
        x = (
            add_batch_normalization(builder, x)
            if builder.draw_bool(0.5)
            else add_binary(builder, "Mul", x, 2)
        )
    y = add_conv(builder, x, builder.choose("Conv", "Conv", "Conv", "ConvTranspose"))
    for _ in range(builder.draw_int(1, 3)):
        require(y.rank >= 3)
        epilogue = builder.choose("Add", "Mul", "norm", "activation", "residual", "pool")
        if epilogue in ("Add", "Mul"):
            y = add_binary(
                builder,
                epilogue,
                y,
                make_weight(
                    builder, y, [*[1] * builder.draw_bool(0.5), y.shape[1], *[1] * (y.rank - 2)]
                ),
            )
        elif epilogue == "residual":
            y = add_binary(
                builder,
                "Add",
                y,
                builder.make_random_value(
                    builder.draw_broadcast_shape(y.shape), y.dtype, constant_probability=0
                ),
            )
        elif epilogue == "pool":
            y = add_consumer(
                builder,
                y,
                "MaxPool",
                "AveragePool",
                "GlobalAveragePool",
                "Resize",
                "Concat",
                "Conv",
            )
        else:
            y = (add_batch_normalization if epilogue == "norm" else add_activation)(builder, y)


def add_pad_fusion(builder: Builder) -> None:
    """Add a Pad followed by a convolution or a pooling node."""
    x = draw_image(builder, "Conv")
    pads = [
        [
            0,
            int(builder.draw_bool(0.05)),
            *(builder.choose(0, 1, 1, 2, -builder.draw_bool(0.3)) for _ in x.shape[2:]),
        ]
        for _ in range(2)
    ]
    x = add_pad(builder, x, pads[0] + pads[1], **({"mode": None} if builder.draw_bool(0.8) else {}))
    if builder.draw_bool(0.1):
        x = add_cast(builder, x, FLOAT32)
    op = builder.choose("Conv", "MaxPool", "AveragePool", "AveragePool")
    add_conv(builder, x) if op == "Conv" else add_pool(builder, op, x)


def add_skip_layer_normalization(builder: Builder) -> None:
    """Add a LayerNormalization after one or two residual or bias additions."""
    x = builder.draw_operand("LayerNormalization", 2, 3)
    for _ in range(builder.draw_int(1, 2)):
        x = add_binary(
            builder,
            "Add",
            x,
            builder.make_random_value(
                builder.choose(
                    x.shape, x.shape, x.shape[-1:], builder.draw_broadcast_shape(x.shape)
                ),
                x.dtype,
                constant_probability=0.3,
            ),
        )
    axis = builder.draw_optional(builder.draw_axis(x.rank), 0.3)
    shape = x.shape[-1 if axis is None else axis :]
    builder.add_node(
        "LayerNormalization",
        x,
        builder.draw_value_like(x, builder.choose(shape, shape[-1:])),
        builder.draw_optional(builder.draw_value_like(x, shape)),
        axis=axis,
    )
