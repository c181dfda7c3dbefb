"""The option --json: one document on stdout, and a command's other output on stderr."""

import functools
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from onnx_matrix.system.errors import ExitStatus

if TYPE_CHECKING:
    from onnx_matrix.records.record import Record

FORMAT = 1


class CommandOutput(NamedTuple):
    """A command's exit status, and a function that returns the fields of its JSON document."""

    status: ExitStatus
    serialize: Callable[[], dict[str, Any]]


def add_json_output(
    command: Callable[[Namespace], CommandOutput],
) -> Callable[[Namespace], ExitStatus]:
    """Return the `main` function of `command`, which prints its document if `options.json` is set.

    If `command` raises an exception, no document is printed.
    """

    @functools.wraps(command)
    def main(options: Namespace) -> ExitStatus:
        if not options.json:
            return command(options).status
        with redirect_stdout(sys.stderr):
            output = command(options)
        from onnx_matrix.reports.comparison import format_json  # Deferred, to keep start-up fast.

        # As in a record, a float that is not finite becomes null.
        fields = msgspec.json.decode(msgspec.json.encode(output.serialize()))
        print(format_json({"format": FORMAT, **fields}))
        return output.status

    return main


def serialize_record(record: Record) -> dict[str, Any]:
    """Return the summary of `record` that `compare` prints, with its counts and its results."""
    from onnx_matrix.records.result import Outcome
    from onnx_matrix.reports.comparison import serialize_record_summary

    return {
        **serialize_record_summary(record),
        "counts": {outcome: record.counts[outcome] for outcome in Outcome},
        "unexpected": [result.case for result in record.surprises],
        "results": record.results,
    }
