"""An adapter for ONNX Runtime with an injected slowdown, memory leak or wrong operator."""

import sys
import time
from pathlib import Path
from typing import Any

import onnx

sys.path.append(str(Path(__file__).parents[1] / "adapters"))
from ort_backend import OrtBackend

_LEAKED_BUFFERS: list[bytes] = []


class FaultyBackend(OrtBackend):
    """ONNX Runtime with the faults that its options select.

    The node named `node` gets the operator `op`. Each call takes longer by the fraction
    `slowdown`, and leaks `leak` bytes.
    """

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Any:
        for node in (node for node in model.graph.node if node.name == options.get("node")):
            node.op_type = options["op"]
            node.ClearField("attribute")
        prepared = super().prepare(model, device)
        original_run = prepared.run

        def run(inputs: Any) -> Any:
            start_time = time.perf_counter()
            outputs = original_run(inputs)
            deadline = start_time + (time.perf_counter() - start_time) * (
                1 + options.get("slowdown", 0)
            )
            while time.perf_counter() < deadline:
                pass
            _LEAKED_BUFFERS.append(b"x" * options.get("leak", 0))
            return outputs

        prepared.run = run  # type: ignore[method-assign,assignment]
        return prepared
