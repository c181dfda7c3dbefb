"""CSV output that escapes text from users, models and backends."""

import csv
import io
from collections.abc import Iterable, Sequence

from onnx_matrix.system.text import escape_control_characters


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV in which no cell is a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_formula(cell) for cell in row] for row in rows)
    return buffer.getvalue()


def _escape_formula(cell: object) -> object:
    """Return `cell`, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
