"""Patterns that quantization tools write, and that an optimiser may compute in integers."""

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.patterns.parts import (
    add_activation,
    add_binary,
    add_cast,
    add_consumer,
    make_weight,
)
from onnx_matrix.generation.quantized import add_qdq_pair, draw_quantization
from onnx_matrix.generation.values import BOOL, FLOAT32, INT8, UINT8


def add_requantization(builder: Builder) -> None:
    """Add a QDQ pair, at random followed by another node and by a pair with new parameters."""
    x = builder.draw_operand("QuantizeLinear")
    quantization = draw_quantization(builder, x)
    x = add_qdq_pair(
        builder, add_activation(builder, x) if builder.draw_bool(0.5) else x, quantization
    )
    if builder.draw_bool(0.6):
        x = add_consumer(
            builder, x, "Transpose", "Reshape", "MaxPool", "Slice", "Unsqueeze", "Squeeze", "Relu"
        )
    if builder.draw_bool(0.7):
        add_qdq_pair(builder, x, draw_quantization(builder, x, quantization.dtype))


def add_dynamically_quantized_layer(builder: Builder) -> None:
    """Add a linear layer as dynamic quantization writes it, with small 8-bit weights."""
    depth, columns = builder.draw_int(2, 9), builder.draw_int(1, 5)
    x = builder.make_input([*builder.choose((1,), (3,), (2, 3)), depth], FLOAT32, "normal")
    levels, scale, zero_point = builder.add_multi_output_node("DynamicQuantizeLinear", x, outputs=3)
    dtype, parameter_shape = builder.choose(INT8, UINT8), builder.choose((), (columns,))
    weights, weight_zero = (
        builder.make_weights(shape, dtype, "integer")
        for shape in ([depth, columns], parameter_shape)
    )
    product = builder.add_node("MatMulInteger", levels, weights, zero_point, weight_zero)
    scale = builder.add_node(
        "Mul", scale, builder.make_weights(parameter_shape, FLOAT32, "positive")
    )
    y = builder.add_node("Mul", add_cast(builder, product, FLOAT32), scale)
    if builder.draw_bool(0.6):
        add_binary(builder, "Add", y, make_weight(builder, y, [columns]))


def add_quantized_masking(builder: Builder) -> None:
    """Add a Where between a dequantized value and a float scalar, whose result is quantized."""
    x = builder.draw_operand("QuantizeLinear")
    quantization = draw_quantization(builder, x, per_axis_probability=0)
    fill = builder.make_value(builder.choose(0, 1, -2.5, -100), x.dtype)
    branches = builder.random.sample([add_qdq_pair(builder, x, quantization), fill], 2)
    y = builder.add_node("Where", builder.make_input(x.shape, BOOL), *branches)
    is_shared = builder.draw_bool(0.5)
    add_qdq_pair(
        builder,
        y,
        quantization if is_shared else draw_quantization(builder, y, quantization.dtype, 0),
    )
