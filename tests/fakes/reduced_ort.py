"""ONNX Runtime without the operators in the option `removed`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "adapters"))
from ort_backend import OrtBackend

is_refusal = OrtBackend.is_refusal


def list_operators(graph):
    """Return the operators of `graph` and its subgraphs."""
    subgraphs = [item.g for node in graph.node for item in node.attribute if item.HasField("g")]
    return {node.op_type for node in graph.node}.union(*map(list_operators, subgraphs))


def prepare(model, device, removed, message):
    """Prepare `model`, or refuse it with `message`, in which {} is the first removed operator."""
    if operators := list_operators(model.graph) & set(removed):
        raise NotImplementedError(message.format(min(operators)))
    return OrtBackend.prepare(model, device)
