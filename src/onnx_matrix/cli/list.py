"""`onnx-matrix list`: show backends or cases.

Each listing imports its own dependencies, to keep the other's start-up fast.
"""

from argparse import Namespace
from typing import Any

from onnx_matrix.cli.json_output import CommandOutput, add_json_output
from onnx_matrix.system.errors import ExitStatus
from onnx_matrix.system.text import (
    escape_control_characters,
    format_byte_size,
    format_count,
    print_notice,
)


@add_json_output
def main(options: Namespace) -> CommandOutput:
    """List the backends or the selected cases, according to `options.kind`."""
    entries = _list_backends(options) if options.kind == "backends" else _list_cases(options)
    return CommandOutput(ExitStatus.OK, lambda: {options.kind: entries})


def _list_backends(options: Namespace) -> list[dict[str, Any]]:
    """Return a JSON object for each of the project's backends. Without --json, print a table."""
    from onnx_matrix.backends.catalog import list_backends
    from onnx_matrix.config.project import find_project
    from onnx_matrix.reports.console import format_table

    headings = ["backend", "version", "device", "description"]
    rows = [
        [backend.name, backend.pinned_version, backend.device, backend.description]
        for backend in list_backends(find_project())
    ]
    if not options.json:
        print(format_table([headings, *rows]))
    return [dict(zip(headings, row, strict=True)) for row in rows]


def _list_cases(options: Namespace) -> list[dict[str, Any]]:
    """Return a JSON object for each selected case, and print the totals to stderr.

    Without --json, print each case's id with its error or download size.
    """
    from onnx_matrix.cases.loading import get_download_size
    from onnx_matrix.cases.selection import make_selection
    from onnx_matrix.cases.suite import select_cases
    from onnx_matrix.runner.input_function import resolve_input_function

    entries: list[dict[str, Any]] = [
        {
            "case": case.id,
            "suite": case.suite,
            "ops": sorted(case.metadata.ops),
            "invalid": case.error_message,
            "download_bytes": get_download_size(case),
        }
        for case in select_cases(resolve_input_function(make_selection(options))).cases
    ]
    if not options.json:
        print(escape_control_characters("\n".join(map(_format_case, entries))), flush=True)
    total_size = sum(entry["download_bytes"] or 0 for entry in entries)
    print_notice(
        format_count(len(entries), "case")
        + (f", {format_byte_size(total_size)} to download" if total_size else "")
    )
    return entries


def _format_case(entry: dict[str, Any]) -> str:
    """Return the line for `entry`, a JSON object of `_list_cases`."""
    case_id, size = str(entry["case"]), entry["download_bytes"]
    if entry["invalid"]:
        return f"{case_id}  (invalid: {entry['invalid']})"
    if size is None:
        return f"{case_id}  (the Hub does not give its size)"
    return f"{case_id}  ({format_byte_size(size)} to download)" if size else case_id
