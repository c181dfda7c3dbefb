"""Patterns of primitive nodes that an optimiser may replace with one operator."""

import math

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.elementwise import add_clip
from onnx_matrix.generation.patterns.parts import (
    add_activation,
    add_binary,
    make_weight,
)
from onnx_matrix.generation.reductions import add_matmul, add_reduction
from onnx_matrix.generation.values import INT32, INT64
from onnx_matrix.reference.conditions import require


def add_decomposed_normalization(builder: Builder) -> None:
    """Add a layer or RMS normalisation built from primitive operators."""
    x = builder.draw_operand("Sqrt", 1, 4)
    if builder.draw_bool(0.3):
        x = add_binary(
            builder,
            "Add",
            x,
            builder.make_random_value(
                builder.draw_broadcast_shape(x.shape), x.dtype, constant_probability=0.1
            ),
        )
    axes = (
        [-1 if builder.opset >= 11 else x.rank - 1]
        if builder.draw_bool(0.7)
        else builder.draw_axes(x.rank)
    )

    def add_mean(value: Value) -> Value:
        """Add a ReduceMean of `value`, usually over `axes`."""
        mean_axes = axes if builder.draw_bool(0.95) else builder.draw_axes(x.rank)
        return builder.add_node(
            "ReduceMean",
            value,
            axes=mean_axes,
            keepdims=builder.draw_optional(0, 0.04),
            noop_with_empty_axes=None,
        )

    centred = add_binary(builder, "Sub", x, add_mean(x)) if builder.draw_bool(0.65) else x
    squares = (
        add_binary(builder, "Pow", centred, 2)
        if builder.draw_bool(0.9)
        else builder.add_node("Mul", centred, centred)
    )
    deviation = builder.add_node(
        "Sqrt", add_binary(builder, "Add", add_mean(squares), builder.choose(1e-5, 0.01, 0.5))
    )
    y = add_binary(
        builder,
        "Mul",
        y := add_binary(builder, "Div", centred, deviation),
        make_weight(builder, y, y.shape[-1:]),
    )
    if builder.draw_bool(0.7):
        add_binary(builder, "Add", y, make_weight(builder, y, y.shape[-1:]))


def add_decomposed_gelu(builder: Builder) -> None:
    """Add a GELU, in its Erf or Tanh form, built from primitive operators."""
    x = builder.draw_operand("Erf")
    if builder.draw_bool(0.3):
        x = add_binary(builder, "Add", x, make_weight(builder, x, x.shape[-1:]))
    y = add_gelu(builder, x)
    if builder.draw_bool(0.6):  # Some fusions leave a graph's output alone.
        builder.add_node("Neg", y)


def add_gelu(builder: Builder, x: Value) -> Value:
    """Add the nodes of a GELU of `x`, in one of the forms that exporters write."""
    if (form := builder.choose("erf", "erf", "erf", "cube", "cube", "product")) == "erf":
        inner = builder.add_node("Erf", add_binary(builder, "Div", x, math.sqrt(2)))
    elif form == "product":
        square = add_binary(builder, "Mul", add_binary(builder, "Mul", x, 0.044715), x)
        scaled = add_binary(builder, "Mul", x, math.sqrt(2 / math.pi))
        inner = builder.add_node(
            "Tanh", add_binary(builder, "Mul", scaled, add_binary(builder, "Add", square, 1))
        )
    else:
        cube = add_binary(builder, "Mul", add_binary(builder, "Pow", x, 3), 0.044715)
        inner = builder.add_node(
            "Tanh",
            add_binary(builder, "Mul", add_binary(builder, "Add", x, cube), math.sqrt(2 / math.pi)),
        )
    gate = add_binary(builder, "Add", inner, 1)
    if builder.draw_bool(0.5):
        return add_binary(builder, "Mul", add_binary(builder, "Mul", x, 0.5), gate)
    return add_binary(builder, "Mul", add_binary(builder, "Mul", x, gate), 0.5)


def add_gated_activation(builder: Builder) -> None:
    """Add `x * gate(x)`: Swish, HardSwish, Mish, or a gate of Gelu with a bias."""
    x, variant = (
        builder.draw_operand("Sigmoid"),
        builder.choose("swish", "swish", "hard", "mish", "bias"),
    )
    if variant == "swish":
        gate = builder.add_node(
            "Sigmoid",
            add_binary(builder, "Mul", x, builder.choose(1.702, 1, 2))
            if builder.draw_bool(0.7)
            else x,
        )
    elif variant == "hard":
        gate = (
            builder.add_node("HardSigmoid", x, alpha=builder.choose(1 / 6, 1 / 6, 0.2))
            if builder.draw_bool(0.5)
            else add_binary(builder, "Div", add_clip(builder, add_binary(builder, "Add", x, 3)), 6)
        )
    elif variant == "mish":
        gate = builder.add_node("Tanh", builder.add_node("Softplus", x))
    else:
        gate = builder.add_node(
            "Gelu", add_binary(builder, "Add", x, make_weight(builder, x, x.shape[-1:]))
        )
    add_binary(builder, "Mul", x if builder.draw_bool(0.9) else builder.draw_value_like(x), gate)


def add_softmax_fusion(builder: Builder) -> None:
    """Add a Softmax as in attention or log-softmax, or one built from primitive operators."""
    x = builder.draw_operand("Softmax", 1, 4)
    if builder.draw_bool(0.5):
        x = add_binary(
            builder,
            "Add",
            add_binary(builder, "Div", add_matmul(builder, x), 8) if builder.draw_bool(0.5) else x,
            builder.make_scalar(x, -1),
        )
        y = builder.add_node("Softmax", x, axis=builder.draw_optional(builder.draw_axis(x.rank)))
        builder.add_node("Log", y) if builder.draw_bool(0.4) else add_matmul(builder, y)
    else:
        exponentials = builder.add_node(
            "Exp",
            add_binary(builder, "Sub", x, add_reduction(builder, "ReduceMax", x))
            if builder.draw_bool(0.5)
            else x,
        )
        add_binary(builder, "Div", exponentials, add_reduction(builder, "ReduceSum", exponentials))


def add_decomposed_split(builder: Builder) -> None:
    """Add a Gather or Slice for each index of an axis, which an optimiser may fuse into Split."""
    x = builder.draw_operand("Gather", 1, 4)
    x = builder.add_node(builder.choose("Neg", "Relu"), x) if builder.draw_bool(0.6) else x
    axis, gather_probability = builder.draw_axis(x.rank), builder.choose(0, 0.6, 1)
    require(1 < x.shape[axis] <= 4)
    parts, is_scalar = [], builder.draw_bool(0.5)
    for index in builder.random.sample(range(x.shape[axis]), x.shape[axis]):
        if builder.draw_bool(gather_probability):
            parts.append(
                builder.add_node(
                    "Gather",
                    x,
                    builder.make_value(
                        builder.draw_axis_sign(index, x.shape[axis]) if is_scalar else [index],
                        INT64,
                        1,
                    ),
                    axis=axis,
                )
            )
        else:
            parts.append(
                builder.add_node("Slice", x, starts=[index], ends=[index + 1], axes=[axis])
            )
    if not is_scalar and builder.draw_bool(0.5):
        builder.add_node("Concat", *parts, axis=builder.choose(axis, 0))
    elif builder.draw_bool(0.6):
        builder.add_node("Sum", *parts)


def add_gather_of_range(builder: Builder) -> None:
    """Add a Gather whose indices come from a Range, which an optimiser may turn into Slice."""
    x, dtype = builder.draw_operand("Gather", 1, 4), builder.choose(INT64, INT64, INT32)
    axis = builder.draw_axis(x.rank)
    start, limit = (
        builder.draw_int(-x.shape[axis] * builder.draw_bool(0.3), x.shape[axis]) for _ in range(2)
    )
    delta = builder.choose(1, 1, 2) * (1 if start <= limit else -1)
    bounds = (builder.make_value(number, dtype, 0.5) for number in (start, limit, delta))
    builder.add_node("Gather", x, builder.add_node("Range", *bounds), axis=axis)


def add_decomposed_space_to_depth(builder: Builder) -> None:
    """Add the strided Slice nodes and the Concat of a YOLO focus layer, in any order of phases."""
    shape = [
        builder.draw_int(1, 2),
        builder.draw_int(1, 3),
        *builder.choose((4, 4), (2, 6), (6, 4)),
    ]
    x, parts = builder.make_input(shape, builder.draw_dtype("Slice"), "quarters"), []
    x = builder.add_node("Neg", x) if builder.draw_bool(0.5) else x
    is_chained, end = builder.draw_bool(0.4), builder.choose(2**63 - 1, 2**63 - 1, 6, 4)
    phases = [(0, 0), (0, 1), (1, 0), (1, 1)]
    for phase in phases if builder.draw_bool(0.3) else builder.random.sample(phases, 4):
        part = x
        for axes in ([2], [3]) if is_chained else ([2, 3],):
            starts, count = [phase[axis - 2] for axis in axes], len(axes)
            parameters = (starts, [end] * count, axes, [2] * count)
            part = builder.add_node(
                "Slice", part, *(builder.make_value(x, INT64, 1) for x in parameters)
            )
        parts.append(part)
    y = builder.add_node("Concat", *parts, axis=builder.choose(1, 1, 1, -3, 2))
    if builder.draw_bool(0.7):
        add_activation(builder, y)
