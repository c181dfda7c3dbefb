import ml_dtypes
import numpy as np
import pytest

from onnx_matrix.comparison.tensors import ComparisonOptions
from onnx_matrix.comparison.tolerance import Tolerance
from onnx_matrix.comparison.values import compare_output


def measure(actual, expected, **options):
    return compare_output(actual, expected, ComparisonOptions(Tolerance(0.1, 1e-4), **options)).ulps


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_error_is_the_number_of_representable_values_between(dtype):
    expected = np.array([1.5, 300, np.nan, -np.inf, 0], dtype)
    actual = expected.copy()
    assert measure(actual, expected) == 0
    actual.view(f"u{actual.itemsize}")[:2] += np.array([3, 2], np.uint8)
    assert measure(actual, expected) == measure([expected, actual], [expected, expected]) == 3


def test_cancelled_sum_is_measured_at_the_magnitude_of_the_tensor():
    assert measure(np.float32([2**-22, 5, 6]), np.float32([0, 5, 6])) == 2


def test_huge_elements_do_not_hide_the_error_of_others():
    assert measure(np.float32([1 + 2**-20, 3e38, 3e38]), np.float32([1, 3e38, 3e38])) == 8


def test_undefined_elements_have_no_error():
    allowed = {"undefined": np.array([True, False])}
    assert measure(np.float32([1.01, 1]), np.float32([1, 1]), allowed=allowed) == 0
