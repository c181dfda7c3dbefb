"""onnx's reference evaluator, with the fault that the option `fault` names."""

import os
from types import SimpleNamespace

import numpy as np
import onnx.reference.ops  # noqa: F401
from onnx.reference import ReferenceEvaluator

OUTPUT_FAULTS = {
    "good": lambda y: y,
    "zeros": np.zeros_like,
    "negates": lambda y: -y,
    "noisy": lambda y: (y * 1.002).astype(y.dtype),
    "two-ulps": lambda y: np.nextafter(np.nextafter(y, y * 2), y * 2),
    "int32": lambda y: y.astype(np.int32),
    "int32-wrong": lambda y: (y + 99).astype(np.int32),
    "list": lambda y: y.tolist(),
    "list-wrong": lambda y: (y + 99).tolist(),
    "extra-axis": lambda y: y[None],
    "extra-axis-wrong": lambda y: y[None] + 99,
}


def is_fork_safe(device, **options):
    return True


def describe(device, fault="good", **options):
    """Return the backend's description, which contains secrets if `fault` is "leaks"."""
    return {"config": f"{options} {os.environ.get('API_TOKEN')}"} if fault == "leaks" else {}


def prepare(model, device, fault="good", only="", **options):
    """Prepare `model`, with `fault` if the name of its graph contains `only`."""
    if only not in model.graph.name:
        fault = "good"
    if fault == "raises":
        raise RuntimeError("libkernels.so: cannot open shared object file")
    if fault == "leaks":
        token = os.environ["API_TOKEN"]
        print(token, "." * 1985)  # A record truncates this output in the middle of the token.
        print("::error::Forged", flush=True)
        raise RuntimeError(f"401 for {token!r} with {options}\n::error::Forged\nx ##[error]Forged")
    evaluator = ReferenceEvaluator(model)

    def run(inputs):
        outputs = evaluator.run(None, dict(zip(evaluator.input_names, inputs)))
        return [OUTPUT_FAULTS[fault](np.asarray(y)) for y in outputs]

    return SimpleNamespace(run=run)
