"""Tests of the float64 reference as the oracle of users' models."""

import json

import numpy as np
import onnx
import pytest
from case_directories import write_case
from sample_failures import make_quantized_network
from sample_models import TANH_GRAPH, make_model, write_network
from support import configure_faulty_ort

X = np.random.default_rng(0).standard_normal((8, 16), np.float32)
VARIANCE_GRAPH = """(float[8, 16] x) => (float[8, 1] y) <float offset = {100}> { a = Add(x, offset)
    m = ReduceMean<axes = [1]>(a) s = Mul(a, a) q = ReduceMean<axes = [1]>(s)
    p = Mul(m, m) y = Sub(q, p) }"""


def write_quantized_network(project, layer_count=12, has_external_data=False):
    """Write net/model.onnx, a chain of QDQ layers. Only the sixth has Tanh."""
    model = make_quantized_network(layer_count)
    path = project.write("net/model.onnx", b"")
    onnx.save(model, path, save_as_external_data=has_external_data, location="weights")


@pytest.mark.parametrize(("gain", "outcome"), [(1, "pass"), (1.00002, "mismatch")])
def test_model_without_outputs_gets_a_verdict_on_one_backend(project, gain, outcome):
    write_network(project, "net.onnx")
    configure_faulty_ort(project, subject={"output": f"y * {gain}"})
    project("run", "subject", "--cases=net.onnx", status=int(outcome != "pass"))
    result = project.read_results()["net"]
    assert (result["outcome"], result["against"]) == (outcome, "float64")


def test_ill_conditioned_model_passes_and_float64_gets_its_own_precision(project):
    write_case(project, "models/variance", VARIANCE_GRAPH, x=X)
    write_case(project, "models/double", "(double[9] x) => (double[9] y) { y = Exp(x) }")
    configure_faulty_ort(project, single={"output": "y.astype(np.float32)"})
    project("run", "ort-cpu", "single", "--cases=models", status=1)
    assert project.read_outcomes("ort-cpu") == {"variance": "pass", "double": "pass"}
    assert project.read_outcomes("single") == {"variance": "pass", "double": "mismatch"}


def test_wrong_baseline_does_not_block_a_right_candidate(project):
    write_network(project, "net.onnx")
    configure_faulty_ort(project, wrong={"output": "y * 1.001"})
    arguments = ("qualify", "--cases=net.onnx")
    text = project(*arguments, "--baseline=wrong", "--candidate=ort-cpu", status=0).text
    assert "the baseline is the wrong one" in text and "from float64: 0.001 -> " in text
    project(*arguments, "--baseline=ort-cpu", "--candidate=wrong", status=1)
    text = project("run", "ort-cpu", "--cases=net.onnx", "--against=wrong", status=0).text
    assert "wrong is wrong by 0.001" in text


def test_stored_outputs_that_the_reference_contradicts_are_reported(project):
    write_case(project, "models/wrong", TANH_GRAPH, x=X, y=np.float32(-1.1 * np.tanh(X)))
    write_case(project, "models/rounded", TANH_GRAPH, x=X, y=np.round(-np.tanh(X), 4))
    configure_faulty_ort(project, same_bug={"output": "y * 1.1"})
    text = project("run", "ort-cpu", "same_bug", "--cases=models", status=1).text
    assert project.read_outcomes("ort-cpu") == {"wrong": "invalid", "rounded": "pass"}
    assert project.read_outcomes("same_bug") == {"wrong": "unverified", "rounded": "mismatch"}
    assert "rounded  by float64, the stored outputs are wrong" in text
    project("run", "ort-cpu", "--cases=models", "--against=float64", status=0)


def test_owner_tolerance_wins_over_the_derived_one(project):
    write_case(project, "net", TANH_GRAPH, x=X, y=np.float32(-1.1 * np.tanh(X)))
    project.write("net/data.json", json.dumps({"outputs": {"y": {"rtol": 0.2}}}))
    project("run", "ort-cpu", "--cases=net", status=0)
    assert project.read_outcomes() == {"net": "pass"}


def test_oracle_backend_computes_a_node_that_the_reference_lacks(project):
    model = make_model(
        "(float[3, 4, 4] x) => (float[3, 4, 4] y) { i = com.microsoft.Inverse(x) y = Tanh(i) }"
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    project.write("net.onnx", model.SerializeToString())
    configure_faulty_ort(project, same={}, wrong={"output": "y * 1.01"})
    assert "float64 lacks com.microsoft.Inverse" in project("run", "same", "--cases=net.onnx").text
    project("run", "same", "wrong", "--cases=net.onnx", "--against=ort-cpu", status=1)
    result = project.read_results("same")["net"]
    assert (result["outcome"], result["measures"]["delegated"]) == (
        "pass",
        ["com.microsoft.Inverse"],
    )
    assert project.read_outcomes("wrong") == {"net": "mismatch"}


def test_other_reading_of_an_open_point_is_unverified_and_excuses_nothing_else(project):
    write_case(
        project, "net", "(float[8, 16] x) => (int32[8, 16] y) { y = Cast<to = 6>(x) }", x=9 * X
    )
    configure_faulty_ort(project, nearest={"output": "np.rint(x[0])"}, wrong={"output": "y + 1"})
    project("run", "nearest", "wrong", "--cases=net", status=1)
    assert project.read_outcomes("nearest") == {"net": "unverified"}
    assert project.read_outcomes("wrong") == {"net": "mismatch"}


@pytest.mark.parametrize("has_external_data", [False, True])
def test_fault_in_one_quantized_layer_is_named_by_its_segment(project, has_external_data):
    write_quantized_network(project, has_external_data=has_external_data)
    configure_faulty_ort(project, wrong={"replace": {"Tanh": "Atan"}})
    project("run", "ort-cpu", "wrong", "--cases=net", status=1)
    assert project.read_outcomes("ort-cpu") == {"net": "pass"}
    result = project.read_results("wrong")["net"]
    assert result["outcome"] == "mismatch" and result["segment"].startswith("q5 -> q6 (")


def test_quantized_model_that_fails_in_segments_is_unverified(project):
    write_quantized_network(project)
    configure_faulty_ort(project, subject={"output": "y if output_count == 1 else 1 / 0"})
    project("run", "subject", "--cases=net", status=0)
    assert project.read_results()["net"]["doubt"] == "segments failed"


@pytest.mark.parametrize(("gain", "outcome"), [(1, "pass"), (1.02, "unverified")])
def test_quantized_model_without_an_exact_answer_must_match_closely(project, gain, outcome):
    model = make_model(
        """(float[4, 4] x) => (float[4, 4] y) <float s = {0.5}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = com.microsoft.Inverse(d) }"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    path = project.write("net/model.onnx", model.SerializeToString())
    x = np.diag(np.float32([1, 2, 4, 8]))
    np.savez(path.with_name("data.npz"), x=x, y=np.linalg.inv(x) * np.float32(gain))
    project("run", "ort-cpu", "--cases=net", status=0)
    assert project.read_outcomes() == {"net": outcome}


def test_quantized_softmax_may_be_off_by_one_step(project):
    graph = """(uint8[200, 10] x) => (uint8[200, 10] y) <float s = {0.1}, float t = {0.003921569},
        uint8 z = {0}> { d = DequantizeLinear(x, s, z) p = Softmax(d)
        y = QuantizeLinear(p, t, z) }"""
    write_case(
        project, "net", graph, x=np.random.default_rng(0).integers(0, 256, (200, 10), np.uint8)
    )
    configure_faulty_ort(project, wrong={"output": "y * 0.94"})
    project("run", "ort-cpu", "wrong", "--cases=net", status=1)
    assert project.read_outcomes("ort-cpu") == {"net": "pass"}
    assert project.read_outcomes("wrong") == {"net": "mismatch"}
