"""Operator generators for control flow, sequences and optionals."""

from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.registry import OPERATOR_GENERATORS, register_generator
from onnx_matrix.generation.values import BOOL, INT64
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.registry import get_element_type
from onnx_matrix.reference.tensor import Tensor

MAX_DEPTH = 2
_SHAPE_PRESERVING_OPS = (
    "Add Sub Mul Neg Abs Relu Tanh Max Min Clip Identity Softmax Where CumSum If Loop Scan".split()
)


def _add_shape_preserving_nodes(builder: Builder, x: Value) -> Value:
    """Add random nodes after `x`, and return the last value with its shape and dtype."""
    builder.operand_pool.append(x)
    for _ in range(builder.draw_int(1, 2)):
        op = builder.choose(*_SHAPE_PRESERVING_OPS)
        builder.try_step(OPERATOR_GENERATORS[op], op)
    matches: list[Value] = [
        y for y in builder.operand_pool if (y.shape, y.dtype) == (x.shape, x.dtype)
    ]
    return matches[-1]


def _draw_small_operand(builder: Builder, min_rank: int = 0, op: str = "Relu") -> Value:
    """Return an `op` input of rank 0 to 3. Raise UndefinedError in a deep or large graph."""
    require(builder.depth < MAX_DEPTH and not builder.is_large)
    return builder.draw_operand(op, min_rank, 3)


@register_generator("If")
def _generate_if(builder: Builder, op: str) -> None:
    """Add an If node whose branches each compute one or two outputs from the same value."""
    x, output_count = _draw_small_operand(builder), builder.choose(1, 1, 2)
    branches = [
        builder.build_subgraph(
            [],
            lambda body_builder: [
                _add_shape_preserving_nodes(body_builder, x) for _ in range(output_count)
            ],
        )
        for _ in range(2)
    ]
    condition = builder.make_random_value(
        builder.choose((), (), (1,)), BOOL, constant_probability=0.4
    )
    builder.add_node(
        op, condition, then_branch=branches[0], else_branch=branches[1], outputs=output_count
    )


@register_generator("Loop")
def _generate_loop(builder: Builder, op: str) -> None:
    """Add a Loop node with one loop-carried value, and at random a condition and a scan output."""
    x, has_scan_output, has_condition = (
        _draw_small_operand(builder),
        builder.draw_bool(0.5),
        builder.draw_bool(0.7),
    )

    def build_body(
        body_builder: Builder, iteration: Value, should_continue: Value, state: Value
    ) -> list[Value]:
        """Return the body's outputs: the condition, the next state and any scan output."""
        if has_condition and builder.draw_bool(0.5):
            should_continue = body_builder.add_node(
                "Less", iteration, body_builder.make_value(builder.draw_int(0, 2), INT64, 1)
            )
        if builder.draw_bool(0.3):
            state = body_builder.add_node(
                "Add", state, body_builder.add_node("Cast", iteration, to=get_element_type(x.dtype))
            )
        next_state = _add_shape_preserving_nodes(body_builder, state)
        return [
            should_continue,
            next_state,
            *[builder.choose(state, next_state, iteration)] * has_scan_output,
        ]

    body = builder.build_subgraph(
        [Tensor.from_array(0, INT64), Tensor.from_array(True), x.tensor], build_body
    )
    trip_count = builder.make_value(builder.draw_int(0, 3), INT64, 0.6)
    condition = builder.make_value(builder.draw_bool(0.9), BOOL, 0.6) if has_condition else None
    builder.add_node(op, trip_count, condition, x, body=body, outputs=1 + has_scan_output)


@register_generator("Scan")
def _generate_scan(builder: Builder, op: str) -> None:
    """Add a Scan node with one state, one scan input and one scan output."""
    x = _draw_small_operand(builder, 1)
    axis = builder.draw_axis(x.rank)
    require(0 < x.shape[axis] <= 5)
    scan_element = x.tensor.with_data(np.take(x.tensor.data, 0, axis))
    state = builder.draw_value_like(x, scan_element.shape)

    def build_body(body_builder: Builder, previous_state: Value, element: Value) -> list[Value]:
        """Return the body's outputs: the next state and the scan output."""
        next_state = body_builder.add_node(
            builder.choose("Add", "Sub", "Max"), previous_state, element
        )
        return [next_state, _add_shape_preserving_nodes(body_builder, next_state)]

    attributes: dict[str, Any] = {
        "scan_input_axes": [axis] if axis else None,
        "scan_output_axes": builder.draw_optional([builder.draw_axis(x.rank)]),
        **{
            f"scan_{side}_directions": builder.draw_optional([1], 0.4)
            for side in ("input", "output")
        },
    }
    builder.add_node(
        op,
        state,
        x,
        body=builder.build_subgraph([state.tensor, scan_element], build_body),
        num_scan_inputs=1,
        outputs=2,
        **attributes,
    )


@register_generator(
    "SequenceConstruct SequenceEmpty SplitToSequence SequenceInsert SequenceErase SequenceMap "
    "SequenceAt SequenceLength ConcatFromSequence"
)
def _generate_sequence(builder: Builder, op: str) -> None:
    """Add nodes that create a sequence, may modify it, and read it. One of them is `op`."""
    x = _draw_small_operand(builder, 1, "SplitToSequence")

    def choose_op(*op_names: str) -> str:
        """Return `op` if it is among `op_names`, and otherwise a random one of them."""
        return op if op in op_names else builder.choose(*op_names)

    def make_position() -> Value:
        """Create a random index, possibly negative, into `sequence`."""
        return builder.make_value(
            builder.draw_int(-len(sequence.tensor.items), len(sequence.tensor.items) - 1),
            INT64,
            0.7,
        )

    create_op, modify_op = (
        choose_op("SequenceConstruct", "SplitToSequence", "SequenceEmpty"),
        choose_op("", "SequenceInsert", "SequenceErase", "SequenceMap"),
    )
    if create_op == "SequenceEmpty":
        sequence = builder.add_node(
            "SequenceInsert", builder.add_node(create_op, dtype=get_element_type(x.dtype)), x
        )
    elif create_op == "SplitToSequence":
        axis = builder.draw_axis(x.rank)
        sequence = builder.add_node(
            create_op, x, split=builder.choose(None, 2, [1, x.shape[axis] - 1]), axis=axis
        )
    else:
        sequence = builder.add_node(
            create_op, x, *(builder.draw_value_like(x) for _ in range(builder.draw_int(0, 2)))
        )
    if modify_op == "SequenceMap":
        body = builder.build_subgraph(
            sequence.tensor.items[:1],
            lambda body_builder, element: [_add_shape_preserving_nodes(body_builder, element)],
        )
        sequence = builder.add_node(modify_op, sequence, body=body)
    elif modify_op:
        inserted = (
            [builder.draw_value_like(x, sequence.tensor.items[0].shape)]
            if modify_op == "SequenceInsert"
            else []
        )
        sequence = builder.add_node(
            modify_op, sequence, *inserted, builder.draw_optional(make_position())
        )
    read_op = choose_op("SequenceAt", "SequenceLength", "ConcatFromSequence")
    builder.add_node(
        read_op,
        sequence,
        make_position() if read_op == "SequenceAt" else None,
        axis=builder.draw_axis(x.rank),
        new_axis=builder.draw_optional(1),
    )


@register_generator("Optional OptionalHasElement OptionalGetElement")
def _generate_optional(builder: Builder, op: str) -> None:
    """Add a node that reads an optional, usually with the Optional node that creates it."""
    x = _draw_small_operand(builder, op="Optional")
    optional = (
        builder.add_node("Optional", x)
        if op == "Optional" or builder.opset < 18 or builder.draw_bool(0.6)
        else x
    )
    builder.add_node("OptionalGetElement" if op == "Optional" else op, optional)
