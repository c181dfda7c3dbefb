"""The default oracle of `reduce`: the float64 reference, with each value rounded to its type.

It runs on the host's interpreter.
"""

from __future__ import annotations

import types
from typing import Any

import onnx

from onnx_matrix.reference.stepwise import compute_model_outputs

overrides_initializers = True


def prepare(model: onnx.ModelProto, device: str = "CPU") -> Any:
    """Return an object whose `run(inputs)` evaluates `model`."""
    return types.SimpleNamespace(run=lambda inputs: compute_model_outputs(model, inputs))
