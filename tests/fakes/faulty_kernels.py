"""ONNX Runtime with a typical kernel fault in some models, each of which is known by its name."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[2] / "adapters"))
from ort_backend import OrtBackend

set_threads, is_refusal = OrtBackend.set_threads, OrtBackend.is_refusal


def prepare(model, device, **options):
    """Prepare `model`, with the fault that the name of its graph selects."""
    name = model.graph.name
    for node in model.graph.node:
        if name == "border" and node.op_type == "AveragePool":
            node.attribute.add(name="count_include_pad", type=2, i=1)
        if name == "segment" and node.op_type == "Tanh":
            node.op_type = "Atan"
        if name == "error" and node.op_type == "Resize":
            raise RuntimeError(f"the kernel of node '{node.name}' failed: mode cubic needs rank 2")
    prepared = OrtBackend.prepare(model, device, **options)

    def run(inputs):
        if name == "crash":
            ctypes.string_at(0)
        if name == "decoder" and inputs[0].shape[1] == 1:
            inputs = [*inputs[:2], inputs[2].clip(0, 9), *inputs[3:]]  # A step's position stops.
        first, *others = (y.copy() for y in prepared.run(inputs))
        if name == "channel":
            first[:, 5] *= 2
        if name == "tail":
            first[:, first.shape[1] // 8 * 8 :] = 0
        return [first.transpose(0, 2, 3, 1) if name == "layout" else first, *others]

    return SimpleNamespace(run=run)
