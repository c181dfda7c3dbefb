"""The parts of a result that describe a comparison: its message, differences and metrics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.case import Case, OmissionReason
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.degenerate_outputs import list_nonempty_tensors
from onnx_matrix.comparison.divergence import measure_divergence
from onnx_matrix.comparison.outputs import choose_tolerance
from onnx_matrix.comparison.tensors import ComparedTensors, ComparisonResult, round_error
from onnx_matrix.comparison.tolerance import is_inexact
from onnx_matrix.oracles.oracle import OracleComparison
from onnx_matrix.records.evidence import ErrorMap
from onnx_matrix.records.result import (
    REFERENCE_NAME,
    UNBOUNDED,
    Difference,
    Metrics,
    MismatchKind,
    Outcome,
    Result,
    Stage,
    UnverifiedReason,
)
from onnx_matrix.records.rounding import are_within_rounding
from onnx_matrix.reports import messages
from onnx_matrix.runner.tasks import Task
from onnx_matrix.system.secrets import Secrets
from onnx_matrix.system.text import escape_surrogates

_MAX_VALUE_LENGTH, _MAX_CELL_LENGTH = 200, 24


def describe_comparison(
    task: Task, final: ComparisonResult, oracle: OracleComparison, exemption: str, secrets: Secrets
) -> str:
    """Return the message for `final`, which is the oracle's comparison after any `exemption`."""
    text, is_exempt = "", final.unverified_reason is UnverifiedReason.ALLOWANCE
    if differences := final.differences or (is_exempt and oracle.deciding.differences):
        worst = redact_difference(messages.choose_leading_difference(differences), secrets)
        text = messages.format_difference(worst, len(task.content.data_sets) > 1)
        text = text if final.differences else f"{exemption}\n{text}"
    elif final.unverified_reason:
        text = messages.format_unverified_reason(
            final.unverified_reason, oracle.name, oracle.detail
        )
    if text and oracle.cause:
        # A difference with neither a worst element nor a limit is described by the cause alone.
        is_described = differences and not (worst.got or worst.worst or worst.l2_limit)
        text = escape_surrogates(oracle.cause) + f": {text}" * (not is_described)
    if oracle.stored_error:
        worst = redact_difference(oracle.stored_error, secrets)
        text = messages.format_difference(worst, len(task.content.data_sets) > 1)
        text = (
            f"{messages.WRONG_STORED_OUTPUTS_MESSAGE}\n{text.replace(': actual ', ': stored ', 1)}"
        )
    if text and oracle.reference_error:
        text += f"; {REFERENCE_NAME} {secrets.redact(oracle.reference_error, _MAX_VALUE_LENGTH)}"
    return f"on generated inputs, {text}" if text and task.case.has_generated_inputs else text


def truncate_coverage(task: Task, stage: Stage, finished_count: int, outcome: Outcome) -> Case:
    """Return the case of `task`, with the coverage of its first `finished_count` calls."""
    case, notes = task.case, task.case.notes
    if (
        not notes
        or not (coverage := notes.coverage)
        or finished_count >= len(task.content.data_sets)
    ):
        return case
    is_known = case.has_generated_inputs and finished_count < len(coverage.sizes)
    if stage is not Stage.RUN or outcome is Outcome.INVALID or not is_known:
        return replace(case, notes=replace(notes, coverage=None))
    coverage = coverage.omit_data_sets([finished_count], OmissionReason.FAILED)
    coverage = replace(coverage, sizes=coverage.sizes[:finished_count])
    return replace(case, notes=replace(notes, coverage=coverage))


def add_errors(
    metrics: Metrics,
    task: Task,
    outputs: Outputs,
    final: ComparisonResult,
    oracle: OracleComparison,
) -> Metrics:
    """Return `metrics` with the errors of `final`, their limits, and the drift from the oracle."""
    case, drift = task.case, oracle.drift
    rows = [*(data.outputs for data in task.content.data_sets if data.outputs), *outputs, []]
    values = dict(zip(task.content.output_names, rows[0], strict=False))
    rules = [
        ("equality" if _needs_equality(case, name, values.get(name)) else "")
        or str(choose_tolerance(case, name) or "")
        or ("simulated rounding" if oracle.exact_content and not case.precision else "")
        or f"assumed for {case.get_assumed_precision(name)}"
        for name in task.content.output_names
    ]
    metrics = replace(
        metrics,
        limit=", ".join(dict.fromkeys(rules)) + ", and data.json" * case.has_output_overrides,
        others=oracle.sides,
        delegated=oracle.delegated_ops,
        abs_error=None if final.abs_error is None else round_error(final.abs_error),
        l2_error=None if final.l2_error is None else round_error(final.l2_error),
        outputs=oracle.output_errors,
        size_ratio=oracle.size_ratio,
    )
    if not drift or drift.unverified_reason is UnverifiedReason.RANDOM:
        return metrics
    is_unmeasured = drift.differences and not drift.l2_error  # Another shape, or NaN.
    is_conclusive = drift.differences or not drift.unverified_reason
    return replace(
        metrics,
        drift=UNBOUNDED if is_unmeasured else round_error(drift.l2_error or 0),
        agrees=are_within_rounding(drift.differences) if is_conclusive else None,
    )


def _needs_equality(case: Case, output_name: str, value: Any) -> bool:
    """Return whether an output with `value` holds no floats and no steps of a quantization."""
    tensors, rule = list_nonempty_tensors(value), case.outputs.get(output_name)
    is_quantized = (rule and rule.is_quantized) or case.precision == "quantized"
    has_steps = is_quantized and not choose_tolerance(case, output_name)
    return bool(tensors) and not any(map(is_inexact, tensors)) and not has_steps


def map_leading_error(
    comparison: ComparisonResult,
    difference: Difference,
    outputs: Outputs,
    content: CaseData,
    secrets: Secrets,
) -> tuple[ErrorMap, ...]:
    """Return the map of the tensor that `difference` of `comparison` describes, if it has one."""
    from onnx_matrix.comparison.error_maps import make_error_map  # Only a mismatch needs it.

    key = difference.output, difference.data_set
    matches = (item for item in comparison.tensors if (item.output, item.data_set) == key)
    if not (tensors := next(matches, None) or _find_tensors(difference, outputs, content)):
        return ()

    def redact_text(text: str) -> str:
        is_string = text.startswith(("'", '"'))
        return escape_surrogates(secrets.redact(text, _MAX_CELL_LENGTH)) if is_string else text

    tensors = dataclasses.replace(
        tensors, output=escape_surrogates(tensors.output), part=escape_surrogates(tensors.part)
    )
    error_map = replace(make_error_map(tensors, redact_text), call=difference.call)
    if MismatchKind.STRUCTURE in difference.wrong and difference.part == tensors.part:
        # The tensors are flattened, and do not show how the two values differ.
        forms = redact_difference(difference, secrets)
        error_map = replace(error_map, actual_type=forms.got, expected_type=forms.want)
    return (error_map,)


def _find_tensors(
    difference: Difference, outputs: Outputs, content: CaseData
) -> ComparedTensors | None:
    """Return the tensors of a `difference` that a rule on whole rows or a copy's loss has found."""
    data = content.data_sets[difference.data_set]
    if difference.output not in content.output_names or not data.outputs:
        return None
    index, row = content.output_names.index(difference.output), outputs[difference.data_set]
    pair = [*row[index : index + 1], data.outputs[index]]
    are_numeric = all(isinstance(x, np.ndarray) and x.dtype != object for x in pair)
    if len(pair) < 2 or not are_numeric or index in data.allowed:
        return None
    return ComparedTensors(pair[0], pair[1], None, difference.output, "", difference.data_set)


def add_divergence(
    metrics: Metrics, task: Task, outputs: Outputs, oracle: OracleComparison
) -> Metrics:
    """Return `metrics` with the divergence of `outputs`, if they are a decoder's."""
    if not any(data.call and data.call.logits is not None for data in task.content.data_sets):
        return metrics
    content = oracle.exact_content() if oracle.exact_content else task.content
    return replace(metrics, divergence=measure_divergence(outputs, content))


def describe_failed_call(task: Task, finished_count: int) -> str:
    """Return a line that names the call after `finished_count` others, if it is in a sequence."""
    data_sets = task.content.data_sets
    call = data_sets and data_sets[finished_count % len(data_sets)].call
    return f"\nin {call.label}" if call else ""


def merge_metrics(metrics: Metrics | None, results: Sequence[Result]) -> Metrics | None:
    """Return `metrics` with the largest errors among `results`, and `agrees` only if all do."""
    if metrics is None:
        return None
    all_metrics = [metrics, *(result.measures for result in results if result.measures)]
    errors = {
        field: max(value for item in all_metrics if (value := getattr(item, field)) is not None)
        for field in ("abs_error", "l2_error", "drift")
        if getattr(metrics, field) is not None
    }
    has_disagreement = any(item.agrees is False for item in all_metrics)
    return replace(metrics, agrees=False if has_disagreement else metrics.agrees, **errors)


def redact_difference(difference: Difference, secrets: Secrets) -> Difference:
    """Return `difference` without `secrets`, which a string tensor or a map's key may hold."""

    def redact_text(text: str) -> str:
        is_quoted = "'" in text or '"' in text
        return escape_surrogates(secrets.redact(text, _MAX_VALUE_LENGTH) if is_quoted else text)

    worst = difference.worst
    return replace(
        difference,
        output=escape_surrogates(difference.output),
        got=redact_text(difference.got),
        worst=worst and replace(worst, got=redact_text(worst.got), want=redact_text(worst.want)),
    )
