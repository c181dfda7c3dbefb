"""Tests of PyTorch's own exports against their sources."""

import subprocess

import pytest
from sample_models import make_model

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project

pytestmark = pytest.mark.slow

SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, eps=1e-5, gelu="none", max_magnitude=None, has_fixed_length=False):
        super().__init__()
        torch.manual_seed(0)
        self.max_magnitude, self.has_fixed_length = max_magnitude, has_fixed_length
        self.first, self.norm, self.gelu = nn.Linear(8, 8), nn.LayerNorm(8, eps), nn.GELU(gelu)
        self.statistics, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0)

    def forward(self, x):
        assert (x == x).all() if self.max_magnitude else True
        if self.max_magnitude and x.abs().max() > self.max_magnitude:
            x = x / 2
        hidden = self.gelu(self.norm(self.first(x)))
        hidden = self.statistics(hidden.transpose(1, 2))
        length = int(x.shape[1]) if self.has_fixed_length else x.shape[1]
        return {"hidden": hidden, "pooled": (hidden.sum(2) / length,)}

def load():
    return Net(max_magnitude=20)

def load_unreachable():
    return Net(max_magnitude=1e9)
"""
EXPORT = """
import os, torch
from source import Net

x = torch.rand(2, 5, 8)
os.mkdir("models")
for name, options in dict(
    right={}, epsilon={"eps": 1e-6}, gelu={"gelu": "tanh"},
    length={"has_fixed_length": True}, training={}
).items():
    mode = torch.onnx.TrainingMode.TRAINING if name == "training" else torch.onnx.TrainingMode.EVAL
    torch.onnx.export(
        Net(**options), (x,), f"models/{name}.onnx", dynamo=False, training=mode,
        input_names=["input"], dynamic_axes={"input": {0: "batch", 1: "length"}},
        do_constant_folding=False,
    )
shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
torch.export.save(torch.export.export(Net().eval(), (x,), dynamic_shapes=shapes), "net.pt2")
"""


@pytest.mark.longest
def test_only_the_correct_export_passes_against_its_source(project):
    project.write("source.py", SOURCE)
    python = ensure_interpreter(find_backend(find_project(), "torch"))
    subprocess.run([python, "-c", EXPORT], cwd=project.directory, check=True)
    project("run", "ort-cpu", "--cases=models", "--original=net.pt2", "-n1", status=1)
    faults = dict.fromkeys(["epsilon", "gelu", "length", "training"], "mismatch")
    assert project.read_outcomes() == {"right": "pass", **faults}
    run = ["run", "ort-cpu", "--cases=models/right.onnx"]
    assert "computes another function" in project(*run, "--original=source.py:load", status=1).text
    text = project(*run, "--original=source.py:load_unreachable").text
    assert "unverified" in text and "at source.py line 15:" in text


SIZE_SOURCE = """
import torch

def scale(x):
    for size in (x.shape[0], 2 * x.shape[0]):
        x = x + 1 if size > 100 else x
    length = min(x.size(1), 10**6)
    if length > 10**7 or length < 0:
        raise ValueError(length)
    x = x.view(x.shape[:-1] + (-1,))
    if x.shape[-1] + 1 > 5000:
        x = x * 0.5
    return torch.tanh(x) if length >= 1 else x

def load():
    return scale
"""


@pytest.mark.longest
def test_export_that_lacks_a_branch_above_every_generated_size_does_not_pass(project):
    project.write("source.py", SIZE_SOURCE)
    graph = "(float[2, length] x) => (float[2, length] y) { y = Tanh(x) }"
    project.write("net.onnx", make_model(graph).SerializeToString())
    run = ["run", "ort-cpu", "--cases=net.onnx", "--original=source.py:load"]
    assert "at source.py line 11 (a size of 5,000):" in project(*run).text
    assert project.read_outcomes() == {"net": "unverified"}
    project(*run, "--shape=length=1:6000", status=1)
    project(*run, "--shape=length=1:4000", status=0)
    assert project.read_outcomes() == {"net": "pass"}


# Each body returns early on one side of a condition. The export has only the other side.
FROZEN_BODIES = {
    "if len(x.T) > 5000: return x": "(a size of 5,001)",
    "if n == 4321: return x": "(a size of 4,321)",
    "if not x.size(1) != 4321: return x": "(a size of 4,321)",
    "if n in (4321,): return x": "(a size of 4,321)",
    "if n % 4321 == 0: return x": "(a size of 4,321)",
    "if not -n % 4321: return x": "(a size of 4,321)",
    "if 5000 - n < 0: return x": "(a size of 5,001)",
    "if n // 5000: return x": "(a size of 5,000)",
    "if n / 2 > 2500: return x": "(a size of 5,001)",
    "if n * 0.5 > 2500: return x": "(a size of 5,001)",
    "if int(n) > 5000: return x": "(a size of 5,001)",
    "if float(n) / 4 == 1080.25: return x": "(a size of 4,321)",
    "m = int(n / 1000)\n    if m > 4: return x": "(a size of 5,000)",
    "if math.ceil(n / 1000) > 5: return x": "(a size of 5,001)",
    "if round(n / 1000) > 5: return x": "(a size of 5,500)",
    "if abs(1 - n) > 5000: return x": "(a size of 5,002)",
    "if n << 2 >> 3 > 2500: return x": "(a size of 5,002)",
    "if divmod(n, 5000)[0]: return x": "(a size of 5,000)",
    "if n > np.int64(5000): return x": "(a size of 5,001)",
    "if int(n / 3) == 100: return x": "mismatch",
    "if int(n / 2) >= 0 and int(x.sum() * 0) == 0: x = x * (n / n) + 0 * (1 / n)": "pass",
    "x = x + torch.zeros(int(n), dtype=int) * float(copy.deepcopy(n / 2))": "pass",
    "if n > 1e6: return x": "(a size of 1,000,001)",
    "is_long = n > 5000\n    if is_long: return x": "(a size of 5,001)",
    "if n > 600:\n        if n > 5000: return x": "(a size of 5,001)",
    "if not is_short(x.T) | is_short(x.T[::2]): return x": "(a size of 601)",
    "if compiled(x) is x: return x": "(a size of 5,001)",
    "assert type(len(x)) is int": "could not be traced",
    "if n == 300: return x": "mismatch",
    "if n < 3: return x": "mismatch",
    "if n % 100 < 1: return x": "mismatch",
    "match n:\n        case 300: return x": "mismatch",
    "if x.numel() == 0 or not len(x.T): return x": "pass",
    "if len(x) == 3 or len([x]) > 1: return x": "pass",  # The export has a static size there.
    "if n > 1: x = x + 0": "pass",
    "if (100 - n % 100) % 100 > 0: x = x + 0": "pass",
    "if n < 64: x = x + 0\n    elif n >= 64: x = x * 1": "pass",
    "assert {n: len(x)}[int(n)] == 2": "pass",
}
DISPATCHER = """
import copy, math, numpy as np, torch
def is_short(x): return len(x) <= 600
compiled = torch.compile(lambda x: x if x.shape[1] > 5000 else -x, backend="eager", fullgraph=True)
def load():
    return lambda **inputs: [globals()[name](x) for name, x in inputs.items()]
"""


def write_frozen_exports(project, bodies):
    """Write a Tanh for each of `bodies`, and a source that runs the body that its input names."""
    source = DISPATCHER
    for index, body in enumerate(bodies):
        source += f"def f{index}(x):\n    n = x.shape[1]\n    {body}\n    return x.tanh()\n"
        graph = f"(float[2, length] f{index}) => (float[2, length] y) {{ y = Tanh(f{index}) }}"
        project.write(f"models/f{index}.onnx", make_model(graph).SerializeToString())
    project.write("source.py", source)
    return ["run", "ort-cpu", "--cases=models", "--original=source.py:load", "-n1"]


@pytest.mark.longest
def test_export_passes_only_if_some_size_has_taken_each_branch(project):
    project(*write_frozen_exports(project, FROZEN_BODIES), status=1)
    results = project.read_results("ort-cpu")
    for index, (body, expected) in enumerate(FROZEN_BODIES.items()):
        result = results[f"f{index}"]
        if expected in ("pass", "mismatch"):
            assert result["outcome"] == expected, body
        else:
            assert result["outcome"] == "unverified" and expected in result["message"], body


@pytest.mark.longest
def test_branch_inside_a_requested_range_is_tested(project):
    bodies = [f"if {x}: return x" for x in ("n == 300", "n % 333 == 0", "n == 600", "n < 10")]
    project(*write_frozen_exports(project, bodies), "--shape=length=10:512", status=1)
    assert project.read_outcomes() == {
        "f0": "mismatch",
        "f1": "mismatch",
        "f2": "pass",
        "f3": "pass",
    }


@pytest.mark.longest
def test_range_of_one_dimension_does_not_limit_another(project):
    run = write_frozen_exports(project, ["if n > 5000 or len(x) > 5000: return x"])
    graph = "(float[batch, length] f0) => (float[batch, length] y) { y = Tanh(f0) }"
    project.write("models/f0.onnx", make_model(graph).SerializeToString())
    project(*run, "--shape=batch=1:8")
    assert project.read_outcomes() == {"f0": "unverified"}
    project(*run, "--shape=f0=1:8,1:100")
    assert project.read_outcomes() == {"f0": "pass"}
