"""The error function and its complement, vectorised in float64."""

import functools
import math

import numpy as np

from .simulation import Array

_POINTS_PER_UNIT = 512
_DEGREE = 5
_MAX_ARGUMENT = 28  # erfc underflows before this.
_CHUNK_LENGTH = 1 << 14  # The temporaries stay in the processor's cache.


def compute_erf(x: Array) -> Array:
    """Return erf(x), with a relative error below 1e-15."""
    return np.copysign(_evaluate_series(x, is_complement=False), x)


def compute_erfc(x: Array) -> Array:
    """Return 1 - erf(x), with a relative error below 1e-14 up to x = 6, and 1e-10 beyond."""
    tail = _evaluate_series(x, is_complement=True)
    return np.where(x < 0, 2 - tail, tail)


def _evaluate_series(x: Array, is_complement: bool) -> Array:
    """Return erf(|x|) or erfc(|x|) from the Taylor series at the nearest tabulated point."""
    highest, *others = _make_coefficients(is_complement)[::-1]
    flat, result = np.ravel(x), np.empty(np.size(x))
    for start in range(0, flat.size, _CHUNK_LENGTH):
        chunk = slice(start, start + _CHUNK_LENGTH)
        offsets = np.minimum(np.abs(flat[chunk]), _MAX_ARGUMENT) * _POINTS_PER_UNIT
        indices = np.rint(np.fmax(offsets, 0)).astype(np.intp)  # A NaN stays in `offsets`.
        offsets -= indices
        total = highest.take(indices, mode="clip")
        for coefficients in others:
            total *= offsets
            total += coefficients.take(indices, mode="clip")
        result[chunk] = total
    return result.reshape(np.shape(x))


@functools.cache
def _make_coefficients(is_complement: bool) -> list[Array]:
    """Return each Taylor coefficient at each point, for an offset in units of their spacing."""
    points = np.arange(_MAX_ARGUMENT * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    coefficients = [np.array(list(map(math.erfc if is_complement else math.erf, points)))]
    previous = np.zeros_like(points)
    derivative = (-2 if is_complement else 2) / math.sqrt(math.pi) * np.exp(-(points**2))
    for order in range(1, _DEGREE + 1):
        coefficients.append(derivative / (math.factorial(order) * _POINTS_PER_UNIT**order))
        # The derivatives of a Gaussian follow the recurrence of the Hermite polynomials.
        previous, derivative = derivative, -2 * (points * derivative + (order - 1) * previous)
    return coefficients
