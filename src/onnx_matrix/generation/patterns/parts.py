"""The nodes and operands that several patterns share."""

from typing import Any

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.elementwise import add_clip
from onnx_matrix.generation.registry import OPERATOR_GENERATORS
from onnx_matrix.reference.registry import get_element_type

_ACTIVATIONS = """
    Relu Relu Clip Sigmoid Tanh LeakyRelu HardSigmoid HardSwish Elu Selu Softplus
    ThresholdedRelu
""".split()


def add_binary(builder: Builder, op: str, x: Value, other: Value | float) -> Value:
    """Add `op(x, other)`, at random with swapped operands or with a number `other` perturbed."""
    if not isinstance(other, Value):
        other = builder.make_scalar(
            x,
            other
            if builder.draw_bool(0.93)
            else builder.choose(other + 1, other * 1.01, -other, other * 2),
        )
    is_swapped = builder.draw_bool(0.5 if op in ("Add", "Mul") else 0.06)
    return builder.add_node(op, *((other, x) if is_swapped else (x, other)))


def make_weight(builder: Builder, x: Value, typical_shape: Any) -> Value:
    """Create a weight for `x`, of `typical_shape` or of a random shape that broadcasts with `x`."""
    return builder.make_random_value(
        typical_shape if builder.draw_bool(0.6) else builder.draw_broadcast_shape(x.shape),
        x.dtype,
        "quarters",
        0.9,
    )


def add_activation(builder: Builder, x: Value) -> Value:
    """Add a random activation of `x`."""
    op = builder.choose(*_ACTIVATIONS)
    return add_clip(builder, x) if op == "Clip" else builder.add_node(op, x)


def add_consumer(builder: Builder, x: Value, *ops: str) -> Value:
    """Add one of `ops`, most likely with `x` as its input, and return the newest operand."""
    builder.operand_pool.append(x)
    OPERATOR_GENERATORS[op := builder.choose(*ops)](builder, op)
    return builder.operand_pool[-1]


def add_cast(builder: Builder, x: Value, dtype: Any) -> Value:
    """Add a Cast of `x` to `dtype`."""
    return builder.add_node("Cast", x, to=get_element_type(dtype))
