"""The pytest outcome of a case's result."""

from typing import Literal

from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reports import messages
from onnx_matrix.system.text import escape_control_characters


def get_pytest_outcome(
    result: Result,
) -> tuple[Literal["passed", "failed", "xfailed", "skipped"], str]:
    """Return the pytest outcome of `result`, and its message.

    An unexpected result is a failure. Any other outcome but `pass` is a skip, or an xfail if an
    expectation covers it.
    """
    if result.surprise:
        message = escape_control_characters(result.message)
        return "failed", f"{messages.format_outcome(result)}\n{message}"
    if result.outcome is Outcome.PASS:
        return "passed", ""
    reason = escape_control_characters(f"{result.outcome}: {result.reason or result.message}")
    return "xfailed" if result.expected else "skipped", reason
