"""Patterns whose constants are large enough for a runtime to pack them, or to store them apart."""

from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.movement import replace_dim
from onnx_matrix.generation.patterns.parts import add_activation, add_binary
from onnx_matrix.generation.quantized import (
    add_dequantize,
    add_qdq_pair,
    draw_quantization,
    make_zero_point,
)
from onnx_matrix.generation.registry import make_indices
from onnx_matrix.generation.values import INT4, INT8, INT64, TILE_SIZES, UINT4, UINT8

# ONNX Runtime keeps a constant of over 127 bytes outside the graph, where rewrites must find it.
_LONG_LENGTHS = (16, 17, 33, 129, 260)


def _draw_matrix_sizes(builder: Builder) -> tuple[int, int, int]:
    """Return the rows, depth and columns of a product, each next to the size of a kernel's tile."""
    depth = builder.choose(*TILE_SIZES, 257)
    columns = builder.choose(1, *(size for size in TILE_SIZES if size * depth < 9000))
    return builder.choose(1, 1, 2, 3, 4, 5, 7, 13), depth, columns


def _add_packed_product(builder: Builder) -> None:
    """Add one or two MatMul or Gemm nodes that share a constant matrix."""
    (rows, depth, columns), dtype = _draw_matrix_sizes(builder), builder.draw_dtype("Gemm")
    weights = builder.make_weights([depth, columns], dtype)
    for _ in range(builder.choose(1, 1, 2)):
        if builder.draw_bool(0.5):
            x = builder.make_input([*builder.choose((), (), (2,)), rows, depth], dtype)
            builder.add_node("MatMul", x, weights)
            continue
        transposes_a, transposes_b = builder.choose(0, 0, 1), builder.choose(0, 1)
        inner, outer = weights.shape[:: 1 - 2 * transposes_b]
        x = builder.make_input((rows, inner)[:: 1 - 2 * transposes_a], dtype)
        bias = builder.make_weights([outer], dtype)
        builder.add_node("Gemm", x, weights, bias, transA=transposes_a, transB=transposes_b)


def _add_packed_integer_product(builder: Builder) -> None:
    """Add a MatMulInteger with a constant matrix."""
    rows, depth, columns = _draw_matrix_sizes(builder)
    input_dtype, weight_dtype = builder.choose((UINT8, UINT8), (UINT8, INT8), (INT8, INT8))
    builder.add_node(
        "MatMulInteger",
        builder.make_input([rows, depth], input_dtype, "wide"),
        builder.make_weights([depth, columns], weight_dtype, "integer"),
        make_zero_point(builder, input_dtype),
        make_zero_point(builder, weight_dtype, builder.choose((), (columns,))),
    )


def _add_dequantized_weights(builder: Builder, shape: Any, dtype: Any, axis: int) -> Value:
    """Add a DequantizeLinear of a constant of `shape`, per tensor, along `axis`, or in blocks."""
    template = builder.make_weights(shape, dtype)
    dtypes = (INT8, UINT8, *((INT4, UINT4) if builder.opset >= 21 else ()))
    quantization = draw_quantization(builder, template, builder.choose(*dtypes), 0.6, axis)
    levels = builder.make_weights(shape, quantization.dtype, "integer")
    return add_dequantize(builder, levels, quantization)


def _add_weight_only_product(builder: Builder) -> None:
    """Add a MatMul of float activations with a dequantized constant matrix."""
    (rows, depth, columns), dtype = _draw_matrix_sizes(builder), builder.draw_dtype("Gemm")
    weights = _add_dequantized_weights(builder, [depth, columns], dtype, builder.choose(0, 1))
    # Multiples of 1/32 up to 127/32 are what a runtime's own quantization to 8 bits would give.
    levels = builder.make_weights([rows, depth], dtype, "unit").tensor.data * 8
    levels[:, ::16] = 127
    y = builder.add_node("MatMul", builder.make_value(levels / 32, dtype, 0), weights)
    if builder.draw_bool(0.4):
        add_binary(builder, "Add", y, builder.make_weights([columns], dtype))


def _add_packed_convolution(builder: Builder) -> None:
    """Add a convolution with enough channels for a blocked layout, and at random its consumer."""
    sizes, dtype = [n for n in TILE_SIZES if n <= 33], builder.draw_dtype("Conv")
    channels, kernel_size = builder.choose(*sizes, 8, 16, 32), builder.choose(1, 1, 3)
    is_depthwise, is_quantized = builder.draw_bool(0.3), builder.draw_bool(0.3)
    filter_count = channels if is_depthwise else builder.choose(*sizes, 8, 16, 32)
    x = builder.make_input([1, channels, builder.draw_int(2, 5), builder.draw_int(2, 6)], dtype)
    shape = [filter_count, 1 if is_depthwise else channels, kernel_size, kernel_size]
    if is_quantized:
        quantization = draw_quantization(builder, x, builder.choose(UINT8, INT8), 0)
        x = add_qdq_pair(builder, x, quantization)
    y = builder.add_node(
        "Conv",
        x,
        _add_dequantized_weights(builder, shape, dtype, 0)
        if is_quantized
        else builder.make_weights(shape, dtype),
        builder.draw_optional(builder.make_weights([filter_count], dtype)),
        group=channels if is_depthwise else None,
        pads=[kernel_size // 2] * 4,
        strides=builder.draw_optional([2, 2], 0.3),
    )
    consumer = builder.choose(
        "", "activation", "pool", "GlobalMaxPool", "GlobalAveragePool", "Resize"
    )
    if is_quantized and builder.draw_bool(0.7):
        y = add_qdq_pair(builder, y, quantization)
    if consumer == "activation":
        add_activation(builder, y)
    elif consumer == "pool":
        op = builder.choose("MaxPool", "AveragePool")
        builder.add_node(op, y, kernel_shape=[2, 2], pads=[0, 0, 1, 1])
    elif consumer == "Resize":
        scales = builder.make_value([1, 1, 2, 2], np.float32)
        mode = builder.choose("nearest", "linear")
        builder.add_node(
            consumer,
            y,
            scales=scales,
            mode=mode,
            nearest_mode="floor",
            exclude_outside=None,
            coordinate_transformation_mode="asymmetric",
        )
    elif consumer:
        builder.add_node(consumer, y)


def _add_long_constant(builder: Builder) -> None:
    """Add a node with a long constant of indices, sizes or values, which may come from Constant."""
    x, length = builder.draw_operand("Add", 1, 2), builder.choose(*_LONG_LENGTHS)
    axis, op = builder.draw_axis(x.rank), builder.choose("Gather", "Split", "Concat", "Add", "Cast")
    if op == "Gather":
        builder.add_node(op, x, make_indices(builder, [length], x.shape[axis]), axis=axis)
        return
    if op == "Split":
        sizes = [builder.draw_int(1, 2) for _ in range(min(length, 17))]
        x = builder.make_input([2, sum(sizes)], x.dtype)
        parts = builder.add_multi_output_node(op, x, split=sizes, axis=1, outputs=len(sizes))
        builder.add_node("Concat", *parts[::-1], axis=1)
        return
    constant = builder.make_weights(replace_dim(x.shape, axis, length), x.dtype)
    if builder.draw_bool(0.4):
        constant = builder.add_node("Constant", value=constant.tensor.array)
    if op == "Concat":
        builder.add_node(op, x, constant, axis=axis)
        return
    if op == "Cast":
        constant = builder.add_node("CastLike", builder.make_weights(constant.shape, INT64), x)
    add_binary(builder, "Add", builder.make_input(constant.shape, x.dtype), constant)


WEIGHT_PATTERNS = (
    _add_packed_product,
    _add_packed_integer_product,
    _add_weight_only_product,
    _add_packed_convolution,
    _add_long_constant,
)
