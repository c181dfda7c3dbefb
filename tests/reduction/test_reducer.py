"""Tests of how `reduce` shrinks a failing model."""

import signal

import onnx
import pytest
from reduction_setup import configure_injected_fault, write_reduce_inputs
from sample_models import MINILM_URL, A, make_case_files, make_model, write_files, write_tanh_models
from support import configure_faulty_ort, get_fake_adapter, restore_sigint


def read_reduced_operators(project):
    """Return the operator of each node in the reduced model."""
    return [node.op_type for node in onnx.load(project.directory / "bug/model.onnx").graph.node]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("os.abort()", "crash"),
        ("raise KeyError('erf')", "error"),
        pytest.param("time.sleep(60)", "timeout", marks=pytest.mark.longest),
    ],
)
@pytest.mark.longest
def test_fault_in_a_subgraph_reduces_to_the_node_inside(project, fault, outcome):
    assert (
        f"still {outcome}"
        in project(*write_reduce_inputs(project, fault), "--timeout", 2, status=0).text
    )
    assert read_reduced_operators(project) == ["Erf"]
    project("run", "reference", "--cases", "bug", status=0)
    assert project.read_outcomes() == {"bug": "pass"}


def test_rounding_in_correct_nodes_is_not_mistaken_for_the_fault(project):
    graph = """(float[8, 8] x) => (float[8, 8] y) <float one = {1}, float two = {2}> {
        t = Tanh(x) d = Mul(x, two) s = Sigmoid(d) u = Mul(s, two) v = Sub(u, one) c = Sub(t, v)
        p = Add(c, x) e = Erf(p) y = Neg(e) }"""
    project.write("net.onnx", make_model(graph).SerializeToString())
    configure_injected_fault(project, "replace_erf_with_neg")
    project("reduce", "injected", "--cases=net.onnx", "--out=bug", status=0)
    assert read_reduced_operators(project) == ["Erf"]


@pytest.mark.slow
def test_passing_flaky_or_unverifiable_case_is_rejected(project):
    command = write_reduce_inputs(project, "pass")
    assert "does not fail" in project(*command, status=2).text
    write_reduce_inputs(project, "os.path.exists('seen') or (open('seen', 'w'), os.abort())")
    assert "fails only sometimes (crash, then pass)" in project(*command, status=2).text
    write_files(project, make_case_files("wrong/", y=A) | {"wrong/data.json": '{"atol": 1e-5}'})
    text = project(
        "reduce", get_fake_adapter("OneNan"), "--cases", "wrong", "--out", "bug", status=2
    ).text
    assert "float64 does not get wrong right" in text and not (project.directory / "bug").exists()


@pytest.mark.longest
@pytest.mark.slow
def test_expired_budget_or_sigint_writes_the_smallest_failing_model(project):
    command = write_reduce_inputs(project, "time.sleep(0.5); raise KeyError('erf')")
    assert "time budget" in project(*command, "--budget", 0.01, status=0).text
    assert len(read_reduced_operators(project)) == 7
    process = project.start(*command[:-1], "bug2", preexec_fn=restore_sigint)
    assert "nodes still fail" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert "an interruption" in project.finish(process, status=3).text
    assert len(onnx.load(project.directory / "bug2/model.onnx").graph.node) < 7


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "op"), [("replace_softmax_with_hardmax", "Softmax"), ("abort_on_erf", "Erf")]
)
def test_fault_injected_into_minilm_reduces_to_one_node(project, fault, op):
    configure_injected_fault(project, fault)
    project(
        "reduce",
        "injected",
        "--cases",
        MINILM_URL,
        "--against",
        "ort-cpu",
        "--out",
        "bug",
        status=0,
    )
    assert read_reduced_operators(project) == [op]


@pytest.mark.longest
@pytest.mark.slow
def test_failure_that_needs_several_data_sets_is_not_reported_as_a_pass(project):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": "y * (call < 6)"})
    text = project("reduce", "subject", "--cases=models/generated", "--out=bug", status=2).text
    assert "fails only when its data sets run in sequence" in text
