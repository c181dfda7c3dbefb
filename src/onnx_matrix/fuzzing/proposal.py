"""Defines `Proposal`: a graph to run, with how it is judged and where it came from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_matrix.cases.case import Case
from onnx_matrix.fuzzing.steps import Origin
from onnx_matrix.generation.builder import Kernel, get_kernel
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.reduction.evaluators import Evaluator

BOUNDING_EVALUATOR = Evaluator()


class Proposal(NamedTuple):
    """An evaluated graph case."""

    graph_case: GraphCase
    kernels: Sequence[Kernel]  # The first is its opset.
    evaluator: Evaluator = BOUNDING_EVALUATOR
    target: str = ""  # The corpus's target whose graph it is a mutant of, if any.
    model: str = ""  # The user's model that it descends from, if any.
    mutation_names: Sequence[str] = ()
    steps: Mapping[str, Origin] = {}  # By the first output of each node, if the search chose them.

    def make_case(self, name: str = "graph") -> Case:
        """Return the runnable case `name`."""
        return self.evaluator.make_case(self.graph_case, name)

    def describe_origin(self, seed: int) -> str:
        """Return a sentence on how the search of `seed` made the graph."""
        source = f"cut from {self.model} with" if self.model else "generated from"
        mutations = (
            f", and mutated ({', '.join(self.mutation_names)})" if self.mutation_names else ""
        )
        return f"It was {source} seed {seed}{mutations}."


def get_opset_kernel(opset: int) -> Kernel:
    """Return the kernel that stands for the support of `opset` as a whole."""
    return "opset", opset, ""


def list_kernels(graph_case: GraphCase) -> list[Kernel]:
    """Return the opset of the evaluated `graph_case`, and the kernels of its main graph."""
    opset, values = graph_case.opset, graph_case.values[0]
    return [get_opset_kernel(opset), *(get_kernel(x, opset, values) for x in graph_case.nodes)]
