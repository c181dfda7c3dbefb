"""The command-line entry point. Each command is a lazily imported module with `main(options)`."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from onnx_matrix.cli.parser import make_parser
from onnx_matrix.config.options import add_out_option
from onnx_matrix.system.errors import (
    ExitStatus,
    MatrixError,
    RunError,
    format_internal_error,
    report_error,
)
from onnx_matrix.system.logs import enable_verbose_logging
from onnx_matrix.system.tuning import configure_process


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default `sys.argv[1:]`) and return its exit status."""
    if "_ARGCOMPLETE" in os.environ:  # The script from `onnx-matrix completion` sets it.
        from onnx_matrix.cli.completion import complete_command_line

        complete_command_line(make_parser())
    arguments = sys.argv[1:] if argv is None else [*argv]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, an unencodable character must not abort a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    configure_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if arguments[:1] == ["qualify"] and not {"-h", "--help"} & set(arguments):
            _invalidate_previous_verdict(arguments)
        options = make_parser().parse_args(arguments)
        if options.verbose:
            enable_verbose_logging()
        status: ExitStatus = importlib.import_module(f"{__name__}.{options.command}").main(options)
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitStatus.UNFINISHED
    except (MatrixError, OSError) as error:
        return report_error(error)
    except KeyboardInterrupt:
        suffix = " Finished results are kept." if arguments[:1] in (["run"], ["qualify"]) else ""
        print(f"onnx-matrix: interrupted.{suffix}", file=sys.stderr)
        return ExitStatus.UNFINISHED
    except Exception as error:
        # An uncaught exception would exit with status 1, which means unexpected results.
        return report_error(RunError(format_internal_error(error)))
    return status


def _invalidate_previous_verdict(arguments: list[str]) -> None:
    """Invalidate any verdict in the output directory of the `qualify` command in `arguments`.

    This runs before full parsing, so that even a misspelt option leaves no stale QUALIFIED.
    """
    from onnx_matrix.release import directory  # Deferred, to keep start-up fast.

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_out_option(parser.add_argument)
    output_directory = None
    with suppress(argparse.ArgumentError):
        output_directory = parser.parse_known_args(arguments)[0].out
    directory.invalidate_existing_verdict(output_directory or directory.get_default_directory())
