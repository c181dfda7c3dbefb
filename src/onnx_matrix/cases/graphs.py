"""Traversal of ONNX graphs."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx

# The most common attribute types. Skipping them avoids slow lookups of graph fields.
_NON_GRAPH_TYPES = {
    getattr(onnx.AttributeProto, kind) for kind in ("INT", "INTS", "FLOAT", "TENSOR")
}


def iterate_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs in the attributes of `node`, without recursing."""
    for attribute in node.attribute:
        if attribute.type not in _NON_GRAPH_TYPES:
            if attribute.HasField("g"):
                yield attribute.g
            yield from attribute.graphs


def iterate_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield each of `nodes`, followed recursively by the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for graph in iterate_subgraphs(node) if node.attribute else ():
            yield from iterate_nodes(graph.node)


def iterate_all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of `model`, including those of subgraphs and functions."""
    yield from iterate_nodes(model.graph.node)
    for function in model.functions:
        yield from iterate_nodes(function.node)


def list_graphs(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> list[onnx.GraphProto]:
    """Return `graph`, followed by the graphs in the attributes of `nodes`."""
    return [graph, *(inner for node in nodes for inner in iterate_subgraphs(node))]


def get_input_name(node: onnx.NodeProto, index: int) -> str:
    """Return the name of input `index` of `node`, or "" if it is omitted."""
    return node.input[index] if index < len(node.input) else ""


def get_attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    """Return the value of the attribute `name` of `node`, or `default` if it is absent."""
    values = (onnx.helper.get_attribute_value(item) for item in node.attribute if item.name == name)
    return next(values, default)
