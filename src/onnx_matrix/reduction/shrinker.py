"""Minimisation of a failing graph case, with the expected values recomputed at each step."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.reduction.editing import iterate_node_sites
from onnx_matrix.reduction.evaluators import Evaluator
from onnx_matrix.reduction.extraction import find_boundary, find_constant_values
from onnx_matrix.reduction.simplifications import SIMPLIFICATIONS
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.evaluation import Values
from onnx_matrix.reference.graph import Graph, Node, TensorType
from onnx_matrix.reference.tensor import Tensor

Transformation = Callable[[GraphCase], Iterable[GraphCase]]
_MAX_SUBGRAPH_CALLS, _MAX_ROUNDS = 6, 3
# A smaller body is reduced one node at a time, which keeps the node that calls it.
_MIN_EXTRACTED_BODY_NODES = 6


def minimize_nodes(
    nodes: list[int], is_failing: Callable[[list[int]], bool]
) -> Iterator[list[int]]:
    """Yield successively smaller subsets of `nodes` for which `is_failing` is true.

    This is delta debugging: it removes chunks of adjacent nodes, halving the chunk size, until no
    single node can be removed.
    """
    chunk_size = len(nodes)
    while chunk_size > 1 or len(nodes) > 1:
        chunk_size, previous_count = (min(chunk_size, len(nodes)) + 1) // 2, len(nodes)
        for start in reversed(range(0, previous_count, chunk_size)):
            remaining = nodes[:start] + nodes[start + chunk_size :]
            if remaining and is_failing(remaining):
                yield (nodes := remaining)
        if chunk_size == 1 and len(nodes) == previous_count:
            return


class Shrinker:
    """A greedy search for a smaller graph case for which `is_failing` is true.

    `best` is always the smallest failing case so far, so `is_failing` may raise to stop early.
    """

    def __init__(
        self,
        graph_case: GraphCase,
        is_failing: Callable[[GraphCase], bool],
        evaluator: Evaluator | None = None,
    ) -> None:
        self._evaluator = evaluator or Evaluator()
        self.best, self._is_failing, self._tried_hashes = graph_case, is_failing, set[int]()

    def select_outputs(self, outputs: Sequence[str]) -> None:
        """Restrict `best` to `outputs`, if it still fails with only those."""
        self._accept_first_failing([self.best._replace(outputs=outputs)])

    def drop_nodes(self) -> None:
        """Remove nodes, outputs and data sets from `best`, or replace it by a subgraph."""
        self._accept_first_failing(_simplify_feeds(self.best))
        self._find_failing_subset(self.best)
        while self._accept_first_failing(self._extract_subgraphs()):
            self._find_failing_subset(self.best)
        self._find_failing_branch()
        self._apply_until_fixpoint(
            [_remove_outputs, _bypass_nodes, _simplify_feeds, _simplify_subgraphs]
        )

    def simplify_case(self) -> None:
        """Simplify the attributes, optional inputs, types, values and shapes of `best`."""
        for _ in range(_MAX_ROUNDS):
            previous_best = self.best
            self._apply_until_fixpoint(
                [*SIMPLIFICATIONS, _simplify_subgraphs, _bypass_nodes, self._remove_single_nodes]
            )
            self._apply_until_fixpoint([_replace_nodes_with_neg])
            if self.best is previous_best:
                return

    def _find_failing_subset(self, graph_case: GraphCase) -> None:
        """Set `best` to a minimal failing subset of the nodes of `graph_case`, if there is one."""

        def try_subset(node_indices: list[int]) -> bool:
            """Return whether the nodes at `node_indices` fail alone, and if so make them `best`."""
            return self._accept_first_failing(self._extract_nodes(graph_case, node_indices))

        # Most bugs need only one or two nodes, and a candidate that passes needs no new worker.
        if not any(map(try_subset, _iterate_small_subsets(graph_case))):
            list(minimize_nodes(list(range(len(graph_case.nodes))), try_subset))

    def _apply_until_fixpoint(self, transformations: Sequence[Transformation]) -> None:
        """Apply each of `transformations` in turn to `best`, until none of its candidates fails."""
        for transformation in transformations:
            while self._accept_first_failing(transformation(self.best)):
                pass

    def _accept_first_failing(self, candidates: Iterable[GraphCase]) -> bool:
        """Set `best` to the first new, valid and failing candidate. Return whether there is one."""
        for candidate in candidates:
            try:
                graph_case = self._evaluator.evaluate_case(candidate)
            except UndefinedError:
                continue
            model = self._evaluator.serialize_model(graph_case)
            data = (
                tuple(x.flat) if x.dtype == object else x.tobytes()
                for feed in graph_case.feeds
                for x in feed.values()
            )
            if (key := hash((model, graph_case.runs, *data))) in self._tried_hashes:
                continue
            self._tried_hashes.add(key)
            if self._evaluator.is_valid(graph_case) and self._is_failing(graph_case):
                self.best = graph_case
                return True
        return False

    def _extract_nodes(self, graph_case: GraphCase, indices: Sequence[int]) -> Iterator[GraphCase]:
        """Yield the nodes at `indices` as a case, unless they cannot form one."""
        weight_names = graph_case.constants.keys() - graph_case.feeds[0].keys()
        return _make_case_from_nodes(
            graph_case,
            [graph_case.nodes[index] for index in indices],
            graph_case.values,
            find_constant_values(graph_case.nodes, weight_names),
            self._evaluator.can_be_output,
        )

    def _remove_single_nodes(self, graph_case: GraphCase) -> Iterator[GraphCase]:
        """Yield candidates that each lack one node."""
        indices = range(len(graph_case.nodes))
        for removed in indices if len(indices) > 1 else ():
            yield from self._extract_nodes(graph_case, [x for x in indices if x != removed])

    def _list_calls(self) -> list[tuple[Graph, Values]]:
        """Return the first few subgraph calls of `best`, with the values in the scope of each."""
        has_subgraphs = any(node.subgraphs for node in self.best.nodes)
        calls = self._evaluator.iterate_calls(self.best) if has_subgraphs else ()
        return list(itertools.islice(calls, _MAX_SUBGRAPH_CALLS))

    def _extract_body_nodes(
        self, graph_case: GraphCase, body: Graph, nodes: Sequence[Node], values: Values
    ) -> Iterator[GraphCase]:
        """Yield `nodes` of the subgraph `body` as a case, with the `values` of one call."""
        return _make_case_from_nodes(
            graph_case._replace(dynamic_axes=frozenset(), outputs=list(body.outputs)),
            nodes,
            [values],
            find_constant_values(body.nodes, _get_constant_names(graph_case, body)),
            self._evaluator.can_be_output,
        )

    def _extract_subgraphs(self) -> Iterator[GraphCase]:
        """Yield the first few subgraph calls of `best` as standalone cases."""
        for body, values in self._list_calls():
            yield from self._extract_body_nodes(self.best, body, body.nodes, values)

    def _find_failing_branch(self) -> None:
        """Set `best` to an If with a minimal failing subset of the nodes of a large subgraph."""
        graph_case = self.best

        def try_subset(body: Graph, values: Values, indices: list[int]) -> bool:
            nodes = [body.nodes[index] for index in indices]
            cases = self._extract_body_nodes(graph_case, body, nodes, values)
            return self._accept_first_failing(_wrap_in_branch(x, body, values) for x in cases)

        for body, values in self._list_calls():
            if len(body.nodes) >= _MIN_EXTRACTED_BODY_NODES and self.best is graph_case:
                indices = list(range(len(body.nodes)))
                list(minimize_nodes(indices, functools.partial(try_subset, body, values)))


def _iterate_small_subsets(graph_case: GraphCase) -> Iterator[list[int]]:
    """Yield the index of each single node, then each producer-consumer pair in a small graph."""
    nodes = graph_case.nodes
    yield from ([index] for index in reversed(range(len(nodes))) if len(nodes) > 1)
    for first, second in itertools.combinations(
        range(len(nodes)) if 2 < len(nodes) < 40 else (), 2
    ):
        if not set(nodes[first].outputs).isdisjoint(nodes[second].referenced_names):
            yield [first, second]


def _make_case_from_nodes(
    graph_case: GraphCase,
    nodes: Sequence[Node],
    value_sets: Sequence[Values],
    constant_names: set[str],
    can_be_output: Callable[[object], bool],
) -> Iterator[GraphCase]:
    """Yield one case of `nodes`, with a data set for each of `value_sets`.

    Inputs in `constant_names` become constants. Yield nothing if an input is not a tensor, or if
    its rank differs between data sets.
    """
    input_names, output_names = find_boundary(nodes, graph_case.outputs)
    outputs = [name for name in output_names if can_be_output(value_sets[0][name])]
    if all(type(value_sets[0][name]) is Tensor for name in input_names):
        constants = {
            name: value_sets[0][name].array for name in input_names if name in constant_names
        }
        feeds = [
            {name: values[name].array for name in input_names if name not in constant_names}
            for values in value_sets
        ]
        axes = [
            (name, axis)
            for name, x in feeds[0].items()
            for axis in range(x.ndim)
            if (name, axis) in graph_case.dynamic_axes
            or x.shape[axis : axis + 1] != feeds[-1][name].shape[axis : axis + 1]
        ]
        if all(x.ndim == feeds[-1][name].ndim for name, x in feeds[0].items()):
            yield graph_case._replace(
                nodes=nodes,
                constants={**graph_case.constants, **constants},
                feeds=feeds,
                outputs=outputs,
                dynamic_axes=frozenset(axes),
            )


def _get_constant_names(graph_case: GraphCase, body: Graph) -> set[str]:
    """Return the names of the constants in the scope of `body`, a subgraph of `graph_case`."""
    return {*graph_case.constants, *body.constants} - set(graph_case.feeds[0])


def _wrap_in_branch(graph_case: GraphCase, body: Graph, values: Values) -> GraphCase:
    """Return `graph_case`, which has nodes of `body`, as the branch that an If takes.

    The constants of `body` stay inside. `values` are those in its scope.
    """
    local_constants = {x: y for x, y in graph_case.constants.items() if x in body.constants}
    outputs = [name for name in graph_case.outputs if type(values[name]) is Tensor]
    types = [TensorType(values[name].dtype, [None] * values[name].rank) for name in outputs]
    zeros = {f"{name}_else": np.zeros_like(values[name].array) for name in outputs}
    branches = {
        "then_branch": Graph(
            graph_case.nodes, {}, local_constants, dict(zip(outputs, types, strict=True))
        ),
        "else_branch": Graph(
            [Node("Constant", [], [name], {"value": x}) for name, x in zeros.items()],
            {},
            {},
            dict(zip(zeros, types, strict=True)),
        ),
    }
    node = Node("If", ["branch_condition"], [f"{name}_if" for name in outputs], branches)
    return graph_case._replace(
        nodes=[node],
        constants={x: y for x, y in graph_case.constants.items() if x not in local_constants},
        feeds=[{**graph_case.feeds[0], "branch_condition": np.array(True)}],
        outputs=node.outputs,
    )


def _simplify_feeds(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates with one run, one data set, static shapes, or one input default fewer."""
    if graph_case.runs > 1:
        yield graph_case._replace(runs=1)
    if graph_case.dynamic_axes or len(graph_case.feeds) > 1:
        yield from (
            graph_case._replace(feeds=[feed], dynamic_axes=frozenset()) for feed in graph_case.feeds
        )
    if len(graph_case.feeds) > 1:
        yield from (graph_case._replace(feeds=[feed]) for feed in graph_case.feeds)
    for name in sorted(graph_case.constants.keys() & graph_case.feeds[0].keys()):
        yield graph_case._replace(
            constants={key: x for key, x in graph_case.constants.items() if key != name}
        )


def _remove_outputs(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates that each lack one graph output."""
    for removed in graph_case.outputs if len(graph_case.outputs) > 1 else ():
        yield graph_case._replace(outputs=[name for name in graph_case.outputs if name != removed])


def _bypass_nodes(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates in which a node's consumers read its input, or its producer's, instead."""
    for index, bypassed in enumerate(graph_case.nodes):
        if (output := bypassed.outputs[0]) in graph_case.outputs:
            continue
        producer_inputs = [
            node.inputs[0]
            for node in graph_case.nodes[:index]
            if node.inputs and bypassed.inputs[:1] == node.outputs[:1]
        ]
        for source in filter(None, [*bypassed.inputs[:2], *producer_inputs]):
            nodes = [
                node._replace(
                    inputs=[source if name == output != "" else name for name in node.inputs]
                )
                for node in graph_case.nodes
            ]
            yield graph_case._replace(nodes=nodes)


def _replace_nodes_with_neg(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates in which a first or a last node becomes Neg, or else Identity.

    This normalises a failure that needs some node in that position, but no particular operator.
    """
    for node, replace in iterate_node_sites(graph_case) if len(graph_case.nodes) > 1 else ():
        is_first = not graph_case.arrays.keys().isdisjoint(node.inputs[:1])
        is_last = node.inputs and not set(node.outputs).isdisjoint(graph_case.outputs)
        if node.op not in ("Neg", "Identity") and (is_first or is_last):
            sources, outputs = filter(None, node.inputs[:2]), filter(None, node.outputs)
            for source, op, output in itertools.product(sources, ("Neg", "Identity"), outputs):
                yield replace(Node(op, [source], [output], {}))


def _simplify_subgraphs(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates in which one node of a subgraph becomes an Identity of one of its inputs."""
    main_nodes = set(map(id, graph_case.nodes))
    for node, replace in reversed(list(iterate_node_sites(graph_case))):
        if id(node) not in main_nodes and node.op != "Identity":
            for source in dict.fromkeys(node.referenced_names[:3]):
                yield replace(Node("Identity", [source], node.outputs[:1], {}))
