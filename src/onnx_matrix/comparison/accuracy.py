"""Accuracy and recall on labelled data, and the paired test of a loss in either."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.content import Array
from onnx_matrix.comparison.predictions import Predictions
from onnx_matrix.records.scores import Score

# For all labels of a case. Half is for the accuracy, and the classes share the other half.
_FALSE_ALARM_RATE = 0.01


def score_predictions(
    predictions: Predictions, other_name: str, max_loss: float | None, label_set_count: int
) -> Iterator[Score]:
    """Yield the accuracy of the first side, and then its recall of each class.

    `other_name` names any second side. A loss that is significantly above `max_loss` is a failure,
    unless that is None. The case has `label_set_count` sets of labels.
    """
    level = _FALSE_ALARM_RATE / 2 / label_set_count
    order = np.argsort(predictions.labels, kind="stable")
    classes, starts = np.unique(predictions.labels[order], return_index=True)
    yield _score_group(predictions, order, other_name, max_loss, level)
    for label, indices in zip(classes, np.split(order, starts[1:]), strict=True):
        score = _score_group(predictions, indices, other_name, max_loss, level / len(classes))
        yield replace(
            score, name="recall", label=ascii(label) if isinstance(label, str) else str(label)
        )


def _score_group(
    predictions: Predictions, indices: Array, other_name: str, max_loss: float | None, level: float
) -> Score:
    """Return the accuracy on the labels at `indices`, tested at the significance `level`."""
    is_correct, *others = (side[indices] for side in predictions.is_correct)
    score = Score(
        name="accuracy",
        value=float(is_correct.mean()),
        output=predictions.output,
        count=indices.size,
    )
    if not others:
        return score
    losses = others[0].astype(np.int64) - is_correct
    sample_losses = np.bincount(predictions.sample_indices[indices], losses)
    p_value = compute_loss_p_value(sample_losses, (max_loss or 0) * indices.size)
    is_failure = max_loss is not None and p_value < level
    return replace(
        score,
        other=other_name,
        other_value=float(others[0].mean()),
        lost=int((losses > 0).sum()),
        gained=int((losses < 0).sum()),
        p_value=float(f"{p_value:.3g}"),
        failure=("a significant loss" + f" of more than {max_loss}" * bool(max_loss)) * is_failure,
    )


def compute_loss_p_value(sample_losses: Array, allowed_loss: float) -> float:
    """Return how likely so many of `sample_losses` are positive, if they sum to `allowed_loss`.

    This is a one-sided sign test over samples, since the labels within one are not independent.
    With one label in each and no allowed loss, it is McNemar's exact test.
    """
    worse_count, count = int((sample_losses > 0).sum()), int(np.count_nonzero(sample_losses))
    if not worse_count:
        return 1.0
    probability = (1 + allowed_loss / float(np.abs(sample_losses).sum())) / 2
    if probability >= 1:
        return 1.0
    log_terms = (
        math.lgamma(count + 1)
        - math.lgamma(k + 1)
        - math.lgamma(count - k + 1)
        + k * math.log(probability)
        + (count - k) * math.log1p(-probability)
        for k in range(worse_count, count + 1)
    )
    return min(1.0, math.fsum(map(math.exp, log_terms)))
