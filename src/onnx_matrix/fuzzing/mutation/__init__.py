"""Random changes to a graph case. The reference evaluates each mutant, and rejects what is open.

A mutation is a function of an `Editor` that returns an unevaluated case, or raises UndefinedError.
"""

import math
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from random import Random
from typing import NamedTuple

from onnx_matrix.fuzzing.mutation import context, growth, nodes, whole_graph
from onnx_matrix.fuzzing.mutation.editor import Editor
from onnx_matrix.generation.builder import Kernel
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.graphs import add_dynamic_axes
from onnx_matrix.reduction.evaluators import Evaluator
from onnx_matrix.reference.conditions import UndefinedError, require
from onnx_matrix.reference.tensor import Tensor

type Mutation = Callable[[Editor], GraphCase]
# Each has a weight. These keep the values that the existing nodes read.
_CONTEXT_MUTATIONS: dict[Mutation, float] = {
    context.expose_value: 2,
    context.toggle_constant: 3,
    context.use_constant_node: 0.5,
    context.reroute_input: 5,
    context.nest_graph: 0.3,
    growth.add_consumer: 4,
}
# These keep the shapes and the types.
_PRESERVING_MUTATIONS: dict[Mutation, float] = {
    **_CONTEXT_MUTATIONS,
    growth.insert_producer: 4,
    growth.add_near_copy: 1,
    growth.splice_donor: 2,
    growth.share_operand: 2,
}
MUTATIONS: dict[Mutation, float] = {
    **_PRESERVING_MUTATIONS,
    nodes.replace_operator: 2,
    nodes.change_attribute: 6,
    nodes.change_index_constant: 4,
    nodes.swap_operands: 1,
    nodes.drop_optional_input: 2,
    nodes.change_broadcasting: 5,
    nodes.redraw_values: 4,
    whole_graph.change_dtype: 3,
    whole_graph.change_opset: 1,
    whole_graph.change_size: 4,
}
_MAX_ATTEMPTS, _MAX_NODE_COUNT, _MAX_NEW_ELEMENTS = 12, 24, 20_000


class Mutant(NamedTuple):
    """An evaluated case that onnx's checker accepts, and the mutations that made it."""

    graph_case: GraphCase
    mutation_names: list[str]


def mutate_graph_case(
    random: Random,
    parent: GraphCase,
    focus: Sequence[str],
    unsupported_kernels: Container[Kernel],
    draw_donor: Callable[[], GraphCase],
    exact_evaluator: Evaluator | None = None,
) -> Mutant | None:
    """Return `parent` after up to three mutations, or None if no attempt gives a valid graph.

    `parent` has one data set and static shapes. Most mutations are at a node that computes one of
    the values in `focus`. An `exact_evaluator` does not reject what ONNX leaves undefined, so with
    one the existing nodes keep their inputs' values.
    """
    graph_case, names, target_count = parent, list[str](), random.choice((1, 2, 2, 3))
    max_size = max(_MAX_NEW_ELEMENTS, get_max_size(parent))
    evaluator = exact_evaluator or Evaluator()
    for _ in range(_MAX_ATTEMPTS):
        indices = [i for i, node in enumerate(graph_case.nodes) if node.outputs[0] in focus]
        is_focused = indices and random.random() < 0.75
        index = random.choice(indices if is_focused else range(len(graph_case.nodes)))
        editor = Editor(random, graph_case, index, unsupported_kernels, draw_donor)
        weights = _PRESERVING_MUTATIONS if growth.has_vendor_nodes(graph_case) else MUTATIONS
        weights = _CONTEXT_MUTATIONS if exact_evaluator else weights
        (mutation,) = random.choices(list(weights), list(weights.values()))
        with suppress(UndefinedError):
            mutant = mutation(editor)
            require(len(mutant.nodes) <= max(_MAX_NODE_COUNT, len(parent.nodes) + 4))
            mutant = evaluator.evaluate_case(mutant)
            require(not exact_evaluator or has_only_finite_values(mutant))
            require(get_max_size(mutant) <= max_size)
            graph_case, names = mutant, [*names, mutation.__name__]
        if len(names) == target_count:
            break
    if (
        names
        and random.random() < 0.12
        and weights is MUTATIONS
        and not growth.has_vendor_nodes(graph_case)
    ):
        graph_case = add_dynamic_axes(editor, graph_case)
    return Mutant(graph_case, names) if names and evaluator.is_valid(graph_case) else None


def get_max_size(graph_case: GraphCase) -> int:
    """Return the element count of the largest tensor of `graph_case`."""
    tensors = (x for x in graph_case.values[0].values() if type(x) is Tensor)
    return max((math.prod(x.shape) for x in tensors), default=0)


def has_only_finite_values(graph_case: GraphCase) -> bool:
    """Return whether the outputs of `graph_case` are tensors with no NaN and no infinity."""
    outputs = (graph_case.values[0][name] for name in graph_case.outputs)
    return all(
        type(y) is Tensor and (not y.format.is_float or y.max_abs < math.inf) for y in outputs
    )
