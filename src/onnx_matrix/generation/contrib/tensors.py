"""Operator generators for the general tensor operators."""

import numpy as np

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.contrib.registry import register_contrib
from onnx_matrix.generation.layers.windows import draw_image
from onnx_matrix.generation.registry import make_indices
from onnx_matrix.generation.values import INT32, INT64


@register_contrib("ExpandDims")
def _generate_expand_dims(builder: Builder, op: str) -> None:
    """Add an ExpandDims node."""
    x = builder.draw_operand(op, 0, 4)
    builder.add_node(op, x, builder.make_value(builder.draw_axis(x.rank + 1), INT32))


@register_contrib("UnfoldTensor")
def _generate_unfold(builder: Builder, op: str) -> None:
    """Add an UnfoldTensor node, whose windows may overlap or have gaps."""
    x = builder.draw_operand(op, 1, 4)
    axis = builder.draw_axis(x.rank)
    size, step = builder.draw_int(1, x.shape[axis]), builder.draw_optional(builder.draw_int(1, 3))
    builder.add_node(op, x, dim=axis, size=size, step=step)


@register_contrib("GatherND")
def _generate_gather_nd(builder: Builder, op: str) -> None:
    """Add a GatherND node."""
    x = builder.draw_operand(op, 1, 4)
    depth = builder.draw_int(1, x.rank)
    builder.add_node(op, x, make_indices(builder, [3, depth], min(x.shape[:depth])))


@register_contrib("Trilu")
def _generate_trilu(builder: Builder, op: str) -> None:
    """Add a Trilu node."""
    diagonal = builder.draw_optional(builder.make_value(builder.draw_int(-3, 3), INT64))
    builder.add_node(op, builder.draw_operand(op, 2), diagonal)


@register_contrib("Range")
def _generate_range(builder: Builder, op: str) -> None:
    """Add a Range node, whose step is optional."""
    dtype = builder.draw_dtype(op)
    numbers = [builder.draw_int(-6, 0), builder.draw_int(1, 9), 2][: builder.draw_int(2, 3)]
    builder.add_node(op, *(builder.make_value(number, dtype, 0.4) for number in numbers))


@register_contrib("GridSample")
def _generate_grid_sample(builder: Builder, op: str) -> None:
    """Add a GridSample node."""
    x = draw_image(builder, op, 4)
    grid = builder.make_input([x.shape[0], 2, 3, 2], x.dtype, builder.choose("unit", "normal"))
    builder.add_node(op, x, grid, mode=builder.choose(None, "bilinear", "nearest", "bicubic"))


@register_contrib("MatMulInteger16 CDist")
def _generate_pairwise(builder: Builder, op: str) -> None:
    """Add an operator that combines each row of one matrix with each vector of another."""
    rows, depth, columns = (builder.choose(1, 2, 3, 5, 17) for _ in range(3))
    is_product = "MatMul" in op
    dtype, distribution = (
        (np.dtype(np.int16), "wide") if is_product else (builder.draw_dtype(op), "quarters")
    )
    shape = [depth, columns] if is_product else [columns, depth]
    x = builder.make_input([rows, depth], dtype, distribution)
    builder.add_node(op, x, builder.make_weights(shape, dtype, distribution))
