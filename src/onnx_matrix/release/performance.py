"""Checks the time and memory of a model against the release gate's limits."""

from collections.abc import Iterator, Sequence
from typing import Literal

from onnx_matrix.performance.timing import PerformanceLimits, should_be_timed
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Result
from onnx_matrix.release.findings import FindingWriter, wrap_results
from onnx_matrix.release.verdict import GateFinding
from onnx_matrix.reports.changed_models import format_transform_metrics
from onnx_matrix.reports.timings import format_timing

Severity = Literal["note", "block", "gap"]


def check_performance(
    writer: FindingWriter,
    record: Record,
    baseline: Record | None,
    limits: PerformanceLimits,
    timing_failures: Sequence[tuple[str, str, str]],
    is_stored: bool,
) -> None:
    """Check the time and memory of each of the user's models in `record` against `limits`.

    Each of `timing_failures` is a case id, a backend's name and an error message. If the record
    `is_stored`, its ratios may be to any backend. Call this after the checks that block a case.
    """
    reported_ids = writer.collect_reported_ids()
    baseline_name = baseline.header.backend if baseline and is_stored else ""
    baseline_results = {result.case: result for result in (baseline.results if baseline else ())}
    findings_by_severity = {
        "note": writer.verdict.notes,
        "block": writer.verdict.blockers,
        "gap": writer.verdict.gaps,
    }
    for result in (result for result in record.results if result.needs_proof):
        error_messages = [
            summarize_message(message)
            for case, backend_name, message in timing_failures
            if (case, backend_name) == (result.case, record.header.backend)
        ]
        if result.timing:
            text = f"{result.case}: {format_timing(result.timing)}"
            writer.verdict.notes.append(GateFinding(text, is_summarized=True))
        for severity, text in evaluate_performance(
            result, baseline_results.get(result.case), limits, error_messages, baseline_name
        ):
            if severity == "gap" and result.case in reported_ids:
                continue
            if severity == "note" or writer.apply_waivers(record, wrap_results([result])):
                findings_by_severity[severity].append(
                    GateFinding(f"{result.case}{':' * (severity == 'note')} {text}")
                )


def evaluate_performance(
    result: Result,
    baseline_result: Result | None,
    limits: PerformanceLimits,
    error_messages: Sequence[str],
    baseline_name: str = "",
) -> Iterator[tuple[Severity, str]]:
    """Yield the severity and the text of each finding on the time and memory in `result`.

    `error_messages` are the model's failures while it was timed. A ratio blocks only if its entire
    confidence interval exceeds the limit. An interval that contains the limit is a gap, and so is
    a limit with no ratio, or with one that is not to the record of any `baseline_name`.
    """
    for line in format_transform_metrics(result):
        yield "note", line
    for message in error_messages:
        yield "block", f"failed while it was timed: {message}"
    if error_messages or not any(limits):
        return
    if not should_be_timed(result):
        yield "gap", f"is {result.outcome}, so it was not timed and no limit was checked"
        return
    timing = result.timing
    if not timing or not timing.slowdown:
        yield "gap", "has no time or memory to compare with a limit"
        return
    if baseline_name not in ("", timing.beside):
        yield "gap", f"was timed against {timing.beside}, and not against {baseline_name}"
        return
    if baseline_name and not (baseline_result and baseline_result.timing):
        yield "gap", f"was timed against another run of {baseline_name} than the one in its record"
        return
    ratios = {"time": timing.slowdown, "memory": timing.memory_growth}
    for (metric, ratio), limit in zip(ratios.items(), limits, strict=True):
        if not limit:
            continue
        if not ratio:
            yield "gap", f"ran on a GPU or in a program, whose {metric} is not measured"
        elif ratio.low > limit:
            yield "block", f"takes {ratio} the {metric}, beyond the limit of {limit:g}"
        elif ratio.high > limit:
            yield "gap", f"takes {ratio} the {metric}, too noisy for the limit of {limit:g}"
    baseline_leak = baseline_result.timing.leak if baseline_result and baseline_result.timing else 0
    if limits.memory_growth and timing.leak > 2 * baseline_leak:
        yield "block", "leaks, and so will exceed any limit on memory"
