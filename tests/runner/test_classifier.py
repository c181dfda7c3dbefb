"""Tests of which outcome a case gets."""

import numpy as np
import onnx
from sample_models import make_model, serialize_tensor, write_models_without_data


def test_failure_on_a_model_that_the_checker_rejects_is_invalid(project):
    bodies = {
        "attribute": "y = ReduceSum<axes = [0]>(x)",
        "operator": "y = Rellu(x)",
        "type": "i = Cast<to = 7>(x) y = Add(x, i)",
        "valid": "i = Constant<value = int64[1] {9}>() y = Gather(x, i)",
    }
    for name, body in bodies.items():
        graph = make_model(f"(float[2] x) => (float[1] y) {{ {body} }}")
        project.write(f"models/{name}/model.onnx", graph.SerializeToString())
        project.write(f"models/{name}/input_0.pb", serialize_tensor(np.ones(2, np.float32)))
    onnx.checker.check_model(graph, full_check=True)
    project("run", "ort-cpu", "--cases=models", status=1)
    assert project.read_outcomes() == dict.fromkeys(bodies, "invalid") | {"valid": "error"}


def test_model_is_invalid_if_generated_inputs_fail(project):
    write_models_without_data(project)
    project("run", "ort-cpu", "--cases", "no_data", status=1)
    assert project.read_outcomes() == {
        "text": "pass",
        "random": "unverified",
        "fixed_size": "invalid",
    }
    assert "--shape" in project.read_results()["fixed_size"]["message"]
