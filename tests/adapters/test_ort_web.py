"""The external data that the program of `ort-web` passes to the runtime."""

import shutil

import onnx
import pytest
from sample_models import make_weighted_model


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")
def test_external_data_is_found_under_any_valid_name(project):
    locations = {"plain": "weights", "long": "é" + "w" * 200, "dots": "model..data"}
    for label, location in locations.items():
        model = make_weighted_model(
            "(float[2, 3] x) => (float[2, 3] y) { y = MatMul(x, w) }", w=(3, 3)
        )
        del model.opset_import[1:]
        (directory := project.directory / "models" / label).mkdir(parents=True)
        path = directory / "model.onnx"
        onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    project("run", "ort-web", "--cases=models")
    assert project.read_outcomes() == dict.fromkeys(locations, "pass")
