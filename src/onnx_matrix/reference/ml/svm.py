"""SVMClassifier and SVMRegressor, whose attributes have the layout of a LIBSVM model."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..conditions import is_bounding, leave_open, require
from ..registry import operator
from ..simulation import Array
from ..tensor import Tensor, concatenate, make_rounded_tensor
from .coupling import couple_probabilities
from .linear import compute_linear_scores
from .operands import FLOAT32, iterate_batches, read_floats, select_labels, to_matrix
from .ranking import (
    check_scores,
    compare_scores,
    find_top_classes,
    find_top_scores,
    measure_margins,
)
from .scores import apply_logistic, apply_transform, expand_binary_score


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Tensor,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    require(len(rho) == 1)
    if n_supports:
        vectors = read_floats(support_vectors).reshape(n_supports, -1)
        weights = read_floats(coefficients).reshape(n_supports, 1)
        kernels = _iterate_kernels(x, vectors, kernel_type, kernel_params)
        scores = concatenate((kernel @ weights for kernel in kernels), 0) + read_floats(rho)
    else:
        _check_linear_kernel(kernel_type)
        scores = compute_linear_scores(x, coefficients, rho)
    if one_class:
        leave_open(post_transform != "NONE", "ONNX does not define a one-class post_transform.")
        is_inlier = compare_scores(scores.data, measure_margins(scores))
        return Tensor.from_array(2 * is_inlier[:, np.newaxis] - 1, FLOAT32)
    return apply_transform(scores, post_transform)


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Tensor,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = select_labels(classlabels_ints, classlabels_strings)
    class_count = len(labels)
    if not sum(vectors_per_class):
        _check_linear_kernel(kernel_type)
        leave_open(
            prob_a or prob_b or len(set(rho)) > 1 or class_count == 2,
            "Without support vectors, ONNX does not define an SVMClassifier that has two classes,"
            " probabilities, or several values of rho.",
        )
        intercepts = list(rho) * class_count if len(rho) == 1 else rho
        scores = compute_linear_scores(x, coefficients, intercepts)
        require(scores.shape[1] == class_count)
        indices = find_top_scores(scores.data, measure_margins(scores))
        return [Tensor.from_array(labels[indices]), apply_transform(scores, post_transform)]
    require(len(vectors_per_class) == class_count > 1 and min(vectors_per_class) >= 0)
    require(len(rho) == class_count * (class_count - 1) // 2)
    require(len(prob_a) == len(prob_b) and len(prob_a) in (0, len(rho)))
    vectors = read_floats(support_vectors).reshape(sum(vectors_per_class), -1)
    weights = read_floats(coefficients).reshape(class_count - 1, vectors.shape[0]).transpose(1, 0)
    kernels = _iterate_kernels(x, vectors, kernel_type, kernel_params)
    sums = (_sum_class_pairs(kernel, weights, vectors_per_class) for kernel in kernels)
    decisions = concatenate(sums, 0) + read_floats(rho)
    # The label comes from the votes even where another class has the highest probability.
    top_labels = Tensor.from_array(labels[_find_vote_winners(decisions, class_count)])
    if prob_a:
        require(not is_bounding())  # The coupling is iterative, and has no error bound.
        pairwise = apply_logistic(-(decisions * read_floats(prob_a) + read_floats(prob_b)))
        batches = iterate_batches(pairwise.shape[0], class_count**2)
        scores = concatenate((couple_probabilities(pairwise[i], class_count) for i in batches), 0)
    elif class_count == 2:
        return [top_labels, expand_binary_score(decisions, post_transform, is_probability=False)]
    else:
        scores = decisions  # Converters rely on a column for each pair, not for each class.
    return [top_labels, apply_transform(scores, post_transform)]


def _check_linear_kernel(kernel_type: str) -> None:
    """State that `kernel_type` is open unless it is linear, for a node without support vectors."""
    leave_open(kernel_type != "LINEAR", "ONNX does not define a kernel without support vectors.")


def _iterate_kernels(
    x: Tensor, vectors: Tensor, kernel_type: str, kernel_params: Sequence[float]
) -> Iterator[Tensor]:
    """Yield for each batch of the rows of `x` its kernel with each row of `vectors`."""
    x = to_matrix(x).as_type(FLOAT32)
    require(kernel_type in ("LINEAR", "POLY", "RBF", "SIGMOID") and x.shape[1] == vectors.shape[1])
    gamma, offset, degree = kernel_params or (0, 0, 0)
    for rows in iterate_batches(x.shape[0], vectors.shape[0]):
        if kernel_type == "RBF":
            yield (_compute_squared_distances(x[rows], vectors) * -gamma).apply_smooth(np.exp, 0)
            continue
        products = x[rows] @ vectors.transpose(1, 0)
        if kernel_type == "LINEAR":
            yield products
        elif kernel_type == "POLY":
            yield (products * gamma + offset).apply_smooth(lambda base: base**degree, 0)
        else:
            yield (products * gamma + offset).apply_smooth(np.tanh)


def _compute_squared_distances(x: Tensor, vectors: Tensor) -> Tensor:
    """Return the squared distance from each row of `x` to each row of `vectors`."""
    if is_bounding():
        differences = x[:, np.newaxis] - vectors
        return (differences * differences).sum((2,), keepdims=False)
    # The expanded square gets BLAS. Centering keeps its cancellation far below float32's rounding.
    center = vectors.data.mean(0)
    left, right = x.data - center, vectors.data - center
    norms = np.vecdot(left, left)[:, np.newaxis]
    distances = np.maximum(0, norms - 2 * left @ right.T + np.vecdot(right, right))
    distances = np.where(np.isinf(norms), np.inf, distances)
    # Runtimes round each difference, its square, and each partial sum.
    return make_rounded_tensor(distances, FLOAT32, 0, rounding_count=2 + x.shape[1] / 3)


def _sum_class_pairs(kernel: Tensor, weights: Tensor, vectors_per_class: Sequence[int]) -> Tensor:
    """Return for each pair of classes i < j the weighted sum of `kernel` over their vectors.

    A row of `weights` has a support vector's coefficient against each class but its own.
    """
    bounds = itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))
    parts = (kernel[:, start:stop] @ weights[start:stop] for start, stop in bounds)
    sums = concatenate(parts, 1, np.stack)
    first, second = np.triu_indices(len(vectors_per_class), 1)
    return sums[:, first, second - 1] + sums[:, second, first]


def _find_vote_winners(decisions: Tensor, class_count: int) -> Array:
    """Return the class with the most votes. A positive decision for i < j is a vote for i."""
    check_scores(decisions.data)
    margins = measure_margins(decisions)
    require(not is_bounding() or (np.abs(decisions.data) > margins).all())
    first, second = np.triu_indices(class_count, 1)
    is_won = np.zeros((decisions.shape[0], class_count, class_count), bool)
    is_won[:, first, second] = decisions.data - margins > 0
    is_won[:, second, first] = ~(decisions.data + margins > 0)
    return find_top_classes(is_won.sum(2), class_count - 1 - is_won.sum(1))
