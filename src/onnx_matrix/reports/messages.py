"""The descriptions of results and records that all reports share."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import (
    REFERENCE_NAME,
    STORED_NAME,
    UNBOUNDED,
    Difference,
    MismatchKind,
    Outcome,
    Result,
    SideError,
    UnverifiedReason,
)
from onnx_matrix.reports import commands, timings
from onnx_matrix.reports.changed_models import format_transform_metrics, is_state_output
from onnx_matrix.reports.decoders import format_divergence
from onnx_matrix.reports.input_coverage import format_coverage
from onnx_matrix.system.secrets import REDACTED
from onnx_matrix.system.text import escape_control_characters, format_count

_OUTCOMES_WITH_STAGE = {Outcome.ERROR, Outcome.CRASH, Outcome.TIMEOUT}
UNSUITABLE_INPUTS_MESSAGE = (
    "It failed on generated inputs, which may not suit it. Give --shape, --range or --inputs."
)
ROUNDING_MESSAGE = "It misses its tolerance by a few units in the last place, which is rounding."
WRONG_STORED_OUTPUTS_MESSAGE = (
    "its stored outputs are not what the model computes. The backend gives the exact answer"
)
_HIDDEN_VALUES_HINT = "--show-values shows the hidden values, which may reveal weights and inputs"
PIN_ADVICE = "`onnx-matrix expect update` pins it, unless all its values change from run to run"
_UNVERIFIED_MESSAGES = {
    UnverifiedReason.NOT_COMPUTED: "accepted; nothing is computed",
    UnverifiedReason.NO_EXPECTED_OUTPUT: "there is no expected output",
    UnverifiedReason.RANDOM: "its output is a possible random draw, which changes from run to run",
    UnverifiedReason.COMPLEMENT: "it draws 1 with the probability 1 - p. ONNX's function "
    "body for Bernoulli "
    "does the same, though its text says p",
    UnverifiedReason.UNDEFINED: "values differ only where ONNX leaves the result undefined. "
    "{detail}",
    UnverifiedReason.CONTRADICTED: "it matches its stored outputs, but those are not the exact "
    "answer by {oracle}",
    UnverifiedReason.SEGMENTS_FAILED: "it is quantized, which hides small faults, and failed when "
    "it was cut into segments: {detail}",
    UnverifiedReason.NOT_REPRODUCED: "it is quantized, which hides small faults, and its outputs "
    "change when the model also returns the tensors between its segments",
    UnverifiedReason.NO_SIGNAL: "{detail} is empty, constant or saturated on {oracle}, and "
    "so can show no "
    "fault. Give the model other inputs.",
    UnverifiedReason.NOISE: "its error cannot be told from rounding, and is too large for a pass",
    UnverifiedReason.BELOW_NOISE_FLOOR: "an output is no larger than its rounding, and so "
    "can show no fault",
    UnverifiedReason.TIES: "its decisions are so close that rounding may turn them",
    UnverifiedReason.BRANCH: "{oracle} branches on its data, and the export does not. Every input "
    "took the same side, so give --inputs or a --shape to take the other",
    UnverifiedReason.STEPPING: "the model is at fault, and not the backend: its exact logits in "
    "{detail} differ from those for one long prompt",
    UnverifiedReason.ORACLE_REFUSED: "{oracle} gave nothing to compare: {detail}",
    UnverifiedReason.ORACLE_FAILED: "{oracle} gave nothing to compare: {detail}",
}


def format_backend_label(name: str, version: str) -> str:
    """Return a backend's `name`, with its `version` unless the name ends in it."""
    return name if name.endswith(version) else f"{name} {version}"


def format_outcome(result: Result) -> str:
    """Return the outcome of `result`, such as `error at run` or `mismatch (expected pass)`."""
    stage = f" at {result.stage}" if result.outcome in _OUTCOMES_WITH_STAGE else ""
    expected = " or ".join(result.expected or [Outcome.PASS])
    if result.surprise and result.attempt_outcomes <= set(result.expected):
        expected = "a different failure"
    return f"{result.outcome}{stage}" + (f" (expected {expected})" if result.surprise else "")


def format_unverified_reason(reason: UnverifiedReason, oracle: str = "", detail: str = "") -> str:
    """Return the message for `reason`. `detail` is the oracle's error or the degenerate output."""
    if reason is UnverifiedReason.NO_SIGNAL and not detail:
        return "its expected output is one repeated value, which a constant would match too"
    return _UNVERIFIED_MESSAGES[reason].format(oracle=oracle, detail=detail).removesuffix(". ")


def choose_leading_difference(differences: Sequence[Difference]) -> Difference:
    """Return the first of `differences` that is not in a cache or a state, or else the first."""
    return min(differences, key=lambda item: is_state_output(item.output))


def format_difference(mismatch: Difference, has_data_sets: bool = False) -> str:
    """Return what is wrong with an output, where, and by how much.

    The text names the data set if `has_data_sets` is true.
    """
    location = f"output {mismatch.output}{mismatch.part}" if mismatch.output else ""
    if not mismatch.got:
        text = f"{location}, {mismatch.want}: {_format_wrong_values(mismatch)}"
    else:
        text = f"{location}{location and ': '}actual {mismatch.got}, expected {mismatch.want}"
        if MismatchKind.VALUES in mismatch.wrong:
            text += f"; also {_format_wrong_values(mismatch)}"
        elif mismatch.size:
            text += "; the values are right"
    if mismatch.call:
        return f"in {mismatch.call}: {text}"
    return f"data set {mismatch.data_set}, {text}" if has_data_sets else text


def _format_wrong_values(mismatch: Difference) -> str:
    """Return how many values of `mismatch` are wrong and the worst one, or else its L2 error."""
    if not (worst := mismatch.worst):
        error = f"a relative L2 error of {mismatch.l2_error:g}"
        return f"its values are off by {error} (allowed {mismatch.l2_limit:g})"
    if not worst.index and worst.allowed is None and not mismatch.count:
        return f"{mismatch.size:,} values are no draw from the distribution: {worst.got}"
    count, index = (
        f"{mismatch.count:,} of {mismatch.size:,} values",
        f"[{','.join(map(str, worst.index))}]",
    )
    if not worst.want:
        return f"{count} cannot be drawn\nfirst at {index}: actual {worst.got}"
    tolerance_note = "must be equal"
    if worst.allowed == 0:
        tolerance_note = "by data.json"
    elif worst.allowed is not None:
        tolerance_note = f"off by {worst.excess:.3g} times the allowed {worst.allowed:.3g}"
    elif worst.excess < UNBOUNDED and REDACTED in (worst.got, worst.want):
        tolerance_note = f"off by {worst.excess:.3g} times the tolerance"
    return (
        f"{count} differ\nworst at {index}: actual {worst.got}, expected {worst.want} "
        f"({tolerance_note})"
    )


def format_model_errors(result: Result) -> str:
    """Return the measured errors of `result` and their limit, or "" if none were measured."""
    if not (metrics := result.measures) or metrics.l2_error is None:
        return ""
    # The message of a difference is about one output of one data set, whose error may be smaller.
    scope = "at worst over all data sets and outputs, " * bool(result.differences)
    parts = [
        f"{scope}relative L2 error {metrics.l2_error:.2g}, absolute {metrics.abs_error:.2g} "
        f"(limit: {metrics.limit}){result.against and ', against '}{result.against}",
        *map(format_side_error, metrics.others),
    ]
    if metrics.delegated:
        parts.append(f"the oracle backend computed {', '.join(metrics.delegated)}")
    return "; ".join(parts)


def format_side_error(side: SideError) -> str:
    """Return how far the stored outputs, or an oracle backend's, are from the exact answer."""
    subject = "the stored outputs are" if side.name == STORED_NAME else f"{side.name} is"
    if side.l2_error >= UNBOUNDED:
        return f"{subject} wrong"
    return f"{subject} {'wrong' if side.is_wrong else 'off'} by {side.l2_error:.2g}"


def format_carried_results(record: Record) -> str:
    """Return a note on the results of `record` that are from earlier runs, or "" if none are."""
    header = record.header
    counts = Counter(result.run for result in record.results if result.run)
    if not counts:
        return ""
    runs = [header.runs[index] for index in counts]
    text = (
        f"{header.backend} combines runs: "
        f"{format_count(len(record.results) - counts.total(), 'result')} from the last run, and "
        f"{counts.total():,} from {format_count(len(runs), 'earlier run')}, "
        f"since {min(run.started for run in runs)}."
    )
    if differences := dict.fromkeys(
        name for run in runs for name in run.build.find_differences(header.build)
    ):
        text += f" It is a mixture of builds, which differ in: {', '.join(differences)}."
    return text


def format_record_notes(record: Record) -> Iterator[str]:
    """Yield lines on what the outcome counts of `record` omit, such as missing pins."""
    name, results = record.header.backend, record.results
    if "transform" in record.header.digests or any(result.is_changed for result in results):
        changed_count = sum(result.is_changed for result in results)
        untransformed_count = sum(
            result.doubt is UnverifiedReason.UNTRANSFORMED for result in results
        )
        yield (
            f"{name} changed {format_count(changed_count, 'model')} that ran; "
            f"{untransformed_count:,} fail without it too."
        )
    for result in (result for result in results if result.measures):
        is_changed = result.measures and (result.measures.size_ratio or result.measures.outputs)
        lines = [
            *format_transform_metrics(result),
            *([timings.format_timing(result.timing)] if result.timing and is_changed else []),
        ]
        yield from (f"{name}  {result.case}  {line}" for line in lines)
    for result in results:
        # An unexpected result has these in its details.
        sides = result.measures.others if result.measures and not result.surprise else ()
        for side in (side for side in sides if side.is_wrong):
            yield f"{name}  {result.case}  by {REFERENCE_NAME}, {format_side_error(side)}"
    if count := sum(result.unpinned for result in results):
        yield f"{name} has no pin for the failure of {format_count(count, 'case')}: {PIN_ADVICE}."
    if count := sum(result.has_correct_values for result in record.surprises):
        cases = format_count(count, "unexpected case")
        yield f"{name} has the right values, in the wrong type or shape, in {cases}."


def format_result_notes(result: Result) -> list[str]:
    """Return the lines that describe `result`: its message, reason, errors, inputs and output."""
    is_expected_refusal = (
        result.expected and result.outcome is Outcome.UNSUPPORTED and not result.surprise
    )
    lines = (
        [summarize_message(result.message)] if is_expected_refusal else result.message.splitlines()
    )
    if len(lines) > 2 and summarize_message(result.message) != lines[0]:
        lines.insert(0, summarize_message(result.message))
    if result.reason:
        lines.append(f"{'the entry says' if result.surprise else 'reason'}: {result.reason}")
    if error_text := format_model_errors(result):
        lines.append(error_text)
    if result.measures and result.measures.divergence:
        lines += format_divergence(result.measures.divergence)
    if result.notes and result.notes.generated and (coverage := format_coverage(result)):
        lines.append(coverage)
    elif result.notes and result.notes.generated:
        lines.append(f"generated inputs: {result.notes.generated}")
    if result.notes and result.notes.kept:
        lines.append(f"they are kept for --inputs in {result.notes.kept}")
    if result.relaxed:
        lines.append(f"relaxed tolerance: {result.relaxed}")
    if result.fallback and result.outcome is not Outcome.UNSUPPORTED:
        lines.append(f"left on the CPU: {', '.join(result.fallback)}")
    lines += [f"| {line}" for line in result.output.splitlines()]
    return [escape_control_characters(line) for line in lines]


def format_result_details(record: Record, result: Result) -> list[str]:
    """Return the notes on `result` and, if it is unexpected, the commands that reproduce it."""
    if not result.surprise:
        return format_result_notes(result)
    run = record.get_run_header(result)
    has_hidden_values = any(
        item.worst and REDACTED in (item.worst.got, item.worst.want) for item in result.differences
    )
    lines = [
        *[_HIDDEN_VALUES_HINT] * has_hidden_values,
        *commands.format_reduce_hint(run, result),
        f"again: {commands.format_case_command(run, result)}",
    ]
    return [*format_result_notes(result), *map(escape_control_characters, lines)]
