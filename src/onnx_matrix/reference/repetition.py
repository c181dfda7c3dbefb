"""Estimates how often the terms of a sum are equal, since their rounding errors then add up."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .simulation import FLOAT32_ROUNDOFF, Array

_MIN_REPEATED_TERMS = 16  # In a shorter sum, equal terms add less error than is simulated anyway.
_WINDOW_LENGTH = 16  # How much of each axis of a factor is examined.


def estimate_repeated_terms(x: Array, axes: Any) -> float:
    """Return the probability that two terms of a sum over `axes` are nearly equal, and not 0."""
    rows = np.moveaxis(x, list(axes), range(-len(axes), 0))
    term_count = math.prod(x.shape[axis] for axis in axes)
    if term_count < _MIN_REPEATED_TERMS or not x.size:
        return 0
    # A few of the sums, and some of their terms, suffice.
    outer_shape = rows.shape[: x.ndim - len(axes)]
    row_indices = np.unique(np.linspace(0, math.prod(outer_shape) - 1, 4).astype(int))
    step = max(1, term_count // 512)
    terms = np.sort(
        [rows[np.unravel_index(i, outer_shape)].reshape(-1)[::step] for i in row_indices]
    )
    is_repeat = _find_repeats(terms)
    groups = np.cumsum(np.pad(~is_repeat, ((0, 0), (1, 0)), constant_values=True))
    counts = np.bincount(groups)
    return float((counts * (counts - 1)).sum() / terms.size / terms.shape[1])


def estimate_repeated_products(factors: Sequence[Array], term_count: float) -> float:
    """Return the same for a sum of `term_count` products of `factors`, over unknown axes.

    Weights should come last, since they rarely repeat and then end the search.
    """
    fraction = float(term_count >= _MIN_REPEATED_TERMS)
    for factor in reversed(factors):
        if term_count * fraction <= 1:
            return 0
        starts = [max(0, (length - _WINDOW_LENGTH) // 2) for length in np.shape(factor)]
        slices = tuple(slice(x, x + _WINDOW_LENGTH) for x in starts)
        window = np.asarray(np.asarray(factor)[slices], float, order="C")
        repeats = [
            _find_repeats(window.swapaxes(axis, -1))
            for axis, length in enumerate(window.shape)
            if length > 1 and window.size
        ]
        fraction *= max((np.count_nonzero(x) / x.size for x in repeats), default=1)
    return fraction


def _find_repeats(values: Array) -> Array:
    """Return where `values` nearly equal their predecessor along the last axis, and are not 0."""
    successors = values[..., 1:]
    return np.abs(successors - values[..., :-1]) < 64 * FLOAT32_ROUNDOFF * np.abs(successors)
