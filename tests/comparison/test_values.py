"""Tests of comparing the type and structure of outputs."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from output_comparison import compare_value
from strategies import DTYPES, tensors, values


@given(values)
def test_any_value_matches_itself(value):
    assert compare_value(value, value) == "pass"


@given(tensors(), st.sampled_from(DTYPES))
def test_different_element_type_is_a_mismatch_even_if_empty(expected, dtype):
    assume(dtype != expected.dtype)
    expected = expected if expected.dtype == object else np.zeros(expected.shape, expected.dtype)
    actual = np.full(expected.shape, "" if dtype == object else 0, dtype)
    assert compare_value(actual, expected) == "mismatch"


@given(values, st.data())
def test_different_structure_is_a_mismatch(expected, data):
    variants = [[expected], {0: expected}, [] if expected is None else None]
    if isinstance(expected, np.ndarray):
        variants += [expected[None], expected[..., None]]
    elif isinstance(expected, list):
        variants += [[*expected, None], *([expected[:-1]] if expected else [])]
    elif isinstance(expected, dict):
        variants += [expected | {"extra": None}]
    assert compare_value(data.draw(st.sampled_from(variants)), expected) == "mismatch"


def test_python_scalar_matches_only_in_a_map_and_if_of_the_same_kind():
    expected = {"a": np.array(0.25, np.float32)}
    assert compare_value({"a": 0.25}, expected) == "pass"
    assert (
        compare_value({"a": 0.26}, expected) == compare_value({"a": "0.25"}, expected) == "mismatch"
    )
    assert compare_value(0.25, expected["a"]) == "mismatch"
