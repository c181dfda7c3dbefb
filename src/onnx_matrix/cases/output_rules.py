"""Infers the comparison rule of each output from the operators that compute it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import onnx
from msgspec.structs import replace

from onnx_matrix.cases.case import OutputRule
from onnx_matrix.cases.graphs import iterate_nodes, iterate_subgraphs

_QUANTIZING_OPS = re.compile(r"uantize|^Q(Linear|Attention|Gemm)|Integer|NBits")
_SATURATING_OPS = set(
    "Sigmoid HardSigmoid Softmax Tanh LSTM GRU QLinearSigmoid QLinearSoftmax".split()
)
_MIXING_OPS = re.compile(r"MatMul|Gemm|Conv|Einsum|Normalization|Attention")
_CLASSIFIER_OPS = re.compile(r"Softmax|Gemm|Classifier|ZipMap")
# These rearrange or select elements, without changing their values.
_DATA_MOVEMENT_OPS = set(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Gather MaxPool Expand".split()
)
_COMPARISON_OPS = re.compile(r"Greater|Less|Equal")
_HALF_PRECISIONS: dict[int, str] = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.BFLOAT16: "bfloat16",
}
_PRECISIONS_DESCENDING = ["float32", "float16", "bfloat16"]


class _ValueProperties(NamedTuple):
    """The properties of one graph value, which are propagated from node to node."""

    rule: OutputRule = OutputRule()
    is_constant: bool = True
    is_exact: bool = True  # Whether every runtime computes the same bits, as for a graph input.


def infer_output_rules(model: onnx.ModelProto) -> dict[str, OutputRule]:
    """Return the rule of each output of `model`, by name. Only its upstream nodes affect it."""
    values: dict[str, _ValueProperties] = {}
    for declared in model.graph.input:
        precision = _HALF_PRECISIONS.get(declared.type.tensor_type.elem_type, "float32")
        values[declared.name] = _ValueProperties(OutputRule(precision=precision), is_constant=False)
    _propagate_graph(model, model.graph, values)
    rules = {}
    for declared in model.graph.output:
        value = values.get(declared.name, _ValueProperties())
        declared_precision = _HALF_PRECISIONS.get(declared.type.tensor_type.elem_type, "float32")
        is_scores = value.rule.is_scores or bool(re.search(r"(?i)logit|prob|score", declared.name))
        rules[declared.name] = replace(
            value.rule,
            precision=_get_lowest_precision([value.rule.precision, declared_precision]),
            is_scores=is_scores,
            is_constant=value.is_constant,
        )
    return rules


def _propagate_graph(
    model: onnx.ModelProto, graph: onnx.GraphProto, values: dict[str, _ValueProperties]
) -> None:
    """Add the properties of each constant and node output of `graph` to `values`."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute and node.output
    }
    for name, tensor in tensors.items():
        precision = _HALF_PRECISIONS.get(tensor.data_type, "float32")
        values[name] = _ValueProperties(OutputRule(precision=precision))
    functions = {(function.domain, function.name): function for function in model.functions}
    for node in graph.node:
        if node.op_type == "Constant":
            continue
        inputs = [
            values.get(name, _ValueProperties(is_constant=False)) for name in node.input if name
        ]
        for body in iterate_subgraphs(node):
            _propagate_graph(model, body, values)
            inputs += [values.get(output.name, _ValueProperties()) for output in body.output]
        value = _propagate_node(node, inputs)
        if function := functions.get((node.domain, node.op_type)):
            for inner in iterate_nodes(function.node):
                value = _propagate_node(inner, [value])
        values |= dict.fromkeys(node.output, value)
        attributes = {item.name: item.i for item in node.attribute}
        if node.op_type == "TopK" and not attributes.get("sorted", 1):
            for name in node.output:
                values[name] = value._replace(
                    rule=replace(
                        value.rule,
                        unordered_axis=attributes.get("axis", -1),
                        ordered_by=node.output[-1],
                        is_unordered=True,
                    )
                )


def _propagate_node(node: onnx.NodeProto, inputs: list[_ValueProperties]) -> _ValueProperties:
    """Return the properties of the outputs of `node`, given those of its `inputs`."""
    op, rules = node.op_type, [value.rule for value in inputs]
    is_constant = all(value.is_constant for value in inputs)
    if op in ("Shape", "Size"):
        return _ValueProperties()
    if op in _DATA_MOVEMENT_OPS and inputs and all(value.is_constant for value in inputs[1:]):
        return inputs[0]._replace(rule=replace(rules[0], unordered_axis=None))
    precision = _get_lowest_precision(rule.precision for rule in rules)
    if _COMPARISON_OPS.search(op) and all(value.is_exact for value in inputs):
        precision = "float32"
    if op == "Cast":
        # Weights that are only stored in half precision, and then upcast, add no rounding error.
        target_type = next((item.i for item in node.attribute if item.name == "to"), 0)
        if all(value.is_exact for value in inputs):
            precision = "float32"
        precision = _get_lowest_precision([_HALF_PRECISIONS.get(target_type, "float32"), precision])
    is_exact = is_constant or (
        op in (*_DATA_MOVEMENT_OPS, "Cast", "Concat", "QuantizeLinear", "DequantizeLinear")
        and all(value.is_exact for value in inputs)
    )
    is_mixing = bool(_MIXING_OPS.search(op))
    rule = OutputRule(
        precision=precision,
        is_quantized=bool(_QUANTIZING_OPS.search(op)) or any(x.is_quantized for x in rules),
        saturates=op in _SATURATING_OPS
        or "Classifier" in op
        or (not is_mixing and any(rule.saturates for rule in rules)),
        is_scores=bool(_CLASSIFIER_OPS.search(op))
        or (not is_mixing and any(rule.is_scores for rule in rules)),
        is_unordered=any(rule.is_unordered for rule in rules),
    )
    return _ValueProperties(rule, is_constant, is_exact)


def _get_lowest_precision(precisions: Iterable[str]) -> str:
    """Return the lowest of `precisions`, or "float32" if there are none."""
    return max(precisions, key=_PRECISIONS_DESCENDING.index, default="float32")
