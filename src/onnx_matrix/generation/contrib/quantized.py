"""Operator generators for the operators on quantized activations or weights."""

from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.contrib.registry import PREFIX, register_contrib
from onnx_matrix.generation.layers.windows import draw_window_attributes
from onnx_matrix.generation.movement import replace_dim
from onnx_matrix.generation.quantized import SCALES, make_quantized_value, make_zero_point
from onnx_matrix.generation.registry import make_indices
from onnx_matrix.generation.values import (
    BOOL,
    FLOAT4,
    FLOAT8_DTYPES,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    INT32,
    TILE_SIZES,
    UINT4,
    UINT8,
    draw_shape,
)
from onnx_matrix.reference.tensor import get_format

_SIZES = (1, 2, *(size for size in TILE_SIZES if size <= 65))


def _make_scales(builder: Builder, shape: Any = (), dtype: Any = FLOAT32) -> Value:
    """Create positive scales of `shape`."""
    return builder.make_value(np.resize(builder.random.sample(SCALES, 7), shape), dtype)


def _make_parameters(builder: Builder, dtype: Any) -> list[Value]:
    """Create a scale and a zero point for all of a tensor of `dtype`."""
    return [_make_scales(builder), make_zero_point(builder, dtype)]


def _make_operand(builder: Builder, shape: Any, dtype: Any) -> list[Value]:
    """Create a quantized input of `shape` and `dtype`, with its scale and zero point."""
    return [make_quantized_value(builder, shape, dtype, 0.05), *_make_parameters(builder, dtype)]


def _make_bytes(builder: Builder, shape: Any) -> Value:
    """Create a constant of random bytes."""
    return builder.make_weights(shape, UINT8, "wide")


def _dequantize_if_inexact(builder: Builder, y: Value, parameters: list[Value]) -> None:
    """Add a DequantizeLinear of `y` with `parameters`, unless `y` can be compared as it is."""
    if not y.tensor.is_exact:
        builder.add_node("DequantizeLinear", y, *parameters)


@register_contrib("QuantizeLinear DequantizeLinear")
def _generate_conversion(builder: Builder, op: str) -> None:
    """Add a quantization or its inverse, per tensor or per axis."""
    is_inverse, shape = op.endswith("DequantizeLinear"), draw_shape(builder.random, 2, False)
    allowed_dtypes = sorted(builder.get_schema(op).inputs[2].types, key=str)
    dtype, axis = builder.choose(*allowed_dtypes), builder.draw_optional(builder.draw_axis(2))
    parameter_shape = () if axis is None else (shape[axis],)
    builder.add_node(
        op,
        builder.make_input(shape, dtype if is_inverse else FLOAT32, "wide"),
        _make_scales(builder, parameter_shape),
        None if dtype == INT32 else make_zero_point(builder, dtype, parameter_shape),
        axis=axis,
    )


@register_contrib(
    "QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearWhere "
    "QLinearConcat QLinearAveragePool QLinearGlobalAveragePool"
)
def _generate_qlinear(builder: Builder, op: str) -> None:
    """Add an operator from quantized inputs to a quantized output."""
    name, dtype = op.removeprefix(f"{PREFIX}QLinear"), builder.choose(INT8, UINT8)
    shape = draw_shape(builder.random, 4 if "Pool" in name else builder.draw_int(1, 3), False)
    inputs, parameters = _make_operand(builder, shape, dtype), _make_parameters(builder, dtype)
    attributes: dict[str, Any] = {"axis": builder.draw_axis(len(shape)), "opset": 13}
    if name in ("Sigmoid", "Softmax"):
        low = get_format(dtype).low
        parameters = [builder.make_value(1 / 256, FLOAT32, 1), builder.make_value(low, dtype, 1)]
    elif name in ("Add", "Mul", "Where"):
        inputs += _make_operand(builder, builder.draw_broadcast_shape(shape), dtype)
        inputs[:0] = [builder.make_input(shape, BOOL)] if name == "Where" else []
    elif name == "Concat":
        inputs += _make_operand(builder, replace_dim(tuple(shape), attributes["axis"], 2), dtype)
    elif "Pool" in name:
        attributes["channels_last"] = is_last = builder.choose(0, 1)
        if name == "AveragePool":
            attributes |= draw_window_attributes(builder, op, tuple(shape[2 - is_last :][:2]))
    inputs = [*parameters, *inputs] if name == "Concat" else [*inputs, *parameters]
    _dequantize_if_inexact(builder, builder.add_node(op, *inputs, **attributes), parameters)


@register_contrib("MatMulIntegerToFloat DynamicQuantizeMatMul QGemm")
def _generate_scaled_product(builder: Builder, op: str) -> None:
    """Add a product with 8-bit weights, whose scale is per tensor or per column."""
    rows, depth, columns = builder.draw_int(1, 5), builder.choose(*_SIZES), builder.choose(*_SIZES)
    dtype, weight_dtype = builder.choose((UINT8, UINT8), (UINT8, INT8), (INT8, INT8))
    is_gemm, parameter_shape = op.endswith("Gemm"), builder.choose((), (columns,))
    transposes_a, transposes_b = (int(is_gemm and builder.draw_bool(0.4)) for _ in range(2))
    a, a_scale, a_zero = _make_operand(builder, (rows, depth)[:: 1 - 2 * transposes_a], dtype)
    # Small weights, since processors without VNNI saturate a sum of two products at 16 bits.
    b = builder.make_weights((depth, columns)[:: 1 - 2 * transposes_b], weight_dtype, "integer")
    b_scale = _make_scales(builder, parameter_shape)
    b_zero = builder.make_weights(parameter_shape, weight_dtype, "integer")
    bias = builder.draw_optional(
        builder.make_weights([columns], INT32 if is_gemm else FLOAT32, "wide")
    )
    if is_gemm:
        parameters = [
            builder.make_value(17.3, FLOAT32),
            make_zero_point(builder, dtype),
        ] * builder.draw_bool(0.5)
        inputs = [a, a_scale, a_zero, b, b_scale, b_zero, bias, *parameters]
        # The specification does not say whether alpha scales the bias.
        alpha = None if bias else builder.draw_optional(0.5)
        y = builder.add_node(op, *inputs, alpha=alpha, transA=transposes_a, transB=transposes_b)
        if parameters:
            _dequantize_if_inexact(builder, y, parameters)
    elif "Dynamic" in op:
        builder.add_node(
            op, builder.make_input([rows, depth], FLOAT32, "normal"), b, b_scale, b_zero, bias
        )
    else:
        builder.add_node(op, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _add_block_product(builder: Builder, bias_probability: float) -> Value:
    """Add a MatMulNBits node, whose depth need not be a multiple of its block size."""
    op = f"{PREFIX}MatMulNBits"
    dtype, bits = builder.draw_dtype(op), builder.choose(4, 4, 4, 8, 2)
    block_size, columns = builder.choose(16, 32, 32, 64, 128), builder.choose(*_SIZES)
    depth = builder.choose(block_size, 2 * block_size, 3 * block_size, block_size + 8, 17)
    block_count = -(-depth // block_size)
    zero_points = builder.choose(None, None, "packed", "packed", "float" if bits == 4 else None)
    scales = builder.make_weights([columns, block_count], dtype, "positive").tensor.data
    return builder.add_node(
        op,
        builder.make_input([*builder.choose((1,), (2,), (5,), (2, 3)), depth], dtype),
        _make_bytes(builder, [columns, block_count, block_size * bits // 8]),
        builder.make_value(scales.reshape(builder.choose(-1, scales.shape)) / 2**bits, dtype),
        _make_bytes(builder, [columns * -(-block_count * bits // 8)])
        if zero_points == "packed"
        else zero_points and builder.make_weights([scales.size], dtype, "positive"),
        None,
        builder.draw_optional(builder.make_weights([columns], dtype), bias_probability),
        K=depth,
        N=columns,
        bits=bits,
        block_size=block_size,
        accuracy_level=builder.choose(None, 1, 4, 4),
    )


register_contrib("MatMulNBits")(lambda builder, _: _add_block_product(builder, 0.3))


def add_biased_block_product(builder: Builder) -> None:
    """Add a MatMulNBits node and an Add, which an optimiser fuses if it adds a vector."""
    y = _add_block_product(builder, 0.1)
    shape = builder.choose(y.shape[-1:], y.shape[-1:], builder.draw_broadcast_shape(y.shape))
    builder.add_node("Add", *builder.random.sample([y, builder.make_weights(shape, y.dtype)], 2))


@register_contrib("GatherBlockQuantized")
def _generate_block_gather(builder: Builder, op: str) -> None:
    """Add a lookup in a table whose rows are quantized in blocks."""
    dtype = builder.choose(UINT8, UINT8, INT4, UINT4, FLOAT4, *FLOAT8_DTYPES)
    rows, block_size, block_count = (
        builder.draw_int(2, 5),
        builder.choose(16, 32),
        builder.draw_int(1, 3),
    )
    bits = builder.choose(4, 8) if dtype == UINT8 else None
    values_per_item, is_float = 8 // (bits or 8), get_format(dtype).is_float
    distribution = "quarters" if is_float else "wide"
    table = builder.make_weights(
        [rows, block_count * block_size // values_per_item], dtype, distribution
    )
    zero_points = builder.make_weights(
        [rows, -(-block_count // values_per_item)], dtype, distribution
    )
    builder.add_node(
        op,
        table,
        make_indices(builder, builder.choose([3], [2, 2], [1]), rows),
        _make_scales(builder, [rows, block_count], builder.choose(FLOAT32, FLOAT16)),
        builder.draw_optional(zero_points, 0 if is_float else 0.6),
        bits=bits,
        block_size=block_size,
        gather_axis=0,
        quantize_axis=1,
    )
