"""The model report: the stage that each of the user's models reached on each backend."""

from collections import defaultdict
from typing import NamedTuple

from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.result import NON_FAILING_OUTCOMES, Outcome, Result, Stage
from onnx_matrix.reports import markdown, messages, timings
from onnx_matrix.reports.changed_models import format_transform_metrics
from onnx_matrix.reports.formats import Renderers
from onnx_matrix.reports.input_coverage import format_coverage
from onnx_matrix.reports.matrix import Matrix
from onnx_matrix.system.text import format_byte_size

STEPS = ("checked", "converted", "ran", "matched")
HEADINGS = ("model", "size", "IR", "opset", "backend", *STEPS, "prepare", "run", "remarks")
_YES, _NO, _NOT_TRIED = "✓", "✕", "-"


class Table(NamedTuple):
    """One table of the model report. The HTML page's data has these field names."""

    title: str
    headings: tuple[str, ...]
    rows: list[list[str | int]]


def make_model_tables(matrix: Matrix, is_for_page: bool = False) -> list[Table]:
    """Return the non-empty tables: totals, failures, limitations, timings, and model families.

    With `is_for_page`, each row names its model, since it is a card on a phone, and the remarks
    leave out the errors and inputs, which have tables of their own.
    """
    families: dict[str, list[list[str | int]]] = defaultdict(list)
    failures: list[list[str | int]] = []
    limitations: list[list[str | int]] = []
    marks_by_backend: dict[str, list[list[str]]] = defaultdict(list)
    for case, row in matrix.rows.items():
        pairs = [
            (backend_name, cell)
            for backend_name, cell in zip(matrix.backends, row, strict=True)
            if cell and cell.notes
        ]
        for index, (backend, result) in enumerate(pairs):
            notes, metadata, metrics = result.notes, result.facts, result.measures
            size = format_byte_size(notes.size) if notes and notes.size else ""
            model_cells = [case, size, str(metadata.ir_version or ""), str(metadata.opset or "")]
            durations = [metrics.prepare_seconds, metrics.run_seconds] if metrics else [0, 0]
            marks_by_backend[backend].append(marks := _get_step_marks(result))
            families[notes.family if notes else ""].append(
                [
                    *([""] * len(model_cells) if index and not is_for_page else model_cells),
                    backend,
                    *marks,
                    *(timings.format_duration(seconds) for seconds in durations),
                    _format_remarks(result, is_brief=is_for_page),
                ]
            )
            if result.outcome not in NON_FAILING_OUTCOMES:
                cells: list[str | int] = [case, backend, result.outcome]
                is_known = result.reason and not result.surprise
                explanation = result.reason if is_known else summarize_message(result.message)
                (limitations if is_known else failures).append([*cells, explanation])
    totals: list[list[str | int]] = [
        [backend, len(marks), *(column.count(_YES) for column in zip(*marks, strict=True))]
        for backend, marks in marks_by_backend.items()
    ]
    all_tables = [
        Table("Totals", ("backend", "models", *STEPS), totals),
        Table("Failures", ("model", "backend", "outcome", "message"), failures),
        Table("Known limitations", ("model", "backend", "outcome", "reason"), limitations),
        Table("Time and memory", timings.HEADINGS, timings.make_timing_rows(matrix.records)),
        *(Table(name or "Models", HEADINGS, rows) for name, rows in sorted(families.items())),
    ]
    return [table for table in all_tables if table.rows]


def render_model_report(matrix: Matrix) -> str:
    """Return models.md, or "" if `matrix` has no results of the user's models and no timings."""
    if not (model_tables := make_model_tables(matrix)):
        return ""
    environments: list[list[str | int]] = [
        [
            record.header.backend,
            (environment := record.header.environment).version,
            environment.packages.get("onnx", ""),
            environment.python,
            environment.device_name,
        ]
        for record in matrix.records
    ]
    headings = ("backend", "version", "onnx", "Python", "device")
    parts = ["## Models"]
    for table in [Table("Environment", headings, environments), *model_tables]:
        parts += [
            f"### {markdown.escape_text(table.title)}",
            markdown.format_table([table.headings, *table.rows]),
        ]
    return "\n\n".join(parts) + "\n"


def _get_step_marks(result: Result) -> list[str]:
    """Return a mark for each of `STEPS`: whether `result` passed, failed or never reached it."""
    if result.outcome is Outcome.SKIPPED:
        return [_NOT_TRIED] * len(STEPS)
    is_loaded = result.stage is not Stage.LOAD
    checker_mark = _YES if is_loaded and result.notes and not result.notes.checker else _NO
    last_index = list(Stage).index(result.stage)
    last_mark = {Outcome.PASS: _YES, Outcome.UNVERIFIED: "?"}.get(result.outcome, _NO)
    if result.outcome is Outcome.UNVERIFIED and result.stage is Stage.PREPARE:
        last_mark = _YES
    return [
        checker_mark,
        *(
            _YES if index < last_index else last_mark if index == last_index else _NOT_TRIED
            for index in (1, 2, 3)
        ),
    ]


def _format_remarks(result: Result, is_brief: bool) -> str:
    """Return the remarks cell of `result`: its messages, and unless `is_brief` its inputs."""
    remarks = [f"{result.outcome}: {summarize_message(result.message)}"] if result.message else []
    if result.notes and result.notes.checker:
        remarks.append(f"checker: {result.notes.checker}")
    if not is_brief and (error_text := messages.format_model_errors(result)):
        remarks.append(error_text)
    remarks += format_transform_metrics(result)
    if not is_brief and result.notes and result.notes.generated:
        remarks.append(format_coverage(result) or "generated inputs")
    return "; ".join(remarks)


FILES: Renderers = {"models.md": render_model_report}
