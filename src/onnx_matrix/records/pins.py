"""Pins: short strings that identify one failure of one case, on any processor.

A pin is `FORM DIGEST SUM...`. For a wrong answer, FORM is a digest of the outputs' structure, types
and shapes, DIGEST covers the values that involve no rounding, and each SUM is a weighted sum of the
floats. For an error, FORM is `error` and DIGEST covers its stage and text. A failure that changes
from run to run has its FORM alone. Users store pins, so they must never be computed differently.
"""

import hashlib
from collections.abc import Iterable, Sequence

from onnx_matrix.records.causes import compute_cause, normalize_short_message
from onnx_matrix.records.result import Result

PIN_PATTERN = r"^\w+( [0-9a-f]{8}( -?\d{1,18})*)?$"
# The maximum change in a SUM that rounding can cause.
SUM_TOLERANCE = 10


def compute_digest(content: bytes) -> str:
    """Return the first 8 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:8]


def format_pin(form: str, digest: str, sums: Iterable[int] = ()) -> str:
    """Return the pin `FORM DIGEST SUM...`."""
    return " ".join([form, digest, *map(str, sums)])


def compute_error_pin(result: Result) -> str:
    """Return the pin of an `error`. The paths and numbers in its message do not count."""
    lines = [result.stage, compute_cause(result), *normalize_short_message(result.message)]
    return format_pin("error", compute_digest("\n".join(lines).encode(errors="replace")))


def is_variable(pin: str) -> bool:
    """Return whether `pin` belongs to a failure that changes from run to run."""
    return " " not in pin


def get_form(pin: str) -> str:
    """Return the FORM field of `pin`."""
    return pin.partition(" ")[0]


def matches_pin(expected: str, actual: str) -> bool:
    """Return whether the failure pinned by `actual` is one that `expected` accepts."""
    if is_variable(expected):
        return expected == get_form(actual)
    expected_fields, actual_fields = expected.split(), actual.split()
    return (
        expected_fields[:2] == actual_fields[:2]
        and len(expected_fields) == len(actual_fields)
        and all(
            abs(int(expected_sum) - int(actual_sum)) <= SUM_TOLERANCE
            for expected_sum, actual_sum in zip(expected_fields[2:], actual_fields[2:], strict=True)
        )
    )


def merge_pins(pins: Sequence[str]) -> str:
    """Return the pin of several runs of one case: the first pin, or its form if the runs differ."""
    first, *others = pins
    return first if all(matches_pin(first, other) for other in others) else get_form(first)
