"""Operator coverage, as a Markdown table and as CSV."""

from onnx_matrix.records.result import Outcome
from onnx_matrix.reports import markdown
from onnx_matrix.reports.formats import Renderers
from onnx_matrix.reports.matrix import Matrix
from onnx_matrix.reports.spreadsheet import format_csv


def _render_markdown(matrix: Matrix) -> str:
    """Return coverage.md: a row for each operator version, with each backend's pass count."""
    rows: list[list[str | int]] = [
        ["operator", "version", *matrix.backends, "attributes exercised"]
    ]
    for (op, version), (attributes, outcomes) in matrix.coverage.items():
        cells = [f"{count[Outcome.PASS]}/{count.total()}" if count else "" for count in outcomes]
        rows.append([op, version, *cells, ", ".join(sorted(attributes))])
    intro = "Cases passed of cases run, among those that test the operator directly."
    parts = [
        "## Operator coverage",
        markdown.escape_text(format_coverage_summary(matrix)),
        intro,
        markdown.format_table(rows),
    ]
    return "\n\n".join(parts) + "\n"


def format_coverage_summary(matrix: Matrix) -> str:
    """Return how many operator versions the cases of `matrix` test, and which they do not."""
    # Imported here to keep onnx off the start-up path.
    from onnx_matrix.protocol.operators import list_qualified_operator_versions

    usable = list_qualified_operator_versions()
    missing = [f"{op}-{version}" for op, version in usable if (op, version) not in matrix.coverage]
    tested_count, total_count = len(usable) - len(missing), len(usable)
    summary = (
        f"These cases test {tested_count} of the {total_count} operator versions that a model "
        f"of opset 7 or later can use ({tested_count / total_count:.1%})."
    )
    return f"{summary} Missing: {', '.join(missing)}." if missing else summary


def _render_csv(matrix: Matrix) -> str:
    """Return coverage.csv: a row for each operator version and backend."""
    rows = [
        [op, version, backend, count[Outcome.PASS], count.total(), " ".join(sorted(attributes))]
        for (op, version), (attributes, outcomes) in matrix.coverage.items()
        for backend, count in zip(matrix.backends, outcomes, strict=True)
        if count
    ]
    return format_csv([["operator", "version", "backend", "passed", "run", "attributes"], *rows])


FILES: Renderers = {"coverage.md": _render_markdown, "coverage.csv": _render_csv}
