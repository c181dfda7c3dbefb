"""Describes the sizes and values on which a model ran, and what it did not run."""

from collections import defaultdict

from onnx_matrix.cases.case import InputCoverage, OmissionReason
from onnx_matrix.records.result import REFERENCE_NAME, Result, Stage
from onnx_matrix.system.text import format_truncated_list

_MAX_ITEMS = 4
_REASON_TEXTS = {
    OmissionReason.FAILED: "it fails there, on valid inputs",
    OmissionReason.BUDGET: "beyond the budget; --shape NAME=LOW:HIGH runs any size",
    OmissionReason.POSITION_TABLE: "the model's positions end there",
    OmissionReason.REJECTED: "the model rejects it",
    OmissionReason.SOURCE: "the source rejects it",
    OmissionReason.NOT_RUN: f"it fails there, and {REFERENCE_NAME} cannot tell if the model does",
    OmissionReason.RANDOM: "it scales a random draw",
    OmissionReason.MODE: "",
}


def get_coverage(result: Result) -> InputCoverage | None:
    """Return the coverage of `result`, if it is of a user's model that ran."""
    has_run = result.stage in (Stage.RUN, Stage.COMPARE)
    return result.notes.coverage if result.notes and has_run else None


def format_coverage(result: Result) -> str:
    """Return the sizes and ranges that `result` covers and its omissions, or "" if none ran."""
    if not result.notes or not (coverage := get_coverage(result)):
        return ""
    origin = "generated" if result.notes.generated else "stored"
    modes = dict.fromkeys(filter(None, coverage.modes[: len(coverage.sizes)]))
    parts = [
        f"{origin} inputs, {_format_extent(coverage)}"
        if any(coverage.shapes) and coverage.sizes
        else "",
        f"modes: {', '.join(modes)}" if modes else "",
        format_omissions(coverage),
    ]
    return "; ".join(filter(None, parts))


def format_omissions(coverage: InputCoverage) -> str:
    """Return the sizes and modes that `coverage` leaves out, by reason, or "" if there are none."""
    subjects = defaultdict[OmissionReason, list[str]](list)
    for omission in coverage.omissions:
        subjects[omission.reason].append(omission.subject)
    groups = [
        format_truncated_list(subjects[reason], _MAX_ITEMS) + f" ({text})" * bool(text)
        for reason, text in _REASON_TEXTS.items()
        if reason in subjects
    ]
    return f"not covered: {', '.join(groups)}" if groups else ""


def _format_extent(coverage: InputCoverage) -> str:
    """Return the range of each dynamic dimension, or else the shapes, and the range of values."""
    sizes = defaultdict[str, list[int]](list)
    for name, size in (item for row in coverage.sizes for item in row.items()):
        sizes[name].append(size)
    extents = [f"{name}={_format_range(min(x), max(x))}" for name, x in sizes.items()] or [
        f"{name}{list(shape)}" for name, shape in coverage.shapes.items()
    ]
    text = format_truncated_list(extents, _MAX_ITEMS)
    # Masks and token types would only lengthen the line.
    ranges = [f"{x} in {_format_range(*y)}" for x, y in coverage.ranges.items() if y != (0, 1)]
    return f"{text}, {format_truncated_list(ranges, 2)}" if ranges else text


def _format_range(low: float, high: float) -> str:
    """Return a range as `--shape` and `--range` take it."""
    return str(low) if low == high else f"{low}:{high}"
