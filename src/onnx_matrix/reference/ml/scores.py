"""The attribute post_transform, and the two columns of a binary classifier that has one score."""

import math
from statistics import NormalDist

import numpy as np

from ..conditions import is_bounding, leave_open, require
from ..simulation import FLOAT32_ROUNDOFF, Array, get_simulation
from ..tensor import Tensor, concatenate

# In the order of TreeEnsemble's enumeration.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_ZERO_THRESHOLD = 1e-7  # Runtimes take a smaller score for zero in SOFTMAX_ZERO.
# Runtimes use a closed-form approximation of the probit, whose relative error is up to 2e-3.
_PROBIT_DEVIATION = 1e-3
# That formula yields the square of the probit by cancellation, with this absolute error.
_SQUARED_PROBIT_DEVIATION = 8 * FLOAT32_ROUNDOFF
_MAX_BOUNDED_PROBIT = 3  # Beyond it, the rounding of that formula's argument dominates.
_INVERSE_NORMAL_CDF = np.vectorize(NormalDist().inv_cdf, [float])


def apply_transform(scores: Tensor, post_transform: str) -> Tensor:
    """Return the matrix `scores` with `post_transform` applied to each row."""
    require(post_transform in TRANSFORMS)
    if post_transform == "NONE" or not scores.data.size:
        return scores
    if post_transform == "LOGISTIC":
        return apply_logistic(scores)
    if post_transform == "PROBIT":
        return _apply_probit(scores)
    reason = "ONNX does not say whether a softmax post_transform applies to a single score."
    if scores.shape[1] == 1 and leave_open(True, reason, 2) == 0:
        return scores
    return _apply_softmax(scores, skips_zeros=post_transform == "SOFTMAX_ZERO")


def apply_logistic(scores: Tensor) -> Tensor:
    return scores.apply_smooth(lambda x: 1 / (1 + np.exp(-x)))


def expand_binary_score(score: Tensor, post_transform: str, is_probability: bool) -> Tensor:
    """Return both classes' transformed scores, from the column `score` of the second class.

    `score` is a probability or a margin. The first class gets 1 - `score` or -`score`.
    """
    leave_open(
        post_transform not in ("NONE", "LOGISTIC"),
        f"ONNX does not define {post_transform} for a binary classifier that has a single score.",
    )
    complement = score.coerce_operand(1) - score if is_probability else -score
    return apply_transform(concatenate([complement, score], 1), post_transform)


def _apply_softmax(scores: Tensor, skips_zeros: bool) -> Tensor:
    """Return the softmax of each row of `scores`. With `skips_zeros`, a score of 0 stays 0."""
    is_skipped = (scores.data == 0) & skips_zeros
    if skips_zeros:
        if is_bounding() and not scores.is_exact:
            require(np.abs(scores.data).min() > scores.tolerance + _ZERO_THRESHOLD)
        is_tiny = ~is_skipped & (np.abs(scores.data) <= _ZERO_THRESHOLD)
        leave_open(
            is_skipped.all(1).any() or is_tiny.any(),
            "ONNX does not define SOFTMAX_ZERO for a row of zeros, or for a score near 0.",
        )
    maxima = np.where(is_skipped, -np.inf, scores.data).max(1, keepdims=True)
    exponentials = (scores - scores.with_data(maxima)).apply_smooth(np.exp, 0)
    exponentials = exponentials.with_data(np.where(is_skipped, 0, exponentials.data))
    return exponentials / exponentials.sum((1,))


def _apply_probit(scores: Tensor) -> Tensor:
    """Return the standard normal quantile of each of `scores`."""
    is_interior = (scores.data > 0) & (scores.data < 1)
    leave_open(
        not is_interior.all(),
        "ONNX does not define PROBIT for a score that is not between 0 and 1.",
    )
    result = scores.apply_smooth(_compute_probit)
    if not (simulation := get_simulation()):
        require(result.max_abs < _MAX_BOUNDED_PROBIT)
        result.error += _PROBIT_DEVIATION * result.max_abs + math.sqrt(_SQUARED_PROBIT_DEVIATION)
        return result
    quantiles = result.data
    magnitudes = np.abs(quantiles)
    cancellation = _SQUARED_PROBIT_DEVIATION / (magnitudes + math.sqrt(_SQUARED_PROBIT_DEVIATION))
    # The formula rounds 2 * score - 1, whose error the derivative of the probit multiplies.
    argument_error = FLOAT32_ROUNDOFF * np.exp(np.square(quantiles) / 2)
    deviations = np.where(np.isfinite(quantiles), cancellation + argument_error, 0)
    if simulation.sample_index is not None:
        # The approximation's error is systematic, so all elements of a sample share its sign.
        quantiles = quantiles * (1 + _PROBIT_DEVIATION * (-1) ** simulation.sample_index)
    return Tensor(simulation.add_error(quantiles, 0, deviations), scores.dtype, 0, False)


def _compute_probit(x: Array) -> Array:
    is_interior = (x > 0) & (x < 1)
    limits = np.select([x == 0, x == 1], [-np.inf, np.inf], np.nan)
    return np.where(is_interior, _INVERSE_NORMAL_CDF(np.where(is_interior, x, 0.5)), limits)
