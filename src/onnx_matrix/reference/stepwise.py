"""Computes a model or a node with each result rounded to its type, and no error bound."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from .boundary import export_value, import_value
from .graph import node_from_proto
from .interpreter import Interpreter, Run, Value
from .simulation import Simulation


def compute_model_outputs(
    model: onnx.ModelProto, inputs: Sequence[Any] | dict[str, Any]
) -> list[Any]:
    """Return the outputs of `model` for `inputs`, which are in the graph's order or by name.

    Raise UndefinedError if it cannot be computed.
    """
    interpreter = Interpreter(model)
    graph = interpreter.graph
    if not isinstance(inputs, dict):
        names = [name for name in graph.inputs if name not in graph.constants]
        inputs = dict(zip(names, inputs, strict=True))
    values = interpreter.evaluate_runs([inputs], [Run(Simulation())], _round_value)
    return [export_value(values[name].items[0]) for name in graph.output_names]


def compute_node_outputs(
    node: onnx.NodeProto,
    values: dict[str, Any],
    opsets: Sequence[onnx.OperatorSetIdProto],
    functions: Sequence[onnx.FunctionProto] = (),
) -> dict[str, Any]:
    """Return the outputs of `node` by name, reading its inputs from `values`."""
    has_subgraph = any(item.HasField("g") for item in node.attribute)
    input_names = (
        node_from_proto(node, lambda _: np.empty(0)).referenced_names
        if has_subgraph
        else node.input
    )
    output_names = list(filter(None, node.output))
    graph = helper.make_graph(
        [node], "step", [], list(map(helper.make_empty_tensor_value_info, output_names))
    )
    model = helper.make_model(graph, opset_imports=opsets, functions=functions)
    outputs = compute_model_outputs(model, {name: values[name] for name in input_names if name})
    return dict(zip(output_names, outputs, strict=True))


def _round_value(_: str, value: Value) -> Value:
    return value._replace(items=[import_value(export_value(item)) for item in value.items])
