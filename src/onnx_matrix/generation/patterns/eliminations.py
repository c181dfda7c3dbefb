"""Patterns of nodes that an optimiser may remove or merge with their like."""

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.elementwise import add_clip, draw_second_operand
from onnx_matrix.generation.movement import add_reshape, add_slice, add_transpose
from onnx_matrix.generation.patterns.parts import add_binary, add_cast, add_consumer
from onnx_matrix.generation.quantized import add_qdq_pair
from onnx_matrix.generation.reductions import REDUCTIONS
from onnx_matrix.generation.values import BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8


def add_no_op(builder: Builder) -> None:
    """Add a node that is, or nearly is, an identity, between two unary nodes."""
    x = builder.add_node(builder.choose("Neg", "Abs", "Identity"), builder.draw_operand("Add"))
    op = builder.choose(
        "Add", "Sub", "Mul", "Div", "Pow", "Expand", "Cast", "Slice", "Dropout", "Reshape"
    )
    if op in ("Add", "Sub", "Mul", "Div", "Pow"):
        x = add_binary(builder, op, x, float(op not in ("Add", "Sub")))
    elif op == "Cast":
        x = add_cast(builder, x, x.dtype)
    elif op == "Slice":
        x = add_slice(builder, x)
    else:
        x = builder.add_node(op, x, shape=builder.choose(x.shape, [1] * x.rank, (1, *x.shape), [1]))
    builder.add_node(builder.choose("Neg", "Abs"), x)


def add_arithmetic_chain(builder: Builder) -> None:
    """Add a multiplication by a reciprocal, or a chain of two or three binary nodes."""
    x = builder.draw_operand("Div")
    if builder.draw_bool(0.3):
        x = builder.add_node(
            "Div",
            builder.make_scalar(x, builder.choose(1, 1, 1, 2)),
            builder.make_random_value(x.shape, x.dtype, "positive", 0.1),
        )
        add_binary(
            builder, "Mul", x, builder.draw_value_like(x, builder.draw_broadcast_shape(x.shape))
        )
        return
    for _ in range(builder.draw_int(2, 3)):
        x = add_binary(
            builder,
            builder.choose("Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"),
            x,
            draw_second_operand(builder, x),
        )


def add_clamp_chain(builder: Builder) -> None:
    """Add two consecutive Relu or Clip nodes, at random followed by a QDQ pair."""
    x = builder.draw_operand("Relu")
    for _ in range(2):
        x = builder.add_node("Relu", x) if builder.draw_bool(0.4) else add_clip(builder, x)
    if builder.draw_bool(0.4):
        add_qdq_pair(builder, x)


def add_cast_chain(builder: Builder) -> None:
    """Add two or three Cast nodes, at random with other nodes between them."""
    x = builder.draw_operand("Cast")
    for _ in range(builder.draw_int(2, 3)):
        x = add_cast(
            builder,
            x,
            builder.choose(FLOAT16, FLOAT32, FLOAT32, FLOAT64, INT32, INT64, INT8, UINT8, BOOL),
        )
        if builder.draw_bool(0.25):
            x = add_consumer(builder, x, "Transpose", "Reshape", "Add", "MatMul", "Relu", "Equal")
    if builder.draw_bool(0.2):
        builder.add_node("Shape", x)


def add_transpose_pair(builder: Builder) -> None:
    """Add two Transpose nodes with one or two other operators between them."""
    x = add_transpose(builder, builder.draw_operand("Transpose", 2))
    for _ in range(builder.draw_int(1, 2)):
        x = add_consumer(
            builder,
            x,
            *"Add Mul Relu Softmax Concat Split Pad Slice Tile Squeeze Unsqueeze ArgMax".split(),
            *"Shape Reshape Resize Gather Cast Where MaxPool QuantizeLinear Transpose".split(),
            *("Sum", "PRelu", builder.choose(*REDUCTIONS), builder.choose(*REDUCTIONS)),
        )
    add_transpose(builder, x)


def add_negated_where(builder: Builder) -> None:
    """Add Where nodes whose condition is a negated comparison."""
    x = builder.draw_operand("Less")
    condition = builder.add_node(
        "Not",
        builder.add_node(
            builder.choose("Less", "Greater", "Equal"), x, draw_second_operand(builder, x)
        ),
    )
    for _ in range(builder.draw_int(1, 2)):
        builder.add_node(
            "Where",
            builder.add_node("Not", condition) if builder.draw_bool(0.2) else condition,
            x,
            draw_second_operand(builder, x),
        )


def add_similar_nodes(builder: Builder) -> None:
    """Add two equal or nearly equal nodes, which common subexpression elimination may merge."""
    x, op = (
        builder.draw_operand("Add", 1),
        builder.choose(
            *"Elu LeakyRelu Softmax Transpose Cast Slice Gather ArgMax Pad Clip".split(),
            "ConstantOfShape",
            *REDUCTIONS[:3],
        ),
    )
    for _ in range(2):
        builder.add_node("Identity", add_consumer(builder, x, op))


def add_reshape_chain(builder: Builder) -> None:
    """Add a chain of shape-changing nodes, or a Reshape whose shape is computed in the graph."""
    x = builder.draw_operand("Reshape", 1, 4)
    if builder.draw_bool(0.5):
        for _ in range(builder.draw_int(2, 3)):
            x = (
                add_reshape(builder, x)
                if builder.draw_bool(0.4)
                else add_consumer(
                    builder,
                    x,
                    *"Squeeze Unsqueeze Flatten Slice Concat Expand Tile Pad Gather".split(),
                )
            )
        return
    # The nodes that exporters emit for `x.view(x.size(0), -1)`.
    shape = builder.add_node(
        "Shape",
        x if builder.draw_bool(0.8) else builder.draw_value_like(x, x.shape[::-1]),
        start=None,
        end=None,
    )
    sizes = [
        builder.add_node(
            "Unsqueeze",
            builder.add_node(
                "Gather", shape, builder.make_value(builder.draw_axis(x.rank), INT64, 1)
            ),
            axes=[0],
        )
        for _ in range(builder.draw_int(1, 2))
    ]
    builder.add_node(
        "Reshape",
        x,
        builder.add_node(
            "Concat",
            *builder.random.sample([*sizes, builder.make_value([-1], INT64, 1)], len(sizes) + 1),
            axis=0,
        ),
    )
