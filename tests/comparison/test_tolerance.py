"""Tests of the element-wise tolerance."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from output_comparison import DEFAULT_CASE, compare_value
from strategies import tensors

INF, NAN = np.inf, np.nan


def is_beyond_tolerance(actual, expected):
    """Return whether two scalars differ, by an independent implementation of the rule."""
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        return actual.tolist() != expected.tolist()
    rtol = 2**-6 if expected.dtype.name == "bfloat16" else DEFAULT_CASE.rtol
    atol = 0 if expected.dtype.name == "float8_e8m0fnu" else DEFAULT_CASE.atol
    with np.errstate(all="ignore"):
        actual, expected = (complex(item.astype(np.complex128)) for item in (actual, expected))
        if not np.isfinite([actual, expected]).all():
            return repr(actual + 0) != repr(expected + 0)
        return np.abs(actual - expected) > atol + rtol * np.abs(expected)


@settings(max_examples=600)
@given(st.data())
def test_changed_element_is_a_mismatch_if_and_only_if_beyond_tolerance(data):
    expected = data.draw(tensors(min_side=1))
    actual, index = expected.copy(), data.draw(st.integers(0, expected.size - 1))
    actual.reshape(-1)[index] = data.draw(tensors(expected.dtype, min_side=1)).reshape(-1)[0]
    is_beyond = is_beyond_tolerance(
        *(item.reshape(-1)[index : index + 1].reshape(()) for item in (actual, expected))
    )
    wrap = data.draw(st.sampled_from([lambda x: x, lambda x: [expected, x], lambda x: [{"k": x}]]))

    assert compare_value(wrap(actual), wrap(expected)) == ("mismatch" if is_beyond else "pass")


@pytest.mark.parametrize(
    ("dtype", "actual", "expected", "outcome"),
    [
        (np.int64, 2**53 + 1, 2**53, "mismatch"),
        (np.uint64, 2**64 - 1, 2**64 - 2, "mismatch"),
        (np.float32, 1.0009, 1, "pass"),
        (np.float32, 1.0011, 1, "mismatch"),
        (np.float32, -0.0, 0, "pass"),
        (np.float32, -NAN, NAN, "pass"),
        (np.float32, -INF, INF, "mismatch"),
        (np.float32, 3e38, INF, "mismatch"),
        (np.float32, INF, NAN, "mismatch"),
        (np.float64, -1.7e308, 1.7e308, "mismatch"),
        (np.float16, INF, 65504, "mismatch"),
        (ml_dtypes.bfloat16, 1 + 2**-6, 1, "pass"),
        (ml_dtypes.bfloat16, 1 + 3 * 2**-7, 1, "mismatch"),
        (ml_dtypes.float8_e4m3fn, 1.125, 1, "mismatch"),
        (ml_dtypes.float8_e8m0fnu, 2**-100, 2**-101, "mismatch"),
        (np.complex64, complex(NAN, 1), complex(NAN, 2), "mismatch"),
        (object, "a\0", "a", "mismatch"),
        (object, "é".encode(), "é", "pass"),
    ],
)
def test_boundary_values_of_each_element_type_give_their_outcome(dtype, actual, expected, outcome):
    assert compare_value(np.array([actual], dtype), np.array([expected], dtype)) == outcome
