"""GraphCase: a graph with its inputs and expected values, as generated and as shrunk."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnx_matrix.cases.case import (
    FUZZ_SUITE,
    Case,
    Cost,
    InMemorySource,
    OutputOverrides,
    OutputRule,
)
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.evaluation import Values, evaluate_graph
from onnx_matrix.reference.graph import Graph, Node, TensorType, to_model
from onnx_matrix.reference.registry import VENDOR_SCHEMAS
from onnx_matrix.reference.simulation import Array
from onnx_matrix.reference.tensor import Tensor

# An output whose tolerance exceeds this fraction of its magnitude could hide nearly any bug.
_MAX_RELATIVE_TOLERANCE = 0.15
_last_serialized: tuple[GraphCase, bytes] | None = None


class GraphCase(NamedTuple):
    """A graph with one or more sets of inputs, and the reference values of its tensors."""

    nodes: Sequence[Node]
    constants: Mapping[str, Array]  # A constant that is also fed is that input's default.
    feeds: Sequence[Mapping[str, Array]]  # One for each data set.
    outputs: Sequence[str]
    opset: int
    dynamic_axes: frozenset[tuple[str, int]] = frozenset()  # (input, axis), declared symbolic.
    runs: int = 1
    values: Sequence[Values] = ()  # One for each data set; empty before evaluation.

    def prune_and_evaluate(self) -> GraphCase:
        """Return a copy without unused nodes, constants and inputs, and with `values` computed.

        Raise UndefinedError if the graph is invalid or an output cannot be checked.
        """
        nodes = find_required_nodes(self.nodes, self.outputs)
        consumed = {name for node in nodes for name in node.referenced_names}
        constants = {name: value for name, value in self.constants.items() if name in consumed}
        feeds = [
            {name: value for name, value in feed.items() if name in consumed} for feed in self.feeds
        ]
        produced = {name for node in nodes for name in node.outputs}
        require(
            self.outputs
            and produced >= set(self.outputs)
            and consumed <= {*produced, *constants, *feeds[0]}
        )
        graph, values = Graph(nodes, {}, constants, {}), []
        for feed in feeds:
            values.append(
                evaluate_graph(
                    graph, self.opset, {name: Tensor.from_array(x) for name, x in feed.items()}
                )
            )
            require(all(can_be_output(values[-1][name]) for name in self.outputs))
            require(all(values[-1][name].rank == values[0][name].rank for name in self.outputs))
        axes = frozenset(pair for pair in self.dynamic_axes if pair[0] in feeds[0])
        return self._replace(
            nodes=nodes, constants=constants, feeds=feeds, dynamic_axes=axes, values=values
        )

    @property
    def graph(self) -> Graph:
        """The graph with its inputs and outputs declared. It requires `values`."""

        def get_input_dims(name: str) -> list[int | str]:
            """Return the dimensions of input `name`; a dynamic one is named after its sizes."""
            axes = enumerate(zip(*(feed[name].shape for feed in self.feeds), strict=True))
            return [
                f"n{'_'.join(map(str, sizes))}" if (name, axis) in self.dynamic_axes else sizes[0]
                for axis, sizes in axes
            ]

        first_values, is_dynamic = self.values[0], bool(self.dynamic_axes) or len(self.feeds) > 1
        inputs = {
            name: TensorType(x.dtype, get_input_dims(name) if is_dynamic else x.shape)
            for name, x in self.feeds[0].items()
        }
        outputs = {
            name: TensorType(
                first_values[name].dtype,
                [None] * first_values[name].rank if is_dynamic else first_values[name].shape,
            )
            for name in self.outputs
        }
        return Graph(self.nodes, inputs, self.constants, outputs)

    @property
    def arrays(self) -> dict[str, Array]:
        """The constants and the first data set's inputs, by name."""
        return {**self.constants, **self.feeds[0]}

    @property
    def model(self) -> onnx.ModelProto:
        """The graph as an ONNX model."""
        return to_model(self.graph, self.opset)

    def serialize_model(self) -> bytes:
        """Return `model` as bytes. A candidate is hashed, checked and run in a row."""
        global _last_serialized
        if not (latest := _last_serialized) or latest[0] is not self:
            _last_serialized = latest = self, self.model.SerializeToString()
        return latest[1]

    @property
    def data_sets(self) -> list[DataSet]:
        """The inputs and expected outputs for each of `feeds`."""
        has_default = not self.constants.keys().isdisjoint(self.feeds[0])
        return [
            DataSet(
                [x for name, x in feed.items() if name not in self.constants],
                [values[name].array for name in self.outputs],
                {},
                dict(feed) if has_default else None,
            )
            for feed, values in zip(self.feeds, self.values, strict=True)
        ]

    def make_case(self, name: str) -> Case:
        """Return a runnable case of the fuzz suite, with the reference tolerance of each output."""
        rules = {
            output: OutputRule(
                overrides=OutputOverrides(
                    rtol=0, atol=max(values[output].tolerance for values in self.values)
                )
            )
            for output in self.outputs
        }
        content = CaseData(self.serialize_model(), list(self.outputs), self.data_sets)
        cost = Cost.SMALL if self.runs == 1 else Cost.NORMAL
        return Case(
            id=f"{FUZZ_SUITE}/{name}",
            suite=FUZZ_SUITE,
            outputs=rules,
            source=InMemorySource(content),
            cost=cost,
            runs=self.runs,
        )

    def resize_axes(self, axes: Iterable[tuple[str, int]], size: int) -> GraphCase:
        """Return an unevaluated copy in which each (array name, axis) in `axes` has `size`."""
        constants, feeds = dict(self.constants), [dict(feed) for feed in self.feeds]
        for name, axis in axes:
            for arrays in (constants, *feeds):
                if name in arrays:
                    arrays[name] = resize_axis(arrays[name], axis, size)
        return self._replace(
            nodes=[*map(erase_subgraph_dims, self.nodes)], constants=constants, feeds=feeds
        )

    def find_checker_error(self) -> str:
        """Return the error from onnx's checker and shape inference, or "" if there is none.

        This is a check independent of the reference evaluator. With dynamic shapes, each data set
        is also checked with static ones.
        """
        static_cases = (
            self._replace(feeds=[feed], values=[values], dynamic_axes=frozenset())
            for feed, values in zip(self.feeds, self.values, strict=True)
        )
        try:
            for graph_case in (
                (self, *static_cases) if self.dynamic_axes or len(self.feeds) > 1 else [self]
            ):
                onnx.checker.check_model(graph_case.serialize_model(), full_check=True)
                if graph := _cut_vendor_nodes(graph_case):
                    onnx.checker.check_model(to_model(graph, self.opset), full_check=True)
        except (
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
            ValueError,
        ) as error:
            return str(error)
        return ""


def _cut_vendor_nodes(graph_case: GraphCase) -> Graph | None:
    """Return the graph with an input for each output of a vendor's node in its main graph.

    onnx's shape inference ignores every error after a node for which it has no schema. Return None
    if no standard node follows such a node.
    """
    is_vendor = [node.qualified_op in VENDOR_SCHEMAS for node in graph_case.nodes]
    if is_vendor == sorted(is_vendor):
        return None
    graph, values = graph_case.graph, graph_case.values[0]
    is_dynamic = graph_case.dynamic_axes or len(graph_case.feeds) > 1
    inputs = {
        name: TensorType(y.dtype, [None] * y.rank if is_dynamic else y.shape)
        for node in itertools.compress(graph.nodes, is_vendor)
        for name in node.outputs
        if (y := values.get(name))
    }
    nodes = [node for node in graph.nodes if node.qualified_op not in VENDOR_SCHEMAS]
    return graph._replace(nodes=nodes, inputs={**graph.inputs, **inputs})


def can_be_output(value: Any) -> bool:
    """Return whether `value` is a tensor that is exact, or has a tolerance tight enough to test."""
    if type(value) is not Tensor:
        return False
    if value.is_exact:
        return True
    return (
        value.format.is_float
        and value.tolerance <= _MAX_RELATIVE_TOLERANCE * value.max_abs + 1e-3 < math.inf
    )


def find_required_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Return those of `nodes` that `outputs` depend on, in their topological order."""
    required_names, required_nodes = set(outputs), []
    for node in reversed(nodes):
        if not required_names.isdisjoint(node.outputs):
            required_names.update(node.referenced_names)
            required_nodes.append(node)
    return required_nodes[::-1]


def resize_axis(array: Array, axis: int, size: int) -> Array:
    """Return `array` cropped or repeated to `size` along `axis`.

    If that axis is empty, each element is 1, or "a" in an array of strings.
    """
    if array.shape[axis]:
        return array.take(np.arange(size), axis, mode="wrap")
    shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
    return np.full(shape, "a" if array.dtype == object else 1, array.dtype)


def erase_subgraph_dims(node: Node) -> Node:
    """Return `node` with unknown dimensions in its subgraphs, so that shapes may change."""

    def erase_dims(declared: Mapping[str, TensorType]) -> dict[str, TensorType]:
        return {
            name: TensorType(dtype, [None] * len(dims)) for name, (dtype, dims) in declared.items()
        }

    bodies = {
        key: Graph(
            [*map(erase_subgraph_dims, body.nodes)],
            erase_dims(body.inputs),
            body.constants,
            erase_dims(body.outputs),
        )
        for key, body in node.attributes.items()
        if isinstance(body, Graph)
    }
    return node._replace(attributes={**node.attributes, **bodies}) if bodies else node
