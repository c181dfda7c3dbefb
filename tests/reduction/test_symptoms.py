"""Tests of comparing failures by kind."""

from sample_records import make_result

from onnx_matrix.records.result import Outcome
from onnx_matrix.reduction.symptoms import is_same_failure_kind


def test_flaky_crash_has_a_kind_although_it_has_no_differences():
    flaky = make_result("a", "flaky", attempts=(Outcome.CRASH, Outcome.PASS))
    assert is_same_failure_kind(flaky, flaky)
    assert not is_same_failure_kind(flaky, make_result("a", "mismatch"))
