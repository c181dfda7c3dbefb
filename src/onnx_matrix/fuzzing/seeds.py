"""Defines `Seed`, a subgraph of a user's model, and how it is evaluated and made smaller."""

from typing import NamedTuple

import onnx

from onnx_matrix.cases.case import FUZZ_SUITE, Case, InMemorySource
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.output_rules import infer_output_rules
from onnx_matrix.fuzzing.mutation import has_only_finite_values
from onnx_matrix.fuzzing.mutation.whole_graph import replace_size
from onnx_matrix.fuzzing.proposal import BOUNDING_EVALUATOR
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.reduction.editing import list_all_nodes, list_data_axes, resize_axes
from onnx_matrix.reduction.evaluators import Evaluator, ExactEvaluator
from onnx_matrix.reduction.extraction import Subgraph
from onnx_matrix.reference.tensor import Tensor

_MAX_CROPPED_SIZE = 16


class Seed(NamedTuple):
    """An unevaluated subgraph of `model`, with that model's constants and intermediate values."""

    model: str
    graph_case: GraphCase
    opsets: dict[str, int]  # Of the model, by domain.
    element_count: int  # Of all its tensors, which is a measure of its cost.

    def evaluate_graph(self) -> tuple[GraphCase, Evaluator] | None:
        """Return the evaluated graph and its evaluator, or None if it cannot be judged.

        If the reference gives no error bound for it, its rounding is simulated.
        """
        if graph_case := BOUNDING_EVALUATOR.evaluate_if_valid(self.graph_case):
            return graph_case, BOUNDING_EVALUATOR
        imports = [onnx.helper.make_opsetid(*item) for item in self.opsets.items()]
        evaluator = ExactEvaluator(onnx.ModelProto(opset_import=imports), _make_simulated_case)
        graph_case = evaluator.evaluate_if_valid(self.graph_case)
        is_finite = graph_case and has_only_finite_values(graph_case)
        return (graph_case, evaluator) if graph_case and is_finite else None

    def crop_axes(self) -> Seed | None:
        """Return the seed with all its long axes cropped, or else those that only its inputs have.

        That is much cheaper, and keeps the scales. Return None if neither is valid.
        """
        # A vendor's quantized operators take the shapes of standard ones, and the others do not.
        if any(node.domain and node.op[0] != "Q" for node in list_all_nodes(self.graph_case)):
            return None
        axes = list_data_axes(self.graph_case)
        long_sizes = {size for size in axes.values() if size > _MAX_CROPPED_SIZE}
        weight_sizes = {
            size for (name, _), size in axes.items() if name in self.graph_case.constants
        }
        for old_sizes in filter(None, (long_sizes, long_sizes - weight_sizes)):
            graph_case = self.graph_case
            for old_size in sorted(old_sizes):
                # A multiple of the block size of a runtime's layout stays one.
                size = _MAX_CROPPED_SIZE - old_size % _MAX_CROPPED_SIZE // 2
                sizes = {axis: size for axis in axes if axes[axis] == old_size}
                graph_case = replace_size(resize_axes(graph_case, sizes), old_size, size)
            if evaluated := (cropped := self._replace(graph_case=graph_case)).evaluate_graph():
                tensors = (x for x in evaluated[0].values[0].values() if type(x) is Tensor)
                return cropped._replace(element_count=sum(x.data.size for x in tensors))
        return None


def _make_simulated_case(subgraph: Subgraph) -> Case:
    """Return a case whose tolerance comes from simulated rounding, like that of a user's model."""
    model, inputs, outputs = subgraph
    names = [info.name for info in model.graph.output]
    content = CaseData(model.SerializeToString(), names, [DataSet(inputs, outputs, {})])
    return Case(
        id=f"{FUZZ_SUITE}/graph",
        suite=FUZZ_SUITE,
        has_derived_tolerance=True,
        outputs=infer_output_rules(model),
        source=InMemorySource(content),
    )
