"""Finds the output that a model's labels are for, and the class that it predicts for each."""

from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import Array, BrokenCaseError, CaseData, Outputs
from onnx_matrix.comparison.tensors import describe_value
from onnx_matrix.comparison.tolerance import is_inexact, widen_tensor

_PADDING_LABEL = -100  # PyTorch's losses ignore it.
_NO_CLASS = -1  # The prediction of scores with a NaN.


class UnusableLabelsError(BrokenCaseError):
    """The labels are no classes of any output. A metric may still use them."""


class Predictions(NamedTuple):
    """Flat arrays with an item for each label, in all data sets."""

    output: str
    labels: Array
    sample_indices: Array  # A sample has several labels if each token or pixel has one.
    is_correct: list[Array]  # For each side.


def find_predictions(sides: list[Outputs], key: str, case: Case, content: CaseData) -> Predictions:
    """Return how each of `sides` does on the labels `key` of `content`. The last one is trusted.

    Raise BrokenCaseError if it is not clear which output they are for, or they are no classes.
    """
    labels = [_convert_labels((data.labels or {})[key]) for data in content.data_sets]
    name = _choose_output(sides[-1], labels, key, case, content.output_names)
    values = [[row[content.output_names.index(name)] for row in side] for side in sides]
    if all(map(_is_one_hot, labels, values[-1], strict=True)):
        labels = [np.asarray(x.argmax(-1)) for x in labels]
    # One score for each label is a probability, or else a logit.
    is_probability = is_inexact(values[-1][0]) and not any(
        ((x < 0) | (x > 1)).any() for x in values[-1]
    )
    predicted = [
        [_predict_classes(*pair, 0.5 * is_probability) for pair in zip(side, labels, strict=True)]
        for side in values
    ]
    counts = [len(x) if x.ndim else 1 for x in predicted[-1]]
    sizes = np.repeat([x.size // max(1, n) for x, n in zip(labels, counts, strict=True)], counts)
    flat_labels = np.concatenate([x.ravel() for x in labels])
    is_labelled = flat_labels != _PADDING_LABEL
    if not is_labelled.any():
        raise BrokenCaseError(f"its labels are empty, or all {_PADDING_LABEL}, which is padding")
    return Predictions(
        name,
        flat_labels[is_labelled],
        np.repeat(np.arange(sizes.size), sizes)[is_labelled],
        [
            (np.concatenate([x.ravel() for x in side]) == flat_labels)[is_labelled]
            for side in predicted
        ],
    )


def _convert_labels(labels: Any) -> Array:
    """Return `labels` as integers or strings. Raise UnusableLabelsError if they are neither."""
    array = np.asarray(labels)
    has_fractions = (
        array.dtype != object
        and is_inexact(array)
        and not (np.isfinite(array) & (array == np.round(array))).all()
    )
    # A type that no tensor has, such as a date or a record, is read as its description.
    if has_fractions or array.dtype.kind in "Uc":
        raise UnusableLabelsError("its labels are no integers or strings, so they need a --metric")
    return array if array.dtype == object else array.astype(np.int64)


def _is_one_hot(labels: Array, value: Array) -> bool:
    """Return whether `labels` mark exactly one of the scores in each row of the output `value`."""
    if not is_inexact(value) or value.ndim < 2 or value.shape[-1] < 2:
        return False
    if labels.shape not in (value.shape, value.squeeze().shape):
        return False
    return bool((labels >= 0).all() and (labels.sum(-1) == 1).all())


def _choose_output(
    outputs: Outputs, labels: list[Array], key: str, case: Case, names: list[str]
) -> str:
    """Return the output that `labels` are for: `key`, or else the only one that fits them."""
    ranks = {
        name: (not is_inexact(outputs[0][index]), rule.is_scores)
        for index, name in enumerate(names)
        for rule in [case.outputs[name]]
        if (name == key if key else not rule.overrides.ignore)
        if all(_fits_labels(row[index], x) for row, x in zip(outputs, labels, strict=True))
    }
    if not ranks:
        descriptions = [
            f"{x} is {describe_value(y)}" for x, y in zip(names, outputs[0], strict=True)
        ]
        classes = np.unique(labels[0][labels[0] != _PADDING_LABEL]).tolist()
        extent = f" from {classes[0]!a} to {classes[-1]!a}" if classes else ""
        raise UnusableLabelsError(
            f"its labels, {describe_value(labels[0])}{extent}, are not the classes of any output "
            f"({', '.join(descriptions[:3])}), so they need a --metric"
        )
    name, *others = (name for name, rank in ranks.items() if rank == max(ranks.values()))
    if others:
        raise UnusableLabelsError(
            f'its labels fit both {name} and {others[0]}. Name them "labels.{name}", for example.'
        )
    return name


def _fits_labels(value: Any, labels: Array) -> bool:
    """Return whether the output `value` has a class, or a score for each class, for `labels`."""
    if not isinstance(value, np.ndarray) or (value.dtype == object) != (labels.dtype == object):
        return False
    has_same_shape = value.squeeze().shape == labels.squeeze().shape
    if has_same_shape and not is_inexact(value):
        return True
    axis = _find_class_axis(value, labels)
    if axis is None and not has_same_shape:
        return False
    classes = labels[labels != _PADDING_LABEL]
    return bool(((classes >= 0) & (classes < (2 if axis is None else value.shape[axis]))).all())


def _find_class_axis(value: Array, labels: Array) -> int | None:
    """Return the axis of `value` that `labels` lack: the last, or that of an image's channels."""
    for axis in (value.ndim - 1, 1) if value.dtype != object else ():
        if 0 <= axis < value.ndim and value.shape[axis] > 1:
            others = tuple(n for index, n in enumerate(value.shape) if index != axis and n != 1)
            if others == labels.squeeze().shape:
                return axis
    return None


def _predict_classes(value: Any, labels: Array, threshold: float) -> Array:
    """Return the class that `value` gives each of `labels`. `threshold` is for a single score."""
    if not _fits_labels(value, labels):
        raise BrokenCaseError(f"the output for its labels is {describe_value(value)}")
    axis = _find_class_axis(value, labels)
    if axis is None and not is_inexact(value):
        return np.asarray(value)
    scores = widen_tensor(value).real
    if axis is None:
        return np.where(np.isnan(scores), _NO_CLASS, scores > threshold)
    return np.asarray(np.where(np.isnan(scores).any(axis), _NO_CLASS, scores.argmax(axis)))
