"""Outputs that jump where rounding turns a decision, such as a label or the order of detections.

Such a value passes only if it is one that rounding was seen to give.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_matrix.comparison.noise import Noise
from onnx_matrix.comparison.rule import Array
from onnx_matrix.comparison.tolerance import compute_rms, widen_tensor

_MAX_COMPARISON_COUNT = 50_000_000  # Of elements, in the search for reordered rows.


class Ties(NamedTuple):
    """The elements of one tensor that a turned decision changes, and their other values."""

    indices: Array  # Flat.
    values: Array  # One row for each sample, and one column for each of `indices`.
    # For floats, the noise of runs in which each decision is the exact run's. None for labels.
    fixed_noise: Noise | None = None


def find_ties(exact: Array, samples: Sequence[Array], fixed_noise: Noise | None = None) -> Ties:
    """Return the elements in which `samples` differ from `exact` beyond `fixed_noise`."""
    limits = fixed_noise.compute_pass_limits() if fixed_noise else None
    is_tie = np.zeros(exact.shape, bool)
    for sample in samples:
        is_tie |= ~_is_near(sample, exact, limits)
    values = np.array([sample[is_tie] for sample in samples], exact.dtype)
    return Ties(np.flatnonzero(is_tie), values, fixed_noise)


def revert_ties(actual: Array, expected: Array, ties: Ties, noise: Noise | None) -> Array:
    """Return `actual` with the expected value wherever a turned decision explains its own.

    That is a sample's value for the element, or a unique row that has moved among the rows that
    ties affect. `noise` is that of fixed decisions, or None for labels.
    """
    result, limits = np.array(actual, order="C"), None
    if not ties.indices.size:
        return result
    own, exact = (tensor.reshape(-1)[ties.indices] for tensor in (actual, expected))
    if noise:
        limits = noise.compute_pass_limits().reshape(-1)
        # Another value has another error, and so does the sample that shows it.
        limits = math.sqrt(2) * np.maximum(limits, compute_rms(limits[ties.indices]))
    is_seen = _is_near(own, ties.values, None if limits is None else limits[ties.indices]).any(0)
    if actual.dtype.kind in "iu":  # Magnified errors may skip the adjacent integer.
        steps, seen_steps = (x.astype(float) - exact for x in (own, ties.values))
        is_seen |= (np.abs(steps) == 1) & (np.sign(seen_steps) == steps).any(0)
    result.reshape(-1)[ties.indices[is_seen]] = exact[is_seen]
    # A single float is near one of many others by chance.
    for axis in range(actual.ndim):
        if actual.shape[axis] > 1 and (not noise or math.prod(actual.shape[axis + 1 :]) > 1):
            _revert_moved_rows(result, actual, expected, ties, limits, axis)
    return result


def _revert_moved_rows(
    result: Array, actual: Array, expected: Array, ties: Ties, limits: Array | None, axis: int
) -> None:
    """Give `result` the expected values in each row of `actual` that has moved along `axis`."""
    shape = (-1, actual.shape[axis], math.prod(actual.shape[axis + 1 :]))
    is_tie = np.zeros(actual.size, bool)
    is_tie[ties.indices] = True
    tie_rows, actual, expected, result = (
        is_tie.reshape(shape).any(2),
        *(tensor.reshape(shape) for tensor in (actual, expected, result)),
    )
    limits = None if limits is None else limits.reshape(shape)
    wrong_rows = np.argwhere(tie_rows & ~_is_near(result, expected, limits).all(2))
    cost = len(wrong_rows) * (1 + len(ties.values)) * expected[0].size
    if not 0 < cost <= _MAX_COMPARISON_COUNT:
        return
    runs = np.repeat(expected.reshape(1, -1), 1 + len(ties.values), 0)
    runs[1:, ties.indices] = ties.values
    runs = runs.reshape(-1, *expected.shape)
    for group, index in wrong_rows:
        row, row_limits = actual[group, index], None if limits is None else limits[group, index]
        is_unique = np.count_nonzero((actual[group] == row).all(1)) == 1
        if is_unique and _is_near(row, runs[:, group, tie_rows[group]], row_limits).all(2).any():
            result[group, index] = expected[group, index]


def _is_near(first: Array, second: Array, limits: Array | None) -> Array:
    """Return where two tensors are equal, or differ by no more than `limits`."""
    is_equal = np.asarray((first == second) | ((first != first) & (second != second)))
    if limits is None:
        return is_equal
    with np.errstate(all="ignore"):
        return np.asarray(is_equal | (np.abs(widen_tensor(first) - widen_tensor(second)) <= limits))
