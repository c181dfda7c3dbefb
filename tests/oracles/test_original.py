"""Tests of `--original`, which takes the expected outputs from the unmodified model."""

import numpy as np
import onnx
import pytest
from sample_models import make_model, serialize_tensor, write_files, write_network

from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.config.project import find_project
from onnx_matrix.oracles.model_pair import open_pair
from onnx_matrix.runner.plan import make_plan


def write_square_model(project, name, type_name):
    """Write a model that squares four values of the ONNX type `type_name` to the file `name`."""
    text = f"({type_name}[4] x) => ({type_name}[4] y) {{ y = Mul(x, x) }}"
    project.write(name, make_model(text).SerializeToString())


def open_paired_data_sets(project, copy_name, **selection):
    """Return the first data set as original.onnx receives it, and as `copy_name` does."""
    selection = Selection(cases=(str(project.directory / copy_name),), **selection)
    original = str(project.directory / "original.onnx")
    plan = make_plan(find_project(), "reference", selection=selection, original=original)
    with (
        open_case(*plan.select_cases().cases) as opened,
        open_pair(*opened, plan.oracle.original) as pair,
    ):
        return pair.original_content.data_sets[0], pair.convert_to_copy(
            pair.original_content
        ).data_sets[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "scale_factor", "outcome"),
    [
        (np.float32, 1, "pass"),
        (np.float32, 1.001, "mismatch"),
        (np.float16, 1.001, "pass"),
        (np.float16, 1.2, "mismatch"),
    ],
)
def test_copy_must_match_the_original_within_noise_or_its_precision(
    project, dtype, scale_factor, outcome
):
    write_network(project, "original.onnx")
    write_network(project, "copy.onnx", dtype, scale_factor)
    command = [
        "qualify",
        "--candidate=ort-cpu",
        "--cases=copy.onnx",
        "--original=original.onnx",
        "--out=q",
    ]
    text = project(*command, status=int(outcome != "pass")).text
    assert (
        project.read_outcomes(out="q") == {"copy": outcome}
        and "the same top class in" in text
        and "x the size of" in text
    )


@pytest.mark.slow
@pytest.mark.parametrize(("magnitude", "status"), [(1, 0), (300, 1), (1e-5, 3)])
def test_float16_copy_that_overflows_or_underflows_does_not_qualify(project, magnitude, status):
    write_square_model(project, "original/m.onnx", "float")
    write_square_model(project, "copy/m.onnx", "float16")
    np.savez(
        project.directory / "original/m.npz",
        x=np.array([1, 2, 3, 5], np.float32) * np.float32(magnitude),
    )
    pair = ["--cases=copy/m.onnx", "--original=original/m.onnx"]
    project("qualify", "--candidate=ort-cpu", *pair, status=status)


def test_copy_with_unsorted_nodes_is_judged_by_its_exact_answer(project):
    write_network(project, "original.onnx")
    copy = onnx.load(project.directory / "original.onnx")
    copy.graph.node.reverse()
    onnx.save(copy, project.directory / "copy.onnx")
    arguments = ["run", "ort-cpu", "--cases=copy.onnx", "--original=original.onnx"]
    assert "the copy loses 0," in project(*arguments, status=0).text


def test_unused_quantized_initializer_does_not_widen_the_tolerance(project):
    write_network(project, "original.onnx")
    write_network(project, "copy.onnx", scale_factor=1.01)
    copy = onnx.load(project.directory / "copy.onnx")
    copy.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, 2), np.int8), "unused"))
    onnx.save(copy, project.directory / "copy.onnx")
    project("run", "ort-cpu", "--cases=copy.onnx", "--original=original.onnx", status=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_supplied_inputs_are_cast_to_the_input_type_of_each_model(project, dtype):
    write_square_model(project, "original.onnx", "float")
    write_square_model(project, "copy.onnx", "float16")
    x = np.array([0.1, 2, 3, 5], dtype)
    write_files(
        project,
        {"inputs/input_0.pb": serialize_tensor(x), "inputs/output_0.pb": serialize_tensor(x * x)},
    )
    original_input, copy_input = (
        data_set.inputs[0]
        for data_set in open_paired_data_sets(
            project, "copy.onnx", inputs=f"{project.directory}/inputs"
        )
    )
    assert (original_input.dtype, copy_input.dtype) == (np.float32, np.float16)
    assert (original_input == x).all()


@pytest.mark.parametrize("owner", ["original", "copy"])
def test_initializer_override_applies_to_both_copy_and_original(project, owner):
    net = make_model(
        "(float[1] w, float[1] x) => (float[1] y) <float[1] w = {1}> { y = Add(x, w) }"
    )
    for name in ("original", "copy"):
        project.write(f"{name}.onnx", net.SerializeToString())
    np.savez(project.directory / f"{owner}.npz", w=np.float32([7]), x=np.float32([2]))
    data_sets = open_paired_data_sets(project, "copy.onnx")
    assert [data_set.overrides for data_set in data_sets] == [{"w": 7, "x": 2}] * 2
