"""The terminal summary of a run: the unexpected results, then a table of outcomes."""

from collections.abc import Sequence

from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reports import messages
from onnx_matrix.reports.input_coverage import format_coverage
from onnx_matrix.system.text import escape_control_characters

_MAX_DETAILED_RESULTS, _MAX_LISTED_RESULTS, _MAX_DETAIL_LINES = 10, 50, 14
_REQUIRED_COLUMNS = {Outcome.PASS, Outcome.MISMATCH, Outcome.UNSUPPORTED, Outcome.ERROR}
_SEVERITY_ORDER = [Outcome.CRASH, Outcome.TIMEOUT, Outcome.MISMATCH, Outcome.FLAKY, Outcome.ERROR]


def format_table(rows: Sequence[Sequence[str | int]]) -> str:
    """Return `rows` as aligned text. The first row is the header; integer columns align right."""
    numeric_columns = [
        any(isinstance(cell, int) for cell in column) for column in zip(*rows, strict=True)
    ]
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else escape_control_characters(cell) for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if is_numeric else cell.ljust(width)
            for cell, width, is_numeric in zip(row, widths, numeric_columns, strict=True)
        ).rstrip()
        for row in cells
    )


def make_outcome_rows(records: Sequence[Record]) -> list[list[str | int]]:
    """Return a header row, and a row of outcome counts for each of `records`."""
    outcomes = [
        outcome
        for outcome in Outcome
        if outcome in _REQUIRED_COLUMNS or any(record.counts[outcome] for record in records)
    ]
    rows: list[list[str | int]] = [["backend", "version", "cases", *outcomes, "unexpected"]]
    for record in records:
        name = record.header.backend + (" (incomplete)" if record.incomplete else "")
        totals = [
            len(record.results),
            *(record.counts[outcome] for outcome in outcomes),
            len(record.surprises),
        ]
        rows.append([name, record.header.environment.version, *totals])
    return rows


def _format_unexpected_results(record: Record) -> list[str]:
    """Return the lines that list the unexpected results of `record`, the most severe first."""
    backend, results = record.header.backend, sorted(record.surprises, key=_get_severity_rank)
    lines = []
    for index, result in enumerate(results[:_MAX_LISTED_RESULTS]):
        lines.append(
            escape_control_characters(
                f"{backend}  {result.case}  {messages.format_outcome(result)}"
            )
        )
        if index < _MAX_DETAILED_RESULTS:
            details = messages.format_result_details(record, result)
            if len(details) > _MAX_DETAIL_LINES:
                details[_MAX_DETAIL_LINES // 2 : -_MAX_DETAIL_LINES // 2] = ["[...]"]
            lines += [*(f"  {line}" for line in details), ""]
    if len(results) > _MAX_LISTED_RESULTS:
        lines.append(
            f"{backend}  and {len(results) - _MAX_LISTED_RESULTS:,} more; junit.xml has them all"
        )
    return [*lines, ""] if len(results) > _MAX_DETAILED_RESULTS else lines


def _format_expected_models(record: Record) -> list[str]:
    """Return a line for each user's model in `record` that is unverified, or has generated inputs.

    Neither fails the run, but the user must know what was verified.
    """
    backend, lines = record.header.backend, []
    for result in record.results:
        if not result.needs_proof or result.surprise:
            continue
        prefix = f"{backend}  {result.case}  {result.outcome}"
        if result.outcome is Outcome.UNVERIFIED:
            lines.append(f"{prefix}: {result.message.partition('\n')[0]}")
        elif result.outcome is Outcome.PASS and result.notes and result.notes.generated:
            lines.append(f"{prefix} on {format_coverage(result)}")
    lines = list(map(escape_control_characters, lines))
    if len(lines) > _MAX_LISTED_RESULTS:
        lines[_MAX_LISTED_RESULTS:] = [
            f"{backend}  and {len(lines) - _MAX_LISTED_RESULTS:,} more; junit.xml has them all"
        ]
    return [*lines, ""] if lines else []


def _get_severity_rank(result: Result) -> int:
    """Return the index of the outcome of `result` in `_SEVERITY_ORDER`. Others rank last."""
    return [*_SEVERITY_ORDER, result.outcome].index(result.outcome)


def format_run_summary(records: Sequence[Record]) -> str:
    """Return the user's models and the unexpected results of `records`, and a table of outcomes."""
    lines = [
        line
        for record in records
        for line in (*_format_expected_models(record), *_format_unexpected_results(record))
    ]
    notes = [
        escape_control_characters(note)
        for record in records
        for note in messages.format_record_notes(record)
    ]
    return "\n".join(["", *lines, format_table(make_outcome_rows(records)), *notes])
