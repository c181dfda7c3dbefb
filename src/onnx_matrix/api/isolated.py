"""Wrap any backend as an `onnx.backend.base.Backend` that runs in a separate environment."""

import itertools
import threading
import unittest
import weakref
from pathlib import Path
from typing import Any

import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import find_required_gpu
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.metadata import read_metadata
from onnx_matrix.config.project import find_project
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.execution.run_options import RunOptions
from onnx_matrix.execution.session import Session
from onnx_matrix.protocol.model_backend import ModelBackend, get_required_inputs
from onnx_matrix.records.result import Outcome, Stage


class BackendSkipError(BackendError, unittest.SkipTest):
    """The backend refused the model, or computes no outputs.

    onnx's test runner reports this as a skip, never as a pass.
    """


class _SharedWorker:
    """A worker that several prepared models share. It stops when this object is collected."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.lock = worker, threading.Lock()
        self.handles = itertools.count()
        self.unused_sessions: list[Session] = []
        weakref.finalize(self, worker.stop_process)


class IsolatedRep(BackendRep):
    """A model that is prepared in a worker process."""

    def __init__(
        self, shared_worker: _SharedWorker, model: onnx.ModelProto, options: dict[str, Any]
    ) -> None:
        self._shared_worker = shared_worker
        self._model_bytes = model.SerializeToString()
        self._case = Case(id=model.graph.name, suite="", metadata=read_metadata(model))
        self._options = RunOptions(options)
        self._input_names = [value.name for value in get_required_inputs(model.graph)]
        self._output_names = [value.name for value in model.graph.output]
        self._session: Session | None = None
        if options:
            with shared_worker.lock:
                shared_worker.worker.check_options(options)
        self._call_worker(None)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs` and return its outputs, by name too if their count is right.

        `inputs` is a list in the order of the graph's inputs, a dict by name, or one array.
        Raise ValueError if a dict has other names than the inputs that have no initializer.
        """
        if isinstance(inputs, dict):
            if inputs.keys() != set(self._input_names):
                raise ValueError(f"inputs must have the names {self._input_names}: {[*inputs]}")
            inputs = [inputs[name] for name in self._input_names]
        outputs = self._call_worker(list(inputs) if isinstance(inputs, list | tuple) else [inputs])
        if len(outputs) != len(self._output_names):
            return tuple(outputs)
        return namedtupledict("Outputs", self._output_names)(*outputs)

    def _call_worker(self, inputs: list[Any] | None) -> list[Any]:
        """Prepare the model if necessary, run it on `inputs`, and return its outputs.

        If `inputs` is None, only prepare it and return []. Raise BackendError on failure.
        """
        shared_worker = self._shared_worker
        with shared_worker.lock:
            try:
                while shared_worker.unused_sessions:
                    shared_worker.unused_sessions.pop().release_model()
                # After an error or a crash, which may have been another model's, prepare again.
                if not self._session or not self._session.is_prepared:
                    self._session = Session(
                        shared_worker.worker,
                        self._case,
                        self._model_bytes,
                        self._options,
                        next(shared_worker.handles),
                    )
                    self._session.prepare_model()
                    weakref.finalize(self, shared_worker.unused_sessions.append, self._session)
                if inputs is None:
                    return []
                if not self._session.computes:
                    raise BackendError(Outcome.UNVERIFIED, Stage.RUN, "it computes nothing")
                return self._session.run_model(inputs)
            except BackendError as error:
                if error.outcome in (Outcome.UNSUPPORTED, Outcome.UNVERIFIED):
                    raise BackendSkipError(error.outcome, error.stage, error.message) from None
                raise


def backend(name: str, *, python: str | Path = "") -> type[Backend]:
    """Start the backend `name`, installing it if necessary, and return a proxy class for it.

    `name` is as on the command line. `python` is an interpreter to use as it is.
    """
    definition = find_backend(find_project(), name, str(python))
    find_required_gpu(definition)
    shared_worker = _SharedWorker(Worker(definition))
    shared_worker.worker.wait_until_ready()

    class IsolatedBackend(ModelBackend):
        """A proxy for the backend in `shared_worker`. An empty `device` means the backend's."""

        @classmethod
        def prepare(cls, model: onnx.ModelProto, device: str = "", **options: Any) -> IsolatedRep:
            """Prepare `model` in the worker. Raise ValueError if `device` is unsupported."""
            if device and not cls.supports_device(device):
                raise ValueError(
                    f"{definition.name} computes on {definition.device}, not on {device}"
                )
            return IsolatedRep(shared_worker, model, options)

        @classmethod
        def run_model(
            cls, model: onnx.ModelProto, inputs: Any, device: str = "", **options: Any
        ) -> Any:
            """Prepare `model`, run it on `inputs`, and return its outputs."""
            return cls.prepare(model, device, **options).run(inputs)

        @classmethod
        def run_node(
            cls, node: onnx.NodeProto, inputs: Any, device: str = "", *args: Any, **options: Any
        ) -> Any:
            """Run `node` on `inputs`. This override replaces the default `device`, "CPU"."""
            return super().run_node(node, inputs, device, *args, **options)

        @classmethod
        def supports_device(cls, device: str) -> bool:
            """Return whether `device` is the backend's device, with or without its index."""
            return device in (definition.device, definition.device.partition(":")[0])

    return IsolatedBackend
