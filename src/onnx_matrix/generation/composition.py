"""Ways to apply any operator or pattern: twice, to one value as two operands, or in a subgraph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.control import MAX_DEPTH
from onnx_matrix.generation.graph_case import can_be_output
from onnx_matrix.generation.values import BOOL, INT64
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.tensor import Tensor

Step = Callable[[Builder], object]  # It adds one operator or pattern.


def repeat_step(builder: Builder, step: Step) -> None:
    """Add the nodes of `step` twice, with the same constants and another first input.

    An optimiser must then find a name for each rewritten copy, and leave a shared constant intact.
    """
    start = len(builder.nodes)
    step(builder)
    nodes = builder.nodes[start:]
    require(nodes and not any(node.subgraphs for node in nodes))
    produced = {name for node in nodes for name in node.outputs}
    variable_inputs = [
        name
        for node in nodes
        for name in node.inputs
        if name and name not in produced and name not in builder.constants
    ]
    new_names = {}
    for name in variable_inputs[:1]:
        require(can_be_output(tensor := builder.values[name]))
        rotated = np.roll(tensor.array, 1)
        new_names[name] = builder.make_value(rotated, constant_probability=0).name
    for node in nodes:
        inputs = [new_names.get(name, name) for name in node.inputs]
        outputs = builder.append_node(node._replace(inputs=inputs))
        new_names.update(zip(filter(None, node.outputs), (y.name for y in outputs), strict=True))


def alias_operands(builder: Builder, step: Step) -> None:
    """Add the nodes of `step`, in some of which one value replaces two inputs of its type."""

    def replace_operand(_: str, inputs: list[Any]) -> list[Any]:
        pairs = [
            (x, index)
            for x in inputs
            for index, other in enumerate(inputs)
            if x and other and x.name != other.name and x.name not in builder.constants
            if type(x.tensor) is type(other.tensor) is Tensor and x.dtype == other.dtype
            if x.shape == other.shape
        ]
        if not pairs or builder.draw_bool(0.3):
            return inputs
        x, index = builder.choose(*pairs)
        return [*inputs[:index], x, *inputs[index + 1 :]]

    builder.input_hook = replace_operand
    step(builder)
    builder.input_hook = None


def _add_body(builder: Builder, step: Step) -> list[Value]:
    """Apply `step` to the `builder` of a subgraph, and return the values for its outputs."""
    require(builder.depth <= MAX_DEPTH and not builder.is_large)
    step(builder)
    consumed = {name for node in builder.nodes for name in node.referenced_names}
    results = {name for node in builder.nodes for name in node.outputs} - consumed
    outputs = [value for value in builder.operand_pool if value.name in results]
    require(outputs)
    return outputs


def nest_in_branch(builder: Builder, step: Step) -> None:
    """Add an If that takes a branch with the nodes of `step`. The other branch may be a copy."""
    taken = other = builder.build_subgraph([], lambda body_builder: _add_body(body_builder, step))
    if builder.draw_bool(0.6):
        other = builder.build_subgraph(
            [],
            lambda body_builder: [
                body_builder.make_random_value(builder.values[name].shape, dtype)
                for name, (dtype, _) in taken.outputs.items()
            ],
        )
    is_true = builder.draw_bool(0.5)
    builder.add_node(
        "If",
        builder.make_value(is_true, BOOL, 0.3),
        then_branch=taken if is_true else other,
        else_branch=other if is_true else taken,
        outputs=len(taken.outputs),
    )


def nest_in_loop(builder: Builder, step: Step) -> None:
    """Add a Loop whose scan outputs are the results of the nodes of `step`."""
    require(builder.opset >= 11)  # Until then, a Loop needs a loop-carried value.
    body = builder.build_subgraph(
        [Tensor.from_array(0, INT64), Tensor.from_array(True)],
        lambda body_builder, _, condition: [condition, *_add_body(body_builder, step)],
    )
    trip_count, condition = builder.draw_int(1, 2), builder.make_value(True, BOOL)
    builder.add_node(
        "Loop",
        builder.make_value(trip_count, INT64, 0.6),
        condition,
        body=body,
        outputs=len(body.outputs) - 1,
    )


# A repeat weights a composition.
COMPOSITIONS = (
    repeat_step,
    repeat_step,
    alias_operands,
    nest_in_branch,
    nest_in_branch,
    nest_in_loop,
)
