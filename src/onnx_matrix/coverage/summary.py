"""Measuring the coverage of a run, writing it beside the record, and summarising it."""

from collections.abc import Sequence

from onnx_matrix.cases.case import Case
from onnx_matrix.coverage.measurement import measure_coverage
from onnx_matrix.records.record import Record
from onnx_matrix.reports.coverage import format_coverage_line, format_coverage_table, write_coverage
from onnx_matrix.runner.plan import Plan
from onnx_matrix.system.errors import MatrixError
from onnx_matrix.system.text import escape_control_characters


def report_coverage(
    plan: Plan, cases: Sequence[Case], record: Record, is_brief: bool = False
) -> str:
    """Write the coverage of `cases` beside `record`, and return its table, or why there is none.

    With `is_brief`, trace as `measure_coverage` then does, and return one line, or "" if no case
    was eligible.
    """
    name = plan.subject.name
    try:
        coverage = measure_coverage(plan, cases, record, is_brief)
    except (MatrixError, OSError) as error:
        return escape_control_characters(f"{name}: coverage was not measured: {error}")
    if is_brief and not coverage.traced_count + coverage.untraced_count:
        return ""
    location = escape_control_characters(write_coverage(plan.record_directory, name, coverage))
    if is_brief:
        return f"{name}: {format_coverage_line(coverage)}. {location}"
    return f"{format_coverage_table(name, coverage)}\n{location}"
