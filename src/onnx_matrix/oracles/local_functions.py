"""Inlines the quantized functions of a model, since no tensor of a function can be an output."""

import onnx

from onnx_matrix.cases.graphs import iterate_all_nodes, iterate_nodes
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.oracles.segments import is_cut_op
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import Interpreter


def inline_quantized_functions(reference: Reference) -> Interpreter:
    """Return an interpreter of the model of `reference`, in which no function quantizes.

    Raise UndefinedError if such a function cannot be inlined.
    """
    interpreter = reference.interpreter
    if _find_quantized_function(interpreter.model):
        interpreter = reference.make_interpreter(_pass_defaults(interpreter.model))
        if name := _find_quantized_function(interpreter.model):
            raise UndefinedError(f"cannot inline the quantized function {name}")
    return interpreter


def _find_quantized_function(model: onnx.ModelProto) -> str:
    """Return the name of a function that `model` calls and that quantizes, or ""."""
    functions, pending = list(model.functions), [model.graph.node]
    while functions and pending:
        called = {(node.domain, node.op_type) for node in iterate_nodes(pending.pop())}
        for function in functions:
            if (function.domain, function.name) in called:
                if any(is_cut_op(node.op_type) for node in iterate_nodes(function.node)):
                    return str(function.name)
                pending.append(function.node)
        functions = [x for x in functions if (x.domain, x.name) not in called]
    return ""


def _pass_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` whose calls pass the defaults of attributes themselves.

    An `Interpreter` inlines a function only if it has no defaults.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for function in result.functions:
        key = function.domain, function.name, function.overload
        calls = [x for x in iterate_all_nodes(result) if (x.domain, x.op_type, x.overload) == key]
        # A reference to an attribute that the caller lacks selects the default too.
        references = {x.name for call in calls for x in call.attribute if x.ref_attr_name}
        if references.isdisjoint(x.name for x in function.attribute_proto):
            for call in calls:
                given = {x.name for x in call.attribute}
                call.attribute.extend(x for x in function.attribute_proto if x.name not in given)
            function.attribute.extend(x.name for x in function.attribute_proto)
            del function.attribute_proto[:]
    return result
