"""Tests of the pins of mismatching outputs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import configure_faulty_ort, select_node_cases

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.comparison.pinning import compute_answer_pin
from onnx_matrix.records.pins import matches_pin


def compute_output_pin(value):
    """Return the pin of `value` as the only output of a case, and a wrong one."""
    content = CaseData(b"", ["y"], [DataSet([], None, {})])
    return compute_answer_pin([[value]], Case(id="a", suite=""), content, {"y"})


def test_pin_of_a_fixed_value_is_stable():
    value = [np.float32([[1.5, -2], [np.nan, 1e30]]), {"a": 0.5}, np.int64([2**60 + 1])]
    assert compute_output_pin(value) == "08e7866a 491c1584 1433358 1558523 2333649 1351602"


@given(
    st.integers(0, 999),
    st.sampled_from([1, 7, 300, 5000]),
    st.sampled_from([1e-2, 1, 1e3, 1e20]),
    st.sampled_from([np.float16, np.float32, np.float64]),
)
def test_pin_matches_after_rounding_but_not_after_a_larger_change(seed, size, scale, dtype):
    rng = np.random.default_rng(seed)
    scale = min(scale, 1e3) if dtype is np.float16 else scale
    exact = scale * (rng.standard_normal(size) + 0.1)
    rounding = np.finfo(dtype).eps * (1 if dtype is np.float16 else 30)
    rounded = exact * (1 + rounding * rng.uniform(-1, 1, size))
    pin = compute_output_pin(exact.astype(dtype))
    assert matches_pin(pin, compute_output_pin(rounded.astype(dtype)))
    for changed in (exact * 1.1, -exact, np.zeros(size), np.append(exact[1:], np.nan), exact[None]):
        assert not matches_pin(pin, compute_output_pin(changed.astype(dtype)))


@pytest.mark.parametrize("additional_error", ["y * (y > 1)", "np.where(y == y.min(), 1.02 * y, y)"])
def test_pin_with_large_errors_rejects_an_additional_small_error(project, additional_error):
    for other_values, status in (("y", 1), ("y", 0), (additional_error, 1)):
        output = f"np.where(y > 1.5, 5000, {other_values})"
        configure_faulty_ort(project, subject={"output": output})
        project("run", "subject", *select_node_cases("test_abs"), status=status)
        project("expect", "update", status=0)
