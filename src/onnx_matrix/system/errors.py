"""Exit statuses, and the errors that are reported to the user without a traceback."""

import difflib
from collections.abc import Iterable
from enum import IntEnum

from onnx_matrix.system.text import print_notice


class ExitStatus(IntEnum):
    """The exit status of a command."""

    OK = 0
    FAILED = 1
    USAGE = 2
    UNFINISHED = 3


class MatrixError(Exception):
    """An error whose message states its location, cause and remedy."""

    status: ExitStatus


class UsageError(MatrixError):
    """Invalid arguments, configuration or input."""

    status = ExitStatus.USAGE


class RunError(MatrixError):
    """A command could not start or finish. This is never the outcome of a case."""

    status = ExitStatus.UNFINISHED


def report_error(error: MatrixError | OSError) -> ExitStatus:
    """Print `error` to stderr with secrets redacted, and return its exit status."""
    from onnx_matrix.system.secrets import Secrets  # Deferred, to keep start-up fast.

    print_notice(f"onnx-matrix: {Secrets().redact(str(error))}")
    return error.status if isinstance(error, MatrixError) else ExitStatus.UNFINISHED


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return ` Did you mean "x"?` for the candidate closest to `name`, or "" if none is close."""
    by_casefolded_name = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), by_casefolded_name, n=1)
    return f' Did you mean "{by_casefolded_name[matches[0]]}"?' if matches else ""


def resolve_name(kind: str, name: str, candidates: Iterable[str], location: str = "") -> str:
    """Return the item of `candidates` that equals `name`, ignoring case and outer whitespace.

    Raise UsageError if there is none. Its message starts with `location`, and calls the item a
    `kind`.
    """
    names = sorted(candidates)
    if name in names:
        return name
    for candidate in names:
        if candidate.casefold() == name.strip().casefold():
            return candidate
    listing = f" There are: {', '.join(names)}." if 0 < len(names) <= 30 else ""
    message = f'no {kind} is named "{name}".{format_suggestion(name, names)}{listing}'
    raise UsageError(f"{location}: {message}" if location else message)


def format_internal_error(error: BaseException) -> str:
    """Return the message for an exception that no input or backend should be able to cause."""
    if isinstance(error, MemoryError):
        return "onnx-matrix itself ran out of memory. Try fewer workers, with -n."
    import traceback  # Deferred, to keep start-up fast.

    frames = "".join(traceback.format_tb(error.__traceback__, -4)).rstrip()
    return f"a fault of onnx-matrix, and of no backend: {type(error).__name__}: {error}\n{frames}"
