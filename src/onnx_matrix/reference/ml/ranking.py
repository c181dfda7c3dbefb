"""Selects the top class of each row, so that it varies in the samples if rounding can change it.

The interpreter magnifies the errors in the inputs of a discontinuous operator. That misses ties
that the operator's own rounding decides, and would inflate the error of its output scores.
"""

import numpy as np

from ..conditions import leave_open, require
from ..simulation import FLOAT32_ROUNDOFF, Array, get_simulation
from ..tensor import Tensor
from .operands import get_node_state

# One sample's error may be far below its standard deviation. With this factor, all samples miss a
# tie at a distance of three standard deviations with a probability of 3e-5.
_MARGIN_FACTOR = 32


def measure_margins(scores: Tensor) -> Array:
    """Return how far a runtime's `scores` may be from these, given this sample's error.

    The error includes that of the node's inputs. Call this once in each run of a node.
    """
    simulation, state = get_simulation(), get_node_state()
    if not simulation:
        return np.full(scores.shape, scores.tolerance)
    if simulation.sample_index is None:
        state[measure_margins] = scores.data
    exact = state.get(measure_margins)
    if exact is not None and exact.shape == scores.shape:
        errors = np.abs(scores.data - exact)
    else:  # A sample evaluates a loop body without the exact run.
        errors = FLOAT32_ROUNDOFF * np.maximum(1, np.abs(scores.data)) * (not scores.is_exact)
    return _MARGIN_FACTOR * np.nan_to_num(errors, posinf=0)


def find_top_classes(lower_bounds: Array, upper_bounds: Array) -> Array:
    """Return for each row the index of a class that can have the top score within these bounds.

    Among equal scores the first class wins. The samples cycle through the possible classes.
    Outside a simulation, raise UndefinedError for a tie, on which ONNX is silent.
    """
    top = lower_bounds.argmax(1, keepdims=True)
    thresholds = np.take_along_axis(lower_bounds, top, 1)
    if not (simulation := get_simulation()):
        require(((upper_bounds >= thresholds).sum(1) == 1).all())
        return top[:, 0]
    wins_tie = np.arange(lower_bounds.shape[1]) <= top
    is_possible = (upper_bounds > thresholds) | ((upper_bounds == thresholds) & wins_tie)
    counts = is_possible.cumsum(1)
    return (counts > (simulation.sample_index or 0) % np.maximum(1, counts[:, -1:])).argmax(1)


def find_top_scores(scores: Array, margins: Array) -> Array:
    """Return the column of the maximum in each row of `scores`, each uncertain by `margins`."""
    simulation = get_simulation()
    check_scores(scores)
    if simulation and simulation.sample_index is None:
        return scores.argmax(1)
    return find_top_classes(scores - margins, scores + margins)


def compare_scores(scores: Array, margins: Array, threshold: float = 0) -> Array:
    """Return 1 where the column `scores`, uncertain by `margins`, exceeds `threshold`, else 0."""
    padding = ((0, 0), (1, 0))
    return find_top_scores(
        np.pad(scores, padding, constant_values=threshold), np.pad(margins, padding)
    )


def check_scores(scores: Array) -> None:
    """State that the top class is open if `scores` has a NaN."""
    leave_open(np.isnan(scores).any(), "ONNX does not say which class wins if a score is NaN.")
