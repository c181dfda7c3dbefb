"""Tests of `--original file.py:function`. These sources are in numpy, and need no PyTorch."""

import json
import os

import numpy as np
import pytest
from sample_models import TANH_GRAPH, make_model, write_model_case, write_network
from support import configure_faulty_ort, parse_printed_command

HEADER = "# /// script\n# dependencies = []\n# ///\nimport os, time\nimport numpy as np\n"
ORIGINAL = "--original=source.py:load"
NETWORK = (
    "lambda x, w=np.float32(np.random.default_rng(0).standard_normal((16, 16)) / 4): "
    "np.tanh(x @ w) * np.float32(0.7) @ w"
)


def write_source(project, expression):
    """Write source.py, whose function `load` returns `expression`."""
    return project.write("source.py", f"{HEADER}def load():\n    return {expression}\n")


def test_edit_of_the_source_changes_the_verdict_at_once(project):
    cases = write_model_case(project, "m", TANH_GRAPH)
    path = write_source(project, "lambda x: -np.tanh(x) * np.float32(1.0000)")
    status = path.stat()
    project("run", "ort-cpu", *cases, ORIGINAL)
    assert project.read_outcomes() == {"m": "pass"}
    write_source(project, "lambda x: -np.tanh(x) * np.float32(1.0001)")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    text = project("run", "ort-cpu", *cases, ORIGINAL, status=1).text
    assert "the export computes another function" in text and "runtime is at fault" not in text
    assert "(the export loses" in text
    assert not (project.directory / "__pycache__").exists()


def test_faulty_runtime_is_distinguished_from_a_faulty_export(project):
    configure_faulty_ort(project, gain={"output": "y * 1.001"})
    write_source(project, "lambda x: -np.tanh(x)")
    text = project("run", "gain", *write_model_case(project, "m", TANH_GRAPH), ORIGINAL).text
    assert "the runtime is at fault" in text and "another function" not in text
    assert project.read_outcomes() == {"m": "mismatch"}


def test_baked_in_size_is_a_mismatch_of_the_export(project):
    graph = "(float[b, n] x) => (float[b, n] y) <int64[2] s = {-1, 11}> { y = Reshape(x, s) }"
    write_source(project, "lambda x: x")
    text = project("run", "ort-cpu", *write_model_case(project, "m", graph), ORIGINAL).text
    assert "the export fails on inputs that the source source.py:load accepts" in text
    assert "(it fails there, on valid inputs)" in text
    assert project.read_outcomes() == {"m": "mismatch"}


def test_float16_export_is_held_to_its_expected_loss(project):
    write_source(project, NETWORK)
    write_network(project, "models/right.onnx", np.float16)
    write_network(project, "models/wrong.onnx", np.float16, 1.05)
    text = project("run", "ort-cpu", "--cases=models", ORIGINAL, "-n1").text
    assert project.read_outcomes() == {"right": "pass", "wrong": "mismatch"}
    assert "the export loses more than its arithmetic should" in text


@pytest.mark.slow
def test_correct_export_qualifies(project):
    write_source(project, "lambda x: -np.tanh(x)")
    cases = write_model_case(project, "m", TANH_GRAPH)
    project("qualify", "--candidate=ort-cpu", *cases, ORIGINAL, status=0)


@pytest.mark.slow
def test_export_that_is_wrong_on_both_backends_blocks(project):
    configure_faulty_ort(project, same={})
    write_source(project, "lambda x: np.tanh(x)")
    cases = write_model_case(project, "m", TANH_GRAPH)
    project("qualify", "--baseline=same", "--candidate=ort-cpu", *cases, ORIGINAL, status=1)


@pytest.mark.slow
@pytest.mark.longest
def test_printed_command_repeats_a_regression_against_the_source(project):
    configure_faulty_ort(project, gain={"output": "y * 1.001"})
    write_source(project, "lambda x: -np.tanh(x)")
    cases = write_model_case(project, "m", TANH_GRAPH)
    text = project("qualify", "--baseline=ort-cpu", "--candidate=gain", *cases, ORIGINAL).text
    project(*parse_printed_command(text, "again"), status=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "outcome", "message"),
    [
        ("1 / 0", "invalid", "it raised ZeroDivisionError, at source.py line 7"),
        ("None", "invalid", "its result is None"),
        ("lambda x: time.sleep(99)", "invalid", "no answer within 5 s"),
        ("lambda x: os._exit(0)", "invalid", "it crashed"),
        ("lambda x: (x, x)", "invalid", "neither by name nor by order"),
        ("lambda x: object()", "invalid", "and no tensor"),
        ("lambda x: x * np.nan", "mismatch", "another function"),
        ("lambda x: np.float32(np.random.rand(*x.shape))", "unverified", "in each call"),
    ],
)
def test_broken_source_is_never_a_pass(project, expression, outcome, message):
    write_source(project, expression)
    cases = write_model_case(project, "m", TANH_GRAPH)
    text = project("run", "ort-cpu", *cases, ORIGINAL, "--timeout=5").text
    assert project.read_outcomes() == {"m": outcome} and message in text


@pytest.mark.slow
def test_source_may_lack_an_ignored_output(project):
    graph = "(float[n, 4] x) => (float[n, 4] y, float[n, 4] extra) { y = Neg(x) extra = Abs(x) }"
    project.write("m/model.onnx", make_model(graph).SerializeToString())
    project.write("m/data.json", json.dumps({"outputs": {"ex*": {"ignore": True}}}))
    write_source(project, "lambda x: -x")
    project("run", "ort-cpu", "--cases=m", ORIGINAL, status=0)
    assert project.read_outcomes() == {"m": "pass"}


@pytest.mark.parametrize(
    ("ratio", "expression", "outcome"),
    [
        (0.5, "lambda x: x", "mismatch"),
        pytest.param(0, "lambda x: x", "pass", marks=pytest.mark.slow),
        pytest.param(0, "lambda x: -x", "mismatch", marks=pytest.mark.slow),
        pytest.param(
            0.5,
            "lambda x: 2 * x * (np.random.rand(64, 64) < 0.5)",
            "unverified",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_valid_random_draw_is_no_proof_that_an_export_is_its_source(
    project, ratio, expression, outcome
):
    graph = (
        f"(float[64, 64] x) => (float[64, 64] y) <float r = {{{ratio}}}, bool t = {{1}}>"
        "{ y = Dropout(x, r, t) }"
    )
    write_source(project, expression)
    text = project("run", "ort-cpu", *write_model_case(project, "m", graph), ORIGINAL).text
    assert project.read_outcomes() == {"m": outcome} and "runtime is at fault" not in text


def test_export_that_rejects_only_a_long_input_is_a_mismatch(project):
    graph = """(float[n] x) => (float[n] y) <int64[1] z = {0}, int64[1] limit = {64}> {
        size = Shape(x) head = Slice(x, z, limit) same = Reshape(head, size) y = Neg(same) }"""
    cases = write_model_case(project, "m", graph)
    write_source(project, "lambda x: -x")
    project("run", "ort-cpu", *cases, ORIGINAL)
    assert project.read_outcomes() == {"m": "mismatch"}
    write_source(project, "lambda x: -x[:64].reshape(x.shape)")
    project("run", "ort-cpu", *cases, ORIGINAL)
    result = project.read_results()["m"]
    assert result["outcome"] == "pass" and "source" in str(result["notes"]["coverage"]["omissions"])


def test_source_is_fed_its_state_though_that_output_is_ignored(project):
    graph = """(float[n, 8] x, float[n, 8] state) => (float[n, 8] y, float[n, 8] stateN)
        { stateN = Add(x, state) y = Neg(stateN) }"""
    project.write("m/model.onnx", make_model(graph).SerializeToString())
    project.write("m/data.json", json.dumps({"outputs": {"state*": {"ignore": True}}}))
    write_source(project, "lambda x, state: (-(x + state), x + state)")
    text = project("run", "ort-cpu", "--cases=m", ORIGINAL, status=0).text
    assert project.read_outcomes() == {"m": "pass"} and "the source rejects" not in text


@pytest.mark.slow
def test_export_is_timed_on_inputs_that_its_source_accepts(project):
    graph = "(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"
    write_source(project, "lambda x: -x if x.min() >= 0 else 1 / 0")
    cases = write_model_case(project, "m", graph)
    project("qualify", "--candidate=ort-cpu", *cases, ORIGINAL, status=0)


@pytest.mark.slow
def test_source_that_takes_only_a_batch_of_one_is_compared_on_that(project):
    cases = write_model_case(project, "m", "(float[b, 8] x) => (float[b, 8] y) { y = Tanh(x) }")
    for factor, outcome in ((1, "pass"), (2, "mismatch")):
        write_source(project, f"lambda x: np.tanh({factor} * x.reshape(1, 8))")
        text = project("run", "ort-cpu", *cases, ORIGINAL).text
        assert project.read_outcomes() == {"m": outcome}
        assert "not covered: b=2 (the source rejects it)" in text
