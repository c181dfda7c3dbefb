"""The reducer's limit on the size of a model's weights."""

import numpy as np
import onnx
import pytest
from sample_models import make_model


@pytest.mark.slow
def test_reduce_counts_only_weights_of_its_model(project):
    proto = make_model("(float[300] x) => (float[300] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, np.float32), "w"))
    onnx.save(proto, project.directory / "net.onnx", save_as_external_data=True, location="w.bin")
    with (project.directory / "unrelated.safetensors").open("wb") as file:
        file.truncate(2**31)
    project.write("mine.py", "def prepare(model, device):\n    raise RuntimeError('broken')")
    project("reduce", "mine.py", "--cases=net.onnx", "--out=bug", "--budget=0.01", status=0)
    assert [
        node.op_type for node in onnx.load(project.directory / "bug/model.onnx").graph.node
    ] == ["Add"]
