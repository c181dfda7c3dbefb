"""Calls the user's functions in workers of their own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import MODELS_SUITE, Case
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.execution.session import Session
from onnx_matrix.records.result import Outcome

_MAX_MESSAGE_LINES = 6


@contextmanager
def open_user_function(backend: Backend) -> Iterator[Callable[[list[Any]], list[Any]]]:
    """Start a worker for `backend`, from `make_user_backend`, and yield its adapter's `run`.

    Each call has the backend's timeout. A failure raises BackendError.
    """
    with Worker(backend) as worker:
        session = Session(worker, Case(id=backend.name, suite=MODELS_SUITE), b"")
        session.prepare_model()
        yield session.run_model


def format_user_failure(failure: BackendError) -> str:
    """Return what went wrong in the user's code, to follow its name and a colon."""
    if failure.outcome is Outcome.TIMEOUT:
        return f"it gave {failure.message}. Raise --timeout if it needs longer."
    if failure.outcome is Outcome.CRASH:
        return f"it crashed: {failure.message}"
    lines = failure.message.removeprefix("UserCodeError: ").splitlines()
    return "\n".join(lines[:_MAX_MESSAGE_LINES])
