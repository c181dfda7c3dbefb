"""An adapter for ONNX Runtime with faults injected into rare attribute combinations."""

import sys
from pathlib import Path
from typing import Any

import onnx

sys.path.append(str(Path(__file__).parents[1] / "adapters"))
from ort_backend import OrtBackend

# For each operator, the attribute values that trigger its fault, and the attribute that is then
# ignored. fuzz.py reads the keys from this source with a regular expression.
FAULTS: dict[str, tuple[dict[str, Any], str]] = {
    "Pad": ({"mode": b"wrap"}, "mode"),
    "LSTM": ({"clip": 0.5, "direction": b"reverse"}, "clip"),
    "GRU": ({"linear_before_reset": 1, "direction": b"bidirectional"}, "linear_before_reset"),
    "GridSample": ({"padding_mode": b"reflection", "align_corners": 1}, "align_corners"),
    "CumSum": ({"exclusive": 1, "reverse": 1}, "exclusive"),
    "ArgMin": ({"select_last_index": 1, "keepdims": 0}, "select_last_index"),
    "ScatterND": ({"reduction": b"min"}, "reduction"),
    "Resize": ({"mode": b"cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}, "cubic_coeff_a"),
    "Scan": (
        {"scan_output_directions": [1], "scan_input_directions": [1]},
        "scan_output_directions",
    ),
    "AveragePool": ({"count_include_pad": 1, "auto_pad": b"SAME_LOWER"}, "count_include_pad"),
}


class FaultyBackend(OrtBackend):
    """ONNX Runtime, which ignores one attribute of each node that matches `FAULTS`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Any:
        for node in (node for node in model.graph.node if node.op_type in FAULTS):
            trigger, ignored_name = FAULTS[node.op_type]
            attributes = {
                item.name: onnx.helper.get_attribute_value(item) for item in node.attribute
            }
            if all(attributes.get(name) == value for name, value in trigger.items()):
                del node.attribute[list(attributes).index(ignored_name)]
        return super().prepare(model, device, **options)
