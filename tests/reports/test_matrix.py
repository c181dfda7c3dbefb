"""Tests of comparing the records of several backends."""

from sample_records import make_record, make_result

from onnx_matrix.reports.matrix import Matrix


def test_same_mismatch_in_two_releases_of_one_runtime_is_not_suspect():
    results = [make_result("a", "mismatch", answer="same")]
    assert not Matrix(
        [make_record(name, results, adapter="ort") for name in ("old", "new")]
    ).suspects


def test_sources_include_the_suites_of_carried_results():
    earlier = make_record("one", []).header
    record = make_record("one", [], corpus={"models": "files"}, earlier=(earlier,))
    assert Matrix([record]).sources == "models, onnx 1.24.0"
