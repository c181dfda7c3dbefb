"""summary.md: a report that is short enough for a comment on a pull request."""

from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.record import Header
from onnx_matrix.reports import console, markdown, messages
from onnx_matrix.reports.formats import Renderers, models
from onnx_matrix.reports.matrix import Matrix

_MAX_UNEXPECTED, _MAX_CAUSES, _MAX_SUSPECTS = 30, 10, 10
_MAX_MODEL_REPORT_LENGTH = 40_000  # A comment on a pull request holds 65,536.


def _render_summary(matrix: Matrix) -> str:
    """Return summary.md: outcome counts, unexpected results, causes, suspect cases and models."""
    records = matrix.records
    links = [f"[{name}]({link})" for name, link in markdown.get_github_links().items()]
    parts = [
        "## ONNX backend matrix",
        " · ".join(
            [markdown.escape_text(f"{len(matrix.rows):,} cases from {matrix.sources}"), *links]
        ),
        *(
            f"**{markdown.escape_text(record.header.backend)} is incomplete: "
            f"{markdown.escape_text(record.incomplete)}**"
            for record in records
            if record.incomplete
        ),
        markdown.format_table(console.make_outcome_rows(records)),
        *(
            markdown.escape_text(note)
            for note in map(messages.format_carried_results, records)
            if note
        ),
        *(
            markdown.escape_text(note)
            for record in records
            for note in messages.format_record_notes(record)
        ),
    ]

    def add_section(
        title: str, headings: list[str], rows: list[list[str | int]], max_rows: int
    ) -> None:
        """Append a heading and a table of the first `max_rows` of `rows`, unless there are none."""
        if rows:
            count_note = f" ({max_rows} of {len(rows):,})" if len(rows) > max_rows else ""
            parts.extend(
                [f"### {title}{count_note}", markdown.format_table([headings, *rows[:max_rows]])]
            )

    unexpected_rows: list[list[str | int]] = [
        [
            record.header.backend,
            result.case,
            messages.format_outcome(result),
            summarize_message(result.message),
        ]
        for record in records
        for result in record.surprises
    ]
    add_section(
        "Unexpected", ["backend", "case", "outcome", "message"], unexpected_rows, _MAX_UNEXPECTED
    )
    add_section(
        "Commonest causes",
        ["cases", "backend", "outcome", "cause"],
        [
            [len(cause.cases), cause.backend, cause.outcome, cause.text[:300]]
            for cause in matrix.causes
        ],
        _MAX_CAUSES,
    )
    add_section(
        "Suspect cases",
        ["case", "backends that agree with each other, and not with the expected value"],
        [[case, ", ".join(backends)] for case, backends in matrix.suspects.items()],
        _MAX_SUSPECTS,
    )
    run_rows: list[list[str | int]] = [
        [record.header.backend, record.header.started[:10], _describe_machine(record.header)]
        for record in records
    ]
    add_section("When and where", ["backend", "date (UTC)", "machine"], run_rows, len(run_rows))
    if report := models.render_model_report(matrix):
        is_short = len(report) < _MAX_MODEL_REPORT_LENGTH
        parts.append(report.strip() if is_short else "models.md has the report on each model.")
    return "\n\n".join(parts) + "\n"


def _describe_machine(header: Header) -> str:
    """Return the device, the operating system and the architecture in `header`."""
    environment = header.environment
    return ", ".join(
        filter(
            None, [environment.device_name, f"{environment.system} {environment.machine}".strip()]
        )
    )


FILES: Renderers = {"summary.md": _render_summary}
