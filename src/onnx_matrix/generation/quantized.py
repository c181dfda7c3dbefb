"""Operator generators for quantized operators, and QDQ wrapping of any other operator."""

import math
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.layers.windows import draw_conv_parameters
from onnx_matrix.generation.movement import replace_dim
from onnx_matrix.generation.registry import OPERATOR_GENERATORS, register_generator
from onnx_matrix.generation.values import (
    FLOAT32,
    INT4,
    INT8,
    INT32,
    NARROW_DTYPES,
    UINT4,
    UINT8,
    draw_shape,
)
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.registry import get_element_type
from onnx_matrix.reference.tensor import get_format

_INT16_AND_INT4_DTYPES = (*map(np.dtype, (np.int16, np.uint16)), INT4, UINT4)
SCALES = (0.25, 0.125, 0.5, 0.0625, 1, 0.37, 0.11, 0.053)
BIASED_OPS = ("Conv", "Gemm", "ConvTranspose")
_OUTPUT_RANGES = {"Softmax": (0, 1), "Sigmoid": (0, 1), "Tanh": (-1, 1)}
# The operators that quantizers put between DequantizeLinear and QuantizeLinear, commonest first.
QDQ_OPS = (
    "Conv Conv Conv Gemm Gemm Gemm MatMul MatMul MatMul Add Add Mul Relu Clip Concat MaxPool "
    "AveragePool GlobalAveragePool Sigmoid LeakyRelu Softmax Transpose Reshape Resize Gather Slice "
    "Split Where Pad Unsqueeze Squeeze Flatten Expand Tile ConvTranspose ReduceMax ReduceMin Abs "
    "ArgMax Equal TopK DepthToSpace GatherElements Max Min Sub Tanh"
).split()


class Quantization(NamedTuple):
    """The inputs, quantized dtype and attributes of a QuantizeLinear or DequantizeLinear node."""

    scale: Value
    zero_point: Value | None
    dtype: Any
    attributes: dict[str, Any]


class QdqForm(NamedTuple):
    """How an operator between DequantizeLinear and QuantizeLinear meets the rest of its graph."""

    # "shared" with the first input, "calibrated" or "random"; or "float" for no quantization.
    output: str
    has_float_boundary: bool  # Whether the values around it are floats instead of integers.
    has_float_bias: bool = False


def _draw_quantized_dtype(builder: Builder) -> Any:
    """Return a random quantized dtype that the opset allows, usually int8 or uint8."""
    if builder.preferred_dtype in builder.get_schema("DequantizeLinear").inputs[0].types:
        return builder.preferred_dtype
    if builder.opset >= 21 and builder.draw_bool(0.25):
        return builder.choose(*_INT16_AND_INT4_DTYPES)
    return (
        builder.choose(*NARROW_DTYPES)
        if builder.opset >= 19 and builder.draw_bool(0.04)
        else builder.choose(INT8, UINT8)
    )


def make_zero_point(builder: Builder, dtype: Any, shape: Any = ()) -> Value:
    """Create a zero point of `dtype` and `shape`: 0 for a float dtype, and otherwise random."""
    dtype_format = get_format(dtype)
    if dtype_format.is_float:
        return builder.make_value(np.zeros(shape), dtype, 1)
    midpoint = (dtype_format.low + dtype_format.high + 1) // 2
    number = builder.choose(
        midpoint,
        midpoint,
        midpoint + 3,
        midpoint - 2,
        dtype_format.low,
        dtype_format.high if builder.draw_bool(0.2) else 0,
    )
    return (
        builder.make_random_value(shape, dtype, constant_probability=1)
        if shape and builder.draw_bool(0.5)
        else builder.make_value(np.full(shape, number), dtype, 0.98)
    )


def draw_quantization(
    builder: Builder,
    x: Value,
    dtype: Any = None,
    per_axis_probability: float = 0.15,
    axis: int | None = None,
) -> Quantization:
    """Return a per-tensor, per-axis or blocked quantization for `x`.

    `dtype` is the quantized dtype and `axis` the preferred axis; both are random by default.
    """
    dtype, shape, attributes = (
        dtype or _draw_quantized_dtype(builder),
        list[int](),
        dict[str, Any](),
    )
    if x.rank and builder.opset >= 13 and builder.draw_bool(per_axis_probability):
        attributes["axis"] = axis = (
            builder.draw_axis(x.rank) if axis is None or builder.draw_bool(0.2) else axis
        )
        shape = [x.shape[axis]]
        if builder.opset >= 21 and builder.draw_bool(0.35):
            attributes["block_size"] = block_size = builder.choose(2, 3, 4, 16)
            shape = replace_dim(x.shape, axis, -(-x.shape[axis] // block_size))
    scales = (
        np.resize([builder.choose(*SCALES) for _ in range(7)], shape)
        if shape
        else builder.choose(*SCALES)
    )
    zero_point = (
        None
        if (dtype == UINT8 or builder.opset >= 21) and builder.draw_bool(0.2)
        else make_zero_point(builder, dtype, shape)
    )
    return Quantization(builder.make_value(scales, x.dtype, 0.98), zero_point, dtype, attributes)


def calibrate_quantization(builder: Builder, x: Value, dtype: Any, op: str = "") -> Quantization:
    """Return the per-tensor quantization to `dtype` that a quantizer chooses for `x`.

    That is a fixed one if `x` is the output of an `op` whose range is known, such as 1/256 after
    Softmax. Otherwise it spans the values of `x`, symmetrically or not.
    """
    limits, data = get_format(dtype), x.tensor.data
    require(not limits.is_float and x.tensor.format.is_float and x.tensor.max_abs < math.inf)
    low, high = _OUTPUT_RANGES.get(op) or (data.min(initial=0), data.max(initial=0))
    require(high - low > 1e-3)
    # A quantized Softmax may be a step off unless its scale is a power of two.
    is_power_of_two = op == "Softmax" or (op in _OUTPUT_RANGES and builder.draw_bool(0.6))
    step_count = limits.high - limits.low + is_power_of_two
    if op not in _OUTPUT_RANGES and builder.draw_bool(0.3):
        low, high, step_count = -x.tensor.max_abs, x.tensor.max_abs, step_count - 1
        zero_point = (limits.low + limits.high + 1) // 2
    else:
        zero_point = min(limits.high, limits.low + round(-low * step_count / (high - low)))
    scale = builder.make_value((high - low) / step_count, x.dtype, 1)
    return Quantization(scale, builder.make_value(zero_point, dtype, 1), dtype, {})


def add_quantize(builder: Builder, x: Value, quantization: Quantization) -> Value:
    """Add a QuantizeLinear of `x`."""
    output_dtype = (
        None
        if quantization.zero_point or quantization.dtype == UINT8
        else get_element_type(quantization.dtype)
    )
    return builder.add_node(
        "QuantizeLinear",
        x,
        quantization.scale,
        quantization.zero_point,
        output_dtype=output_dtype,
        **quantization.attributes,
    )


def add_dequantize(builder: Builder, x: Value, quantization: Quantization) -> Value:
    """Add a DequantizeLinear of `x`."""
    return builder.add_node(
        "DequantizeLinear",
        x,
        quantization.scale,
        quantization.zero_point,
        **quantization.attributes,
    )


def add_qdq_pair(builder: Builder, x: Value, quantization: Quantization | None = None) -> Value:
    """Quantize `x` and dequantize it again, with `quantization` (default: random)."""
    quantization = quantization or draw_quantization(builder, x)
    return add_dequantize(builder, add_quantize(builder, x, quantization), quantization)


def make_quantized_value(
    builder: Builder, shape: Any, dtype: Any, constant_probability: float
) -> Value:
    """Create a constant or graph input with random elements of the quantized `dtype`."""
    distribution = (
        "quarters" if get_format(dtype).is_float else builder.choose("wide", "wide", "integer")
    )
    return builder.make_random_value(shape, dtype, distribution, constant_probability)


@register_generator("QuantizeLinear DequantizeLinear")
def _generate_quantize_or_dequantize(builder: Builder, op: str) -> None:
    """Add an `op` node. A QuantizeLinear is dequantized at random, and always if inexact."""
    x = builder.draw_operand("QuantizeLinear")
    quantization = draw_quantization(builder, x, per_axis_probability=0.5)
    if op == "QuantizeLinear":
        quantized = add_quantize(builder, x, quantization)
        if quantized.tensor.is_exact and builder.draw_bool(0.6):
            return
    else:
        quantized = make_quantized_value(builder, x.shape, quantization.dtype, 0.4)
    add_dequantize(builder, quantized, quantization)


@register_generator("DynamicQuantizeLinear")
def _generate_dynamic_quantize(builder: Builder, op: str) -> None:
    """Add a DynamicQuantizeLinear node, followed by DequantizeLinear or a scaled MatMulInteger."""
    x = builder.draw_operand(op, 1)
    quantized, scale, zero_point = builder.add_multi_output_node(op, x, outputs=3)
    if not quantized.tensor.is_exact or builder.draw_bool(0.3):
        builder.add_node("DequantizeLinear", quantized, scale, zero_point)
        return
    dtype, columns = builder.choose(INT8, UINT8), builder.draw_int(1, 4)
    zero_point_shape = builder.choose((), (columns,))
    weights = make_quantized_value(builder, [x.shape[-1], columns], dtype, 0.9)
    product = builder.add_node(
        "MatMulInteger",
        quantized,
        weights,
        zero_point,
        builder.draw_optional(make_zero_point(builder, dtype, zero_point_shape), 0.7),
    )
    output_scale = builder.add_node(
        "Mul",
        scale,
        builder.make_random_value(
            builder.choose(zero_point_shape, (1, 1), (columns,)), FLOAT32, "positive", 1
        ),
    )
    y = builder.add_node(
        "Mul", builder.add_node("Cast", product, to=get_element_type(FLOAT32)), output_scale
    )
    if builder.draw_bool(0.5):
        builder.add_node(
            "Add", y, builder.draw_value_like(y, builder.draw_broadcast_shape(y.shape))
        )


@register_generator("MatMulInteger ConvInteger QLinearMatMul QLinearConv")
def _generate_integer_product(builder: Builder, op: str) -> None:
    """Add an integer or QLinear MatMul or Conv, per tensor or per output channel."""
    input_dtype, is_conv = builder.choose(UINT8, UINT8, INT8), "Conv" in op
    weight_dtype, attributes = builder.choose(INT8, input_dtype), dict[str, Any]()
    if is_conv:
        x = make_quantized_value(
            builder,
            [
                builder.draw_int(1, 2),
                builder.draw_int(1, 4),
                *(builder.draw_int(2, 5) for _ in range(builder.draw_int(1, 2))),
            ],
            input_dtype,
            0.03,
        )
        weight_shape, attributes = draw_conv_parameters(builder, op, x)
    else:
        x = make_quantized_value(
            builder, draw_shape(builder.random, builder.draw_int(1, 3)), input_dtype, 0.03
        )
        weight_shape = [x.shape[-1], builder.draw_int(1, 5)]
    weights, channels = (
        make_quantized_value(builder, weight_shape, weight_dtype, 0.8),
        [weight_shape[0 if is_conv else 1]],
    )
    weight_parameter_shape = channels if builder.draw_bool(0.3) else []
    zero_points = (
        make_zero_point(builder, input_dtype),
        make_zero_point(builder, weight_dtype, weight_parameter_shape),
    )
    if "Integer" in op:
        builder.add_node(
            op,
            x,
            weights,
            *(builder.draw_optional(zero_point, 0.7) for zero_point in zero_points),
            **attributes,
        )
        return
    scales = [
        builder.make_value(np.full(sizes, builder.choose(*SCALES)), FLOAT32)
        for sizes in ((), weight_parameter_shape)
    ]
    output_quantization = Quantization(
        builder.make_value(builder.choose(0.37, 3.1, 17.3), FLOAT32),
        make_zero_point(builder, input_dtype),
        input_dtype,
        {},
    )
    bias = builder.draw_optional(
        builder.make_random_value(channels, INT32, "wide", 0.9), 0.6 * is_conv
    )
    y = builder.add_node(
        op,
        x,
        scales[0],
        zero_points[0],
        weights,
        scales[1],
        zero_points[1],
        output_quantization.scale,
        output_quantization.zero_point,
        bias,
        **attributes,
    )
    if not y.tensor.is_exact:
        add_dequantize(builder, y, output_quantization)


def add_qdq_operator(builder: Builder, op: str = "", form: QdqForm | None = None) -> None:
    """Add `op` between DequantizeLinear and QuantizeLinear in `form`. Both default to random."""
    require("." not in op)
    op, dtype, input_quantizations = (
        op or builder.choose(*QDQ_OPS),
        _draw_quantized_dtype(builder),
        list[Quantization](),
    )
    if form or builder.opset < 19 or builder.draw_bool(0.7):
        builder.float_dtype = FLOAT32
    outputs = ("float", "shared", "shared", "random", "random", "calibrated")
    output, has_float_boundary, has_float_bias = form or QdqForm(
        "calibrated"
        if op in _OUTPUT_RANGES and builder.draw_bool(0.5)
        else builder.choose(*outputs),
        builder.draw_bool(0.45),
        builder.draw_bool(0.2),
    )

    def make_dequantized_input(x: Value, input_index: int) -> Value:
        """Return a DequantizeLinear output to use instead of `x` as input `input_index`."""
        is_weight = x.name in builder.constants and input_index > 0
        if has_float_bias and input_index == 2 and op in BIASED_OPS:
            return builder.make_weights(x.shape, x.dtype, "normal")
        if (
            input_index == 2
            and op in BIASED_OPS
            and len(input_quantizations) == 2
            and builder.draw_bool(0.85)
        ):
            require(
                not input_quantizations[0].attributes
                and input_quantizations[1].scale.shape in ((), x.shape)
            )
            bias_scale = (
                input_quantizations[0].scale.tensor.array
                * input_quantizations[1].scale.tensor.array
                * builder.choose(1, 1, 1, 2)
            )
            quantization = Quantization(
                builder.make_value(bias_scale, x.dtype, 1),
                None,
                INT32,
                {"axis": 0} if bias_scale.ndim else {},
            )
            return add_dequantize(
                builder, builder.make_random_value(x.shape, INT32, "wide", 1), quantization
            )
        if (
            input_quantizations
            and not is_weight
            and not input_quantizations[0].attributes
            and builder.draw_bool(0.4)
        ):
            quantization = input_quantizations[0]
        elif is_weight:
            quantization = draw_quantization(
                builder,
                x,
                builder.choose(dtype, INT8, _draw_quantized_dtype(builder)),
                0.35,
                0 if op == "Conv" else x.rank - 1,
            )
        else:
            quantization = draw_quantization(builder, x, dtype, 0.04)
        input_quantizations.append(quantization)
        if is_weight or (x.name in builder.feeds and not has_float_boundary):
            return add_dequantize(
                builder,
                make_quantized_value(builder, x.shape, quantization.dtype, is_weight),
                quantization,
            )
        return add_qdq_pair(builder, x, quantization)

    def dequantize_inputs(name: str, inputs: list[Any]) -> list[Any]:
        """Return `inputs` with the float data dequantized, for the first node named `op` only."""
        if name != op:
            return inputs
        builder.input_hook = None
        is_data = [
            x
            and x.dtype == builder.float_dtype
            and (index == 0 or (op != "Clip" and builder.draw_bool(0.92)))
            for index, x in enumerate(inputs)
        ]
        return [
            make_dequantized_input(x, index) if is_data[index] else x
            for index, x in enumerate(inputs)
        ]

    builder.input_hook = dequantize_inputs
    preferred_dtype, builder.preferred_dtype = builder.preferred_dtype, builder.float_dtype
    try:
        OPERATOR_GENERATORS[op](builder, op)
    finally:
        builder.preferred_dtype = preferred_dtype
    require(input_quantizations)
    y = builder.operand_pool[-1]
    if y.dtype != builder.float_dtype or output == "float":
        return
    if not form and builder.draw_bool(0.15):
        OPERATOR_GENERATORS[name := builder.choose("Relu", "Clip")](builder, name)
    if output == "calibrated":
        quantization = calibrate_quantization(builder, builder.operand_pool[-1], dtype, op)
    elif output == "shared" and not input_quantizations[0].attributes:
        quantization = input_quantizations[0]
    else:
        quantization = draw_quantization(builder, y, dtype, 0.04)
    quantized = add_quantize(builder, builder.operand_pool[-1], quantization)
    # A requested form has no tie, which would make its tolerance several steps.
    require(quantized.tensor.is_exact or not form)
    if not quantized.tensor.is_exact or has_float_boundary:
        add_dequantize(builder, quantized, quantization)
