"""Locates each fault of judge_faults.py in a model, by the names of tensors and nodes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx

from benchmarks.judge_faults import (
    INPUT_FAULTS,
    LAYER_FAULTS,
    OUTPUT_FAULTS,
    WEIGHT_FAULTS,
    find_constants,
    get_integer_attribute,
    iterate_graphs,
)

_WEIGHT_TYPES = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8}
# The input index of each parameter that a quantized operator reads itself.
_PARAMETER_INDICES = {
    "QLinearConv": {"weights": 3, "scale": 4, "zero_point": 5, "bias": 8},
    "QLinearMatMul": {"weights": 3, "scale": 4, "zero_point": 5},
    "QGemm": {"weights": 3, "scale": 4, "zero_point": 5, "bias": 6},
    "MatMulInteger": {"weights": 1, "zero_point": 3},
    "MatMulNBits": {"weights": 1, "scale": 2, "zero_point": 3, "bias": 5},
}


class Target(NamedTuple):
    """The location of one fault in one model."""

    option: dict[str, Any]  # The value of the faulty adapter's option `target`.
    # For a fault in one quantized layer: its matrix product or convolution, and the tensors at
    # which a segment that contains this node, and no later quantized layer, can end.
    node_name: str = ""
    segment_ends: frozenset[str] = frozenset()


class _Layer(NamedTuple):
    """A matrix product or convolution with constant quantized weights."""

    node: onnx.NodeProto
    readers: dict[str, tuple[onnx.NodeProto, int]]  # The node and input index of each parameter.
    channel_axis: int
    channel_count: int


class _GraphIndex:
    """The constants of a graph, and the producer and consumers of each of its tensors."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = find_constants(graph)
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.consumers[name].append(node)

    def find_descendants(self, nodes: Iterable[onnx.NodeProto]) -> set[str]:
        """Return the outputs of `nodes`, and all tensors that are computed from them."""
        descendants: set[str] = set()
        pending = list(nodes)
        while pending:
            for name in set(pending.pop().output) - descendants - {""}:
                descendants.add(name)
                pending += self.consumers[name]
        return descendants

    def find_consumer(self, node: onnx.NodeProto, op_type: str) -> onnx.NodeProto | None:
        """Return the first node of `op_type` that reads the first output of `node`, if any."""
        consumers = self.consumers[node.output[0]]
        return next((consumer for consumer in consumers if consumer.op_type == op_type), None)

    def find_dequantizer(self, name: str) -> onnx.NodeProto | None:
        """Return the DequantizeLinear node that computes the tensor `name`, if any."""
        node = self.producers.get(name)
        return node if node and node.op_type == "DequantizeLinear" else None

    def find_constant_input(self, nodes: Iterable[onnx.NodeProto | None]) -> Any:
        """Return (node, input index) of the first constant input of `nodes`, or None."""
        readers = (
            (node, index)
            for node in filter(None, nodes)
            for index, name in enumerate(node.input)
            if name in self.constants
        )
        return next(readers, None)


def _find_parameter_readers(
    node: onnx.NodeProto, index: _GraphIndex
) -> dict[str, tuple[onnx.NodeProto, int]]:
    """Return the node and input index that read each constant quantization parameter of `node`."""
    readers: dict[str, Any] = {
        parameter: (node, input_index)
        for parameter, input_index in _PARAMETER_INDICES.get(node.op_type, {}).items()
    }
    if node.op_type in ("Conv", "Gemm", "MatMul"):
        weights, bias = map(index.find_dequantizer, [*node.input, ""][1:3])
        if weights:
            readers = {"weights": (weights, 0), "scale": (weights, 1), "zero_point": (weights, 2)}
            readers["bias"] = (bias, 0) if bias else (node, 2)
    elif node.op_type == "MatMulInteger":
        # Dynamic quantization gives Add(Mul(Cast(node), Mul(input scale, weight scale)), bias).
        cast = index.find_consumer(node, "Cast")
        if product := cast and index.find_consumer(cast, "Mul"):
            readers["scale"] = index.find_constant_input(map(index.producers.get, product.input))
            readers["bias"] = index.find_constant_input([index.find_consumer(product, "Add")])
    elif node.op_type == "MatMulNBits" and not any(node.input[5:]):
        readers["bias"] = index.find_constant_input([index.find_consumer(node, "Add")])
    return {
        parameter: reader
        for parameter, reader in readers.items()
        # The adapter supplies the default zero points of MatMulNBits.
        if (node.op_type, parameter) == ("MatMulNBits", "zero_point")
        or (reader and "".join(reader[0].input[reader[1] : reader[1] + 1]) in index.constants)
    }


def _find_layers(graph: onnx.GraphProto, index: _GraphIndex) -> Iterator[_Layer]:
    """Yield the quantized layers of `graph`, in the order of its nodes."""
    for node in graph.node:
        readers = _find_parameter_readers(node, index)
        if "weights" in readers:
            is_channel_first = node.op_type in ("Conv", "QLinearConv", "MatMulNBits")
            channel_axis = 0 if is_channel_first or get_integer_attribute(node, "transB") else 1
            reader, input_index = readers["weights"]
            shape = index.constants[reader.input[input_index]].dims
            yield _Layer(node, readers, channel_axis, shape[channel_axis])


def _select_by_depth[Item](items: list[Item], relative_depth: float) -> Item:
    """Return the item of `items` at `relative_depth`, from 0 to 1."""
    return items[round(relative_depth * (len(items) - 1))]


def _locate_layer_faults(graph: onnx.GraphProto) -> Iterator[tuple[str, Target]]:
    """Yield the name and target of each layer fault whose parameter a layer of `graph` has."""
    index = _GraphIndex(graph)
    layers = list(_find_layers(graph, index))
    for name, fault in LAYER_FAULTS.items():
        if candidates := [layer for layer in layers if fault.parameter in layer.readers]:
            layer = _select_by_depth(candidates, fault.relative_depth)
            reader, input_index = layer.readers[fault.parameter]
            option = {
                "node": reader.name,
                "input_index": input_index,
                "channel_axis": layer.channel_axis,
                "channel_count": layer.channel_count,
            }
            descendants = index.find_descendants([layer.node])
            # A residual connection bypasses later layers, so exclude all that they contribute to.
            later_descendants = index.find_descendants(
                other.node for other in layers if descendants.intersection(other.node.input)
            )
            yield name, Target(option, layer.node.name, frozenset(descendants - later_descendants))


def _locate_weights(graph: onnx.GraphProto, relative_depth: float) -> Target:
    """Return the target for the matrix or kernel at `relative_depth`, from 0 to 1, in `graph`."""
    weight_names = {
        name
        for name, tensor in find_constants(graph).items()
        if len(tensor.dims) > 1
        and math.prod(tensor.dims) > 100
        and tensor.data_type in _WEIGHT_TYPES
    }
    nodes = [node for subgraph in iterate_graphs(graph) for node in subgraph.node]
    if names := [name for node in nodes for name in node.input if name in weight_names]:
        return Target({"tensor": _select_by_depth(list(dict.fromkeys(names)), relative_depth)})
    # A tree ensemble stores its parameters in attributes.
    node = next(node for node in nodes if node.op_type == "TreeEnsembleClassifier")
    attribute = "class_weights" if relative_depth > 0.5 else "nodes_values"
    return Target({"node": node.name, "attribute": attribute})


def locate_faults(graph: onnx.GraphProto) -> dict[str, Target]:
    """Return the target of each fault that applies to `graph`, by the fault's name."""
    return {
        **{
            name: _locate_weights(graph, fault.relative_depth)
            for name, fault in WEIGHT_FAULTS.items()
        },
        **dict.fromkeys(INPUT_FAULTS, Target({"names": [value.name for value in graph.input]})),
        **dict.fromkeys(OUTPUT_FAULTS, Target({"names": [value.name for value in graph.output]})),
        **dict(_locate_layer_faults(graph)),
    }
