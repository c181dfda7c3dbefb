"""Expands a node into the body of its function: the model's own, or that of its schema."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from .conditions import UndefinedError
from .control import Coroutine
from .graph import Graph, Node, TensorReader, add_node, from_proto, read_opsets
from .registry import get_element_type
from .tensor import Tensor

# The element type and shape of each input, or None for one that is omitted or is not a tensor.
Signature = tuple[tuple[int, tuple[int, ...]] | None, ...]


def make_function_call(
    node: Node,
    opsets: Mapping[str, int],
    local_function: onnx.FunctionProto | None,
    read_tensor: TensorReader,
) -> Callable[..., Coroutine] | None:
    """Return an operator that evaluates the function of `node`, or None if it has none.

    That is `local_function`, or else the body in its schema.
    """
    opset = opsets.get(node.domain, 1)
    schema = None if local_function else _find_function_schema(node, opset)
    if not (local_function or schema):
        return None

    @functools.cache
    def make_body(signature: Signature) -> Graph:
        message = add_node(onnx.GraphProto(), node)
        if local_function:
            function, defaults = local_function, list(local_function.attribute_proto)
        else:
            function, defaults = _build_function(schema, opset, message, signature)
        proto = _bind_function(function, message, defaults)
        return from_proto(proto, read_tensor)._replace(opsets={**opsets, **read_opsets(function)})

    def call_function(*inputs: Any) -> Coroutine:
        signature = tuple(
            (get_element_type(x.dtype), x.shape) if isinstance(x, Tensor) else None for x in inputs
        )
        outputs = iter((yield make_body(signature), [x for x in inputs if x is not None]))
        return [next(outputs) if name else None for name in node.outputs]

    return call_function


def _find_function_schema(node: Node, opset: int) -> Any:
    """Return the `onnx.defs.OpSchema` of `node` if it has a function body, and otherwise None."""
    try:
        schema = onnx.defs.get_schema(node.op, opset, node.domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.all_function_opset_versions else None  # type: ignore[attr-defined]


def _build_function(
    schema: Any, opset: int, node: onnx.NodeProto, signature: Signature
) -> tuple[onnx.FunctionProto, list[onnx.AttributeProto]]:
    """Return the function of `schema` for `node`, and the defaults of its attributes."""
    versions = schema.all_function_opset_versions
    version = max((item for item in versions if item <= opset), default=min(versions))
    if version in schema.context_dependent_function_opset_versions:
        types = [helper.make_tensor_type_proto(*x) if x else onnx.TypeProto() for x in signature]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [item.SerializeToString() for item in types]
            )
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise UndefinedError(str(error)) from error
    else:
        data = schema.get_function_with_opset_version(version)
    defaults = [item.default_value for item in schema.attributes.values()]
    return onnx.FunctionProto.FromString(data), [item for item in defaults if item.type]


def _bind_function(
    function: onnx.FunctionProto, call: onnx.NodeProto, defaults: Sequence[onnx.AttributeProto]
) -> onnx.GraphProto:
    """Return the body of `function` with the attributes, inputs and outputs that `call` has."""
    if not function.node or len(call.output) > len(function.output):
        raise UndefinedError("its function has no body for this form")
    attributes = {item.name: item for item in (*defaults, *call.attribute)}
    inputs, outputs = (
        [formal for formal, actual in zip(formals, actuals, strict=False) if actual]
        for formals, actuals in ((function.input, call.input), (function.output, call.output))
    )
    omitted = set(function.input) - set(inputs)

    def bind_nodes(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            node.input[:] = ["" if name in omitted else name for name in node.input]
            for item in list(node.attribute):
                if not (reference := item.ref_attr_name):
                    if item.HasField("g"):
                        bind_nodes(item.g)
                elif reference in attributes:
                    name = item.name
                    item.CopyFrom(attributes[reference])
                    item.name = name
                else:
                    node.attribute.remove(item)

    body = onnx.GraphProto(
        node=function.node,
        input=map(helper.make_empty_tensor_value_info, inputs),
        output=map(helper.make_empty_tensor_value_info, outputs),
    )
    bind_nodes(body)
    return body
