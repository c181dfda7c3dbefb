"""An ONNX Runtime adapter that stops after node placement, since the GPU stubs compute nothing."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "adapters"))
from ort_backend import OrtBackend


class PrepareOnly(OrtBackend):
    computes = False
