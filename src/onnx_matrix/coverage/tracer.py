"""Tracing models in a worker of their own, so that a fault in tracing affects no result."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import ModelFile
from onnx_matrix.cases.model_files import load_graph
from onnx_matrix.coverage.operators import find_operator_features, list_operator_features
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.protocol.messages import ListCoverage, TraceCoverage
from onnx_matrix.records.coverage import Features
from onnx_matrix.records.result import Stage
from onnx_matrix.system.errors import MatrixError

logger = logging.getLogger(__name__)
# A case, and its model.
type Traceable = tuple[Case, bytes | ModelFile]


class Tracer(AbstractContextManager["Tracer"]):
    """Finds the features in `catalog` that models reach on `backend`.

    Without the adapter's hooks, the features are those of ONNX's operators. `worker_count` workers
    share the machine, and `timeout` overrides that of the backend.
    """

    def __init__(self, backend: Backend, worker_count: int, timeout: float | None = None) -> None:
        self._backend, self._timeout = backend, timeout
        self._worker: Worker | None = None
        catalog = None
        if not (backend.command or backend.transform):
            self._worker = worker = Worker(backend, worker_count)
            try:
                worker.wait_until_ready()
                worker.send_request(ListCoverage(backend.options))
                catalog = self._receive_features(worker, timeout or backend.get_timeout())
            except MatrixError as error:
                logger.info("could not start a worker for coverage: %s", error)
            finally:
                if not catalog:
                    self.close()
        self.catalog: Features = catalog or list_operator_features()

    def trace_models(self, items: Sequence[Traceable]) -> Iterator[Features | None]:
        """Yield the features of each of `items` in order, or None if its tracing fails."""
        if not (worker := self._worker):
            yield from (find_operator_features(load_graph(model)) for _, model in items)
            return
        while items:
            try:
                info = worker.wait_until_ready()
            except MatrixError as error:
                logger.info("could not restart the worker for coverage: %s", error)
                yield from (None for _ in items)
                return
            rules = [self._backend.resolve_rule(case) for case, _ in items]
            for rule, (_, model) in zip(rules, items, strict=True):
                is_file = isinstance(model, ModelFile)
                file = model if isinstance(model, ModelFile) else ModelFile("", False)
                worker.send_request(TraceCoverage(rule.options, *file), None if is_file else model)
            for rule in rules:
                items = items[1:]
                timeout = self._timeout or rule.timeout or self._backend.get_timeout()
                yield self._receive_features(worker, timeout)
                if worker.info is not info:  # It was lost, so the rest are sent again.
                    break

    def close(self) -> None:
        """Stop the worker."""
        if worker := self._worker:
            self._worker = None
            worker.stop_process()

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _receive_features(worker: Worker, timeout: float) -> Any:
        """Return the value of the next reply of `worker`, or None if that is a failure."""
        try:
            return worker.receive_reply(Stage.PREPARE, timeout)[1]
        except (BackendError, MatrixError) as error:
            logger.info("could not trace coverage: %s", error)
            return None
