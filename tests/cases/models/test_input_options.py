"""`--shape` and `--range` take effect or are refused."""

import numpy as np
import pytest
from sample_models import A, B, make_case_files, make_model, write_files


def test_shape_option_applies_to_unnamed_dimension(project):
    proto = make_model("(float[unk__7, 2] x) => (float[unk__7, 2] y) { y = Neg(x) }")
    write_files(project, {"net.onnx": proto.SerializeToString()} | make_case_files("stored/"))
    project("run", "ort-cpu", "--cases=net.onnx", "--shape=unk__7=9", status=0)
    assert (
        project.read_results()["net"]["notes"]["generated"]
        == "3 seeded sets: [9, 2]; [9, 2]; [9, 2]"
    )
    output = project("list", "cases", "--cases=.", "--shape=n=9", status=2).text
    assert '"n" does not apply to the stored inputs of stored' in output
    assert (
        'an input "unk__7"'
        in project("list", "cases", "--cases=.", "--range=unk__7=0:1", status=2).text
    )


@pytest.mark.parametrize("option", ["--shape=m=3", "--range=c=0:1"])
def test_unknown_input_or_dimension_name_is_usage_error(project, option):
    project.write("net.onnx", make_model().SerializeToString())
    assert (
        "no model has an input"
        in project("run", "ort-cpu", "--cases=net.onnx", option, status=2).text
    )


@pytest.mark.parametrize("option", ["--shape=n=2:9", "--range=a=5:6"])
def test_option_that_contradicts_explicit_inputs_is_named(project, option):
    project.write("net.onnx", make_model().SerializeToString())
    np.savez(project.directory / "data.npz", a=A, b=B)
    text = project("run", "ort-cpu", "--cases=net.onnx", "--inputs=data.npz", option, status=1).text
    assert f"{option.partition('=')[0]} does not change stored inputs" in text
