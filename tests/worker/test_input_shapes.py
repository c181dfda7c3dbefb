"""An adapter that asks for the shapes of the inputs gets them at `prepare`."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from sample_models import make_model, make_weighted_model
from serialized_files import make_npy
from support import ROOT

from onnx_matrix.protocol.model_backend import has_unnamed_dimension

ADAPTER_SOURCE = """
from types import SimpleNamespace

needs_input_shapes = True

def prepare(model, device, input_shapes):
    with open("prepared.txt", "a") as file:
        print(input_shapes, file=file)

    def run(inputs):
        assert inputs[0].shape == input_shapes["x"]
        return [{result}]

    return SimpleNamespace(run=run)
"""
SUBCLASS_SOURCE = f"""
import sys
sys.path.append({str(ROOT / "adapters")!r})
from tract_backend import TractBackend

class Adapter(TractBackend):
    @classmethod
    def prepare(cls, model, device="CPU"):
        return super().prepare(model, device)
"""


def write_inputs(project, directory, *shapes):
    """Write a data set of random values for each of `shapes`."""
    random = np.random.default_rng(0)
    for index, shape in enumerate(shapes):
        values = random.standard_normal(shape, np.float32)
        project.write(f"{directory}/test_data_set_{index}/input_0.npy", make_npy(values))


def write_negation(project, dimensions, *shapes):
    graph = f"(float[{dimensions}] x) => (float[{dimensions}] y) {{ y = Neg(x) }}"
    project.write("net/model.onnx", make_model(graph).SerializeToString())
    write_inputs(project, "net", *shapes)


@pytest.mark.parametrize(
    ("dimensions", "shapes", "expected"),
    # The data sets of a small model run twice.
    [
        ("n, 3", [(2, 3), (2, 3), (5, 3)], [(2, 3), (5, 3)] * 2),
        ("2, 3", [(2, 3), (2, 3)], [(2, 3)]),
    ],
)
def test_model_is_prepared_again_when_shapes_change(project, dimensions, shapes, expected):
    write_negation(project, dimensions, *shapes)
    project.write("static.py", ADAPTER_SOURCE.format(result="-inputs[0]"))
    project("run", "static.py", "--cases=net", "--python", sys.executable)
    assert list(project.read_outcomes().values()) == ["pass"]
    assert project.read("prepared.txt").splitlines() == [str({"x": shape}) for shape in expected]


def test_input_shapes_is_no_option(project):
    project.write("static.py", ADAPTER_SOURCE.format(result="-inputs[0]"))
    project.configure_backend("static", adapter="static.py", options={"input_shapes": {}})
    write_negation(project, "2", (2,))
    arguments = ("run", "static", "--cases=net", "--python", sys.executable)
    assert '"input_shapes" is no option' in project(*arguments, status=2).text


@pytest.mark.slow
def test_bug_report_script_passes_the_shapes(project):
    write_negation(project, "n, 3", (2, 3))
    project.write("static.py", ADAPTER_SOURCE.format(result="inputs[0]"))
    project("reduce", "static.py", "--cases=net", "--python", sys.executable, "--out=bug")
    (script,) = project.directory.glob("bug/**/repro.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 1
    assert "Not equal to tolerance" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["tract", *(pytest.param(x, marks=pytest.mark.longest) for x in ("tvm", "iree", "openvino"))],
)
def test_compilers_run_inputs_of_undeclared_shape(project, name):
    shapes = {"unnamed": [None, None], "negative": [-1, 3], "no_rank": None, "external": [None, 3]}
    for label, shape in shapes.items():
        model = make_weighted_model("(float x) => (float y) { y = MatMul(x, w) }", w=(3, 3))
        del model.opset_import[1:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
        write_inputs(project, f"models/{label}", (2, 3), (5, 3))
        path = project.directory / "models" / label / "model.onnx"
        onnx.save(model, path, save_as_external_data=label == "external", size_threshold=0)
    project("run", name, "--cases=models")
    assert project.read_outcomes() == dict.fromkeys(shapes, "pass")


@pytest.mark.slow
def test_subclass_without_the_parameter_gets_no_shapes(project):
    project.write("subclass.py", SUBCLASS_SOURCE)
    project.configure_backend("mine", extends="tract", adapter="subclass.py")
    write_negation(project, "?, 3", (2, 3))
    project("run", "mine", "--cases=net", status=1)
    assert "without a determined fact" in next(iter(project.read_results().values()))["message"]


@pytest.mark.slow
def test_static_shapes_binds_named_dimensions(project):
    """tract does not clamp the bounds of Slice to a symbolic length."""
    graph = """(float[n] x) => (float[m] y) <int64[1] start = {1}, int64[1] end = {100}>
        { y = Slice(x, start, end) }"""
    project.write("net/model.onnx", make_model(graph, 18).SerializeToString())
    write_inputs(project, "net", (5,), (7,))
    project.configure_backend("static", extends="tract", options={"static_shapes": True})
    project("run", "tract", "static", "--cases=net", status=1)
    assert list(project.read_outcomes("tract").values()) != ["pass"]
    assert list(project.read_outcomes("static").values()) == ["pass"]


@pytest.mark.parametrize(
    ("name", "is_unnamed"), [("?", True), ("None", True), ("-1", True), ("unk__7", False)]
)
def test_placeholder_is_not_the_name_of_a_dimension(name, is_unnamed):
    model = make_model("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    assert has_unnamed_dimension(model) == is_unnamed
