"""Calls the function of a `--metric` on a model's outputs, and holds its score to the limits."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.content import BrokenCaseError, CaseData, Outputs
from onnx_matrix.cases.model_files import load_graph
from onnx_matrix.comparison.samples import compute_quantiles
from onnx_matrix.config.metrics import Metric
from onnx_matrix.execution.client import BackendError
from onnx_matrix.execution.user_code import format_user_failure, open_user_function
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.records.scores import Score

_SLACK = 1e-12  # So that 0.93 - 0.92 is within a limit of 0.01.


def score_metric(
    metric: Metric, backend: Backend, sides: list[Outputs], other_name: str, content: CaseData
) -> Score:
    """Return the score of the first of `sides` by `metric`, whose function `backend` runs.

    `other_name` names any second side. Raise BrokenCaseError if there is no score to judge.
    """
    if len(sides) < 2 and (metric.max_drop, metric.max_rise) != (None, None):
        raise BrokenCaseError(f"--metric {backend.name}: there are no outputs to compare with")
    input_names = [x.name for x in get_required_inputs(load_graph(content.model).graph)]
    named = [[dict(zip(content.output_names, x, strict=True)) for x in side] for side in sides]
    labels = [data.labels.get("", data.labels) for data in content.data_sets if data.labels]
    arguments: dict[str, Any] = {
        "labels": labels or None,
        "inputs": [dict(zip(input_names, x.inputs, strict=True)) for x in content.data_sets],
        "expected": named[1] if len(named) > 1 else None,
    }
    try:
        with open_user_function(backend) as call:
            values, *others = [call([{"outputs": side, **arguments}])[0] for side in named]
    except BackendError as error:
        raise BrokenCaseError(f"--metric {backend.name}: {format_user_failure(error)}") from error
    score = Score(name=backend.name, value=float(values.mean()))
    if others:
        score = replace(score, other=other_name, other_value=float(others[0].mean()))
    if values.size > 1:
        low = -np.inf if metric.min is None else metric.min
        high = np.inf if metric.max is None else metric.max
        count = int(((values < low) | (values > high)).sum())
        has_bounds = (metric.min, metric.max) != (None, None)
        score = replace(
            score,
            distribution=compute_quantiles(values),
            beyond_count=count if has_bounds else None,
        )
    return replace(score, failure=_find_missed_limit(metric, score))


def _find_missed_limit(metric: Metric, score: Score) -> str:
    """Return a phrase for the first limit of `metric` that `score` misses, or ""."""
    rise, slack = score.value - (score.other_value or 0), _SLACK * abs(score.value)
    for limit, sign, value, text in (
        (metric.min, -1, score.value, "below the min"),
        (metric.max, 1, score.value, "above the max"),
        (metric.max_drop, 1, -rise - slack, "beyond the max-drop"),
        (metric.max_rise, 1, rise - slack, "beyond the max-rise"),
    ):
        if limit is not None and sign * value > sign * limit:
            return f"{text} of {limit:g}"
    return ""
