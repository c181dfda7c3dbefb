"""Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

With r[i, j] the probability of class i against class j, the result p minimizes the sum of
(r[j, i] * p[i] - r[i, j] * p[j]) ** 2, which is a quadratic form p @ Q @ p, subject to sum(p) = 1.
"""

import numpy as np

from ..simulation import Array, get_simulation
from ..tensor import Tensor

# The next three are the parameters of LIBSVM, which trains these models.
_MIN_PROBABILITY = 1e-7
_STOPPING_TOLERANCE = 0.005  # Of the gradient's residual, times the number of classes.
_MAX_ITERATIONS = 100
# The standard deviation of the residual that another iteration order leaves, in tolerances.
_RESIDUAL_DEVIATION = 0.25


def couple_probabilities(pairwise: Tensor, class_count: int) -> Tensor:
    """Return each class's probability. `pairwise` has that of i against j for each i < j.

    The exact run gets the minimum. Samples have the error of an iteration that stops early.
    """
    simulation = get_simulation()
    assert simulation
    form = _build_quadratic_form(pairwise.data, class_count)
    tolerance = _STOPPING_TOLERANCE / class_count
    zeros = np.zeros(form.shape[:2])
    probabilities = _solve_minimum(form, zeros)
    residuals = simulation.add_error(zeros, 0, zeros + _RESIDUAL_DEVIATION * tolerance)
    if simulation.sample_index is not None:
        # The stopping error is systematic, so all rows of a sample share its sign.
        stopping_errors = _iterate_minimum(form, tolerance) - probabilities
        signed_errors = (-1) ** simulation.sample_index * stopping_errors
        probabilities = np.abs(_solve_minimum(form, residuals) + signed_errors)
    return Tensor(probabilities, pairwise.dtype, 0, False)


def _build_quadratic_form(pairwise: Array, class_count: int) -> Array:
    """Return the matrix Q for each row of `pairwise`."""
    first, second = np.triu_indices(class_count, 1)
    ratios = np.zeros((len(pairwise), class_count, class_count))
    ratios[:, first, second] = pairwise.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    ratios[:, second, first] = 1 - ratios[:, first, second]
    form, diagonal = -ratios * ratios.mT, np.arange(class_count)
    form[:, diagonal, diagonal] = np.square(ratios).sum(1)
    return form


def _solve_minimum(form: Array, residuals: Array) -> Array:
    """Return the p with sum 1 for which `form` @ p - `residuals` has equal elements."""
    system = np.pad(form, ((0, 0), (0, 1), (0, 1)), constant_values=1)
    system[:, -1, -1] = 0
    right_side = np.pad(residuals, ((0, 0), (0, 1)), constant_values=1)
    return np.linalg.solve(system, right_side[..., np.newaxis])[:, :-1, 0]


def _iterate_minimum(form: Array, tolerance: float) -> Array:
    """Return the first iterate of the paper's coordinate descent with a residual in `tolerance`."""
    class_count = form.shape[1]
    result = np.full(form.shape[:2], 1 / class_count)
    rows = np.arange(len(form))
    for _ in range(_MAX_ITERATIONS):
        is_active = np.abs(_compute_residuals(form, result[rows])).max(1) >= tolerance
        rows, form = rows[is_active], form[is_active]
        if not rows.size:
            break
        iterate = result[rows]
        for index in range(class_count):
            iterate[:, index] -= _compute_residuals(form, iterate)[:, index] / form[:, index, index]
            iterate /= iterate.sum(1, keepdims=True)
        result[rows] = iterate
    return result


def _compute_residuals(form: Array, probabilities: Array) -> Array:
    """Return Q @ p - p @ Q @ p for each row, which is 0 at the minimum."""
    gradients = np.matvec(form, probabilities)
    return gradients - np.vecdot(probabilities, gradients)[:, np.newaxis]
