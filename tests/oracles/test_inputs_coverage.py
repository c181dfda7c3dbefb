"""Faults that only some sizes or values show, and what a verdict says that it covered."""

import json

import pytest
from sample_models import make_encoder, make_model, make_weighted_model
from support import configure_faulty_ort

QUALIFY = ("qualify", "--baseline=ort-cpu", "--candidate=subject", "--cases=net.onnx")
# A Reshape of pairs, which rejects an odd batch above 4.
PAIRS_GRAPH = """(float[n, 6] x) => (float[?, ?] y) <int64[2] s = {-1, 12}, int64[1] four = {4}> {
    n = Shape<end = 1>(x) is_large = Greater(n, four) y = If(is_large) <
    then_branch = t () => (float[?, ?] a) { a = Reshape(x, s) },
    else_branch = e () => (float[?, ?] b) { b = Neg(x) }> }"""


def read_coverage(project, backend):
    return project.read_results(backend)["net"]["notes"]["coverage"]


@pytest.mark.parametrize(
    "condition",
    [
        "np.arange(y.shape[1])[:, None] > 64",
        "np.arange(len(y))[:, None, None] >= 16",
        "x[0][..., None] >= 500",
        "x[0][..., None] == 999",
    ],
)
def test_fault_at_a_late_position_row_or_token_is_a_mismatch(project, condition):
    project.write("net.onnx", make_encoder().SerializeToString())
    configure_faulty_ort(project, subject={"output": f"np.where({condition}, y * 1.01, y)"})
    project("run", "subject", "--cases=net.onnx", status=1)
    assert project.read_outcomes() == {"net": "mismatch"}


@pytest.mark.parametrize(
    ("condition", "sizes"),
    [("y.shape[1] > 64", "batch=1 seq=128"), ("y.shape[1] > 1", "batch=2 seq=7")],
)
def test_error_on_a_size_that_the_reference_computes_is_no_pass(project, condition, sizes):
    project.write("net.onnx", make_encoder().SerializeToString())
    configure_faulty_ort(project, subject={"output": f"1 / 0 if {condition} else y"})
    text = project("run", "subject", "--cases=net.onnx", status=1).text
    assert project.read_outcomes() == {"net": "error"} and f"not covered: {sizes} (it fails" in text
    assert all(item["seq"] <= 21 for item in read_coverage(project, "subject").get("sizes", ()))


@pytest.mark.longest
@pytest.mark.slow
def test_error_on_a_large_batch_blocks_a_candidate_but_not_after_a_baseline(project):
    project.write("net.onnx", make_encoder().SerializeToString())
    configure_faulty_ort(project, subject={"output": "1 / 0 if len(y) > 16 else y"})
    assert "net: pass -> error" in project(*QUALIFY, status=1).text
    reversed_pair = ("--baseline=subject", "--candidate=ort-cpu", "--cases=net.onnx")
    assert "batch=1:257" in project("qualify", *reversed_pair, status=0).text


def test_size_that_the_model_rejects_is_named_and_later_sizes_still_run(project):
    project.write("net.onnx", make_model(PAIRS_GRAPH).SerializeToString())
    text = project("run", "ort-cpu", "--cases=net.onnx", status=0).text
    coverage = read_coverage(project, "ort-cpu")
    assert project.read_outcomes() == {"net": "pass"}
    assert [sizes["n"] for sizes in coverage["sizes"]] == [2, 3, 4, 32, 1]
    assert {item["reason"] for item in coverage["omissions"]} == {"rejected"}
    assert "not covered: n=257, n=17" in text


def test_requested_range_runs_its_ends_or_is_invalid(project):
    project.write("net.onnx", make_encoder().SerializeToString())
    text = project("run", "ort-cpu", "--cases=net.onnx", "--shape=seq=5:90", status=0).text
    assert "seq=5:90" in text and project.read_outcomes() == {"net": "pass"}
    project("run", "ort-cpu", "--cases=net.onnx", "--shape=input_ids=1,5:200")
    assert project.read_outcomes() == {"net": "invalid"}
    assert (
        '"9:5"' in project("run", "ort-cpu", "--cases=net.onnx", "--shape=seq=9:5", status=2).text
    )


def test_model_with_scaled_noise_qualifies_in_one_line_with_its_coverage(project):
    graph = """(float[n, 4] x, float scale) => (float[n, 4] y) {
        r = RandomNormalLike(x) noise = Mul(r, scale) h = MatMul(x, w) y = Add(h, noise) }"""
    project.write("net.onnx", make_weighted_model(graph, w=(4, 4)).SerializeToString())
    configure_faulty_ort(project, subject={})
    lines = project(*QUALIFY, status=0).text.splitlines()
    (line,) = (line for line in lines if line.startswith("net:"))
    assert line.startswith("net: pass, error ") and "n=1:257" in line
    assert "not covered: scale other than 0" in line
    assert not any(line.startswith("Note") for line in lines)
    assert any(line.split()[:3] == ["model", "threads", "baseline"] for line in lines)
    verdict = json.loads(project.read("reports/qualification/qualification.json"))
    assert verdict["coverage"][1]["shapes"] == {"x": ["n", 4], "scale": []}
    assert "scale other than 0" in project.read("reports/qualification/qualification.md")


def test_first_sizes_that_the_model_rejects_are_named(project):
    graph = """(float[n, 3, h, 4] x) => (float[n, 576] y) <int64[2] s = {0, 576}>
        { a = Reshape(x, s) y = Neg(a) }"""
    project.write("net.onnx", make_model(graph).SerializeToString())
    text = project("run", "ort-cpu", "--cases=net.onnx", status=0).text
    assert "h=48" in text and "not covered: n=2 h=64 (the model rejects it)" in text


def test_baseline_that_lacks_an_oracle_is_not_reported_as_unverified(project):
    graph = "(float[3, 4, 4] x) => (float[3, 4, 4] y) { i = com.microsoft.Inverse(x) y = Tanh(i) }"
    project.write("net.onnx", make_weighted_model(graph).SerializeToString())
    configure_faulty_ort(project, subject={})
    text = project(*QUALIFY, status=0).text
    assert "net: pass, " in text and "unverified" not in text


def test_mismatch_is_described_by_an_output_that_is_no_cache(project):
    graph = """(float[2, 4] x) => (float[2, 8] present_key, float[2, 4] logits)
        { present_key = Concat<axis = 1>(x, x) logits = Tanh(x) }"""
    project.write("net.onnx", make_model(graph).SerializeToString())
    configure_faulty_ort(project, subject={"output": "y * (9 if y.size == 16 else 1.01)"})
    assert "output logits" in project("run", "subject", "--cases=net.onnx", status=1).text


def test_missing_original_is_named_by_its_option(project):
    project.write("net.onnx", make_model().SerializeToString())
    text = project("run", "ort-cpu", "--cases=net.onnx", "--original=nope.onnx", status=2).text
    assert "--original nope.onnx: no such file" in text


def test_error_is_not_blamed_on_a_model_that_only_the_checker_rejects(project):
    graph = "(float[n, 4] x) => (float[n, 4] y) { y = SimplifiedLayerNormalization(x, w) }"
    project.write("net.onnx", make_weighted_model(graph, w=(4,)).SerializeToString())
    configure_faulty_ort(project, subject={"output": "1 / 0 if len(y) > 16 else y"})
    project("run", "subject", "--cases=net.onnx", status=1)
    assert project.read_outcomes() == {"net": "error"}
