"""Reads a model's metadata: its operators, attributes, types and opsets."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import onnx

from onnx_matrix.cases.case import ModelMetadata
from onnx_matrix.cases.graphs import iterate_all_nodes
from onnx_matrix.cases.usages import get_element_type_name, read_usages


def get_opset_versions(model: onnx.ModelProto) -> dict[str, int]:
    """Return the opset version of each domain that `model` imports. The default domain is ""."""
    return {_normalize_domain(opset.domain): opset.version for opset in model.opset_import} or {
        "": 1
    }


def _get_op_name(node: onnx.NodeProto) -> str:
    """Return the operator of `node`, as `domain.Op` outside the default domain."""
    return f"{node.domain}.{node.op_type}" if _normalize_domain(node.domain) else node.op_type


def read_metadata(model: onnx.ModelProto) -> ModelMetadata:
    """Return the metadata of `model`, including its subgraphs and functions."""
    opset_versions = get_opset_versions(model)
    ops: dict[str, int] = {}
    attributes: defaultdict[str, set[str]] = defaultdict(set)
    nodes = list(iterate_all_nodes(model))
    for node in nodes:
        if (op := _get_op_name(node)) not in ops:
            domain = _normalize_domain(node.domain)
            ops[op] = _get_op_version(node.op_type, domain, opset_versions.get(domain, 1))
        for attribute in node.attribute:
            attributes[op].add(attribute.name)
    graph = model.graph
    types = {
        name for value in (*graph.input, *graph.output) for name in iterate_type_names(value.type)
    }
    types.update(get_element_type_name(tensor.data_type) for tensor in graph.initializer)
    computing_nodes = [node for node in graph.node if node.op_type != "Constant"] or graph.node
    return ModelMetadata(
        subject=_get_op_name(computing_nodes[0]) if len(computing_nodes) == 1 else "",
        ops=dict(sorted(ops.items())),
        attributes={op: tuple(sorted(names)) for op, names in sorted(attributes.items())},
        types=tuple(sorted(types)),
        opset=opset_versions.get("", 0),
        ir_version=model.ir_version,
        nodes=len(nodes),
        usages=read_usages(model, ops, _get_op_name),
    )


def iterate_type_names(declared: onnx.TypeProto) -> Iterator[str]:
    """Yield the names of the container types and the element type in `declared`."""
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        yield get_element_type_name(declared.tensor_type.elem_type)
    elif kind:
        yield kind.removesuffix("_type")
        if kind == "map_type":
            yield from iterate_type_names(declared.map_type.value_type)
        elif kind in ("sequence_type", "optional_type"):
            yield from iterate_type_names(getattr(declared, kind).elem_type)


def _normalize_domain(domain: str) -> str:
    """Return `domain`, with the alias "ai.onnx" replaced by ""."""
    return "" if domain == "ai.onnx" else domain


@functools.cache
def _get_op_version(op_type: str, domain: str, opset: int) -> int:
    """Return the version of `op_type` that `opset` selects, or `opset` if it has no schema."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain).since_version
    except onnx.defs.SchemaError:
        return opset
