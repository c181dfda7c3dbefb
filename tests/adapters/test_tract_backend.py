"""The copy of a model's external data that tract reads when the input shapes are bound."""

import subprocess

import pytest
from support import ROOT

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project

SCRIPT = """
import sys
from pathlib import Path
from unittest import mock
import numpy as np, onnx
sys.path.insert(0, sys.argv[1])
from tract_backend import TractBackend

model = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17]> g (float[?, 32] x) => (float[?, 32] y)'
    "{ y = MatMul(x, w) }"
)
model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 32), "f"), "w"))
onnx.save(model, "model.onnx", save_as_external_data=True, location="data")

def run_model(row_count):
    prepared = TractBackend.prepare_file("model.onnx", input_shapes={"x": (row_count, 32)})
    return prepared.run([np.ones((row_count, 32), "f")])[0][:, 0].tolist()

with mock.patch("onnx.save", wraps=onnx.save) as save:
    assert [run_model(1), run_model(2), run_model(1)] == [[32], [32, 32], [32]]
    assert save.call_count == 1
    Path("data").write_bytes(np.full((32, 32), 2, "f").tobytes())
    assert run_model(1) == [64]
"""


@pytest.mark.slow
def test_weights_are_copied_again_only_if_they_change(tmp_path):
    python = ensure_interpreter(find_backend(find_project(), "tract"))
    subprocess.run([python, "-c", SCRIPT, ROOT / "adapters"], cwd=tmp_path, check=True)
