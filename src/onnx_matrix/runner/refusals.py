"""Confirming that a refusal is not caused by state corruption from an earlier case.

A fresh worker for each refusal would take too long. So refusals are repeated in a second worker,
which is replaced as soon as it accepts a model.
"""

from collections.abc import Callable

from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.pipeline import execute_once
from onnx_matrix.records.result import Outcome
from onnx_matrix.runner.tasks import Task
from onnx_matrix.system.errors import RunError


class RefusalChecker:
    """Repeats refused cases in a worker, which `make_worker` creates on first use."""

    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self._make_worker = make_worker
        self._worker: Worker | None = None
        self._can_start = True

    def is_refused_again(self, task: Task) -> bool:
        """Return whether a worker that has accepted no model refuses `task` too."""
        if not self._can_start:
            return False
        self._worker = self._worker or self._make_worker()
        try:
            self._worker.wait_until_ready()
        except RunError:  # The backend may need a device that only one process can open.
            self._can_start = False
            return False
        failure = execute_once(self._worker, task.case, task.content).failure
        if failure and failure.outcome is Outcome.UNSUPPORTED:
            return True
        self.stop_worker()
        return False

    def stop_worker(self, grace_seconds: float = 0) -> None:
        """Stop the worker, if there is one, and kill it after `grace_seconds`."""
        if self._worker:
            self._worker.stop_process(grace_seconds)
