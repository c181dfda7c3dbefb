"""A model transform in front of a backend."""

import onnx
import pytest
from in_memory_cases import generate_cases
from support import select_node_cases

from onnx_matrix.backends.backend import Backend
from onnx_matrix.expectations.file import ExpectationFile, ExpectEntry
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler

OPERATOR_SWAP_SOURCE = """
def swap_operators(model):
    for node in model.graph.node:
        node.op_type = {"Relu": "Abs", "Det": "Neg"}.get(node.op_type, node.op_type)
    return model
"""


@pytest.mark.slow
def test_transform_fails_only_for_faults_that_it_introduces(project):
    project.write("passes.py", OPERATOR_SWAP_SOURCE)
    project.configure_backend("mine", extends="ort-cpu", transform="passes.py:swap_operators")
    expected = {
        "test_abs": "pass",
        "test_relu": "mismatch",
        "test_det_2d": "error",
        "test_averagepool_1d_dilations_same_lower": "unverified",
    }
    assert "changed 1 model" in project("run", "mine", *select_node_cases(*expected), status=1).text
    assert (
        project.read_outcomes() == expected
        and "fails the checker" in project.read_results()["test_det_2d"]["message"]
    )
    project("reduce", "mine", *select_node_cases("test_relu"), "--out=bug", status=0)
    assert onnx.load(project.directory / "bug/transformed.onnx").graph.node[0].op_type == "Abs"
    project("run", "ort-cpu", "--cases=bug", "--out=again", status=0)
    assert project.read_outcomes(out="again") == {"bug": "pass"}


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("model.graph.output.reverse()", "pass"),
        ("node.output.reverse(); model.graph.output.reverse()", "mismatch"),
        ("node.output[0] = model.graph.output[0].name = 'other'", "error"),
    ],
)
def test_transform_outputs_are_matched_by_name(project, statement, outcome):
    project.write(
        "passes.py", f"def f(model):\n    node = model.graph.node[0]; {statement}; return model"
    )
    project.configure_backend("mine", extends="ort-cpu", transform="passes.py:f")
    project("run", "mine", *select_node_cases("test_split_equal_parts_2d"))
    assert list(project.read_outcomes().values()) == [outcome]


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("model.graph.node[0].op_type = 'Add'", "error"),
        ("raise NotImplementedError", "unsupported"),
    ],
)
def test_refusal_caused_by_transform_gives_error(project, statement, outcome):
    project.write("passes.py", f"def f(model):\n    {statement}; return model")
    project.write(
        "sub_only.py",
        "import types\ndef prepare(model, device):\n"
        "    assert model.graph.node[0].op_type == 'Sub', 'no kernel'\n"
        "    return types.SimpleNamespace(run=lambda x: [x[1] - x[0]])",
    )
    settings = {
        "adapter": f"{project.directory}/sub_only.py",
        "transform": f"{project.directory}/passes.py:f",
    }
    entry = ExpectEntry(outcome=("error",), reason="Enables retries of refusals.", cases=("z",))
    subject = Backend(name="mine", refusals=("no kernel",), **settings)
    with Scheduler(
        Plan(subject=subject, expectations=ExpectationFile(expect=(entry,)))
    ) as scheduler:
        assert scheduler.run_case(next(generate_cases([]))).attempts == (outcome, outcome)
