"""The classifier: the only module that writes the outcome of a result.

`classify_execution` gives a case its first outcome. The other functions revise that with further
evidence: onnx's checker, a run without the transform, repeated calls, a retry, or timed calls.
"""

from collections.abc import Sequence, Set
from typing import Any

from msgspec.structs import replace

from onnx_matrix.cases.case import DEFAULT_ATOL, DEFAULT_RTOL, FUZZ_SUITE, Case
from onnx_matrix.cases.content import Outputs
from onnx_matrix.comparison.outputs import UNEXPLAINED_REASONS, compare_outputs
from onnx_matrix.comparison.pinning import compute_answer_pin
from onnx_matrix.comparison.tensors import ComparisonResult, make_mismatch, round_error
from onnx_matrix.comparison.values import make_form_mismatch
from onnx_matrix.execution.client import BackendError
from onnx_matrix.execution.session import ExecutionResult
from onnx_matrix.expectations.file import ToleranceEntry
from onnx_matrix.oracles.oracle import OracleComparison, Segments
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.pins import compute_error_pin, get_form, merge_pins
from onnx_matrix.records.result import (
    NON_FAILING_OUTCOMES,
    Metrics,
    Outcome,
    Result,
    Stage,
    UnverifiedReason,
)
from onnx_matrix.records.rounding import are_within_rounding
from onnx_matrix.records.scores import SampleErrors, Score
from onnx_matrix.reports import messages
from onnx_matrix.reports.scores import format_score
from onnx_matrix.runner import details
from onnx_matrix.runner.tasks import Task
from onnx_matrix.system.secrets import Secrets
from onnx_matrix.system.text import escape_surrogates, format_count

_MAX_DESCRIBED_SCORES = 3
_EMPTY_MISMATCH_FIELDS: dict[str, Any] = {
    "differences": (),
    "excess": 0,
    "answer": "",
    "pin": "",
    "error_maps": (),
}


def classify_skipped_case(case: Case, reason: str) -> Result:
    """Return the result of a case that the backend's configuration leaves out for `reason`."""
    return _make_result(case, Outcome.SKIPPED, Stage.LOAD, reason, seconds=0)


def classify_broken_case(case: Case, error: Exception) -> Result:
    """Return the result of a case that could not be loaded."""
    return _make_result(case, Outcome.INVALID, Stage.LOAD, str(error), seconds=0)


def classify_comparison(comparison: ComparisonResult) -> Outcome:
    """Return `mismatch`, `unverified` or `pass`, as `comparison` alone implies."""
    if comparison.differences:
        return Outcome.MISMATCH
    return Outcome.UNVERIFIED if comparison.unverified_reason else Outcome.PASS


def classify_execution(
    task: Task, execution: ExecutionResult, relaxation: ToleranceEntry | None, secrets: Secrets
) -> Result:
    """Return the result of the first run in `execution`, with `secrets` redacted.

    `relaxation` is the wider tolerance that the expectation file gives the case, if any.
    """
    case = task.case
    fields: dict[str, Any] = {
        "seconds": round(sum(execution.seconds.values()), 5),
        "fallback": execution.fallback,
        "is_changed": execution.is_changed,
    }
    if (run_count := case.count_runs(len(task.content.data_sets))) > 1:
        fields |= {"runs": run_count, "threads": execution.threads}
    if case.needs_metrics or case.precision:
        fields["measures"] = Metrics(
            prepare_seconds=round(execution.seconds[Stage.PREPARE], 4),
            run_seconds=round(execution.seconds[Stage.RUN], 4),
        )
    if execution.failure:
        return _classify_failure(task, execution.failure, execution.finished_count, fields)
    if execution.outputs is not None:
        return _classify_outputs(task, execution.outputs, relaxation, secrets, fields)
    message, fields["doubt"] = (
        messages.format_unverified_reason(UnverifiedReason.NOT_COMPUTED),
        UnverifiedReason.NOT_COMPUTED,
    )
    return _make_result(case, Outcome.UNVERIFIED, Stage.PREPARE, message, **fields)


def _classify_failure(
    task: Task, failure: BackendError, finished_count: int, fields: dict[str, Any]
) -> Result:
    """Return the result of a `failure` that came after `finished_count` successful calls."""
    case, outcome, message = task.case, failure.outcome, failure.message
    if failure.stage is Stage.RUN:
        message += details.describe_failed_call(task, finished_count)
    are_inputs_valid = (
        not case.has_generated_inputs
        or case.has_valid_inputs
        or task.oracle.has_run_inputs
        or finished_count >= len(task.content.data_sets)
    )
    if outcome is Outcome.ERROR:
        if failure.stage is Stage.RUN and not are_inputs_valid:
            outcome, message = Outcome.INVALID, f"{messages.UNSUITABLE_INPUTS_MESSAGE}\n{message}"
        elif failure.stage is Stage.RUN and (cause := task.oracle.explain_failure()):
            message = f"{cause}\n{message}"
            fields["differences"] = make_form_mismatch("an error", "outputs").differences
            case = details.truncate_coverage(task, failure.stage, finished_count, outcome)
            return _make_result(case, Outcome.MISMATCH, failure.stage, message, **fields)
        elif (allowance := case.allowance) and allowance.has_wrong_declaration:
            outcome, message = Outcome.UNVERIFIED, f"{allowance.reason}\n{message}"
            fields["doubt"] = UnverifiedReason.UNDEFINED
    fields |= {"signal": failure.signal, "output": failure.output}
    if failure.crash_signature:
        fields["crashes"] = (failure.crash_signature,)
    case = details.truncate_coverage(task, failure.stage, finished_count, outcome)
    result = _make_result(case, outcome, failure.stage, message, **fields)
    return replace(result, pin=compute_error_pin(result)) if outcome is Outcome.ERROR else result


def _classify_outputs(
    task: Task,
    outputs: Outputs,
    relaxation: ToleranceEntry | None,
    secrets: Secrets,
    fields: dict[str, Any],
) -> Result:
    """Return the result of comparing `outputs`, after any allowance and `relaxation`."""
    case, content = task.case, task.content
    oracle_comparison = task.oracle.compare(outputs)
    raw = final = oracle_comparison.deciding
    exemption = ""
    if raw.differences:
        if oracle_comparison.exact_content:
            content = oracle_comparison.exact_content()
        if exemption := _find_exemption(task, outputs, oracle_comparison):
            final = raw._replace(differences=(), unverified_reason=UnverifiedReason.ALLOWANCE)
        if relaxation:
            rtol, atol = map(max, (case.rtol, case.atol), relaxation.limits, strict=True)
            relaxed = compare_outputs(
                outputs, replace(case, rtol=rtol, atol=atol, has_derived_tolerance=False), content
            )
            if not (exemption and relaxed.differences):
                final = relaxed
                fields |= {"relaxed": relaxation.reason, "relaxed_limits": relaxation.limits}
        mismatched_names = {difference.output for difference in raw.differences}
        fields["pin"] = compute_answer_pin(outputs, case, content, mismatched_names)
        if not final.is_match:
            reported = final if final.differences else raw
            leading = messages.choose_leading_difference(reported.differences)
            fields["error_maps"] = details.map_leading_error(
                reported, leading, outputs, content, secrets
            )
    if metrics := fields.get("measures"):
        metrics = details.add_errors(metrics, task, outputs, final, oracle_comparison)
        fields["measures"] = details.add_divergence(metrics, task, outputs, oracle_comparison)
    outcome, doubt = (
        classify_comparison(final),
        None if final.differences else final.unverified_reason,
    )
    if oracle_comparison.stored_error:
        outcome, doubt = Outcome.INVALID, UnverifiedReason.CONTRADICTED
    return _make_result(
        case,
        outcome,
        Stage.COMPARE,
        details.describe_comparison(task, final, oracle_comparison, exemption, secrets),
        differences=tuple(details.redact_difference(item, secrets) for item in raw.differences),
        doubt=UnverifiedReason.ALLOWANCE if exemption else doubt,
        excess=round_error(final.tolerance_ratio),
        ulps=final.ulps if outcome is Outcome.PASS else None,
        answer=final.answer_digest,
        against=oracle_comparison.name if oracle_comparison.is_used else "",
        **fields,
    )


def _find_exemption(task: Task, outputs: Outputs, oracle: OracleComparison) -> str:
    """Return why the mismatch in `oracle` is no fault of the backend, or "" if it is one."""
    case, mismatch = task.case, oracle.deciding
    has_right_values = all(item.has_correct_values for item in mismatch.differences)
    if case.allowance and case.allowance.has_wrong_declaration and has_right_values:
        return case.allowance.reason
    if case.has_output_overrides:
        return ""  # Limits that the owner has set for an output are exact.
    if are_within_rounding(mismatch.differences):
        return messages.ROUNDING_MESSAGE
    has_owner_tolerance = (
        case.requires_verification
        and not case.allowance
        and (case.rtol, case.atol) != (DEFAULT_RTOL, DEFAULT_ATOL)
    )
    # The tolerance of a generated graph is a bound on its rounding already.
    if case.has_derived_tolerance or has_owner_tolerance or case.suite == FUZZ_SUITE:
        return ""
    from onnx_matrix.oracles.exemption import find_exemption  # It imports onnx.

    return find_exemption(case, task.content, outputs, oracle.name * oracle.is_used)


def classify_segments(task: Task, whole: Result, segments: Segments, secrets: Secrets) -> Result:
    """Return the result `whole`, revised by the model's `segments`, which do not all pass."""
    case, content, outputs = task.case, segments.content, segments.outputs
    if not (comparison := segments.comparison).differences:
        assert comparison.unverified_reason
        return classify_unchecked_segments(whole, comparison.unverified_reason)
    first = min(comparison.differences, key=lambda item: segments.ends.index(item.output))
    maps = details.map_leading_error(comparison, first, outputs, content, secrets)
    first = replace(first, data_set=segments.data_set_indices[first.data_set])
    maps = tuple(replace(x, data_set=first.data_set, is_segment=True) for x in maps)
    first, name = details.redact_difference(first, secrets), first.output
    segment = escape_surrogates(segments.describe_segment(name))
    if whole.outcome is Outcome.MISMATCH:
        message = f"{whole.message}\nthe first wrong segment is {segment}"
        return replace(
            whole, segment=segment, message=message, error_maps=(*maps, *whole.error_maps)
        )
    if segments.has_open_point:
        detail = f"The segment is {segment}."
        return classify_unchecked_segments(whole, UnverifiedReason.UNDEFINED, detail)
    if segments.may_be_padding:
        detail = f"{segment} differs, maybe only in padding. Test it on inputs with none"
        return classify_unchecked_segments(whole, UnverifiedReason.SEGMENTS_FAILED, detail)
    text = messages.format_difference(first, len(task.content.data_sets) > 1)
    return replace(
        whole,
        outcome=Outcome.MISMATCH,
        message=f"the segment {segment} is wrong\n{text}",
        segment=segment,
        differences=(first,),
        error_maps=maps,
        doubt=None,
        excess=round_error(comparison.tolerance_ratio),
        answer=comparison.answer_digest,
        pin=compute_answer_pin(outputs, case, content, {name}),
        # Agreement with the baseline's outputs says nothing of the segments.
        measures=whole.measures and replace(whole.measures, agrees=None),
    )


def classify_unchecked_segments(whole: Result, doubt: UnverifiedReason, detail: str = "") -> Result:
    """Return the result `whole`, as `unverified` unless it fails, since `doubt` hides a segment."""
    if whole.outcome not in NON_FAILING_OUTCOMES:
        return whole
    is_of_one_segment = doubt in (*UNEXPLAINED_REASONS, UnverifiedReason.UNDEFINED)
    message = messages.format_unverified_reason(doubt, detail=detail)
    return replace(
        whole,
        outcome=Outcome.UNVERIFIED,
        doubt=doubt,
        message=escape_surrogates("in a segment, " * is_of_one_segment + message),
        measures=whole.measures and replace(whole.measures, agrees=None),
    )


def classify_scores(
    task: Task,
    result: Result,
    outputs: Outputs,
    scores: tuple[Score, ...],
    samples: tuple[SampleErrors, ...],
    problem: str,
) -> Result:
    """Return `result` with the `scores` and `samples` of `outputs`, and as a mismatch if one fails.

    `problem` says why a measure of the owner's could not be taken, if one could not.
    """
    metrics = replace(result.measures or Metrics(), scores=scores, samples=samples)
    failed = [score for score in scores if score.failure]
    lines = [*map(format_score, failed[:_MAX_DESCRIBED_SCORES]), problem]
    if not failed and not problem:
        return replace(result, measures=metrics)
    is_mismatch = result.outcome is Outcome.MISMATCH
    message = escape_surrogates("\n".join(filter(None, [*lines, result.message * is_mismatch])))
    # Agreement with the baseline's outputs does not make up for a score.
    result = replace(result, measures=replace(metrics, agrees=None), message=message, doubt=None)
    if not failed:
        fields: dict[str, Any] = {
            "outcome": Outcome.INVALID,
            "relaxed": "",
            **_EMPTY_MISMATCH_FIELDS,
        }
        return result if is_mismatch else replace(result, **fields)
    (difference,) = make_mismatch(ComparisonResult(), failed[0].output, l2_error=1).differences
    return replace(
        result,
        outcome=Outcome.MISMATCH,
        differences=(*(result.differences if is_mismatch else ()), difference),
        excess=difference.excess,
        relaxed="",
        pin=result.pin or compute_answer_pin(outputs, task.case, task.content, ()),
    )


def classify_by_checker(task: Task, result: Result) -> Result:
    """Return a failure as `invalid` if onnx's checker rejects a user's model that no oracle ran."""
    is_failure = (
        result.outcome not in NON_FAILING_OUTCOMES and result.outcome is not Outcome.INVALID
    )
    if (
        not is_failure
        or not task.case.requires_verification
        or result.is_race
        or task.oracle.has_run_model
        or task.case.has_valid_inputs
    ):
        return result
    from onnx_matrix.runner.validity import find_checker_error  # It imports onnx.

    if not (error := find_checker_error(task.content, result.stage is Stage.COMPARE)):
        return result
    message = f"onnx's checker rejects the model: {error}\n{result.outcome}: {result.message}"
    return replace(result, outcome=Outcome.INVALID, message=escape_surrogates(message), pin="")


def classify_transform(result: Result, execution: ExecutionResult, untransformed: Result) -> Result:
    """Return the failure in `result`, from `execution`, as far as the transform is its cause.

    `untransformed` is the result of the same case without the backend's transform.
    """
    if untransformed.outcome is Outcome.INVALID:
        return untransformed
    if untransformed.outcome is not Outcome.PASS and not untransformed.is_uncompared:
        cause = f"{untransformed.outcome} too: {summarize_message(untransformed.message)}"
        return replace(
            result,
            outcome=Outcome.UNVERIFIED,
            doubt=UnverifiedReason.UNTRANSFORMED,
            message=f"without the transform it is {cause}",
            signal="",
            output="",
            crashes=(),
            attempts=(),
            is_race=False,
            wrong_runs=0,
            **_EMPTY_MISMATCH_FIELDS,
        )
    if not execution.failure or not execution.failure.is_of_transformed:
        return result
    message = f"the runtime refuses only the transformed model: {result.message}"
    result = replace(result, outcome=Outcome.ERROR, message=message)
    return replace(result, pin=compute_error_pin(result))


def classify_rare_draw(result: Result, steady_output_names: Set[str]) -> Result:
    """Return one run's mismatch as `unverified` if only outputs in `steady_output_names` differ.

    Those depend on a draw, and are compared since the oracle's runs agreed on them. The runs also
    agree on a choice that has one likely value.
    """
    mismatched_names = {difference.output for difference in result.differences}
    if result.outcome is not Outcome.MISMATCH or not mismatched_names <= steady_output_names:
        return result
    return replace(
        result,
        outcome=Outcome.UNVERIFIED,
        doubt=UnverifiedReason.RANDOM,
        message=messages.format_unverified_reason(UnverifiedReason.RANDOM),
        measures=result.measures and replace(result.measures, agrees=None, drift=None),
        **_EMPTY_MISMATCH_FIELDS,
    )


def classify_runs(results: Sequence[Result]) -> Result:
    """Return the worst of the `results` of one prepared model, or `flaky` if only some mismatch."""
    mismatches = [result for result in results if result.outcome is Outcome.MISMATCH]
    worst = max(
        mismatches or results,
        key=lambda item: (item.outcome is not Outcome.PASS, item.error_sort_key),
    )
    worst = replace(worst, measures=details.merge_metrics(worst.measures, results))
    if worst.ulps is not None:
        worst = replace(worst, ulps=max(result.ulps or 0 for result in results))
    if mismatches:
        pin = merge_pins([worst.pin, *(result.pin for result in mismatches)])
        worst = replace(worst, pin=get_form(pin) if len(mismatches) == 1 < len(results) else pin)
    if len(mismatches) in (0, len(results)):
        return worst
    threads = f" on {format_count(worst.threads, 'thread')}" if worst.threads else ""
    cause = "a race" if worst.threads != 1 else "it keeps state, or races on threads of its own"
    if all(result.outcome is Outcome.MISMATCH for result in results[-len(mismatches) :]):
        cause = "it keeps state, or races"
    return replace(
        worst,
        outcome=Outcome.FLAKY,
        attempts=tuple(dict.fromkeys(result.outcome for result in results)),
        is_race=True,
        wrong_runs=len(mismatches),
        message=f"wrong in {len(mismatches)} of {len(results)} runs{threads}: {cause}\n"
        f"{worst.message}",
    )


def classify_attempts(first: Result, second: Result, previous_case: str) -> Result:
    """Return one result for the `first` attempt, after `previous_case`, and a fresh `second`."""
    attempts = (first.outcome, second.outcome)
    crashes = tuple(dict.fromkeys([*second.crashes, *first.crashes]))
    if second.outcome is first.outcome:
        worst = max(second, first, key=lambda result: result.error_sort_key)
        # After another case, an error may have another message, which that case has caused.
        pin = merge_pins([worst.pin, first.pin, second.pin]) if worst.differences else worst.pin
        return replace(worst, attempts=attempts, pin=pin, crashes=crashes)
    failure = second if first.outcome is Outcome.PASS else first
    when = f"after {previous_case}" if previous_case else "at first"
    summary = f"{first.outcome} {when}, but {second.outcome} in a fresh worker"
    return replace(
        failure,
        outcome=Outcome.FLAKY,
        attempts=attempts,
        crashes=crashes,
        after=previous_case if second.outcome is Outcome.PASS else "",
        differences=first.differences or second.differences,
        error_maps=first.error_maps or second.error_maps,
        graph=failure.graph or first.graph or second.graph,
        excess=max(first.excess, second.excess),
        pin=get_form(first.pin if first.differences else second.pin),
        message=f"{summary}\n{failure.message}",
    )


def classify_timed_calls(result: Result, timed: Result | None, error_message: str | None) -> Result:
    """Return `result`, revised by `timed`, the worst of the model's timed calls.

    `error_message` says why the timing failed, if it did.
    """
    if timed:
        result = replace(result, measures=details.merge_metrics(result.measures, [timed]))
    if error_message is not None:
        mismatch = timed if timed and timed.outcome is Outcome.MISMATCH else None
        return replace(
            result,
            outcome=Outcome.FLAKY,
            attempts=(result.outcome, Outcome.MISMATCH if mismatch else Outcome.ERROR),
            differences=mismatch.differences if mismatch else (),
            excess=(mismatch or result).excess,
            pin=mismatch.pin if mismatch else "",
            doubt=None,
            message=f"it failed when it was called again and again: {error_message}",
        )
    if timed and timed.doubt is UnverifiedReason.NOISE and result.outcome is Outcome.PASS:
        message = f"in a timed call, {timed.message}"
        return replace(result, outcome=timed.outcome, doubt=timed.doubt, message=message)
    return result


def _make_result(case: Case, outcome: Outcome, stage: Stage, message: str, **fields: Any) -> Result:
    """Return a result with `fields`, and with what a record keeps of `case`."""
    return Result(
        case=case.id,
        outcome=outcome,
        stage=stage,
        message=escape_surrogates(message),
        suite=case.suite,
        fingerprint=case.fingerprint,
        facts=case.metadata,
        notes=case.notes,
        needs_proof=case.requires_verification,
        **fields,
    )
