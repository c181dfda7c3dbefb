"""The inputs and attributes that several ai.onnx.ml operators have in common."""

from typing import Any

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.values import FLOAT32, WORDS, draw_array


def draw_features(builder: Builder, op: str, max_rows: int = 6) -> Value:
    """Return an input for `op` of the shape [rows, features]: at random the newest value."""
    allowed_dtypes = builder.get_schema(op).inputs[0].types
    for value in builder.operand_pool[-1:]:
        if value.rank == 2 and value.dtype in allowed_dtypes and builder.draw_bool(0.6):
            return value
    shape = [builder.choose(1, 3, max_rows, max_rows), builder.draw_int(1, 5)]
    return builder.make_input(
        shape, builder.draw_dtype(op), builder.choose("quarters", "unit", "integer")
    )


def draw_floats(builder: Builder, count: int, distribution: str = "unit") -> list[float]:
    """Return `count` numbers for an attribute."""
    return list(draw_array(builder.random, [count], FLOAT32, distribution).tolist())


def draw_labels(builder: Builder, count: int, integer_attribute: str) -> dict[str, Any]:
    """Return the attribute for `count` classes: `integer_attribute`, or classlabels_strings."""
    if builder.draw_bool(0.3):
        return {"classlabels_strings": builder.random.sample(WORDS, count)}
    is_index = builder.draw_bool(0.6)
    return {
        integer_attribute: [*range(count)]
        if is_index
        else builder.random.sample(range(-1, 9), count)
    }
