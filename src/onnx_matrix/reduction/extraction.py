"""Extraction of any subset of a model's nodes as a standalone model, with the oracle's values."""

import copy
import functools
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_matrix.cases.content import CaseData, ModelFile
from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.cases.model_files import compute_model_size
from onnx_matrix.protocol.model_backend import type_of
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.limits import MAX_MODEL_BYTES


class Edges(Protocol):
    """The names of the values that a node reads, also from inside its subgraphs, and writes."""

    @property
    def referenced_names(self) -> Sequence[str]: ...
    @property
    def outputs(self) -> Sequence[str]: ...


class _ProtoEdges(NamedTuple):
    """The Edges of a NodeProto."""

    referenced_names: Sequence[str]
    outputs: Sequence[str]


def list_node_edges(graph: onnx.GraphProto) -> list[Edges]:
    """Return the edges of each node of `graph`."""
    names = {x.name for x in (*graph.input, *graph.initializer)}
    names.update(name for node in graph.node for name in node.output if name)
    return [
        _ProtoEdges(
            [x for inner in iterate_nodes([node]) for x in inner.input if x in names], node.output
        )
        for node in graph.node
    ]


def find_constant_values(nodes: Iterable[Edges], weight_names: Iterable[str]) -> set[str]:
    """Return `weight_names`, and the names of the values that `nodes` compute from those alone."""
    names = set(weight_names)
    for node in nodes:
        if names.issuperset(node.referenced_names):
            names.update(node.outputs)
    return names


def find_boundary(
    nodes: Sequence[Edges], graph_outputs: Container[str]
) -> tuple[list[str], list[str]]:
    """Return the names of the inputs and of the outputs of the subgraph that `nodes` form.

    Its outputs are the values that none of `nodes` reads, and those among `graph_outputs`.
    """
    written = dict.fromkeys(name for node in nodes for name in node.outputs if name)
    read = dict.fromkeys(name for node in nodes for name in node.referenced_names)
    outputs = [name for name in written if name not in read or name in graph_outputs]
    return [name for name in read if name not in written], outputs


class Subgraph(NamedTuple):
    """An extracted model, with the values of its inputs and the expected values of its outputs."""

    model: onnx.ModelProto
    inputs: list[Any]
    outputs: list[Any]


def load_complete_model(content: CaseData) -> onnx.ModelProto:
    """Return the model of `content` with all its weights. Raise UsageError if it exceeds 2 GB."""
    if not isinstance(content.model, ModelFile):
        return onnx.load_model_from_string(content.model)
    path = Path(content.model.path)
    if (size := compute_model_size(path)) > MAX_MODEL_BYTES:
        raise UsageError(f"reduce takes models of up to 2 GB, and {path.name} has {size:,} bytes")
    return onnx.load(path, "protobuf")


def add_graph_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """Return a copy of `model` with the values `names` as additional, untyped graph outputs.

    A backend cannot fuse away a graph output, so the copy may not reproduce an optimiser's bug.
    """
    model = copy.deepcopy(model)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return model


class SubgraphExtractor:
    """Extracts subgraphs of `model`. `values` has every graph input and node output, by name."""

    def __init__(self, model: onnx.ModelProto, values: dict[str, Any]) -> None:
        graph = model.graph
        self._model, self._values = model, values
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._declared_infos = {value.name: value for value in (*graph.input, *graph.output)}
        self._output_names = {output.name for output in graph.output}
        self._edges = list_node_edges(graph)
        self._constant_names = find_constant_values(self._edges, self._weights)

    def extract_nodes(self, node_indices: Sequence[int]) -> Subgraph | None:
        """Return the subgraph of `node_indices`, or None if an input or output is untyped."""
        nodes = [self._model.graph.node[index] for index in node_indices]
        edges = [self._edges[index] for index in node_indices]
        referenced_names, output_names = find_boundary(edges, self._output_names)
        input_names, weights = [], []
        for name in referenced_names:
            # Constants remain constants, since optimisers depend on that.
            if name in self._weights:
                weights.append(self._weights[name])
            elif name in self._constant_names and isinstance(self._values[name], np.ndarray):
                weights.append(numpy_helper.from_array(self._values[name], name))
            else:
                input_names.append(name)
        inputs, outputs = ([*map(self._make_value_info, x)] for x in (input_names, output_names))
        if not all(info.HasField("type") for info in (*inputs, *outputs)):
            return None
        model = helper.make_model(
            helper.make_graph(nodes, self._model.graph.name, inputs, outputs, weights),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
            ir_version=max(4, self._model.ir_version),
        )
        return Subgraph(
            model,
            [self._values[name] for name in input_names],
            [self._values[name] for name in output_names],
        )

    def get_max_ulp(self, node_indices: Iterable[int]) -> float:
        """Return the largest ULP among the outputs of the nodes at `node_indices`, or 0."""
        nodes = self._model.graph.node
        return max(
            (self._ulps[name] for index in node_indices for name in nodes[index].output if name),
            default=0,
        )

    @functools.cached_property
    def _ulps(self) -> dict[str, float]:
        """The ULP of each value's largest finite element, by name; 0 unless it is a float array."""
        return {
            name: float(np.abs(x[np.isfinite(x)]).max(initial=0)) * float(np.finfo(x.dtype).eps)
            if isinstance(x, np.ndarray) and x.dtype.kind == "f"
            else 0
            for name, x in self._values.items()
        }

    def _make_value_info(self, name: str) -> onnx.ValueInfoProto:
        """Return the declared type of `name`, or else that of its value, or else no type."""
        value = self._values[name]
        sample = value[0] if isinstance(value, list) and value else value
        if name in self._declared_infos or not isinstance(sample, np.ndarray):
            return self._declared_infos.get(name) or onnx.ValueInfoProto(name=name)
        return helper.make_value_info(name, type_of(value))
