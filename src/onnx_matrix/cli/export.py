"""`onnx-matrix export`: write cases as files."""

from argparse import Namespace

from onnx_matrix.cases.selection import make_selection
from onnx_matrix.exports import export_cases
from onnx_matrix.system.errors import ExitStatus
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_control_characters, format_count


def main(options: Namespace) -> ExitStatus:
    """Export the selected cases and print the omitted ones. Return USAGE if none was written."""
    written_count = omitted_count = 0
    for case, reason in export_cases(
        make_selection(options), options.format, options.output_directory
    ):
        written_count, omitted_count = written_count + (not reason), omitted_count + bool(reason)
        if reason:
            print(escape_control_characters(f"left out {case.id}: {reason}"))
    print(
        f"{format_path(options.output_directory)}: {format_count(written_count, 'case')} written, "
        f"{omitted_count:,} left out"
    )
    return ExitStatus.OK if written_count else ExitStatus.USAGE
