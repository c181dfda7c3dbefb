"""Test whether a sample was drawn independently from the distribution that ONNX specifies.

Each value is mapped to its quantile, which is uniform on [0, 1] for a correct backend. The limits
are inequalities (Dvoretzky-Kiefer-Wolfowitz and Hoeffding), so they hold at any sample size.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnx_matrix.cases.content import AllowedValues, Array
from onnx_matrix.comparison.tolerance import is_inexact, widen_tensor

# Per test. A sample gets about 20, so a false positive in 10,000 samples has a chance below 1e-6.
_FALSE_POSITIVE_RATE = 1e-12
_LOG_ODDS = math.log(2 / _FALSE_POSITIVE_RATE)
_BLOCK_COUNT = 8
# The probability of drawing this many distinct values in the same order is below 1 / 16!, or 5e-14.
_MIN_DISTINCT_VALUES = 16
_SEED = b"onnx-matrix"  # No backend that draws with numpy will have this stream.
# A sample is conclusive if it would reveal an error of this size in a cumulative probability.
_MAX_RESOLUTION = 0.025
# A backend may compare a probability with a draw that it has rounded to 16 bits.
_PROBABILITY_ROUNDING = 2.0**-8


class Quantiles(NamedTuple):
    """Bounds on each value's quantile, which is uncertain since the value was rounded."""

    low: Array
    high: Array
    # The order in which values with a similar distribution are adjacent, if they differ in that.
    order: Array | None = None

    @property
    def is_conclusive(self) -> bool:
        """Whether the sample is large and precise enough to show a wrong distribution."""
        size = self.low.size
        return (
            size > 0
            and compute_probability_limit(size) + np.mean(self.high - self.low) <= _MAX_RESOLUTION
        )


class DeviationKind(IntEnum):
    """How a sample deviates. Records store these numbers as the signature of a difference."""

    IMPOSSIBLE_VALUES = 1
    DISTRIBUTION = 2
    CORRELATION = 3
    REPETITION = 4


class Deviation(NamedTuple):
    """Evidence that a sample was not drawn independently from the specified distribution."""

    kind: DeviationKind
    description: str
    magnitude: float  # From 0 to 1.
    sampling_error: float = 0  # The maximum by which another sample's `magnitude` may differ.


def compute_quantiles(sample: Array, allowed: AllowedValues) -> Quantiles | None:
    """Return the quantiles of `sample`, or None if `allowed` has no distribution for it."""
    values = widen_tensor(sample).real
    if parameters := allowed.get("uniform") or allowed.get("normal"):
        is_uniform = "uniform" in allowed
        origin, scale = parameters[0], parameters[1] - (parameters[0] if is_uniform else 0)
        if not scale > 0 or not is_inexact(sample):
            return None
        eps = max(float(ml_dtypes.finfo(sample.dtype).eps), float(np.finfo(np.float32).eps))
        rounding = eps * (np.abs(values) + scale)
        low, high = ((values + sign * rounding - origin).ravel() / scale for sign in (-1, 1))
        to_quantile = (lambda scores: scores.clip(0, 1)) if is_uniform else _compute_normal_cdf
        return Quantiles(to_quantile(low), to_quantile(high))
    order = None
    if "probability" in allowed:
        zero_probability = 1 - np.broadcast_to(allowed["probability"], sample.shape)
        start = np.where(values == 0, 0, zero_probability)
        end = np.where(values == 0, zero_probability, 1)
        order = np.argsort(zero_probability, axis=None, kind="stable")
    elif "cumulative" in allowed and sample.shape[:-1] == allowed["cumulative"].shape[:-1]:
        edges, classes = np.insert(allowed["cumulative"], 0, 0, axis=-1), values.astype(np.int64)
        start, end = (np.take_along_axis(edges, classes + offset, -1) for offset in (0, 1))
    else:
        return None
    # A discrete value stands for a range of quantiles, and a random point in it is uniform.
    offsets = np.random.default_rng(list(_SEED)).random(sample.shape)
    points = (start + (end - start) * offsets).ravel()
    return Quantiles(points - _PROBABILITY_ROUNDING, points + _PROBABILITY_ROUNDING, order)


def find_deviation(quantiles: Quantiles) -> Deviation | None:
    """Return how a sample deviates from independent draws of its distribution, or None."""
    for label, indices in _split_sample(quantiles):
        low, high = np.sort(quantiles.low[indices]), np.sort(quantiles.high[indices])
        if size := low.size:
            ranks = np.arange(size) / size
            error = max((ranks + 1 / size - high).max(), (low - ranks).max())
            if error > (limit := compute_probability_limit(size)):
                text = f"{label}a cumulative probability is off by {error:.2g} (limit {limit:.2g})"
                return Deviation(DeviationKind.DISTRIBUTION, text, float(error), limit)
    return _find_correlation(quantiles)


def _find_correlation(quantiles: Quantiles) -> Deviation | None:
    """Return the most significant autocorrelation at any lag, or None if all are within limits.

    The products at one lag are two sets of independent values, so Hoeffding's inequality applies.
    """
    centered = (quantiles.low + quantiles.high) / 2 - 0.5
    if (size := centered.size) < 2:
        return None
    bias = float(np.max(quantiles.high - quantiles.low)) ** 2
    spectrum = np.abs(np.fft.rfft(centered, 1 << (2 * size - 1).bit_length())) ** 2
    pair_counts = np.arange(size - 1, 0, -1)
    covariances = np.fft.irfft(spectrum)[1:size] / pair_counts
    limits = np.sqrt((_LOG_ODDS + math.log(size)) / (4 * pair_counts)) + bias
    index = int((np.abs(covariances) / limits).argmax())
    if abs(covariances[index]) <= limits[index]:
        return None
    correlation = 12 * float(covariances[index])
    text = f"values {index + 1:,} apart have a correlation of {correlation:.2g}"
    return Deviation(DeviationKind.CORRELATION, text, abs(correlation), 12 * float(limits[index]))


def has_enough_entropy(sample: Array, allowed: AllowedValues) -> bool:
    """Return whether a second, independent draw could not be equal to `sample` by chance."""
    if "uniform" in allowed or "normal" in allowed:
        return np.unique(widen_tensor(sample)).size >= _MIN_DISTINCT_VALUES
    if "probability" in allowed:
        probability = np.broadcast_to(allowed["probability"], sample.shape)
        top_probabilities = np.maximum(probability, 1 - probability)
    elif "cumulative" in allowed and sample.shape[:-1] == allowed["cumulative"].shape[:-1]:
        classes = np.diff(allowed["cumulative"], axis=-1, prepend=0)
        top_probabilities = np.broadcast_to(classes.max(-1, keepdims=True), sample.shape)
    else:
        return False
    return bool(-np.log(top_probabilities).sum() > _LOG_ODDS)


def _split_sample(quantiles: Quantiles) -> Iterator[tuple[str, Array | slice]]:
    """Yield a label and indices for the sample, then for blocks where errors cannot cancel."""
    yield "", slice(None)
    for block in np.array_split(np.arange(quantiles.low.size), _BLOCK_COUNT):
        if block.size:
            yield f"from the flat index {block[0]:,}, ", block
            if quantiles.order is not None:
                yield "among values of similar probability, ", quantiles.order[block]


def compute_probability_limit(sample_size: int) -> float:
    """Return the limit on the sampling error of a cumulative probability, for `sample_size`."""
    return math.sqrt(_LOG_ODDS / (2 * sample_size))


def _compute_normal_cdf(scores: Array) -> Array:
    """Return the standard normal CDF of `scores`, interpolated to 1e-6 since numpy has no erf."""
    grid = np.linspace(-8, 8, 4001)
    return np.asarray(np.interp(scores, grid, [math.erfc(-z / math.sqrt(2)) / 2 for z in grid]))
