"""The comparison rule with a fixed `rtol` and `atol`, and measures of distance between tensors.

Like `rule.py`, this file must need nothing but Python 3.9 and numpy.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .rule import Array, ErrorRatios

# A value of at least this magnitude is treated as a mask or a type's limit, and sets no scale.
MASK_MAGNITUDE = 1e4
CHUNK_SIZE = 1 << 18  # In elements. It bounds the memory of temporary arrays.
# Two units in the last place. A case's tolerance is written for float32, and is finer than
# bfloat16 can express. The 8-, 6- and 4-bit floats get no such allowance: they are storage types,
# reached by a rounding that ONNX defines exactly, and one unit there is 12% or more.
_BFLOAT16_RTOL = 2**-6
_MIN_RMS = 1e-7  # The minimum denominator of a relative L2 error.


class Tolerance(NamedTuple):
    """A rule that allows each element an error of `atol + rtol * |expected|`.

    It applies to operator cases, and to outputs for which the user has set a tolerance.
    """

    rtol: float
    atol: float

    def __str__(self) -> str:
        return f"rtol {self.rtol:g}, atol {self.atol:g}"

    def measure_errors(self, actual: Array, expected: Array) -> ErrorRatios:
        """Return each element's error as a multiple of its tolerance.

        The ratio is infinite for a wrong NaN, infinity, integer, boolean or string.
        """
        actual, expected = actual.reshape(-1), expected.reshape(-1)
        if (actual.dtype == object) != (expected.dtype == object):
            return ErrorRatios(np.full(expected.size, np.inf))
        if not is_inexact(expected):
            convert = widen_tensor if is_inexact(actual) else _canonicalize_tensor
            return ErrorRatios(np.where(convert(actual) == convert(expected), 0.0, np.inf))
        ratios = np.empty(expected.size)
        for start in range(0, expected.size, CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            ratios[chunk] = self._compute_float_ratios(actual[chunk], expected[chunk])
        return ErrorRatios(ratios)

    def adjust_to_type(self, type_name: str) -> Tolerance:
        """Return the tolerance that applies to floats of the dtype `type_name`."""
        rtol = max(self.rtol, _BFLOAT16_RTOL) if type_name == "bfloat16" else self.rtol
        # The default atol would cover two fifths of the range of float8_e8m0.
        return Tolerance(rtol, 0 if type_name == "float8_e8m0fnu" else self.atol)

    def _compute_float_ratios(self, actual: Array, expected: Array) -> Array:
        """Return each element's error as a multiple of its tolerance, for a float `expected`."""
        rtol, atol = self.adjust_to_type(expected.dtype.type.__name__)
        actual, expected = widen_tensor(actual), widen_tensor(expected)
        with np.errstate(all="ignore"):
            limits = atol + rtol * np.abs(expected) if rtol else atol
            errors = np.abs(actual - expected)
            ratios = np.fmax(errors / limits, 0)
        if np.isfinite(errors).all():  # Then both tensors are finite.
            return np.asarray(ratios)
        return np.asarray(np.where(find_nonfinite_errors(actual, expected), np.inf, ratios))


class Distance(NamedTuple):
    """How far a tensor is from the expected one."""

    abs_error: float  # The maximum over the elements.
    l2_error: float  # Relative to the expected tensor's norm.
    expected_rms: float


def measure_distance(actual: Array, expected: Array) -> Distance:
    """Return the distance for reports, excluding non-finite errors and equal mask values."""
    max_error = error_norm = expected_norm = 0.0
    count = 0
    for start in range(0, expected.size, CHUNK_SIZE):
        actual_chunk, expected_chunk = (
            widen_tensor(tensor.reshape(-1)[start : start + CHUNK_SIZE])
            for tensor in (actual, expected)
        )
        with np.errstate(all="ignore"):
            errors, magnitudes = np.abs(actual_chunk - expected_chunk), np.abs(expected_chunk)
            is_included = np.isfinite(errors) & ((magnitudes < MASK_MAGNITUDE) | (errors > 0))
            errors, magnitudes = errors[is_included], magnitudes[is_included]
            max_error, count = max(max_error, errors.max(initial=0)), count + errors.size
            error_norm = math.hypot(error_norm, _compute_norm(errors))
            expected_norm = math.hypot(expected_norm, _compute_norm(magnitudes))
    sqrt_count = math.sqrt(max(1, count))
    denominator = max(expected_norm, _MIN_RMS * sqrt_count)
    l2_error = error_norm / denominator if error_norm < math.inf else math.inf
    return Distance(float(max_error), l2_error, expected_norm / sqrt_count)


def measure_strict_distance(actual: Array, expected: Array) -> Distance:
    """Return what `measure_distance` does, but infinite errors for a wrong NaN or infinity."""
    if is_inexact(expected) and find_nonfinite_errors(actual, expected).any():
        return Distance(math.inf, math.inf, 0)
    return measure_distance(actual, expected)


def _compute_norm(magnitudes: Array) -> float:
    """Return the L2 norm of the non-negative `magnitudes`.

    `np.linalg.norm` starts BLAS threads, which would keep spinning on the backend's cores.
    """
    if magnitudes.max(initial=0) > 1e150:  # Squaring would overflow.
        return float(np.hypot.reduce(magnitudes))
    return math.sqrt(np.square(magnitudes).sum())


def is_inexact(array: Array) -> bool:
    """Return whether `array` has a float or complex type, including those of ml_dtypes."""
    return array.dtype.kind in "fc" or "float" in array.dtype.type.__name__


def widen_tensor(array: Array) -> Array:
    """Return a copy of `array` as float64, or as complex128 if it is complex."""
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def find_nonfinite_errors(actual: Array, expected: Array) -> Array:
    """Return where the two tensors differ and either value is NaN or infinite."""

    def find_equal(first: Array, second: Array) -> Array:
        return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))

    is_equal = find_equal(actual.real, expected.real)
    if "c" in (actual.dtype.kind, expected.dtype.kind):
        is_equal &= find_equal(actual.imag, expected.imag)
    return np.asarray(~(is_equal | np.isfinite(actual) & np.isfinite(expected)))


def _canonicalize_tensor(array: Array) -> Array:
    """Return `array` with 1 for each true byte of a bool, and without the unused bits of int4."""
    if array.dtype == bool:
        return np.asarray(array.view(np.uint8) != 0)
    return array if array.dtype.kind in "iuO" else array.astype(np.int8)


def compute_rms(values: Array) -> float:
    """Return the root mean square of `values`."""
    return math.sqrt(np.square(values).mean())
