"""Looks up the producers, constants and static shapes of a graph that may lack its weights."""

import graphlib
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnx_matrix.cases.content import Array
from onnx_matrix.cases.graphs import (
    get_attribute,
    get_input_name,
    iterate_nodes,
    iterate_subgraphs,
    list_graphs,
)
from onnx_matrix.protocol.model_backend import get_required_inputs

type StaticShape = tuple[int | None, ...]  # None is a dynamic dimension.

_MAX_DECODED_ELEMENTS = 4096
_SHAPE_PRESERVING_OPS = {"Cast", "CastLike", "Identity", "QuantizeLinear", "DequantizeLinear"}
_ARITHMETIC_OPS = {"Add", "Sub", "Mul", "Div"}
LAYOUT_OPS = {
    *("Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Expand", "Tile"),
}
_SELECTING_OPS = {"Gather", "ArrayFeatureExtractor", "Slice", "Split"}
_TOKENIZING_OPS = {"Tokenizer", "StringSplit"}
# The slice of a node's inputs whose elements may reach its output unchanged.
_FORWARDED_INPUTS = {
    **dict.fromkeys([*LAYOUT_OPS, *_SELECTING_OPS, *_TOKENIZING_OPS], slice(1)),
    **dict.fromkeys(["Pad", "Compress", "GatherElements", "GatherND"], slice(1)),
    **dict.fromkeys(["StringNormalizer", "Abs", "Relu", "Clip"], slice(1)),
    **dict.fromkeys(["Concat", "Max", "Min"], slice(None)),
    "Where": slice(1, None),
}


class Source(NamedTuple):
    """A value whose elements reach another one, and what happens to them on the way."""

    name: str
    offset: int = 0  # The sum of the constants that are added to them.
    columns: tuple[int, ...] | None = None  # The indices on its last axis, if only some reach it.
    is_tokenized: bool = False  # Whether its strings are split into words.
    is_clamped: bool = False


class GraphIndex:
    """The nodes of `graph` and of its subgraphs, in topological order, with their static data."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.input_names = {value.name for value in get_required_inputs(graph)}
        nodes = list(iterate_nodes(graph.node))
        self.producers = {name: node for node in nodes for name in node.output if name}
        self.nodes = _sort_nodes(nodes)
        graphs = list_graphs(graph, nodes)
        self._tensors = {tensor.name: tensor for item in graphs for tensor in item.initializer}
        self.shapes: dict[str, StaticShape] = {
            value.name: tuple(
                dim.dim_value if dim.dim_value > 0 else None
                for dim in value.type.tensor_type.shape.dim
            )
            for value in graph.input
            if value.type.tensor_type.HasField("shape")
        }
        self.shapes |= {name: tuple(tensor.dims) for name, tensor in self._tensors.items()}
        self.constant_names = set(self._tensors)
        for node in self.nodes:
            if node.output:
                self._add_static_data(node)

    def get_constant(self, name: str) -> Array | None:
        """Return the value of `name` if it is a small constant, or else None."""
        node = self.producers.get(name)
        while node and node.op_type in ("Cast", "Identity", "Unsqueeze") and node.input:
            if node.input[0] not in self.constant_names:
                return None
            node = self.producers.get(name := node.input[0])
        tensor = self._tensors.get(name)
        if (
            tensor is None
            or tensor.data_location == onnx.TensorProto.EXTERNAL
            or math.prod(tensor.dims) > _MAX_DECODED_ELEMENTS
        ):
            return None
        return onnx.numpy_helper.to_array(tensor)

    def get_integers(self, node: onnx.NodeProto, index: int, attribute: str = "") -> list[int]:
        """Return the constant input `index` of `node`, or else its `attribute`, or else []."""
        value: Any = get_attribute(node, attribute, None)
        if name := get_input_name(node, index):
            value = self.get_constant(name)
        array = np.ravel([] if value is None else value)
        return list(map(int, array)) if array.dtype.kind in "iu" else []

    def get_size(self, name: str, axis: int) -> int | None:
        """Return the size of `axis` of the value `name`, or None unless it is static."""
        shape = self.shapes.get(name, ())
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def iterate_sources(self, name: str) -> Iterator[Source]:
        """Yield each value whose elements reach `name`, and that does not only forward them."""
        pending, visited = [Source(name)], set[tuple[str, tuple[int, ...] | None]]()
        while pending:
            source = pending.pop()
            if (source.name, source.columns) not in visited:
                visited.add((source.name, source.columns))
                node = self.producers.get(source.name)
                if node and (operands := self._list_forwarded_operands(node, source)):
                    pending += operands
                else:
                    yield source

    def _list_forwarded_operands(self, node: onnx.NodeProto, result: Source) -> list[Source]:
        """Return the inputs of `node` whose elements reach its output `result`."""
        op = node.op_type
        if op in ("Add", "Sub") and len(node.input) == 2:
            for index in (1, 0) if op == "Add" else (1,):
                if len(terms := self.get_integers(node, index)) == 1:
                    offset = result.offset + (terms[0] if op == "Add" else -terms[0])
                    return [result._replace(name=node.input[1 - index], offset=offset)]
        if op == "Mul":  # A product with a mask keeps the other elements.
            for name, factor in zip(node.input, reversed(node.input), strict=True):
                if "mask" in factor.casefold() or self._is_cast_comparison(factor):
                    return [result._replace(name=name)]
        if op not in _FORWARDED_INPUTS:
            return []
        operand = result._replace(
            columns=self._select_columns(node, result),
            is_tokenized=result.is_tokenized or op in _TOKENIZING_OPS,
            is_clamped=result.is_clamped or op in ("Clip", "Min", "Where"),
        )
        return [operand._replace(name=name) for name in node.input[_FORWARDED_INPUTS[op]]]

    def _is_cast_comparison(self, name: str) -> bool:
        """Return whether `name` holds booleans that were cast to numbers."""
        cast = self.producers.get(name)
        source = cast and cast.op_type == "Cast" and self.producers.get(get_input_name(cast, 0))
        return bool(source and source.op_type in ("Not", "Equal", "Less", "Greater"))

    def _select_columns(self, node: onnx.NodeProto, result: Source) -> tuple[int, ...] | None:
        """Return the columns of the first input of `node` that `result` holds, or None for all."""
        op, data = node.op_type, get_input_name(node, 0)
        if op not in _SELECTING_OPS:
            return result.columns if op != "Concat" else None
        width, axes = self.get_size(data, -1), [get_attribute(node, "axis", 0)]
        if not width or width > _MAX_DECODED_ELEMENTS:
            return None
        columns = self.get_integers(node, 1)
        if op == "ArrayFeatureExtractor":
            axes = [-1]
        elif op == "Slice":
            starts, ends = self.get_integers(node, 1, "starts"), self.get_integers(node, 2, "ends")
            axes, steps = self.get_integers(node, 3, "axes") or [0], self.get_integers(node, 4)
            is_simple = len(starts) == len(ends) == 1 and steps in ([], [1])
            columns = list(range(width)[starts[0] : ends[0]]) if is_simple else []
        elif op == "Split":
            count, index = len(node.output), list(node.output).index(result.name)
            sizes = self.get_integers(node, 1, "split") or [-(-width // count)] * count
            columns = list(range(width)[sum(sizes[:index]) : sum(sizes[: index + 1])])
        if not columns or axes not in ([-1], [len(self.shapes[data]) - 1]):
            return None
        if result.columns and max(result.columns) < len(columns):
            columns = [columns[index] for index in result.columns]
        return tuple(column % width for column in columns)

    def _add_static_data(self, node: onnx.NodeProto) -> None:
        """Record whether the outputs of `node` are constant, and the first one's static shape."""
        output, inputs = node.output[0], list(filter(None, node.input))
        if node.op_type == "Constant" and node.attribute:
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if node.attribute[0].name in ("value_int", "value_ints"):
                value = onnx.numpy_helper.from_array(np.array(value, np.int64))
            if isinstance(value, onnx.TensorProto):
                self._tensors[output], self.shapes[output] = value, tuple(value.dims)
            self.constant_names.add(output)
        elif inputs:
            if is_constant := self.constant_names.issuperset(inputs):
                self.constant_names.update(node.output)
            if node.op_type in _SHAPE_PRESERVING_OPS and inputs[0] in self.shapes:
                self.shapes[output] = self.shapes[inputs[0]]
            elif is_constant and all(name in self.shapes for name in inputs):
                with suppress(ValueError, IndexError):  # The runtime reports a malformed node.
                    if shape := self._infer_constant_shape(node, inputs):
                        self.shapes[output] = shape

    def _infer_constant_shape(self, node: onnx.NodeProto, inputs: list[str]) -> StaticShape:
        """Return the shape of a weight that `node` computes from `inputs`, or () if unknown."""
        shapes = [[size or 0 for size in self.shapes[name]] for name in inputs]
        first = shapes[0]
        match node.op_type:
            case "Transpose":
                order = get_attribute(node, "perm", range(len(first))[::-1])
                return tuple(first[axis] for axis in order)
            case "Reshape" if sizes := self.get_integers(node, 1):
                sizes = [size or first[axis] for axis, size in enumerate(sizes)]
                remainder = math.prod(first) // max(1, abs(math.prod(sizes)))
                return tuple(remainder if size < 0 else size for size in sizes)
            case "Concat":
                axis = get_attribute(node, "axis", 0)
                first[axis] = sum(shape[axis] for shape in shapes)
                return tuple(first)
            case "MatMul":
                return (*first[:-1], shapes[1][-1])
        return np.broadcast_shapes(*map(tuple, shapes)) if node.op_type in _ARITHMETIC_OPS else ()


def list_operands(node: onnx.NodeProto) -> list[str]:
    """Return the names of the inputs of `node`, and of the outputs of its subgraphs."""
    results = (value.name for graph in iterate_subgraphs(node) for value in graph.output)
    return [*filter(None, node.input), *results]


def _sort_nodes(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return `nodes` in topological order, or unchanged if they have a cycle."""
    indices = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = {
        index: [indices[name] for name in list_operands(node) if name in indices]
        for index, node in enumerate(nodes)
    }
    with suppress(graphlib.CycleError):  # Sibling subgraphs may use the same names.
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    return nodes
