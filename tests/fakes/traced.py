"""A backend with coverage hooks, which computes Abs and Neg. Its tracing of Neg crashes."""

import os
from types import SimpleNamespace

import numpy as np

KERNELS = {"Abs": np.abs, "Neg": np.negative, "Sign": np.sign}


def prepare(model, device):
    if len(model.graph.node) > 1 or (op := model.graph.node[0].op_type) not in KERNELS:
        raise NotImplementedError
    return SimpleNamespace(run=lambda inputs: [KERNELS[op](inputs[0])])


def list_coverage(device):
    return {"kernels": [*KERNELS, "Relu"]}


def trace_coverage(model, reached, device):
    if (op := model.graph.node[0].op_type) == "Neg":
        os.abort()
    return {"kernels": [op]}
