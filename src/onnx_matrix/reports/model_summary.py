"""The user's models in a qualification: one line for each, and a table of their times."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx_matrix.records.changes import Change
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import REFERENCE_NAME, UNBOUNDED, Outcome, Result
from onnx_matrix.reports import console, markdown
from onnx_matrix.reports.decoders import summarize_divergence
from onnx_matrix.reports.input_coverage import format_coverage
from onnx_matrix.reports.timings import format_duration
from onnx_matrix.system.text import escape_control_characters, format_byte_size

_MAX_MARKDOWN_MODELS = 60  # A pull request's comment holds 65,536 characters.


class ModelSummary(NamedTuple):
    """A line for each model, and the rows of the table of times, which begin with a header."""

    lines: list[str]
    timing_rows: list[list[str | int]]

    def format_as_text(self) -> str:
        """Return the summary for a terminal."""
        table = ["", console.format_table(self.timing_rows)] if self.timing_rows else []
        return "\n".join([*map(escape_control_characters, self.lines), *table])

    def format_as_markdown(self) -> str:
        """Return the summary as Markdown, with at most _MAX_MARKDOWN_MODELS models."""
        lines = [f"- {markdown.escape_text(line)}" for line in self.lines[:_MAX_MARKDOWN_MODELS]]
        if omitted_count := len(self.lines) - len(lines):
            lines.append(f"- and {omitted_count:,} more, in models.md")
        rows = self.timing_rows[: 1 + _MAX_MARKDOWN_MODELS]
        parts = ["\n".join(lines), markdown.format_table(rows) if rows else ""]
        return "".join(f"\n{part}\n" for part in parts if part)


def summarize_models(records: Sequence[Record], is_pair: bool) -> ModelSummary:
    """Return the summary of `records`, which with `is_pair` are a baseline's and a candidate's."""
    has_baseline = is_pair and len(records) == 2
    baseline_results = (
        {result.case: result for result in records[0].results} if has_baseline else {}
    )
    subjects = records[has_baseline:]
    changes = [
        (
            f"{record.header.backend}  " * (len(subjects) > 1) + result.case,
            Change(result.case, baseline_results.get(result.case), result),
        )
        for record in subjects
        for result in sorted(record.results, key=lambda result: result.case)
        if result.needs_proof
    ]
    return ModelSummary(
        [f"{label}: {_describe_change(change)}" for label, change in changes],
        _make_timing_rows(changes, records[0].header.backend if has_baseline else ""),
    )


def _describe_change(change: Change) -> str:
    """Return the outcome of one model, its errors, its drift and its coverage."""
    before, after = change.before, change.latest
    is_same = before and before.raw_outcome is after.raw_outcome
    parts = [after.raw_outcome if is_same else change.transition]
    if error := _format_error(after):
        is_comparable = before and before.against == after.against
        errors = dict.fromkeys([_format_error(before) if before and is_comparable else "", error])
        against = after.against or "its stored outputs"
        against = "" if against == REFERENCE_NAME else f" from {against}"
        parts.append(f"error {' -> '.join(filter(None, errors))}{against}")
    if after.measures and after.measures.divergence:
        parts.append(summarize_divergence(after.measures.divergence))
    drift = after.measures.drift if after.measures and before else None
    if drift is not None and after.outcome is Outcome.PASS:
        moved = f"moved, within tolerance, by {drift:.2g}"
        parts.append(moved if drift else "identical to the baseline")
    if after.measures and after.measures.delegated:
        parts.append(f"with the baseline's {', '.join(after.measures.delegated)}")
    return "; ".join(filter(None, [", ".join(parts), format_coverage(after)]))


def _format_error(result: Result) -> str:
    """Return the relative L2 error of `result`, or "" if it has none."""
    error = result.measures.l2_error if result.measures else None
    return "" if error is None or error >= UNBOUNDED else f"{error:.2g}"


def _make_timing_rows(
    changes: list[tuple[str, Change]], baseline_name: str
) -> list[list[str | int]]:
    """Return a header and a row for each timed model in `changes`, without empty columns."""
    rows: list[dict[str, str | int]] = []
    for label, change in changes:
        if timing := change.latest.timing:
            baseline = change.before.timing if change.before else None
            rows.append(
                {
                    "model": label,
                    "threads": timing.threads,
                    "baseline": format_duration(baseline.median) if baseline else "",
                    "a call": format_duration(timing.median),
                    "first token": format_duration(timing.first_token),
                    "tokens per second": f"{rate:,.1f}"
                    if (rate := timing.tokens_per_second)
                    else "",
                    "time ratio": str(timing.slowdown or ""),
                    "memory": format_byte_size(timing.peak_memory),
                    "memory ratio": str(timing.memory_growth or ""),
                    "leaks on each call": format_byte_size(timing.leak) if timing.leak else "",
                    "ratios to": "" if timing.beside == baseline_name else timing.beside,
                }
            )
    headings = [key for key in (rows[0] if rows else ()) if any(row[key] for row in rows)]
    return [[*headings], *([row[key] for key in headings] for row in rows)] if rows else []
