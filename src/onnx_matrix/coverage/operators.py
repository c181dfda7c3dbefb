"""Coverage of ONNX's operators, for a backend whose adapter has no coverage hooks."""

from collections import defaultdict
from contextlib import suppress

import onnx

from onnx_matrix.cases.graphs import iterate_all_nodes, iterate_subgraphs
from onnx_matrix.cases.metadata import get_opset_versions
from onnx_matrix.cases.usages import get_element_type_name
from onnx_matrix.protocol.operators import list_operator_versions
from onnx_matrix.records.coverage import Features
from onnx_matrix.reference.registry import get_element_type, get_schema

OPERATORS, TYPES, ATTRIBUTES = "operator versions", "operator types", "attributes"


def list_operator_features() -> Features:
    """Return each operator version, and each with an attribute or a type of its first input."""
    features: Features = {OPERATORS: [], TYPES: [], ATTRIBUTES: []}
    for domain, op, version in list_operator_versions():
        if schema := get_schema(op, version, domain):
            name = _format_operator(domain, op, version)
            dtypes = (schema.inputs or schema.outputs)[0].types
            type_names = sorted(get_element_type_name(get_element_type(x)) for x in dtypes)
            features[OPERATORS].append(name)
            features[TYPES] += [f"{name} {type_name}" for type_name in type_names]
            features[ATTRIBUTES] += [f"{name} {attribute}" for attribute in schema.attributes]
    return features


def find_operator_features(model: onnx.ModelProto) -> Features:
    """Return those of `list_operator_features` that `model` uses."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    nodes, opsets = list(iterate_all_nodes(model)), get_opset_versions(model)
    element_types: dict[str, int] = {}
    for graph in (model.graph, *(body for node in nodes for body in iterate_subgraphs(node))):
        element_types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for info in (*graph.input, *graph.value_info, *graph.output):
            element_types[info.name] = _get_declared_element_type(info.type)
    features = defaultdict(set)
    for node in nodes:
        domain = "" if node.domain == "ai.onnx" else node.domain
        if schema := get_schema(node.op_type, opsets.get(domain, 1), domain):
            name = _format_operator(domain, node.op_type, schema.version)
            features[OPERATORS].add(name)
            features[ATTRIBUTES].update(f"{name} {item.name}" for item in node.attribute)
            for tensor in (node.input if schema.inputs else node.output)[:1]:
                if element_type := element_types.get(tensor):
                    features[TYPES].add(f"{name} {get_element_type_name(element_type)}")
    return {kind: sorted(names) for kind, names in features.items()}


def _get_declared_element_type(declared: onnx.TypeProto) -> int:
    """Return the element type of a tensor, or of those in a sequence or an optional, or else 0."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _get_declared_element_type(getattr(declared, kind).elem_type)
    return int(declared.tensor_type.elem_type)


def _format_operator(domain: str, op: str, version: int) -> str:
    return f"{domain}.{op}-{version}".lstrip(".")
