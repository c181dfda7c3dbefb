"""How the candidates of a shrinker get their values and become cases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_matrix.cases.case import Case
from onnx_matrix.generation.graph_case import GraphCase, can_be_output, find_required_nodes
from onnx_matrix.protocol.model_backend import type_of
from onnx_matrix.reduction.extraction import Subgraph
from onnx_matrix.reference.boundary import export_value, import_value
from onnx_matrix.reference.conditions import UndefinedError, require
from onnx_matrix.reference.evaluation import (
    SubgraphCalls,
    Values,
    evaluate_graph,
    find_operator,
    resume_operator,
)
from onnx_matrix.reference.graph import Graph, Node, TensorType, from_proto, read_opsets, to_model
from onnx_matrix.reference.simulation import Simulation
from onnx_matrix.reference.stepwise import compute_model_outputs
from onnx_matrix.reference.tensor import Tensor


def convert_to_graph_case(
    model: onnx.ModelProto, input_sets: Sequence[Sequence[Any]], run_count: int = 1
) -> GraphCase:
    """Return `model` as an unevaluated case. Raise UndefinedError if it has no such form."""
    require(not model.functions)
    require(all(isinstance(x, np.ndarray) for inputs in input_sets for x in inputs))
    graph = from_proto(model.graph, onnx.numpy_helper.to_array)
    names = [name for name in graph.inputs if name not in graph.constants]
    feeds = [dict(zip(names, inputs, strict=True)) for inputs in input_sets]
    opset = read_opsets(model).get("", 13)
    return GraphCase(
        graph.nodes, dict(graph.constants), feeds, list(graph.outputs), opset, runs=run_count
    )


class Evaluator:
    """Evaluates candidates as `fuzz` does: with an error bound, and only if nothing is in doubt."""

    def evaluate_case(self, candidate: GraphCase) -> GraphCase:
        """Return `candidate`, pruned and with its values. Raise UndefinedError if it has none."""
        return candidate.prune_and_evaluate()

    def serialize_model(self, graph_case: GraphCase) -> bytes:
        """Return the model of the evaluated `graph_case`."""
        return graph_case.serialize_model()

    def make_case(self, graph_case: GraphCase, name: str) -> Case:
        """Return the evaluated `graph_case` as a runnable case."""
        return graph_case.make_case(name)

    def is_valid(self, graph_case: GraphCase) -> bool:
        """Return whether onnx's checker accepts the evaluated `graph_case`."""
        return not graph_case.find_checker_error()

    def can_be_output(self, value: Any) -> bool:
        """Return whether a backend's result for `value` can be judged."""
        return can_be_output(value)

    def iterate_calls(self, graph_case: GraphCase) -> Iterator[tuple[Graph, Values]]:
        """Yield each evaluation of a subgraph of the main graph, with the values in its scope."""
        calls: SubgraphCalls = []
        graph = Graph(graph_case.nodes, {}, graph_case.constants, {})
        for feed in graph_case.feeds:
            inputs = {name: Tensor.from_array(x) for name, x in feed.items()}
            evaluate_graph(graph, graph_case.opset, inputs, calls)
        return iter(calls)

    def evaluate_if_valid(self, candidate: GraphCase) -> GraphCase | None:
        """Return `candidate` evaluated, or None if it is undefined or the checker rejects it."""
        with suppress(UndefinedError):
            if self.is_valid(graph_case := self.evaluate_case(candidate)):
                return graph_case
        return None


class ExactEvaluator(Evaluator):
    """Evaluates candidates from `model` with the float64 reference, which takes any valid model.

    A candidate has one data set. `make_subgraph_case` gives it the tolerance of the original.
    """

    def __init__(
        self, model: onnx.ModelProto, make_subgraph_case: Callable[[Subgraph], Case]
    ) -> None:
        self._opsets = {domain: x for domain, x in read_opsets(model).items() if domain}
        self._declared_outputs = {info.name: info for info in model.graph.output}
        self._make_subgraph_case = make_subgraph_case

    def evaluate_case(self, candidate: GraphCase) -> GraphCase:
        nodes = find_required_nodes(candidate.nodes, candidate.outputs)
        consumed = {name for node in nodes for name in node.referenced_names}
        constants, feed = (
            {name: x for name, x in arrays.items() if name in consumed}
            for arrays in (candidate.constants, candidate.feeds[0])
        )
        values = {name: import_value(x) for name, x in (constants | feed).items()}
        values |= self._compute_values(nodes, candidate.opset, values)
        outputs = set(candidate.outputs)
        require(outputs and outputs <= values.keys() - constants.keys() - feed.keys())
        require(all(self._find_output_info(name, values[name]) for name in outputs))
        return candidate._replace(nodes=nodes, constants=constants, feeds=[feed], values=[values])

    def make_model(self, graph_case: GraphCase) -> onnx.ModelProto:
        """Return the model of the evaluated `graph_case`."""
        inputs = {name: TensorType(x.dtype, x.shape) for name, x in graph_case.feeds[0].items()}
        graph = Graph(graph_case.nodes, inputs, graph_case.constants, {})
        model = self._convert_graph(graph, graph_case.opset)
        infos = (self._find_output_info(y, graph_case.values[0][y]) for y in graph_case.outputs)
        model.graph.output.extend(filter(None, infos))
        return model

    def serialize_model(self, graph_case: GraphCase) -> bytes:
        return bytes(self.make_model(graph_case).SerializeToString())

    def make_case(self, graph_case: GraphCase, name: str) -> Case:
        outputs = [export_value(graph_case.values[0][y]) for y in graph_case.outputs]
        inputs = list(graph_case.feeds[0].values())
        return self._make_subgraph_case(Subgraph(self.make_model(graph_case), inputs, outputs))

    def is_valid(self, graph_case: GraphCase) -> bool:
        try:
            onnx.checker.check_model(self.make_model(graph_case), full_check=True)
        except onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError:
            return False
        return True

    def can_be_output(self, value: Any) -> bool:
        return True

    def iterate_calls(self, graph_case: GraphCase) -> Iterator[tuple[Graph, Values]]:
        (outer_values,) = graph_case.values
        for node in graph_case.nodes:
            if node.subgraphs and (function := find_operator(node, graph_case.opset)):
                coroutine, results = function(*map(outer_values.get, node.inputs)), None
                while True:
                    with Simulation().activate():
                        step = resume_operator(node, coroutine, results)
                    if isinstance(step, list):
                        break
                    body, arguments = step
                    values = outer_values | {k: import_value(x) for k, x in body.constants.items()}
                    values |= zip(body.inputs, arguments, strict=False)
                    values |= self._compute_values(body.nodes, graph_case.opset, values)
                    yield body, values
                    results = [values[name] for name in body.output_names]

    def _compute_values(self, nodes: Sequence[Node], opset: int, values: Values) -> Values:
        """Return the outputs of `nodes` by name, given the `values` that they read."""
        names = [name for node in nodes for name in node.outputs if name]
        read_names = {name for node in nodes for name in node.referenced_names} - set(names)
        require(read_names <= values.keys())
        outputs: Mapping[str, TensorType] = dict.fromkeys(names, TensorType(None, ()))
        model = self._convert_graph(Graph(nodes, {}, {}, outputs), opset)
        try:
            results = compute_model_outputs(model, {x: export_value(values[x]) for x in read_names})
        except (AttributeError, TypeError) as error:
            # No schema has checked the inputs of a vendor's operator.
            raise UndefinedError(str(error)) from error
        return dict(zip(names, map(import_value, results), strict=True))

    def _convert_graph(self, graph: Graph, opset: int) -> onnx.ModelProto:
        """Return `graph` as a model that imports the original's version of each other domain."""
        model = to_model(graph, opset)
        for item in model.opset_import:
            item.version = self._opsets.get(item.domain, item.version)
        min_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        model.ir_version = max(model.ir_version, min_version)
        return model

    def _find_output_info(self, name: str, value: Any) -> onnx.ValueInfoProto | None:
        """Return the declaration of the output `name`, or None if `value` does not imply one."""
        exported = export_value(value)
        sample = exported[0] if isinstance(exported, list) and exported else exported
        if isinstance(sample, np.ndarray):
            return helper.make_value_info(name, type_of(exported))
        return self._declared_outputs.get(name)
