"""Tests of detecting degenerate expected outputs, which cannot reveal a fault."""

import numpy as np
from sample_models import make_model, serialize_tensor


def test_constant_expected_output_gives_unverified(project):
    graph = "(float[1, 4] x) => (float[1, 4] y) { r = Relu(x) y = Softmax(r) }"
    for name, x in (("constant", -np.ones((1, 4))), ("varied", np.eye(4)[:1])):
        y = np.exp(np.maximum(x, 0)) / np.exp(np.maximum(x, 0)).sum()
        project.write(f"models/{name}/model.onnx", make_model(graph).SerializeToString())
        project.write(f"models/{name}/input_0.pb", serialize_tensor(np.float32(x)))
        project.write(f"models/{name}/output_0.pb", serialize_tensor(np.float32(y)))
    selection = ["--cases=models", "--suite=real", "--include=^constant|^varied|shufflenet"]
    project("run", "ort-cpu", *selection, status=0)
    assert project.read_outcomes() == {
        "constant": "unverified",
        "varied": "pass",
        "real/test_shufflenet": "unverified",
    }
