"""ONNX Runtime with the fault that the options describe."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "adapters"))
from ort_backend import OrtBackend

ALLOCATION_SCRIPT = "import sys; data = b'x' * 300_000_000; print(flush=True); sys.stdin.read()"
state = SimpleNamespace(children=[], is_corrupted=False)
set_threads, is_refusal = OrtBackend.set_threads, OrtBackend.is_refusal


def is_fork_safe(device, corrupts="", **options):
    """Return True, except in the tests of how a backend without forks recovers."""
    return not corrupts


def prepare(model, device, output="y", inputs="x", replace=(), corrupts="", child="", **options):
    """Prepare `model` with faults. A model with Acosh is always refused.

    `output` is an expression that replaces each output. It can use the output `y`, the inputs `x`,
    the 1-based `call` number, the number of `threads`, and `memory`, a dict that lasts as long as
    the prepared model, whose `output_count` it has too. `inputs` is one that replaces `x`.
    `replace` maps operators to their replacements.
    After a model with the operator `corrupts`, every model is refused. `child`
    starts a child process that allocates 300 MB, and is "live" or "exited" afterwards.
    """
    operators = {node.op_type for node in model.graph.node}
    if state.is_corrupted:
        raise NotImplementedError("no kernel")
    state.is_corrupted = corrupts in operators
    if "Acosh" in operators:
        raise NotImplementedError("no kernel")
    if child == "live" and not state.children:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        state.children.append(subprocess.Popen([sys.executable, "-c", ALLOCATION_SCRIPT], **pipes))
        state.children[0].stdout.readline()
    if child == "exited":
        subprocess.run([sys.executable, "-c", ALLOCATION_SCRIPT], input=b"", capture_output=True)
    for node in model.graph.node:
        node.op_type = dict(replace).get(node.op_type, node.op_type)
    prepared, threads = OrtBackend.prepare(model, device, **options), OrtBackend.threads
    call_numbers, memory = itertools.count(1), {}

    def run(values):
        namespace = {
            "np": np,
            "os": os,
            "time": time,
            "call": next(call_numbers),
            "threads": threads,
            "memory": memory,
            "output_count": len(model.graph.output),
            "x": values,
        }
        return [
            np.asarray(eval(output, {**namespace, "y": y})).astype(y.dtype)
            for y in prepared.run(eval(inputs, namespace))
        ]

    return SimpleNamespace(run=run)
