"""Measures the error of a tensor that has passed, in units in the last place (ULPs)."""

import math

import ml_dtypes
import numpy as np

from onnx_matrix.comparison.rule import Array
from onnx_matrix.comparison.tolerance import is_inexact, widen_tensor

_MAX_SAMPLE_SIZE = 4096  # The number of elements from which the median magnitude is taken.


def measure_ulps(actual: Array, expected: Array, ratios: Array) -> float:
    """Return the largest error among the elements whose flat tolerance `ratios` are not 0.

    An element below the tensor's median magnitude, and below 1, is measured in the ULPs of the
    smaller of those two. A sum that cancels would otherwise be millions of ULPs off when right.
    """
    if not is_inexact(expected) or not (indices := np.flatnonzero(ratios)).size:
        return 0
    actual, expected, limits = (
        actual.reshape(-1),
        expected.reshape(-1),
        ml_dtypes.finfo(expected.dtype),
    )
    # The odd stride does not follow one column of a tensor whose sizes are powers of two.
    sample = np.abs(widen_tensor(expected[:: expected.size // _MAX_SAMPLE_SIZE | 1]))
    sample = np.sort(sample[sample > 0])
    floor = min(1, sample[sample.size // 2]) if sample.size else 1
    values = widen_tensor(expected[indices])
    magnitudes = np.maximum(np.abs(values), max(floor, float(limits.smallest_normal)))
    with np.errstate(all="ignore"):
        errors = np.abs(widen_tensor(actual[indices]) - values)
        ulps = float(np.fmax.reduce(np.ldexp(errors, limits.nmant + 1 - np.frexp(magnitudes)[1])))
    return float(f"{ulps:.3g}") if math.isfinite(ulps) else 0
