"""Operator generators for elementwise operators and for those that create tensors."""

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    NARROW_DTYPES,
    draw_shape,
)
from onnx_matrix.reference.registry import get_element_type
from onnx_matrix.reference.tensor import get_format


@register_generator(
    "Abs Neg Sign Relu Floor Ceil Round Not BitwiseNot Identity Exp Sin Cos Tan Atan Sinh Cosh "
    "Tanh Asinh Erf Sigmoid Softplus Softsign Gelu Selu Elu Celu Mish Swish HardSigmoid HardSwish "
    "Expm1 LeakyRelu ThresholdedRelu Shrink Shape Size NonZero"
)
def _generate_unary(builder: Builder, op: str) -> None:
    """Add an `op` node with one input."""
    builder.add_node(op, builder.draw_operand(op))


@register_generator("Log Log1p Sqrt Reciprocal Asin Acos Atanh Acosh IsNaN IsInf")
def _generate_domain_restricted_unary(builder: Builder, op: str) -> None:
    """Add an `op` node with an input in its domain; for IsNaN and IsInf, with special values."""
    x = builder.draw_operand(op)
    if op.startswith("Is") or not builder.try_step(Builder.add_node, op, x):
        distribution = {"A": "above_one" if op == "Acosh" else "unit", "I": "special"}.get(
            op[0], "positive"
        )
        builder.add_node(op, builder.make_random_value(x.shape, x.dtype, distribution, 0.1))


def draw_second_operand(builder: Builder, x: Value, distribution: str = "") -> Value:
    """Return a scalar or tensor that has the dtype of `x` and broadcasts with it."""
    if builder.draw_bool(0.3) and x.dtype != BOOL:
        return builder.make_scalar(x, builder.choose(0, 1, 1, 2, -1, 0.5, 3))
    return builder.draw_value_like(x, builder.draw_broadcast_shape(x.shape), distribution)


@register_generator(
    "Add Sub Mul Div Mod And Or Xor BitwiseAnd BitwiseOr BitwiseXor BitShift Equal Less Greater "
    "LessOrEqual GreaterOrEqual"
)
def _generate_binary(builder: Builder, op: str) -> None:
    """Add an `op` node with two inputs. A divisor or a shift amount is usually positive."""
    x = builder.draw_operand(op)
    is_divisor = op in ("Div", "Mod", "BitShift") and builder.draw_bool(0.7)
    other = draw_second_operand(builder, x, "positive" if is_divisor else "")
    builder.add_node(op, *((x, other) if is_divisor or builder.draw_bool(0.6) else (other, x)))


@register_generator("Sum Mean Max Min")
def _generate_variadic(builder: Builder, op: str) -> None:
    """Add an `op` node with one to four inputs."""
    x = builder.draw_operand(op)
    builder.add_node(
        op,
        x,
        *(
            builder.draw_value_like(x) if builder.opset < 8 else draw_second_operand(builder, x)
            for _ in range(builder.draw_int(0, 3))
        ),
    )


@register_generator("Pow")
def _generate_pow(builder: Builder, op: str) -> None:
    """Add a Pow node, whose exponent may have another dtype from opset 12."""
    x = builder.draw_operand(op)
    dtype = (
        builder.choose(x.dtype, x.dtype, FLOAT32, INT64, INT32) if builder.opset >= 12 else x.dtype
    )
    exponent = builder.make_scalar(
        x._replace(dtype=dtype), builder.choose(0, 1, 2, 2, 3, 0.5, -1, -2, 1.5)
    )
    builder.add_node(
        op,
        x,
        exponent
        if builder.draw_bool(0.7)
        else builder.make_random_value(builder.draw_broadcast_shape(x.shape), dtype, "positive"),
    )


@register_generator("PRelu SwiGLU")
def _generate_parametric_activation(builder: Builder, op: str) -> None:
    """Add a PRelu node with a broadcast slope, or a SwiGLU node with two equal shapes."""
    x = builder.draw_operand(op)
    builder.add_node(
        op,
        x,
        builder.draw_value_like(
            x, builder.draw_broadcast_shape(x.shape, False) if op == "PRelu" else None
        ),
    )


def add_clip(builder: Builder, x: Value) -> Value:
    """Add a Clip of `x` with random bounds, each of which may be omitted."""
    bounds = {
        "min": builder.choose(None, -2, -1, 0, 0, 1),
        "max": builder.choose(None, -1, 0, 1, 2, 6),
    }
    if builder.opset < 11:
        return builder.add_node(
            "Clip",
            x,
            **{key: None if bound is None else float(bound) for key, bound in bounds.items()},
        )
    if not get_format(x.dtype).is_float and builder.draw_bool(0.3):
        return builder.add_node(
            "Clip", x, *(builder.make_random_value((), x.dtype, "large") for _ in bounds)
        )
    dtype_min = get_format(x.dtype).low
    return builder.add_node(
        "Clip",
        x,
        *(
            None if bound is None else builder.make_value(max(bound, dtype_min), x.dtype)
            for bound in bounds.values()
        ),
    )


register_generator("Clip")(lambda builder, op: add_clip(builder, builder.draw_operand(op)))


@register_generator("Where")
def _generate_where(builder: Builder, op: str) -> None:
    """Add a Where node, whose condition may be an existing boolean value."""
    x = builder.draw_operand("Identity")
    bool_values = [
        value for value in builder.operand_pool if value.dtype == BOOL and not builder.is_large
    ]
    condition = (
        builder.choose(*bool_values)
        if bool_values and builder.draw_bool(0.5)
        else builder.make_random_value(
            builder.draw_broadcast_shape(x.shape), BOOL, constant_probability=0.3
        )
    )
    builder.add_node(op, condition, *builder.random.sample([x, draw_second_operand(builder, x)], 2))


@register_generator("Cast CastLike BitCast")
def _generate_cast(builder: Builder, op: str) -> None:
    """Add a conversion to a random dtype; for BitCast, to an integer of the same width."""
    x, dtype = builder.draw_operand(op), builder.choose(*FLOATS[9:], *INTEGERS, BOOL, BOOL)
    if builder.opset >= 19 and builder.draw_bool(0.1):
        dtype = builder.choose(*NARROW_DTYPES)
    if op == "CastLike":
        builder.add_node(op, x, builder.make_random_value(draw_shape(builder.random, 1), dtype))
    else:
        builder.add_node(
            op,
            x,
            to=get_element_type(
                np.dtype(f"{builder.choose('i', 'u')}{x.dtype.itemsize}")
                if op == "BitCast"
                else dtype
            ),
        )


@register_generator("Dropout")
def _generate_dropout(builder: Builder, op: str) -> None:
    """Add a Dropout node, whose ratio is an attribute or an input according to the opset."""
    x, ratio = builder.draw_operand(op), builder.choose(0.0, 0.25)
    if builder.opset < 12:
        builder.add_node(op, x, ratio=builder.draw_optional(ratio))
    else:
        training = builder.draw_optional(builder.make_value(builder.draw_bool(0.3), BOOL))
        builder.add_node(
            op,
            x,
            builder.draw_optional(builder.make_value(ratio, FLOAT32), 0.7),
            training,
            outputs=builder.draw_int(1, 2),
        )


@register_generator("Constant ConstantOfShape")
def _generate_constant(builder: Builder, op: str) -> None:
    """Add a node that takes the value (Constant) or shape (ConstantOfShape) of an operand."""
    x = builder.draw_operand("Shape")
    if op == "Constant":
        builder.add_node(op, value=x.tensor.array)
    else:
        shape = (
            builder.add_node("Shape", x)
            if builder.draw_bool(0.5)
            else builder.make_value(x.shape, INT64)
        )
        builder.add_node(
            op,
            shape,
            value=builder.draw_optional(np.array([builder.choose(0, 1, 3)], x.dtype), 0.8),
        )


@register_generator("EyeLike")
def _generate_eye_like(builder: Builder, op: str) -> None:
    """Add an EyeLike node."""
    builder.add_node(
        op,
        builder.draw_operand(op, 2, 2),
        dtype=builder.draw_optional(get_element_type(builder.choose(FLOAT32, INT32, INT64))),
    )


@register_generator("Range")
def _generate_range(builder: Builder, op: str) -> None:
    """Add a Range node. An int64 range may start near 2**31 or 2**53."""
    dtype = builder.draw_dtype(op)
    base = builder.choose(0, 0, 2**31 - 4, 2**53 + 1) if dtype == INT64 else 0
    start_limit_delta = (
        base + builder.draw_int(-6, 6),
        base + builder.draw_int(-6, 9),
        builder.choose(1, 2, -1, -3, 0.5),
    )
    builder.add_node(op, *(builder.make_value(number, dtype, 0.6) for number in start_limit_delta))
