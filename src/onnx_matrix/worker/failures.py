"""Describes the exceptions in a worker, for the replies to its failed requests."""

from __future__ import annotations

import traceback
from typing import Any

import numpy as np

from ..protocol import messages, wire
from ..protocol.messages import (
    Failure,
)

# The host shortens a message further, after it has redacted the secrets in it.
_MAX_MESSAGE_LENGTH = 64_000


class HarnessError(Exception):
    """A user's hook or the worker's code failed. This is not a failure of the backend."""


def make_harness_failure(error: BaseException) -> Failure:
    """Return the fatal reply for an `error` that the backend did not cause."""
    is_anticipated = isinstance(error, (HarnessError, OSError))
    text = (
        str(error)
        if is_anticipated
        else f"a fault of onnx-matrix's worker: {format_exception(error)}"
    )
    return Failure(0, messages.HARNESS_ERROR, "load", text, is_fatal=True)


def format_exception(error: BaseException) -> str:
    """Return "Type: message" for `error`, without its middle if it is too long."""
    try:
        text = f"{type(error).__name__}: {error}".strip()
    except Exception:
        text = type(error).__name__
    half_length = _MAX_MESSAGE_LENGTH // 2
    return (
        text
        if len(text) <= _MAX_MESSAGE_LENGTH
        else f"{text[:half_length]} [...] {text[-half_length:]}"
    )


def format_backend_frames(error: BaseException) -> list[str]:
    """Format the last three frames of the traceback of `error`, after the worker's frames."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_globals.get("__package__") == __package__:
        frame = frame.tb_next
    return traceback.format_tb(frame, -3)


def find_type_without_dtype(value: Any) -> str:
    """Return the first element type in `value` that has only a structured dtype here, or ""."""
    if isinstance(value, np.ndarray):
        return wire.get_type_name(value.dtype) if value.dtype.names else ""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, map(find_type_without_dtype, items)), "")
