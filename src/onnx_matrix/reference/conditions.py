"""The conditions that an operator states: what is valid, and what ONNX leaves open."""

from typing import Any

from .simulation import get_simulation


class UndefinedError(Exception):
    """A node has no single correct result that this package can compute.

    ONNX forbids the node, or this package does not implement the form. Outside a simulation, also
    if ONNX leaves its result open, or if rounding could change the result discontinuously.
    """


def require(condition: Any) -> None:
    """Raise UndefinedError unless `condition` is true: the node is invalid, or not implemented."""
    if not condition:
        raise UndefinedError


def is_bounding() -> bool:
    """Return whether errors are being bounded, which takes more conditions than a simulation."""
    return get_simulation() is None


def leave_open(is_open: Any, reason: str, reading_count: int = 1) -> int:
    """State that ONNX does not specify the result if `is_open`, and return the reading to compute.

    Reading 0 is the usual result. If `reading_count` is above 1, no result but those is allowed.
    `reason` is a sentence for the user. Outside a simulation, an open result raises UndefinedError.
    """
    if not is_open:
        return 0
    if not (simulation := get_simulation()):
        raise UndefinedError(reason)
    simulation.open_points[reason] = reading_count
    return simulation.reading % reading_count
