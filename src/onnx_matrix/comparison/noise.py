"""The comparison rule for a model's output: its error, in units of what rounding causes there.

An output within the pass limit passes, one beyond the mismatch limit is a mismatch, and one between
them is unverified. docs/reference/verdicts.md states the rule.

Like `rule.py`, this file must need nothing but Python 3.9 and numpy.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .rule import Array, ErrorRatios
from .tolerance import Tolerance, compute_rms, find_nonfinite_errors, widen_tensor


class _Level(NamedTuple):
    """A limit that errors of `factor` times the simulated ones exceed at `false_alarm_rate`."""

    factor: float
    false_alarm_rate: float  # For a whole case, however many values it has.


_PASS, _MISMATCH = _Level(1.5, 1e-2), _Level(4, 1e-9)
# Beside quantization errors, a correct implementation's bias or gain is at most this part of them.
_SYSTEMATIC_FRACTION = 1 / 8
_MAX_SCORE = 1e100  # So that its square is finite.
_CLEAR_SIGNAL_SCORE = 100  # A value this many deviations from the mean is above the noise floor.


class Noise(NamedTuple):
    """The errors that a correct implementation has in one tensor, and the rule that follows.

    An element's *score* is its error divided by its deviation.
    """

    # Each element's standard deviation, which is infinite if it is unspecified. None for labels.
    deviations: Any = None
    # True where rounding may change a label, or make a value overflow. None if it nowhere does.
    is_unstable: Any = None
    # For each result of `compute_statistics`, its size and its spread under rounding alone. Both
    # are None if errors are taken to be independent.
    centers: Any = None
    spreads: Any = None
    is_quantized: bool = False
    tensor_count: int = 1  # How many tensors of the case share the false-alarm rate.
    size_range: Any = None  # The least and greatest element count, if rounding changes the shape.
    ties: Any = None  # A `Ties`, if rounding may turn a decision. Only a pass depends on it.

    def measure_errors(self, actual: Array, expected: Array) -> ErrorRatios:
        """Return the errors of `actual` as multiples of the mismatch limit."""
        is_numeric = object not in (actual.dtype, expected.dtype)
        if not is_numeric or np.shape(self.deviations) != expected.shape or self.deviations is None:
            return Tolerance(0, 0).measure_errors(actual, expected)
        actual, expected = widen_tensor(actual), widen_tensor(expected)
        with np.errstate(all="ignore"):
            scores = compute_scores(actual, expected, self.deviations)
            scores[find_nonfinite_errors(actual, expected) & (self.deviations < np.inf)] = np.inf
            has_unstable_error = False
            if self.is_unstable is not None:
                limit = self._compute_element_limit(_PASS, expected.size)
                has_unstable_error = bool((np.abs(scores[self.is_unstable]) > limit).any())
                scores[self.is_unstable] = 0
            pass_ratio, overall_ratio = self._test_scores(scores, expected)
            element_ratios = np.abs(scores) / self._compute_element_limit(_MISMATCH, expected.size)
            return ErrorRatios(
                element_ratios.reshape(-1),
                overall_ratio,
                math.inf if has_unstable_error else pass_ratio,
                self._accepts_constant(expected),
            )

    def is_dominant(self, actual: Array, expected: Array) -> bool:
        """Return whether the noise exceeds `expected`, and covers the error of `actual`, in L2.

        Such noise falls on other elements in each run, so no element's error can be judged.
        """
        if (
            self.deviations is None
            or not np.shape(actual) == expected.shape == self.deviations.shape
        ):
            return False
        actual, expected = widen_tensor(actual), widen_tensor(expected)
        deviation = compute_rms(widen_tensor(self.deviations))
        is_covered = compute_rms(np.abs(actual - expected)) <= _PASS.factor * deviation
        return is_covered and compute_rms(np.abs(expected)) < deviation < math.inf

    def compute_pass_limits(self) -> Array:
        """Return the largest error with which each element passes."""
        limit = self._compute_element_limit(_PASS, self.deviations.size)
        return np.asarray(limit * self.deviations.astype(float))

    def compute_mismatch_limits(self) -> Array:
        """Return the error above which each element is a mismatch by itself."""
        limit = self._compute_element_limit(_MISMATCH, self.deviations.size)
        is_unstable = False if self.is_unstable is None else self.is_unstable
        return np.asarray(np.where(is_unstable, np.inf, limit * self.deviations.astype(float)))

    def _compute_element_limit(self, level: _Level, size: int) -> float:
        """Return the limit at `level` on the score of each of `size` elements."""
        return level.factor * float(self._compute_quantile(level, size))

    def _compute_quantile(self, level: _Level, test_count: Any) -> Any:
        """Return what none of `test_count` standard normal values exceeds, at `level`."""
        total_count = np.maximum(1, test_count) * self.tensor_count
        return np.sqrt(2 * np.log(2 * total_count / level.false_alarm_rate))

    def _test_scores(self, scores: Array, expected: Array) -> tuple[float, float]:
        """Return the largest ratio to a pass limit, and that of a statistic to a mismatch limit."""
        scores = np.where(np.isfinite(scores), scores, 0)
        weights = compute_gain_weights(expected, self.deviations) if self.is_quantized else None
        statistics = np.abs(compute_statistics(scores, weights))
        test_counts, centers, spreads = describe_independent_errors(scores.shape, self.is_quantized)
        if self.centers is not None:
            centers, spreads = np.maximum(centers, self.centers), np.maximum(spreads, self.spreads)
        pass_ratio, mismatch_ratio = (
            float((statistics / (centers + quantiles * spreads)).max()) / level.factor
            for level in (_PASS, _MISMATCH)
            for quantiles in [self._compute_quantile(level, test_counts)]
        )
        worst_score = float(np.abs(scores).max(initial=0))
        element_ratio = worst_score / self._compute_element_limit(_PASS, scores.size)
        return max(pass_ratio, element_ratio), mismatch_ratio

    def _accepts_constant(self, expected: Array) -> bool:
        """Return whether one repeated value would pass, though `expected` is something else."""
        if expected.size and np.isinf(self.deviations).all():
            return True
        is_finite = np.isfinite(expected)
        if not is_finite.any():
            return False
        values = expected[is_finite]
        constant = values.mean() if (values != values[0]).any() else 0
        scores = compute_scores(np.full(expected.shape, constant), expected, self.deviations)
        if not 0 < np.abs(scores).max() < _CLEAR_SIGNAL_SCORE:
            return False
        return self._test_scores(scores, expected)[0] <= 1


def compute_scores(actual: Array, expected: Array, deviations: Array) -> Array:
    """Return the signed errors in `deviations`, and 0 where either value is not finite."""
    errors = actual - expected
    errors = np.abs(errors) if np.iscomplexobj(errors) else errors
    scores = np.clip(errors / deviations, -_MAX_SCORE, _MAX_SCORE)
    is_scored = np.isfinite(actual) & np.isfinite(expected) & (errors != 0)
    return np.asarray(np.where(is_scored, scores, 0.0))


def compute_gain_weights(expected: Array, deviations: Array) -> Array:
    """Return the direction in which a wrong gain moves the scores, with a mean square of 1."""
    finite = np.where(np.isfinite(expected), expected, 0).real
    weights = np.nan_to_num((finite - finite.mean()) / deviations, posinf=0, neginf=0)
    return np.asarray(weights / (compute_rms(weights) or 1))


def compute_statistics(scores: Array, gain_weights: Array | None) -> Array:
    """Return the root mean square of all `scores`, and of each slice along each axis.

    With `gain_weights`, the bias and the gain of the same groups follow.
    """
    means = [np.sqrt(_average_groups(np.square(scores)))]
    if gain_weights is not None:
        means += [_average_groups(scores), _average_groups(scores * gain_weights)]
    return np.concatenate(means)


def describe_independent_errors(shape: tuple[int, ...], has_gain: bool) -> tuple[Array, ...]:
    """Return how many groups each statistic is one of, and its center and spread.

    They are those of independent standard normal scores, in the order of `compute_statistics`.
    """
    lengths = [1, *(shape[axis] for axis in list_slice_axes(shape))]
    counts = np.repeat(lengths, lengths)
    spreads = np.sqrt(counts / max(1, math.prod(shape)))
    parts = [(counts, np.ones(counts.size), spreads / math.sqrt(2))]
    parts += [(counts, np.full(counts.size, _SYSTEMATIC_FRACTION), spreads)] * 2 * bool(has_gain)
    return tuple(np.concatenate(items) for items in zip(*parts))


def list_slice_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes whose slices are neither the whole tensor nor single elements."""
    return [axis for axis, length in enumerate(shape) if 1 < length < math.prod(shape)]


def _average_groups(values: Array) -> Array:
    """Return the mean of all `values`, followed by that of each slice along each axis."""
    means = [
        values.mean(tuple(other for other in range(values.ndim) if other != axis))
        for axis in list_slice_axes(values.shape)
    ]
    return np.concatenate([[values.mean() if values.size else 0], *means])
