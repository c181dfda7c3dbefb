"""LinearClassifier and LinearRegressor."""

from collections.abc import Sequence

from ..conditions import leave_open, require
from ..registry import operator
from ..tensor import Tensor
from .operands import FLOAT32, read_floats, select_labels, to_matrix
from .ranking import compare_scores, find_top_scores, measure_margins
from .scores import apply_transform, expand_binary_score


def compute_linear_scores(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float]
) -> Tensor:
    """Return a column for each row of the flattened matrix `coefficients`, plus `intercepts`."""
    x = to_matrix(x).as_type(FLOAT32)
    scores = x @ read_floats(coefficients).reshape(-1, x.shape[1]).transpose(1, 0)
    require(len(intercepts) in (0, scores.shape[1]))
    return scores + read_floats(intercepts) if intercepts else scores


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    scores = compute_linear_scores(x, coefficients, intercepts)
    require(scores.shape[1] == targets)
    return apply_transform(scores, post_transform)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Tensor,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,  # It describes the training. `post_transform` normalizes the scores.
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = select_labels(classlabels_ints, classlabels_strings)
    scores = compute_linear_scores(x, coefficients, intercepts)
    margins = measure_margins(scores)
    if (scores.shape[1], len(labels)) == (1, 2):
        reason = "ONNX does not say whether a linear score s gives the other class 1 - s or -s."
        is_probability = post_transform == "NONE" and leave_open(True, reason, 2) == 0
        return [
            Tensor.from_array(labels[compare_scores(scores.data, margins)]),
            expand_binary_score(scores, post_transform, is_probability),
        ]
    require(scores.shape[1] == len(labels))
    return [
        Tensor.from_array(labels[find_top_scores(scores.data, margins)]),
        apply_transform(scores, post_transform),
    ]
