"""Operator generators for reductions and matrix products."""

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import INT32, INT64, draw_shape
from onnx_matrix.reference.conditions import require

# Limits a product's free dimension, so that the size of a large operand is not squared.
_MAX_FREE_DIM = 33


def add_reduction(builder: Builder, op: str, x: Value) -> Value:
    """Add the reduction `op` of `x` over random axes, which may be omitted or empty."""
    is_axes_input = "axes" not in builder.get_schema(op).attributes
    axes = (
        []
        if is_axes_input and builder.draw_bool(0.1)
        else builder.draw_optional(builder.draw_axes(x.rank), 0.85)
        if x.rank
        else None
    )
    return builder.add_node(op, x, axes=axes)


REDUCTIONS = [
    f"Reduce{name}" for name in "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()
]


@register_generator(" ".join(REDUCTIONS))
def _generate_reduction(builder: Builder, op: str) -> None:
    """Add a Reduce* node; for ReduceLogSum, with a positive input."""
    x = builder.draw_operand(op)
    add_reduction(
        builder,
        op,
        builder.draw_value_like(x, distribution="positive") if op == "ReduceLogSum" else x,
    )


@register_generator("TopK")
def _generate_top_k(builder: Builder, op: str) -> None:
    """Add a TopK node. Its count is the attribute `k` or the input `K`, according to the opset."""
    x = builder.draw_operand(op, 1)
    axis = builder.draw_axis(x.rank)
    count = builder.choose(1, x.shape[axis], builder.draw_int(1, x.shape[axis]))
    builder.add_node(op, x, k=count, K=[count], axis=axis, outputs=2)


@register_generator("CumSum CumProd")
def _generate_cumulative(builder: Builder, op: str) -> None:
    """Add a CumSum or CumProd node."""
    x = builder.draw_operand(op, 1)
    builder.add_node(
        op, x, builder.make_value(builder.draw_axis(x.rank), builder.choose(INT64, INT32))
    )


def add_matmul(builder: Builder, x: Value) -> Value:
    """Add a MatMul with `x` on either side, and a vector, matrix or batch on the other."""
    require(x.rank)
    free_dim = min(_MAX_FREE_DIM, builder.choose(1, 2, 3, 4, 5, 17, x.shape[-1], x.shape[-1]))
    batch_dims = builder.draw_broadcast_shape(x.shape[:-2]) if builder.draw_bool(0.3) else []
    if builder.draw_bool(0.25):
        inner_dim = x.shape[max(-2, -x.rank)]
        return builder.add_node(
            "MatMul",
            builder.draw_value_like(
                x, [inner_dim] if builder.draw_bool(0.2) else [*batch_dims, free_dim, inner_dim]
            ),
            x,
        )
    return builder.add_node(
        "MatMul",
        x,
        builder.draw_value_like(
            x, x.shape[-1:] if builder.draw_bool(0.2) else [*batch_dims, x.shape[-1], free_dim]
        ),
    )


def add_gemm(builder: Builder, x: Value) -> Value:
    """Add a Gemm with the matrix `x` as either factor, and random transposition and bias."""
    require(x.rank == 2)
    transpose_a, transpose_b, free_dim = (
        builder.choose(0, 0, 1),
        builder.choose(0, 1),
        builder.choose(1, 2, 3, 5, min(_MAX_FREE_DIM, x.shape[0])),
    )
    if builder.draw_bool(0.2):
        (inner_dim, columns), rows = x.shape[:: 1 - 2 * transpose_b], free_dim
        factors = builder.draw_value_like(x, (rows, inner_dim)[:: 1 - 2 * transpose_a]), x
    else:
        (rows, inner_dim), columns = x.shape[:: 1 - 2 * transpose_a], free_dim
        factors = x, builder.draw_value_like(x, (inner_dim, columns)[:: 1 - 2 * transpose_b])
    bias_shape = (
        [columns]
        if builder.draw_bool(0.5)
        else builder.draw_broadcast_shape((rows, columns), False)
    )
    bias = (
        builder.draw_value_like(x, bias_shape)
        if builder.opset < 11 or builder.draw_bool(0.65)
        else None
    )
    return builder.add_node(
        "Gemm", *factors, bias, transA=transpose_a or None, transB=transpose_b or None
    )


register_generator("MatMul")(lambda builder, op: add_matmul(builder, builder.draw_operand(op, 1)))
register_generator("Gemm")(lambda builder, op: add_gemm(builder, builder.draw_operand(op, 2, 2)))


@register_generator("Einsum")
def _generate_einsum(builder: Builder, op: str) -> None:
    """Add an Einsum node with a random equation of one to three operands."""
    sizes, dtype = (
        {letter: builder.choose(1, 2, 2, 3, 4) for letter in "abcd"},
        builder.draw_dtype(op),
    )
    batch_dims = builder.draw_optional(
        draw_shape(builder.random, builder.draw_int(0, 1), False), 0.25
    )
    terms = [
        builder.random.choices("abcd", k=builder.draw_int(1, 3))
        if builder.draw_bool(0.2)
        else builder.random.sample("abcd", builder.draw_int(0, 3))
        for _ in range(builder.choose(1, 1, 2, 2, 2, 3))
    ]
    inputs = [
        builder.make_random_value(
            [*(batch_dims or ()), *map(sizes.__getitem__, term)], dtype, constant_probability=0.3
        )
        for term in terms
    ]
    ellipsis, letters = (
        "" if batch_dims is None else "...",
        sorted({letter for term in terms for letter in term}),
    )
    output_term = "".join(builder.random.sample(letters, builder.draw_int(0, len(letters))))
    equation = ",".join(
        ellipsis + "".join(term) for term in terms
    ) + f"->{ellipsis}{output_term}" * builder.draw_bool(0.8)
    require(equation)
    builder.add_node(op, *inputs, equation=equation)


@register_generator("Det")
def _generate_det(builder: Builder, op: str) -> None:
    """Add a Det node for a square matrix or a batch of them."""
    shape = [
        *draw_shape(builder.random, builder.draw_int(0, 1), False),
        *[builder.draw_int(1, 4)] * 2,
    ]
    builder.add_node(op, builder.make_random_value(shape, builder.draw_dtype(op), "quarters", 0.1))
