"""A backend that rejects Neg, and otherwise adds 1 to its input."""

from types import SimpleNamespace


def prepare(model, device):
    if model.graph.node[0].op_type == "Neg":
        raise ValueError("kernel 7 is missing")
    return SimpleNamespace(run=lambda inputs: [inputs[0] + inputs[0].dtype.type(1)])
