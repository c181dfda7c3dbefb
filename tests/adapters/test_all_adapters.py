"""Checks that apply to every built-in adapter, each in its pinned environment."""

import shutil
import subprocess

import pytest
from serialized_files import make_old_model
from support import ROOT

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project

BACKEND_TEST_SOURCE = """
import sys, unittest
import numpy as np, onnx, onnx.backend.test
sys.path.insert(0, sys.argv[1])
names = vars(__import__(sys.argv[2]))
backend = [item for name, item in names.items() if name.endswith("Backend")][-1]

suite = onnx.backend.test.BackendTest(backend).include("^test_(abs|sign_model|matmul_2d)_cpu$")
outcome = unittest.TextTestRunner().run(suite.test_suite)
assert outcome.wasSuccessful()
computes = getattr(backend, "computes", True)
passed = outcome.testsRun - len(outcome.skipped)
assert passed == (3 if computes else 0), passed
assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
if computes:
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    assert backend.run_node(node, [np.float32([1, -2])])[0].tolist() == [-1, 2]
"""
EXPENSIVE_BACKENDS = (
    *("openvino", "ort-openvino", "ort-web", "opencv", "iree", "tvm"),
    *("onnxslim", "onnxsim", "onnxoptimizer", "onnxscript"),
)


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ort-cpu", "reference", "checker", "torch", "onnx-tf"])
def test_adapter_passes_onnx_backend_test(project, name):
    backend = find_backend(find_project(), name)
    module = backend.adapter.rpartition("/")[2].removesuffix(".py")
    env = project.env | {
        "CUDA_VISIBLE_DEVICES": "",
        "ONNX_HOME": str(project.directory),
        "CI": "true",
    }
    command = [ensure_interpreter(backend), "-c", BACKEND_TEST_SOURCE, ROOT / "adapters", module]
    subprocess.run(command, env=env, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("ort-cpu", "tract", "reference"),
        *(pytest.param(name, marks=pytest.mark.longest) for name in EXPENSIVE_BACKENDS),
    ],
)
def test_oldest_release_passes_simple_cases(project, name):
    oldest_release = find_backend(find_project(), name).oldest_release
    project.write(
        "models/relu.onnx", make_old_model("(float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }")
    )
    project("run", f"{name}@{oldest_release}", "--cases=models", "--against=reference")
    assert project.read_outcomes() == {"relu": "pass"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ort-openvino", "openvino", "tract", "iree"])
def test_node_sample_meets_expectations_with_some_passes(project, name):
    project(
        "run", name, "--suite", "node", "--shard", "1/100" if name == "iree" else "1/10", status=0
    )
    assert "pass" in project.read_outcomes().values()


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["ort-web", "opencv", "tvm", "onnxslim", "onnxsim", "onnxoptimizer", "onnxscript"]
)
def test_node_sample_meets_expectations_with_ten_passes(project, backend):
    if backend == "ort-web" and not shutil.which("npm"):
        pytest.skip("needs Node")
    project("run", backend, "--suite=node", "--shard=1/60", status=0)
    assert list(project.read_outcomes().values()).count("pass") >= 10
