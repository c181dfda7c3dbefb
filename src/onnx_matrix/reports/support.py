"""Formats what a backend supports as Markdown, and what it lacks as text."""

from collections import defaultdict
from collections.abc import Iterator

from onnx_matrix.capabilities.document import Evidence, Gap, GapKind, Status, Support
from onnx_matrix.capabilities.rows import make_rows
from onnx_matrix.records.result import Outcome
from onnx_matrix.reports import console, markdown, messages
from onnx_matrix.system.text import escape_control_characters, format_count, format_truncated_list

MAX_LISTED_GAPS = 20
_MAX_LISTED_NAMES = 8
_MAX_MESSAGE_LENGTH, _MESSAGE_HEAD_LENGTH = 110, 30
_LEGEND = """\
- **supported**: cases passed, and none failed. **partial**: others were refused, were skipped or
  raised an error. **faulty**: a case gave a wrong answer, crashed or timed out. **unverified**:
  cases ran, but none was shown to be right. **unsupported**: every case was refused or raised an
  error.
- A range of opsets runs from the lowest that was tested to the highest, and each version of the
  operator in it was tested. Other opsets and types were not tested. Versions
  have different cases, so a limitation that is listed for one may hold for others.
- **ULPs** is the worst error of the cases that passed, from their expected values. An element
  below both 1 and its tensor's median magnitude is measured in ULPs of the smaller of the two."""


def format_support_markdown(support: Support) -> str:
    """Return the table of operators as a page to publish. It names none of the user's models."""
    rows: list[list[str | int]] = [
        ["operator", "opsets", "types", "status", "passed", "ULPs", "limitations"]
    ]
    rows += (
        [
            row.operator,
            row.opsets,
            row.types,
            row.status,
            f"{row.pass_count} of {row.case_count}",
            "" if row.max_ulps is None else f"{row.max_ulps:,g}",
            "; ".join(text for text in row.limitations if text != "refused"),
        ]
        for row in make_rows(support.entries)
    )
    sources = ", ".join(f"{suite} ({source})" for suite, source in support.corpus.items())
    paragraphs = [
        f"Measured by onnx-matrix on {support.started[:10]}, on {support.device}, with "
        f"{format_count(support.case_count, 'case')} of {sources}.",
        format_operator_counts(support),
        *iterate_notes(support),
    ]
    title = messages.format_backend_label(support.backend, support.version)
    indirect = ", ".join(support.indirect_operators)
    return "\n\n".join(
        [
            f"# Operator support of {markdown.escape_text(title)}",
            *map(markdown.escape_text, paragraphs),
            _LEGEND,
            markdown.format_table(rows),
            *[markdown.escape_text(f"Tested only inside larger graphs: {indirect}.")]
            * bool(indirect),
        ]
    )


def format_support_text(support: Support, max_gap_count: int | None = MAX_LISTED_GAPS) -> str:
    """Return a summary, the gaps, what each blocked model needs, and the invalid cases.

    `max_gap_count` limits the gaps and the invalid cases.
    """
    counts = format_count(support.case_count, "case")
    counts += f" and {format_count(support.model_count, 'model')}" * bool(support.model_count)
    title = messages.format_backend_label(support.backend, support.version)
    lines = [f"{title}, {counts}", format_operator_counts(support)]
    lines += [*iterate_notes(support), ""]
    if gaps := support.gaps[:max_gap_count]:
        header = ["implement next", "kind", "models", "cases", "message"]
        rows = [header, *map(make_gap_row, gaps)]
        rows = rows if support.model_count else [[*row[:2], *row[3:]] for row in rows]
        lines += [console.format_table(rows), ""]
        lines.append("N of M: it alone would unlock N, of the M that need it.")
        if any(map(_is_uncertain, gaps)):
            lines.append("?: a guess, which no message confirms.")
        if hidden_count := len(support.gaps) - len(gaps):
            lines.append(f"--all lists {hidden_count:,} more.")
    else:
        lines.append("No operator, type or attribute of these cases is known to be missing.")
    lines += [""] * bool(support.blocked_models)
    marked_names = {gap.name: f"{gap.name}?" for gap in support.gaps if _is_uncertain(gap)}
    for item in support.blocked_models:
        names = [marked_names.get(name, name) for name in item.gaps]
        lines.append(f"{item.model} needs {format_truncated_list(names, _MAX_LISTED_NAMES)}")
    invalid = [*support.invalid_models, *support.invalid_cases]
    lines += [""] * bool(invalid)
    lines += (f"{item.case} is invalid: {item.message}" for item in invalid[:max_gap_count])
    if hidden_count := len(invalid) - len(invalid[:max_gap_count]):
        lines.append(f"--all lists {hidden_count:,} more.")
    return escape_control_characters("\n".join(lines))


def make_gap_row(gap: Gap) -> list[str]:
    """Return the cells for `gap`."""
    return [
        gap.operator or "(graphs)" if gap.kind is GapKind.OTHER else gap.name,
        f"{gap.kind}{'?' * _is_uncertain(gap)}{' (error)' * (gap.outcome is Outcome.ERROR)}",
        f"{len(gap.unlocked_models):,} of {gap.blocked_model_count:,}",
        f"{len(gap.unlocked_cases):,} of {gap.blocked_case_count:,}",
        _shorten_message(gap.message),
    ]


def _shorten_message(message: str) -> str:
    """Return `message` without its middle if it is long. Runtimes often give the cause last."""
    if len(message) <= _MAX_MESSAGE_LENGTH:
        return message
    head, tail = (
        message[:_MESSAGE_HEAD_LENGTH],
        message[_MESSAGE_HEAD_LENGTH - _MAX_MESSAGE_LENGTH :],
    )
    return f"{head.rsplit(' ', 1)[0]} ... {tail.split(' ', 1)[-1].removeprefix('... ')}"


def _is_uncertain(gap: Gap) -> bool:
    return gap.evidence in (Evidence.INFERRED, Evidence.UNTESTED)


def format_operator_counts(support: Support) -> str:
    """Return how many operators have each status. One with several is faulty, or else partial."""
    statuses = defaultdict(set)
    for entry in support.entries:
        statuses[entry.operator].add(entry.status)
    counts = dict.fromkeys(Status, 0)
    for items in statuses.values():
        status = next(x for x in (Status.FAULTY, *Status) if x in items)
        is_mixed = status is Status.SUPPORTED and items & {Status.PARTIAL, Status.UNSUPPORTED}
        counts[Status.PARTIAL if is_mixed else status] += 1
    summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    return f"Operators: {summary}." if summary else "No case tests a single operator."


def iterate_notes(support: Support) -> Iterator[str]:
    """Yield a sentence on each kind of result that the table leaves out."""
    if support.incomplete:
        yield f"The record is incomplete: {support.incomplete}."
    if support.version_gaps:
        descriptions = (
            f"{gap.name} ({format_count(gap.blocked_case_count + gap.blocked_model_count, 'case')})"
            for gap in support.version_gaps
        )
        yield f"Nothing ran with {', '.join(descriptions)}."
    if support.skipped_count:
        yield f"Skipped by the backend's settings: {format_count(support.skipped_count, 'case')}."
    for noun, items in (("model", support.invalid_models), ("case", support.invalid_cases)):
        if items:
            yield f"Left out, as invalid or impossible to load: {format_count(len(items), noun)}."
    if support.stale_count:
        yield f"Left out, as another build ran them: {format_count(support.stale_count, 'case')}."
