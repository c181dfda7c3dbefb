"""The summary of a backend's coverage, and its file."""

from pathlib import Path

from onnx_matrix.records.coverage import COVERAGE_FILE, Coverage, encode_coverage
from onnx_matrix.reports.console import format_table
from onnx_matrix.reports.generated_files import GeneratedFiles
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_control_characters, format_count, format_truncated_list

_MAX_LISTED_NAMES = 3


def write_coverage(directory: Path, backend_name: str, coverage: Coverage) -> str:
    """Write `coverage` into `directory`, and return a sentence that says where it is.

    If it cannot be written, the sentence says why, since that must not change an exit status.
    """
    try:
        GeneratedFiles(directory).write({COVERAGE_FILE: encode_coverage(backend_name, coverage)})
    except (UsageError, OSError) as error:
        return f"The names were not written: {error}"
    return f"Every name is in {format_path(directory / COVERAGE_FILE)}"


def format_coverage_line(coverage: Coverage) -> str:
    """Return how many features of each kind were reached, and by how many models."""
    counts = ", ".join(
        f"{len(reached):,} of {len(reached) + len(unreached):,} {kind}"
        for kind, reached, unreached in coverage.iterate_kinds()
    )
    return f"{_format_model_counts(coverage)} reached {counts}"


def format_coverage_table(backend_name: str, coverage: Coverage) -> str:
    """Return a title, and a row for each kind with its counts and some unreached names."""
    rows: list[list[str | int]] = [["", "reached", "of", "", "never reached"]]
    for kind, reached, unreached in coverage.iterate_kinds():
        total = len(reached) + len(unreached)
        examples = format_truncated_list(unreached, _MAX_LISTED_NAMES)
        rows.append([kind, len(reached), total, f"{len(reached) / max(1, total):.0%}", examples])
    title = f"Coverage of {backend_name}, from {_format_model_counts(coverage)}"
    return f"{escape_control_characters(title)}\n{format_table(rows)}"


def _format_model_counts(coverage: Coverage) -> str:
    """Return the number of traced models, and that of any whose tracing failed."""
    failures = f" ({coverage.untraced_count:,} more failed)" if coverage.untraced_count else ""
    return format_count(coverage.traced_count, "traced model") + failures
