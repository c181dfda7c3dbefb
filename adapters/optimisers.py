"""Graph optimizers as transforms, each with its default settings.

Each is installed in a separate environment, so each function imports its package.
"""

from __future__ import annotations

from typing import Any

import onnx


def onnxslim(model: onnx.ModelProto) -> Any:
    """Return `model` optimized by onnxslim."""
    from onnxslim import slim

    return slim(model)


def onnxsim(model: onnx.ModelProto) -> Any:
    """Return `model` optimized by onnxsim."""
    from onnxsim import simplify

    return simplify(model)[0]


def onnxoptimizer(model: onnx.ModelProto) -> Any:
    """Return `model` optimized by onnxoptimizer."""
    from onnxoptimizer import optimize

    return optimize(model)


def onnxscript(model: onnx.ModelProto) -> Any:
    """Return `model` optimized by onnxscript."""
    from onnxscript.optimizer import optimize

    return optimize(model)
