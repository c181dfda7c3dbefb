"""Removes the values of tensors from a result, since any of them may be a weight or a user's input.

No property of a graph rules that out: a MatMul copies its weights for one-hot inputs, and for known
inputs its outputs are equations that give them. What remains says where an error is, and its size.
"""

import re

from msgspec.structs import replace

from onnx_matrix.records.evidence import INFINITE_LEVEL, TOLERANCE_LEVEL, ErrorMap
from onnx_matrix.records.result import Difference, Result
from onnx_matrix.system.secrets import REDACTED

_PRIVATE_LEVEL_STEP = 12  # A factor of 8 in the error.
# These describe a fault, such as a cell that was never written, and say little of any data.
_SPECIAL_VALUE = re.compile(r"-?(0(\.0)?|nan|inf)")
# What `messages.format_difference` says of the worst element, and of an impossible draw.
_WORST_ELEMENT = re.compile(
    r"(worst at \[[\d,]*\]): (actual|stored) (.*), expected (.*) "
    r"\((?:off by (\S+) times the allowed [^ )]+|must be equal)\)"
)
_IMPOSSIBLE_DRAW = re.compile(r"(first at \[[\d,]*\]): actual ([^;\n]*)")
_REPEATED_VALUE = re.compile(r"Every wrong value is (.*)\.")


def hide_values(result: Result) -> Result:
    """Return `result` without any element of an output, or of an input that was not generated."""
    notes = result.notes
    if notes and notes.coverage and not notes.generated:
        notes = replace(notes, coverage=replace(notes.coverage, ranges={}))
    message = _WORST_ELEMENT.sub(_format_hidden_element, result.message)
    return replace(
        result,
        message=_IMPOSSIBLE_DRAW.sub(lambda x: f"{x[1]}: actual {_hide_value(x[2])}", message),
        differences=tuple(map(_hide_worst_element, result.differences)),
        error_maps=tuple(map(hide_map_values, result.error_maps)),
        notes=notes,
    )


def hide_map_values(error_map: ErrorMap) -> ErrorMap:
    """Return `error_map` without its window, and with levels too coarse to read a value from.

    Where a backend returns zeros, the size of an error is that of the expected value.
    """
    top = max(set(error_map.levels) - {INFINITE_LEVEL}, default=0)
    table = bytearray(range(256))
    for level in range(1, top):
        rounded = top - (top - level) // _PRIVATE_LEVEL_STEP * _PRIVATE_LEVEL_STEP
        is_right = error_map.has_tolerance and level <= TOLERANCE_LEVEL
        table[level] = min(rounded, TOLERANCE_LEVEL) if is_right else rounded
    patterns = (
        "Every wrong value is the same."
        if (match := _REPEATED_VALUE.fullmatch(text)) and not _SPECIAL_VALUE.fullmatch(match[1])
        else text
        for text in error_map.value_patterns
    )
    levels = error_map.levels.translate(table)
    return replace(error_map, levels=levels, value_patterns=tuple(patterns), window=None)


def _hide_value(text: str) -> str:
    return text if not text or _SPECIAL_VALUE.fullmatch(text) else REDACTED


def _format_hidden_element(match: re.Match[str]) -> str:
    """Return a match of `_WORST_ELEMENT` without its values and its tolerance."""
    location, label, actual, expected, ratio = match.groups()
    note = f"off by {ratio} times the tolerance" if ratio else "must be equal"
    return f"{location}: {label} {_hide_value(actual)}, expected {_hide_value(expected)} ({note})"


def _hide_worst_element(difference: Difference) -> Difference:
    """Return `difference` without its worst element's values, and its tolerance, which is relative.

    A whole row that fails the owner's rule, and a sample that is no draw, quote no element.
    """
    worst = difference.worst
    if not worst or worst.allowed == 0 or not (worst.want or difference.count):
        return difference
    got, want = map(_hide_value, (worst.got, worst.want))
    return replace(difference, worst=replace(worst, got=got, want=want, allowed=None))
