"""nodes.csv, models.csv and metadata.csv, laid out as onnx's `enable_report()` writes them."""

from onnx_matrix.records.result import Outcome
from onnx_matrix.reports.formats import Renderers
from onnx_matrix.reports.matrix import Matrix, get_first_result
from onnx_matrix.reports.spreadsheet import format_csv


def _render_nodes(matrix: Matrix) -> str:
    """Return nodes.csv. As in onnx, an operator has passed if any case that uses it has."""
    passed_ops, run_ops = (
        _collect_ops(matrix, {Outcome.PASS}),
        _collect_ops(matrix, set(Outcome) - {Outcome.SKIPPED}),
    )
    ops = sorted(op for op in set().union(*run_ops) if "." not in op)
    rows = [
        [
            op,
            *(
                "Passed!"
                if op in backend_passed
                else "Failed!"
                if op in backend_run
                else "Skipped!"
                for backend_passed, backend_run in zip(passed_ops, run_ops, strict=True)
            ),
        ]
        for op in ops
    ]
    totals = [
        f"{len(backend_ops.intersection(ops))}/{len(ops)} node tests passed"
        for backend_ops in passed_ops
    ]
    return format_csv([["Op", *matrix.backends], *rows, ["Summary", *totals]])


def _render_models(matrix: Matrix) -> str:
    """Return models.csv: each model's status, and how many of its operators pass in any case."""
    passed_ops, rows = _collect_ops(matrix, {Outcome.PASS}), []
    for row in matrix.rows.values():
        if not get_first_result(row).facts.subject:
            cells = [get_first_result(row).name]
            for result, backend_passed in zip(row, passed_ops, strict=True):
                if not result or result.outcome is Outcome.SKIPPED:
                    cells.append("Skipped!")
                    continue
                status, ops = (
                    "Passed!" if result.outcome is Outcome.PASS else "Failed!",
                    result.facts.ops,
                )
                cells.append(
                    f"{len(backend_passed.intersection(ops))}/{len(ops)} nodes covered: {status}"
                )
            rows.append(cells)
    totals = [
        f"{sum(row[column].endswith('Passed!') for row in rows)}/"
        f"{sum(row[column] != 'Skipped!' for row in rows)} model tests passed"
        for column in range(1, len(passed_ops) + 1)
    ]
    return format_csv([["Model", *matrix.backends], *rows, ["Summary", *totals]])


def _render_metadata(matrix: Matrix) -> str:
    """Return metadata.csv, which has the start time of the latest run."""
    latest = max(record.header.started for record in matrix.records)
    return format_csv([["Latest Update", latest.replace("T", " ")]])


def _collect_ops(matrix: Matrix, outcomes: set[Outcome]) -> list[set[str]]:
    """Return, for each backend, the operators of the cases whose outcome is in `outcomes`."""
    return [
        {op for result in record.results if result.outcome in outcomes for op in result.facts.ops}
        for record in matrix.records
    ]


FILES: Renderers = {
    "nodes.csv": _render_nodes,
    "models.csv": _render_models,
    "metadata.csv": _render_metadata,
}
