"""The page's data for the support table of one backend."""

from collections.abc import Callable, Mapping
from typing import Any

from onnx_matrix.capabilities.analysis import analyze_support
from onnx_matrix.capabilities.rows import make_rows
from onnx_matrix.records.record import Record
from onnx_matrix.reports.support import format_operator_counts, iterate_notes, make_gap_row


def serialize_support(
    record: Record, case_indices: Mapping[str, int], intern_text: Callable[[str], int]
) -> dict[str, Any]:
    """Return what `support` shows of `record`. The texts of its rows are indices."""
    support = analyze_support(record)
    return {
        "summary": " ".join([format_operator_counts(support), *iterate_notes(support)]),
        "has_models": bool(support.blocked_models),
        "invalid": [*support.invalid_models, *support.invalid_cases],
        "rows": [
            [
                *map(intern_text, (row.operator, row.opsets, row.types, row.status)),
                row.pass_count,
                row.case_count,
                row.max_ulps,
                intern_text("; ".join(row.limitations)),
            ]
            for row in make_rows(support.entries)
        ],
        "gaps": [
            [gap.operator, case_indices[gap.example], *map(intern_text, make_gap_row(gap))]
            for gap in support.gaps
        ],
    }
