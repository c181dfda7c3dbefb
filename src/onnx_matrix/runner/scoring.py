"""Scores a model's outputs by its owner's measures: labels, metrics, and errors in each sample."""

from collections.abc import Iterator

from onnx_matrix.cases.content import BrokenCaseError, Outputs
from onnx_matrix.comparison.accuracy import score_predictions
from onnx_matrix.comparison.predictions import UnusableLabelsError, find_predictions
from onnx_matrix.comparison.samples import MIN_SAMPLE_COUNT, count_samples, measure_sample_errors
from onnx_matrix.comparison.values import convert_map_values
from onnx_matrix.oracles.valid_outputs import validate_outputs
from onnx_matrix.records.result import REFERENCE_NAME, STORED_NAME, Outcome, Result
from onnx_matrix.records.scores import Score
from onnx_matrix.runner import classifier
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.tasks import Task

_SCORED_OUTCOMES = (Outcome.PASS, Outcome.UNVERIFIED, Outcome.MISMATCH)


def add_scores(plan: Plan, task: Task, result: Result, outputs: Outputs) -> Result:
    """Return `result`, of the `outputs` of `task`, revised by the measures that its owner gave."""
    case, content = task.case, task.content
    if not case.requires_verification or result.outcome not in _SCORED_OUTCOMES:
        return result
    has_labels = any(data.labels for data in content.data_sets)
    has_measure = has_labels or plan.metrics or plan.max_accuracy_loss is not None
    has_samples = not case.has_generated_inputs and (
        sum(map(count_samples, content.data_sets)) >= MIN_SAMPLE_COUNT
    )
    if not has_measure and not has_samples:
        return result
    if problem := validate_outputs(outputs, content):
        problem = f"its outputs cannot be scored: {problem}" if has_measure else ""
        return classifier.classify_scores(task, result, outputs, (), (), problem)
    actual, (name, expected) = convert_map_values(outputs), _get_expected_outputs(task, outputs)
    samples = tuple(
        measure_sample_errors(actual, expected, result.differences, case, content)
        if has_samples and expected
        else ()
    )
    if plan.oracle.backend and task.oracle.other_outputs:
        name, expected = plan.oracle.backend.name, task.oracle.other_outputs
    scores, problem = list[Score](), ""
    try:
        scores += _iterate_scores(plan, task, [actual, expected] if expected else [actual], name)
    except BrokenCaseError as error:
        problem = str(error)
    return classifier.classify_scores(task, result, outputs, tuple(scores), samples, problem)


def _get_expected_outputs(task: Task, outputs: Outputs) -> tuple[str, Outputs | None]:
    """Return the name and the outputs of what the oracle holds `outputs` to, if it has them all."""
    comparison = task.oracle.compare(outputs)
    content = comparison.exact_content() if comparison.exact_content else task.content
    is_complete = all(
        data.outputs and not any(item.get("is_unknown") for item in data.allowed.values())
        for data in content.data_sets
    )
    expected = [data.outputs or [] for data in content.data_sets]
    return comparison.name or STORED_NAME, expected if is_complete else None


def _iterate_scores(
    plan: Plan, task: Task, sides: list[Outputs], other_name: str
) -> Iterator[Score]:
    """Yield the scores of the first of `sides`. Raise BrokenCaseError if one cannot be computed."""
    keys, max_loss = task.content.data_sets[0].labels or {}, plan.max_accuracy_loss
    is_requested = max_loss is not None
    if is_requested and not (keys and len(sides) > 1):
        missing = "outputs to compare with" if keys else "labels beside the inputs"
        raise BrokenCaseError(f"--max-accuracy-loss needs {missing}")
    # Against the exact answer, what the tolerance accepts is rounding.
    if not is_requested and other_name != REFERENCE_NAME:
        max_loss = 0
    for key in keys:
        try:
            predictions = find_predictions(sides, key, task.case, task.content)
        except UnusableLabelsError:
            if is_requested or not plan.metrics:
                raise
        else:
            yield from score_predictions(predictions, other_name, max_loss, len(keys))
    for metric, backend in plan.metrics:
        from onnx_matrix.runner.metrics import score_metric  # It imports onnx.

        yield score_metric(metric, backend, sides, other_name, task.content)
