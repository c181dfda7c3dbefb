"""Tests of the vectorised error function against the standard library's."""

import math

import numpy as np

from onnx_matrix.reference.error_function import compute_erf, compute_erfc

X = np.concatenate([np.linspace(-6, 6, 50_001), np.logspace(-300, 0, 1000), [np.inf, np.nan]])


def test_erf_has_float64_accuracy():
    np.testing.assert_allclose(compute_erf(X), list(map(math.erf, X)), 1e-15)


def test_erfc_keeps_its_relative_accuracy_in_the_tail():
    np.testing.assert_allclose(compute_erfc(X), list(map(math.erfc, X)), 1e-14)
    tail = np.linspace(6, 26, 1000)
    np.testing.assert_allclose(compute_erfc(tail), list(map(math.erfc, tail)), 1e-10)
