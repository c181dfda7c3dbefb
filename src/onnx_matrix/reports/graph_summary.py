"""Makes the `GraphSummary` of a model: a small graph whole, or the failing part of a large one."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.graphs import iterate_nodes, iterate_subgraphs
from onnx_matrix.protocol.wire import get_type_name
from onnx_matrix.records.evidence import GraphSummary, NodeSummary, TensorSummary
from onnx_matrix.reports import graph_values
from onnx_matrix.reports.graph_values import shorten_text
from onnx_matrix.system.text import format_count

MAX_NODE_COUNT = 40  # Of a graph that is summarized whole, and of all its bodies together.
_MAX_PART_NODE_COUNT = 12
_MAX_PLAIN_NAME_LENGTH = 32
_MAX_LIST_LENGTH = 24  # Of the inputs, the outputs and the attributes of one node.


class Focus(NamedTuple):
    """What is known about where a model fails."""

    tensors: Sequence[str] = ()  # Those that are wrong, the most telling first.
    message: str = ""  # The backend's, which may name a node.
    cuts: Collection[str] = ()  # The ends of all segments, if the first of `tensors` ends one.


def summarize_graph(
    model: onnx.ModelProto, inputs: Mapping[str, Any], focus: Focus, is_public: bool
) -> GraphSummary:
    """Return the part of `model` around `focus`, with the shapes that follow from `inputs`.

    Unless `is_public`, it has no value of an input, and none that may be a weight.
    """
    graph = _infer_types(model, inputs).graph
    nodes = _list_computing_nodes(graph)
    named = _find_named_nodes(nodes, focus.message) if len(nodes) > 1 else []
    if focus.cuts:
        title = f"The first wrong segment, which ends in {shorten_text(focus.tensors[0])}"
        indices = _select_ancestors(nodes, focus.tensors[:1], focus.cuts, MAX_NODE_COUNT)
    elif len(nodes) > MAX_NODE_COUNT:
        ends = nodes[named[0]].output if named else focus.tensors[:1] or [graph.output[0].name]
        title = f"The last nodes that compute {shorten_text(next(iter(ends), ''))}"
        title = "The first node that the message names, and those before it" if named else title
        indices = _select_ancestors(nodes, ends, (), _MAX_PART_NODE_COUNT)
    else:
        title, indices = "", list(range(len(nodes)))
    writer = _SummaryWriter(inputs, is_public, MAX_NODE_COUNT - len(indices))
    summary = writer.summarize_nodes(graph, [nodes[x] for x in indices], title, {}, focus.tensors)
    return replace(summary, marked_nodes=tuple(i for i, x in enumerate(indices) if x in named))


def _infer_types(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> onnx.ModelProto:
    """Return `model` with the types that onnx infers, after giving it the shapes of `inputs`."""
    graph = model.graph
    if len(graph.node) == 1 and not any(iterate_subgraphs(graph.node[0])):
        return model
    for info in graph.input:
        shape = getattr(inputs.get(info.name), "shape", ())
        for dim, size in zip(info.type.tensor_type.shape.dim, shape, strict=False):
            dim.dim_value = size
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    return model


def _list_computing_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of `graph`, except each Constant that is not an output."""
    output_names = {info.name for info in graph.output}
    return [x for x in graph.node if x.op_type != "Constant" or output_names & {*x.output}]


def _list_references(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of `node`, and then the values of outer scopes that its bodies read."""
    names = list(filter(None, node.input))
    for body in iterate_subgraphs(node):
        inner_nodes = list(iterate_nodes(body.node))
        graphs = [body, *(graph for x in inner_nodes for graph in iterate_subgraphs(x))]
        local_names = {"", *(name for x in inner_nodes for name in x.output)}
        local_names.update(x.name for graph in graphs for x in (*graph.input, *graph.initializer))
        outer = (name for x in inner_nodes for name in x.input if name not in local_names)
        names += [name for name in dict.fromkeys(outer) if name not in names]
    return names


def _find_named_nodes(nodes: Sequence[onnx.NodeProto], message: str) -> list[int]:
    """Return the indices of the `nodes` whose name `message` quotes, or else whose operator."""
    quoted = set(re.findall(r"""(?=['"`(]([^'"`()\n]+)['"`)])""", message))
    ops = quoted.union(re.findall(r"(\w+)(?:\(-?\d+\)| node\b)", message))
    by_name = [index for index, node in enumerate(nodes) if node.name in quoted]
    return by_name or [index for index, node in enumerate(nodes) if node.op_type in ops]


def _select_ancestors(
    nodes: Sequence[onnx.NodeProto], ends: Iterable[str], cuts: Collection[str], max_count: int
) -> list[int]:
    """Return the sorted indices of the nearest `nodes` that compute `ends`, back to any `cuts`."""
    # A tensor of a subgraph stands for the node that has it, unless the main graph has that name.
    producers = {
        name: index
        for index, node in enumerate(nodes)
        for inner in iterate_nodes([node])
        for name in inner.output
        if name
    } | {name: index for index, node in enumerate(nodes) for name in node.output}
    pending, selected = deque(ends), set[int]()
    while pending and len(selected) < max_count:
        if (index := producers.get(pending.popleft())) is not None and index not in selected:
            selected.add(index)
            pending.extend(name for name in _list_references(nodes[index]) if name not in cuts)
    return sorted(selected)


def _abbreviate_names(names: Collection[str]) -> list[str]:
    """Return `names`, without the prefix that the long ones share, as in an expanded function."""
    long_names = [x for x in names if isinstance(x, str) and len(x) > _MAX_PLAIN_NAME_LENGTH]
    columns = zip(*long_names, strict=False) if len(long_names) > 1 else ()
    common = "".join(column[0] for column in takewhile(lambda x: len(set(x)) == 1, columns))
    prefix = re.sub(r"[^_/.]*$", "", common)
    return [
        shorten_text(f"…{name[len(prefix) :]}" if len(prefix) > 8 and name in long_names else name)
        for name in names
    ]


class _SummaryWriter:
    """Summarizes a graph and its bodies, which share `body_node_count` nodes."""

    def __init__(self, inputs: Mapping[str, Any], is_public: bool, body_node_count: int) -> None:
        self._inputs, self._is_public, self._remaining_count = inputs, is_public, body_node_count

    def summarize_nodes(
        self,
        graph: onnx.GraphProto,
        nodes: Sequence[onnx.NodeProto],
        title: str,
        outer_scope: Mapping[str, Any],
        wrong_names: Collection[str] = (),
    ) -> GraphSummary:
        """Return the summary of some `nodes` of `graph`."""
        computing_nodes = _list_computing_nodes(graph)
        scope: dict[str, Any] = dict(outer_scope)
        scope |= {x.name: x for x in (*graph.value_info, *graph.input, *graph.output)}
        scope |= {x.name: x for x in graph.initializer if x.name not in self._inputs}
        scope |= {x.values.name: x for x in graph.sparse_initializer}
        output_names = {info.name for info in graph.output}
        for node in (x for x in graph.node if x.op_type == "Constant"):
            scope |= {name: node for name in node.output if name not in output_names}
        roles = dict.fromkeys(output_names, "output") | {x.name: "input" for x in graph.input}
        indices: dict[str, int] = {}

        def get_index(name: str) -> int:
            return indices.setdefault(name, len(indices))

        summaries = []
        for node in nodes:
            names = [*node.input, *_list_references(node)[sum(map(bool, node.input)) :]]
            attributes = [
                graph_values.format_attribute(node, item, self._is_public)
                for item in node.attribute[:_MAX_LIST_LENGTH]
            ]
            for noun, items in (("input", names), ("output", node.output)):
                if (count := len(items) - _MAX_LIST_LENGTH) > 0:
                    attributes.append(f"and {format_count(count, f'more {noun}')}")
            is_standard = node.domain in ("", "ai.onnx")
            summaries.append(
                NodeSummary(
                    shorten_text(node.op_type if is_standard else f"{node.domain}.{node.op_type}"),
                    tuple(get_index(name) if name else None for name in names[:_MAX_LIST_LENGTH]),
                    tuple(map(get_index, filter(None, node.output[:_MAX_LIST_LENGTH]))),
                    shorten_text(node.name),
                    tuple(attributes),
                    tuple(self._summarize_bodies(node, scope)),
                )
            )
        return GraphSummary(
            title=title,
            node_count=len(computing_nodes),
            nodes=tuple(summaries),
            tensors=tuple(
                self._summarize_tensor(name, label, scope.get(name), roles.get(name, ""))
                for name, label in zip(indices, _abbreviate_names(indices), strict=True)
            ),
            marked_tensors=tuple(index for name, index in indices.items() if name in wrong_names),
        )

    def _summarize_bodies(
        self, node: onnx.NodeProto, scope: Mapping[str, Any]
    ) -> Iterable[GraphSummary]:
        """Yield the summary of each subgraph of `node`, for as long as nodes remain."""
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH and self._remaining_count > 0:
                nodes = _list_computing_nodes(attribute.g)[: self._remaining_count]
                self._remaining_count -= len(nodes)
                yield self.summarize_nodes(attribute.g, nodes, shorten_text(attribute.name), scope)

    def _summarize_tensor(self, name: str, label: str, definition: Any, role: Any) -> TensorSummary:
        """Return the summary of the value `name`, which the message `definition` describes."""
        type_name = values = ""
        if isinstance(definition, onnx.NodeProto) and definition.attribute:
            role, attribute = "constant", definition.attribute[0]
            if attribute.type == attribute.TENSOR:
                definition = attribute.t
            elif self._is_public or attribute.type in (attribute.INT, attribute.INTS):
                text = graph_values.format_attribute(onnx.NodeProto(), attribute, self._is_public)
                values = text.partition(" = ")[2]
        if isinstance(definition, onnx.TensorProto):
            role, type_name = "constant", graph_values.format_tensor_type(definition)
            values = graph_values.format_tensor_values(definition, self._is_public)
        elif isinstance(definition, onnx.SparseTensorProto):
            role, type_name = "constant", "sparse tensor"
        elif isinstance(definition, onnx.ValueInfoProto):
            type_name = graph_values.format_type(definition.type)
        if role == "input" and isinstance(value := self._inputs.get(name), np.ndarray):
            type_name = f"{get_type_name(value.dtype)}[{','.join(map(str, value.shape))}]"
            values = graph_values.format_array(value) if self._is_public else ""
        return TensorSummary(label, shorten_text(type_name), role, values)
