"""Finds the types and attribute values with which a model uses each operator.

Types follow from the declarations and from the operators' type constraints. That takes a fraction
of the time of shape inference. A type that does not follow is left out.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import onnx

from onnx_matrix.cases.case import OperatorUsage
from onnx_matrix.cases.graphs import iterate_subgraphs
from onnx_matrix.protocol import wire

_ENUMERATOR = re.compile(rb"[A-Za-z_]\w{0,31}")
# ONNX gives these defaults only in prose. Each element has the value.
_IMPLICIT_DEFAULTS = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
_CONSTANT_TYPES = {"float": "float32", "int": "int64", "string": "string"}


class _Schema(NamedTuple):
    """The parts of an operator's schema that are needed, as plain values."""

    inputs: tuple[str, ...]  # The type parameter of each.
    outputs: tuple[str, ...]
    fixed_types: dict[str, str]  # The parameters that allow only one type.
    omitted: frozenset[str]  # Those parameters, unless the operator has no other.
    heterogeneous: frozenset[str]  # The parameters that stand for another type in each value.
    defaults: dict[str, Any]  # By attribute.
    required: frozenset[str]


@functools.cache
def get_element_type_name(element_type: int) -> str:
    """Return the name of a TensorProto data type, such as "float32", or "undefined"."""
    try:
        return wire.get_type_name(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        return "undefined"


def read_usages(
    model: onnx.ModelProto, versions: Mapping[str, int], get_name: Callable[[onnx.NodeProto], str]
) -> dict[str, OperatorUsage]:
    """Return the usage of each operator of `model`, except its local functions.

    `get_name` gives a node's operator, which is the key of the result and of `versions`.
    """
    signatures: defaultdict[str, set[str]] = defaultdict(set)
    attributes: defaultdict[str, set[str]] = defaultdict(set)
    functions = {(function.domain, function.name) for function in model.functions}

    def visit_graph(graph: onnx.GraphProto, outer_types: dict[str, str]) -> None:
        types = outer_types | {
            tensor.name: get_element_type_name(tensor.data_type) for tensor in graph.initializer
        }
        for value in (*graph.value_info, *graph.output, *graph.input):
            types[value.name] = _format_type(value.type) or types.get(value.name, "")
        visit_nodes(graph.node, types)

    def visit_nodes(nodes: Iterable[onnx.NodeProto], types: dict[str, str]) -> None:
        for node in nodes:
            if (node.domain, node.op_type) in functions:
                continue
            op = get_name(node)
            schema = _get_schema(node.op_type, node.domain if "." in op else "", versions[op])
            signatures[op].add(_bind_types(node, schema, types))
            if node.attribute and op != "Constant":
                attributes[op].update(_describe_attribute(item, schema) for item in node.attribute)
                for subgraph in iterate_subgraphs(node):
                    visit_graph(subgraph, types)

    visit_graph(model.graph, {})
    for function in model.functions:
        visit_nodes(function.node, {})
    return {
        op: OperatorUsage(tuple(sorted(items - {""})), tuple(sorted(attributes[op] - {""})))
        for op, items in sorted(signatures.items())
    }


def _format_type(declared: onnx.TypeProto) -> str:
    """Return a type as in "float32" or "sequence(int64)", or "" if it is not declared."""
    match kind := declared.WhichOneof("value"):
        case "tensor_type":
            element_type = declared.tensor_type.elem_type
            return get_element_type_name(element_type) if element_type else ""
        case "sequence_type" | "optional_type":
            inner = _format_type(getattr(declared, kind).elem_type)
            return inner and f"{kind.removesuffix('_type')}({inner})"
        case "map_type":
            key = get_element_type_name(declared.map_type.key_type)
            return f"map({key},{_format_type(declared.map_type.value_type)})"
    return ""


@functools.cache
def _get_schema(op_type: str, domain: str, version: int) -> _Schema | None:
    """Return the schema of an operator, or None if onnx has none."""
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None
    parameters = (*schema.inputs, *schema.outputs)
    allowed = {item.type_str: [item.type_str] for item in parameters}
    allowed |= {item.type_param_str: [*item.allowed_type_strs] for item in schema.type_constraints}
    fixed_types = {
        name: _parse_tensor_type(items[0]) for name, items in allowed.items() if len(items) == 1
    }
    return _Schema(
        tuple(item.type_str for item in schema.inputs),
        tuple(item.type_str for item in schema.outputs),
        fixed_types,
        frozenset(fixed_types if len(fixed_types) < len(allowed) else ()),
        frozenset(item.type_str for item in parameters if not item.is_homogeneous),
        {
            name: onnx.helper.get_attribute_value(item.default_value)
            for name, item in schema.attributes.items()
            if item.default_value.type
        },
        frozenset(name for name, item in schema.attributes.items() if item.required),
    )


def _parse_tensor_type(text: str) -> str:
    """Return the element type of a schema's "tensor(float)", or "" for another kind of type."""
    name = text.removeprefix("tensor(").removesuffix(")").upper()
    element_type = getattr(onnx.TensorProto, name, 0)
    return get_element_type_name(element_type) if element_type else ""


def _bind_types(node: onnx.NodeProto, schema: _Schema | None, types: dict[str, str]) -> str:
    """Return the signature of `node`, as in "T=float32 Tind=int64". Add its outputs to `types`.

    A parameter that allows one type is omitted, unless all do. Without a schema, the parameters are
    `inputs` and `outputs`. A parameter that has several types joins them with "+".
    """
    if node.op_type in ("Cast", "Constant") and schema and node.output:
        types[node.output[0]] = types.get(node.output[0]) or _read_output_type(node)
    bound: dict[str, dict[str, None]] = {}
    groups = (
        (node.input, schema.inputs if schema else ("inputs",)),
        (node.output, schema.outputs if schema else ("outputs",)),
    )
    for names, parameters in groups:
        for index, name in enumerate(names if parameters else ()):
            parameter = parameters[min(index, len(parameters) - 1)]  # The last may be variadic.
            if name and (type_name := types.get(name)):
                bound.setdefault(parameter, {})[type_name] = None
            elif name and schema and parameter not in schema.heterogeneous:
                types[name] = schema.fixed_types.get(parameter) or next(
                    iter(bound.get(parameter, ())), ""
                )
    return " ".join(
        f"{name}={'+'.join(sorted(type_names))}"
        for name, type_names in bound.items()
        if not schema or name not in schema.omitted
    )


def _read_output_type(node: onnx.NodeProto) -> str:
    """Return the type that the attributes of a Cast or a Constant give its output, or ""."""
    for attribute in node.attribute:
        if element_type := attribute.i if attribute.name == "to" else attribute.t.data_type:
            return get_element_type_name(element_type)
        if attribute.name.startswith("value_"):
            return _CONSTANT_TYPES.get(attribute.name.removeprefix("value_").removesuffix("s"), "")
    return ""


def _describe_attribute(attribute: onnx.AttributeProto, schema: _Schema | None) -> str:
    """Return "name=value" for an enumerator or a flag, "" for a default, or else the name."""
    name = attribute.name
    default = schema.defaults.get(name) if schema else None
    match attribute.type:
        case attribute.STRING if schema and _ENUMERATOR.fullmatch(attribute.s):
            return "" if attribute.s == default else f"{name}={attribute.s.decode()}"
        case attribute.INT if attribute.i == default:
            return ""
        case attribute.INT if {attribute.i, default} == {0, 1} and not re.search(
            "axis|dims|size", name
        ):
            return f"{name}={attribute.i}"
        case attribute.FLOAT if attribute.f == default:
            return ""
        case attribute.INTS if set(attribute.ints) == {_IMPLICIT_DEFAULTS.get(name)}:
            return ""
    return "" if schema and name in schema.required else name
