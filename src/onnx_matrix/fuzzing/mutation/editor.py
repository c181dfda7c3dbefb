"""Defines `Editor`, a Builder that starts from an existing graph case and one of its nodes."""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Sequence
from random import Random

from onnx_matrix.generation.builder import Builder, Kernel, Value
from onnx_matrix.generation.graph_case import GraphCase, can_be_output
from onnx_matrix.generation.values import INT32, INT64
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.graph import Graph, Node

# Any values are valid in every input of these, and not only in the first.
BROADCASTING_OPS = set(
    """Add Sub Mul Div Pow Mod Min Max Sum Mean Where PRelu And Or Xor BitwiseAnd BitwiseOr
    BitwiseXor Equal Less Greater LessOrEqual GreaterOrEqual MatMul Gemm""".split()
)
_ALL_DATA_OPS = {*BROADCASTING_OPS, "Concat", "Conv", "ConvTranspose", "Einsum"}
_NAME_NUMBER = re.compile(r"\d+$")


class Editor(Builder):
    """Edits `graph_case`, which has one data set, at its node `node_index`.

    `nodes` has only the new nodes, and `make_mutant` inserts them. `draw_donor` returns another
    graph to splice in.
    """

    def __init__(
        self,
        random: Random,
        graph_case: GraphCase,
        node_index: int,
        unsupported_kernels: Container[Kernel],
        draw_donor: Callable[[], GraphCase],
    ) -> None:
        super().__init__(random, graph_case.opset, unsupported_kernels)
        self.graph_case, self.node_index, self.draw_donor = graph_case, node_index, draw_donor
        self.node = graph_case.nodes[node_index]
        self.feeds, self.constants = dict(graph_case.feeds[0]), dict(graph_case.constants)
        self.values = dict(graph_case.values[0])
        self.next_operand: Value | None = None  # The next generator takes it as its first input.
        # The names inside a subgraph are older than the outputs of its node.
        numbers = (match[0] for name in self.values if (match := _NAME_NUMBER.search(name)))
        self._name_counter = itertools.count(max(map(int, numbers), default=0) + 1)

    def make_name(self, prefix: str) -> str:
        """Return an unused name that starts with `prefix`."""
        return f"{prefix}{next(self._name_counter)}"

    def draw_from[Item](self, items: Iterable[Item]) -> Item:
        """Return one of `items`. Raise UndefinedError if there is none."""
        require(choices := list(items))
        return self.choose(*choices)

    def draw_input_index(self) -> int:
        """Return the index of any input that `node` has."""
        return self.draw_from(index for index, name in enumerate(self.node.inputs) if name)

    def list_data_indices(self) -> list[int]:
        """Return the indices of the inputs of `node` that are data, and not a scale or an axis."""
        formals = self.get_schema(self.node.qualified_op).inputs
        if not formals or formals[0].types <= {INT32, INT64} or self.node.subgraphs:
            return []
        names = self.node.inputs[: None if self.node.qualified_op in _ALL_DATA_OPS else 1]
        return [index for index, name in enumerate(names) if name]

    def draw_operand(self, op: str, min_rank: int = 0, max_rank: int = 5) -> Value:
        """Return `next_operand` if it is set. Raise UndefinedError if `op` cannot take it."""
        if not (x := self.next_operand):
            return super().draw_operand(op, min_rank, max_rank)
        require(x.dtype in self.get_schema(op).inputs[0].types and min_rank <= x.rank <= max_rank)
        self.next_operand = None
        return x

    def replace_input(self, input_index: int, x: Value) -> GraphCase:
        """Return the mutant in which `node` reads `x` as its input `input_index`."""
        inputs = [*self.node.inputs[:input_index], x.name, *self.node.inputs[input_index + 1 :]]
        return self.make_mutant(self.node._replace(inputs=inputs))

    def make_mutant(self, node: Node | None = None, outputs: Sequence[str] = ()) -> GraphCase:
        """Return the unevaluated case with the new nodes, and with further `outputs`.

        With `node`, which replaces the edited one, the new nodes precede it. Otherwise they come
        last, and their unused results are outputs too.
        """
        old_nodes, index = self.graph_case.nodes, self.node_index
        if node:
            nodes = [*old_nodes[:index], *self.nodes, node, *old_nodes[index + 1 :]]
            all_outputs = [*self.graph_case.outputs, *outputs]
        else:
            nodes = [*old_nodes, *self.nodes]
            consumed = {name for item in self.nodes for name in item.referenced_names}
            results = [name for item in self.nodes for name in item.outputs if name]
            all_outputs = [
                *(y for y in self.graph_case.outputs if y not in consumed or self.draw_bool(0.1)),
                *(y for y in results if y not in consumed and can_be_output(self.values[y])),
                *outputs,
            ]
        return self.graph_case._replace(
            nodes=nodes,
            constants=self.constants,
            feeds=[self.feeds],
            outputs=list(dict.fromkeys(all_outputs)),
        )


def rename_values(node: Node, get_name: Callable[[str], str]) -> Node:
    """Return `node` with `get_name` applied to each name in it and in its subgraphs."""
    attributes = dict(node.attributes)
    for key, body in node.attributes.items():
        if isinstance(body, Graph):
            attributes[key] = Graph(
                [rename_values(item, get_name) for item in body.nodes],
                {get_name(name): item for name, item in body.inputs.items()},
                {get_name(name): item for name, item in body.constants.items()},
                {get_name(name): item for name, item in body.outputs.items()},
            )
    inputs, outputs = (
        [name and get_name(name) for name in names] for names in (node.inputs, node.outputs)
    )
    return node._replace(inputs=inputs, outputs=outputs, attributes=attributes)
