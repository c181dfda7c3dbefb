"""ONNX Runtime with a fault in a fusion, which a further output of the model can prevent."""

import sys
from pathlib import Path
from types import SimpleNamespace

from onnx import helper

sys.path.append(str(Path(__file__).parents[2] / "adapters"))
from ort_backend import OrtBackend

set_threads, is_refusal = OrtBackend.set_threads, OrtBackend.is_refusal


def is_fork_safe(device, **options):
    return True


def iterate_graphs(graph):
    """Yield `graph`, and its subgraphs recursively."""
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from iterate_graphs(attribute.g)


def prepare(model, device, layer=5, fused=None, factor=1.05, when="True"):
    """Prepare `model` with the scale of the weights of `layer` multiplied by `factor`.

    The fault vanishes if an output's name starts with one of `fused`, or by default if the model
    has a second output. It occurs only in a call whose inputs `x` satisfy the expression `when`.
    """
    correct = OrtBackend.prepare(model, device)
    names = [info.name for info in model.graph.output]
    if len(names) == 1 or (
        fused is not None and not any(x.startswith(tuple(fused)) for x in names)
    ):
        for graph in iterate_graphs(model.graph):
            for node in [node for node in graph.node if node.input[:1] == [f"w{layer}"]]:
                scale = graph.initializer.add(name=f"faulty_{graph.name}", data_type=1)
                scale.float_data.append(0.0065 * factor)
                node.input[1] = scale.name
        for function in model.functions:
            for index, node in list(enumerate(function.node)):
                if node.input[:1] == [f"w{layer}"]:
                    node.input[1] = "faulty"
                    scale = helper.make_node(
                        "Constant", [], ["faulty"], value_float=0.0065 * factor
                    )
                    function.node.insert(index, scale)
    faulty = OrtBackend.prepare(model, device)
    return SimpleNamespace(run=lambda x: (faulty if eval(when, {"x": x}) else correct).run(x))
