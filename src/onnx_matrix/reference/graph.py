"""Graphs as Python tuples, which are faster to build and to change than protobuf messages."""

import functools
import graphlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .conditions import require
from .registry import get_domain_version, get_dtype, get_element_type
from .simulation import Array

Dims = Sequence[int | str | None]
TensorReader = Callable[[onnx.TensorProto], Array]
DEFAULT_DOMAINS = ("", "ai.onnx")


class Node(NamedTuple):
    """An operator call. Attributes are Python values, arrays, or Graphs."""

    op: str
    inputs: Sequence[str]  # An omitted one is "", and so is an omitted output.
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    domain: str = ""  # The default domain is always "", never "ai.onnx".

    @property
    def qualified_op(self) -> str:
        """The operator's key in OPERATORS."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if type(value) is Graph]

    @property
    def referenced_names(self) -> list[str]:
        """The names of its inputs, and of the outer-scope values that its subgraphs use."""
        names = [name for name in self.inputs if name]
        for body in self.subgraphs:
            names += body.free_names
        return names


class TensorType(NamedTuple):
    """The declared element type and dimensions of a graph's input or output."""

    dtype: Any
    dims: Dims


class Graph(NamedTuple):
    """Nodes in topological order, with inputs, initializers and outputs by name."""

    nodes: Sequence[Node]
    inputs: Mapping[str, TensorType]
    constants: Mapping[str, Array]  # One that is also an input is that input's default.
    outputs: Mapping[str, TensorType]
    repeated_outputs: Sequence[str] = ()  # All outputs in order, if one is listed twice.
    opsets: Mapping[str, int] | None = None  # By domain, for a function's body.

    @property
    def output_names(self) -> Sequence[str]:
        """The names of its outputs in order, with any repetitions."""
        return self.repeated_outputs or list(self.outputs)

    @property
    def free_names(self) -> list[str]:
        """The names that its nodes and outputs read from an outer scope."""
        local_names = {
            *self.inputs,
            *self.constants,
            *(name for node in self.nodes for name in node.outputs),
        }
        return [
            name
            for names in (*(node.referenced_names for node in self.nodes), self.outputs)
            for name in names
            if name not in local_names
        ]

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield every node, including those of subgraphs."""
        for node in self.nodes:
            yield node
            for body in node.subgraphs:
                yield from body.iterate_nodes()


def to_model(graph: Graph, opset: int) -> onnx.ModelProto:
    """Return `graph` as a model that imports `opset`, and each other domain that it uses."""
    model = onnx.ModelProto(ir_version=_find_min_ir_version(opset))
    model.opset_import.add(domain="", version=opset)
    for domain in sorted({node.domain for node in graph.iterate_nodes() if node.domain}):
        model.opset_import.add(domain=domain, version=get_domain_version(domain, opset))
    _write_graph(model.graph, graph)
    return model


@functools.cache
def _find_min_ir_version(opset: int) -> int:
    """Return the oldest IR version, from 4 on, that supports `opset`, for old backends to read."""
    return max(4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))


def _write_graph(proto: onnx.GraphProto, graph: Graph) -> None:
    """Write `graph` into the empty message `proto`."""
    proto.name = "g"
    for node in graph.nodes:
        add_node(proto, node)
    for name, array in graph.constants.items():
        if array.dtype.kind in "fiub":
            element_type = get_element_type(array.dtype)
            proto.initializer.add(
                name=name, data_type=element_type, dims=array.shape, raw_data=array.tobytes()
            )
        else:
            proto.initializer.append(numpy_helper.from_array(array, name))
    for infos, declared in ((proto.input, graph.inputs), (proto.output, graph.outputs)):
        for name, (dtype, dims) in declared.items():
            infos.add(name=name, type=_make_type_proto(dtype, tuple(dims)))


def add_node(proto: onnx.GraphProto, node: Node) -> onnx.NodeProto:
    """Append `node` to `proto`, and return its message."""
    # None leaves the field unset, whereas "" would be serialized.
    message: onnx.NodeProto = proto.node.add(
        op_type=node.op, input=node.inputs, output=node.outputs, domain=node.domain or None
    )
    for name, value in node.attributes.items():
        _add_attribute(message, name, value)
    return message


@functools.lru_cache(maxsize=4096)
def _make_type_proto(dtype: Any, dims: Dims) -> onnx.TypeProto:
    if dtype is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(get_element_type(dtype), dims)


def _add_attribute(node: onnx.NodeProto, name: str, value: Any) -> None:
    """Add an attribute to `node`. The commonest types bypass `make_attribute`, which is slow."""
    attribute_types = onnx.AttributeProto
    if isinstance(value, int):
        node.attribute.add(name=name, type=attribute_types.INT, i=value)
    elif type(value) is float:
        node.attribute.add(name=name, type=attribute_types.FLOAT, f=value)
    elif type(value) is str:
        node.attribute.add(name=name, type=attribute_types.STRING, s=value.encode())
    elif isinstance(value, Graph):
        _write_graph(node.attribute.add(name=name, type=attribute_types.GRAPH).g, value)
    elif isinstance(value, list) and (item_types := set(map(type, value))) <= {int, bool}:
        node.attribute.add(name=name, type=attribute_types.INTS, ints=value)
    elif isinstance(value, list) and item_types == {float}:
        node.attribute.add(name=name, type=attribute_types.FLOATS, floats=value)
    else:
        is_tensor = isinstance(value, np.ndarray)
        node.attribute.append(
            helper.make_attribute(name, numpy_helper.from_array(value) if is_tensor else value)
        )


class _LazyConstants(Mapping[str, Array]):
    """Initializers by name, each decoded by `read_tensor` when it is looked up."""

    def __init__(self, proto: onnx.GraphProto, read_tensor: TensorReader) -> None:
        self.tensors: dict[str, Any] = {tensor.name: tensor for tensor in proto.initializer}
        self.tensors |= {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        self._read_tensor = read_tensor

    def __getitem__(self, name: str) -> Array:
        return _decode_attribute(self.tensors[name], self._read_tensor)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def count_constant_elements(graph: Graph, name: str) -> int:
    """Return the size of the initializer `name` of `graph`, without decoding it."""
    if isinstance(graph.constants, _LazyConstants):
        return math.prod(graph.constants.tensors[name].dims)
    return int(graph.constants[name].size)


def read_opsets(*owners: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """Return the version of each domain that `owners` import. A later owner takes precedence."""
    return {
        "" if item.domain in DEFAULT_DOMAINS else item.domain: item.version
        for owner in owners
        for item in owner.opset_import
    }


def from_proto(proto: onnx.GraphProto, read_tensor: TensorReader | None = None) -> Graph:
    """Return `proto` as a Graph. Raise UndefinedError if an input or output is not a tensor.

    With `read_tensor`, initializers are decoded only when they are used, and any type is accepted.
    """

    def read_types(infos: Sequence[onnx.ValueInfoProto]) -> dict[str, TensorType]:
        require(read_tensor or all(info.type.tensor_type.elem_type for info in infos))
        return {
            info.name: TensorType(
                get_dtype(item) if (item := info.type.tensor_type.elem_type) else None,
                [
                    dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
                    for dim in info.type.tensor_type.shape.dim
                ],
            )
            for info in infos
        }

    output_names = [info.name for info in proto.output]
    constants = _LazyConstants(proto, read_tensor or numpy_helper.to_array)
    return Graph(
        _sort_nodes([node_from_proto(node, read_tensor) for node in proto.node]),
        read_types(proto.input),
        constants if read_tensor else dict(constants),
        read_types(proto.output),
        output_names if len(set(output_names)) < len(output_names) else (),
    )


def _sort_nodes(nodes: list[Node]) -> list[Node]:
    """Return `nodes` in topological order, which ONNX Runtime's float16 converter does not keep."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    sources = {
        index: [producers[name] for name in node.referenced_names if name in producers]
        for index, node in enumerate(nodes)
    }
    if any(source > index for index, items in sources.items() for source in items):
        with suppress(graphlib.CycleError):  # Evaluation reports the missing value.
            return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    return nodes


def node_from_proto(proto: onnx.NodeProto, read_tensor: TensorReader | None = None) -> Node:
    """Return `proto` as a Node, with its attributes decoded."""
    attributes = {
        item.name: _decode_attribute(helper.get_attribute_value(item), read_tensor)
        for item in proto.attribute
    }
    domain = "" if proto.domain in DEFAULT_DOMAINS else proto.domain
    return Node(proto.op_type, list(proto.input), list(proto.output), attributes, domain)


def _decode_attribute(value: Any, read_tensor: TensorReader | None) -> Any:
    """Return an attribute's `value` with bytes as str, tensors as arrays and graphs as Graphs."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto):
        return (read_tensor or numpy_helper.to_array)(value)
    if isinstance(value, onnx.SparseTensorProto):
        values, indices = (_decode_attribute(x, read_tensor) for x in (value.values, value.indices))
        dense = np.full(value.dims, "" if values.dtype == object else 0, values.dtype)
        dense.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, value.dims)
        ] = values
        return dense
    if isinstance(value, onnx.GraphProto):
        return from_proto(value, read_tensor)
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_decode_attribute(item, read_tensor) for item in value]
    return value
