"""The worker process, which runs in a backend's environment and replies to the host's requests."""

from __future__ import annotations

import errno
import functools
import gc
import math
import os
import platform
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import onnx

from ..protocol import messages
from ..protocol.call_state import StateLinks
from ..protocol.messages import (
    CheckOptions,
    Command,
    Convert,
    Failure,
    ListCoverage,
    Prepare,
    Release,
    Run,
    Start,
    Success,
    Time,
    TraceCoverage,
    WorkerInfo,
)
from ..protocol.model_backend import OptionError
from . import adapter, input_shapes, libraries, packages
from .child_processes import ChildProcessMonitor
from .command import CommandBackend, ProgramCrashError
from .coverage import CoverageHooks
from .failures import (
    HarnessError,
    find_type_without_dtype,
    format_backend_frames,
    format_exception,
    make_harness_failure,
)
from .fork_server import ForkServer, exit_process
from .garbage_collection import GarbageCollector
from .options import accepts_option_names, check_option_names, check_option_values
from .sequences import SequenceRunner, TimedSequence
from .timing import ModelTimer
from .transform import TransformedModel, TransformError


class Server:
    """Holds one backend and its prepared models, and handles requests for them."""

    def __init__(self, fork_server: ForkServer | None = None) -> None:
        self.fork_server, self.pid = fork_server, os.getpid()
        self.backend: Any = None
        self.device = "CPU"
        self.computes = True
        self.stage = "load"
        self.hooks: dict[str, Any] = {}
        self.case_by_handle: dict[int, str] = {}
        self.prepared: dict[int, Any] = {}
        self.sequences: dict[int, SequenceRunner] = {}
        self.timer: ModelTimer | None = None
        self.transformed: dict[int, TransformedModel] = {}
        self.collector, self.child_monitor = GarbageCollector(), ChildProcessMonitor()
        self.coverage = CoverageHooks()
        omp_threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        self.threads = self.default_threads = int(omp_threads) if omp_threads.isdecimal() else 0

    def handle_request(self, request: messages.Request, value: Any) -> list[bytes]:
        """Handle `request` with its `value`, and return the encoded reply.

        The backend's exceptions become a Failure reply, so any that this raises is not the
        backend's.
        """
        if self.timer and isinstance(request, Prepare):
            self.timer.start_model()
        start_time = perf_counter()
        handle = getattr(request, "handle", -1)
        if isinstance(request, Run) and handle not in self.prepared:
            return messages.encode(Success(0))  # A pipelined request whose earlier step failed.
        try:
            reply, outputs = self._dispatch_request(request, value)
            self.child_monitor.record_children()
        except BaseException as error:
            # The worker, not the runtime, refuses an input that overrides an initializer.
            has_overrides = isinstance(request, (Run, Time)) and request.input_names
            is_transformed = handle in self.transformed and not has_overrides
            reply = self._make_failure(error, value)._replace(is_of_transformed=is_transformed)
            outputs = None
        if not isinstance(reply, WorkerInfo):
            reply = reply._replace(seconds=perf_counter() - start_time)
        max_bytes = request.max_output_bytes if isinstance(request, Run) else None
        parts = messages.encode(reply, outputs, max_bytes or math.inf)
        del outputs
        is_case_finished = isinstance(request, Release) or getattr(request, "is_last", False)
        # Free the model before replying, so that a crash in freeing is attributed to this case.
        if is_case_finished or isinstance(reply, Failure):
            self._release_model(handle)
        return parts

    def call_prepare(self, request: Prepare, model: onnx.ModelProto, use_path: bool) -> Any:
        """Call the adapter's `prepare_file` if `use_path` is set, and otherwise its `prepare`.

        The debugging server overrides this method and `call_run`.
        """
        method, source = ("prepare_file", request.path) if use_path else ("prepare", model)
        prepare = functools.partial(
            getattr(self.backend, method), source, self.device, **request.options
        )
        return input_shapes.prepare_model(
            self.backend, prepare, model, self.device, request.options
        )

    def call_run(self, prepared: Any, inputs: Any) -> Any:
        """Return `prepared.run(inputs)`."""
        return prepared.run(inputs)

    def _dispatch_request(
        self, request: messages.Request, value: Any
    ) -> tuple[messages.Reply, Any]:
        """Execute `request`, and return the reply and the reply's value."""
        if isinstance(request, Start):
            return self._load_backend(request), None
        if isinstance(request, CheckOptions):
            self._check_options("the options of prepare()", request.options)
            return Success(0), None
        if isinstance(request, Convert):
            model = self._load_model(request, value, load_external_data=True)
            if "transform" in self.hooks:
                return Success(0), self.hooks["transform"](model).SerializeToString()
            return Success(0), self.backend.convert(model)
        if isinstance(request, ListCoverage):
            return Success(0), self.coverage.list_features(self.backend, self.device, request)
        if isinstance(request, TraceCoverage):
            model = self._load_model(request, value, load_external_data=True)
            return Success(0), self.coverage.trace_model(self.backend, self.device, request, model)
        if isinstance(request, Release):
            return Success(0), None
        if isinstance(request, Time):
            return Success(0, threads=self.threads), list(self._time_model(request, value))
        outputs = None
        if isinstance(request, Prepare):
            self._prepare_model(request, value)
        elif request.links:
            runner = self.sequences.setdefault(request.handle, SequenceRunner())
            run_model = functools.partial(self._run_model, request)
            outputs = runner.run_call(run_model, value, StateLinks(*request.links))
        else:
            outputs = self._run_model(request, value)
        prepared = self.prepared[request.handle][1]
        placement = prepared.placement() if hasattr(prepared, "placement") else None
        if placement is not None:
            placement = [(str(name), str(op), bool(on_device)) for name, op, on_device in placement]
        transformed = self.transformed.get(request.handle)
        return Success(
            0, placement, self.threads, bool(transformed and transformed.is_changed)
        ), outputs

    def _load_backend(self, request: Start) -> WorkerInfo:
        """Load the adapter and the hooks, check the options and the device, and describe them."""
        self.device = request.device
        # A worker that crashes cannot delete its temporary files, which may be copies of a model.
        tempfile.tempdir = request.temporary_directory or None
        program = request.command and CommandBackend(
            Command(*request.command), request.temporary_directory
        )
        if request.built_in_directory:
            sys.meta_path.append(adapter.FallbackFinder(request.built_in_directory))
        self.backend = program or adapter.load_backend(request.adapter)
        self.computes = bool(getattr(self.backend, "computes", True))
        self.hooks = {name: adapter.import_target(target) for name, target in request.hooks.items()}
        distributions = packages.find_distributions()
        by_name = {name: distribution for name, (_, distribution) in distributions.items()}
        code_digest = packages.compute_code_digest(by_name) if request.should_hash_code else ""
        tested_distributions = [
            distribution
            for name, distribution in by_name.items()
            if name == request.package
            or (request.should_hash_code and packages.is_built_from_directory(distribution))
        ]
        shadowed_by = next(
            filter(None, map(packages.find_shadowing_file, tested_distributions)), ""
        )
        if self.fork_server and self._is_fork_safe(request) and self.fork_server.can_fork():
            gc.freeze()  # A collection in a worker would copy the pages that it visits.
            self.fork_server.serve()
            self.pid, self.child_monitor = os.getpid(), ChildProcessMonitor()
        details = {}
        if not request.load_only:
            for location, options in (request.required_options or {}).items():
                self._check_options(location, options)
            if hasattr(self.backend, "describe"):
                details = self.backend.describe(self.device, **request.options)
            if not self._supports_device():
                raise RuntimeError(f'its supports_device("{self.device}") is false')
        library_digests = libraries.compute_library_digests(self.backend, request)
        gc.freeze()  # Later collections then skip the objects of the loaded backend.
        self.timer = ModelTimer() if request.is_timed else None
        ops = self.hooks.get("only_ops")
        program_version, program_digest = program.query_version() if program else ("", "")
        return WorkerInfo(
            version=messages.VERSION,
            python=platform.python_version(),
            packages={name: version for name, (version, _) in distributions.items()},
            details={str(key): str(value) for key, value in details.items()},
            computes=self.computes,
            ops=None if ops is None else list(map(str, ops() if callable(ops) else ops)),
            code_digest=code_digest,
            shadowed_by=shadowed_by,
            optimizers=list(map(str, getattr(self.backend, "optimizers", ())))
            if accepts_option_names(self.backend, {**request.options, "disabled_optimizers": []})
            else [],
            program_version=program_version,
            program_digest=program_digest,
            libraries=library_digests,
            unavailable_options=[
                location
                for location, options in (request.inherited_options or {}).items()
                if not accepts_option_names(self.backend, options)
            ],
        )

    def _is_fork_safe(self, request: Start) -> bool:
        """Return whether the adapter allows forks. Timing and devices need a new process."""
        if request.is_timed or request.load_only or request.device != "CPU":
            return False
        # An inherited hook does not count, since it knows nothing of the subclass's imports.
        has_hook = "is_fork_safe" in getattr(self.backend, "__dict__", ())
        return has_hook and bool(self.backend.is_fork_safe(self.device, **request.options))

    def _check_options(self, location: str, options: dict[str, Any]) -> None:
        """Raise OptionError, with `location` as a prefix, if the adapter rejects `options`."""
        try:
            check_option_names(self.backend, options)
            check_option_values(self.backend, self.device, options)
        except OptionError as error:
            raise OptionError(f"{location}: {error}") from error

    def _load_model(
        self, request: Prepare | Convert | TraceCoverage, source: bytes, load_external_data: bool
    ) -> onnx.ModelProto:
        """Parse the model at `request.path`, or the one in `source` if the path is empty."""
        self.stage = "load"
        try:
            model = onnx.load_model_from_string(
                Path(request.path).read_bytes() if request.path else source
            )
            if load_external_data and request.has_external_data:
                onnx.load_external_data_for_model(model, str(Path(request.path).parent))
        except (MemoryError, OSError) as error:
            raise HarnessError(f"could not read the model: {format_exception(error)}") from error
        self.stage = "prepare"
        return model

    def _prepare_model(self, request: Prepare, source: bytes) -> None:
        """Load, transform and prepare a model, and store it under `request.handle`."""
        self.collector.begin_case(request.handle)
        # A model over 2 GB cannot be serialised, so a runtime must read it from its file.
        transform = None if request.is_untransformed else self.hooks.get("transform")
        use_path = not request.exposed_tensors and (
            request.has_external_data and hasattr(self.backend, "prepare_file") and not transform
        )
        model = self._load_model(request, source, load_external_data=not use_path)
        for name, element_type in request.exposed_tensors:
            info = model.graph.output.add(name=name)
            if element_type:
                info.type.tensor_type.elem_type = element_type
        threads = max(request.min_threads, self.default_threads)
        if threads != self.threads and hasattr(self.backend, "set_threads"):
            self.backend.set_threads(threads)
            self.threads = threads
        self._call_hook("set_up", request.case)
        self.case_by_handle[request.handle] = request.case
        if transform:
            self.transformed[request.handle] = TransformedModel(transform, model)
            model = self.transformed[request.handle].model
        if not adapter.is_compatible(self.backend, model, self.device, request.options):
            raise NotImplementedError("the backend's is_compatible() declines this model")
        prepared = self.call_prepare(request, model, use_path)
        if prepared is None and self.computes:
            raise TypeError("prepare() returned None, so there is nothing to run")
        # Keep the model alive too, since a runtime may hold pointers into its memory.
        self.prepared[request.handle] = model, prepared

    def _run_model(self, request: Run, inputs: list[Any]) -> Any:
        """Run the model `request.handle` on `inputs`, and return the list of its outputs."""
        self.stage = "run"
        transformed = self.transformed.get(request.handle)
        if request.input_names and (
            transformed or not getattr(self.backend, "overrides_initializers", False)
        ):
            raise NotImplementedError("its adapter takes no input that overrides an initializer")
        inputs = transformed.select_inputs(inputs) if transformed else inputs
        feeds = dict(zip(request.input_names, inputs)) if request.input_names else inputs
        outputs = self.call_run(self.prepared[request.handle][1], feeds)
        if not isinstance(outputs, (list, tuple)):
            raise TypeError(f"run() returned a {type(outputs).__name__}, not a list of outputs")
        return _convert_to_numpy(
            transformed.reorder_outputs(list(outputs)) if transformed else outputs
        )

    def _time_model(self, request: Time, inputs: list[Any]) -> messages.TimingSample:
        """Time repeated calls of the model `request.handle` on `inputs`."""
        assert self.timer
        self.stage, prepared = "run", self.prepared[request.handle][1]
        if hasattr(prepared, "is_traced"):
            prepared.is_traced = False
        if request.links:
            run_model = functools.partial(self._run_model, Run(request.handle, is_last=False))
            sequence = TimedSequence(run_model, [StateLinks(*item) for item in request.links])
            sample = self.timer.measure_calls(
                sequence.run_calls, inputs, request.seconds, trims_heap=True
            )
            durations = np.array(sequence.durations)
            return sample._replace(durations=durations.sum(1), call_durations=durations)
        if transformed := self.transformed.get(request.handle):
            inputs = transformed.select_inputs(inputs)
        feeds = dict(zip(request.input_names, inputs)) if request.input_names else inputs
        # Converting the outputs waits for the device, if there is one.
        return self.timer.measure_calls(
            lambda feeds: _convert_to_numpy(prepared.run(feeds)), feeds, request.seconds
        )

    def _release_model(self, handle: int) -> None:
        """Free the model `handle`, and call the `tear_down` hook if its case was set up."""
        self.prepared.pop(handle, None)
        self.transformed.pop(handle, None)
        self.sequences.pop(handle, None)
        self.collector.end_case(handle)
        if (case := self.case_by_handle.pop(handle, None)) is not None:
            self._call_hook("tear_down", case)

    def _call_hook(self, name: str, case: str) -> None:
        """Call the user's hook `name` on `case`, if it is set. Raise HarnessError if it fails."""
        try:
            if name in self.hooks:
                self.hooks[name](case)
        except Exception as error:
            raise HarnessError(f"{name} failed at {case}: {format_exception(error)}") from error

    def _make_failure(self, error: BaseException, value: Any) -> Failure:
        """Classify `error` and return its reply. `value` is the failed request's value."""
        if isinstance(error, adapter.TargetNotFoundError):
            return Failure(0, messages.ADAPTER_NOT_FOUND, self.stage, str(error))
        if isinstance(error, OptionError):
            return Failure(0, messages.INVALID_OPTION, self.stage, str(error))
        is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        if is_disk_full or isinstance(error, HarnessError):
            return make_harness_failure(error)
        if isinstance(error, ProgramCrashError):
            return Failure(0, messages.CRASH, self.stage, str(error), signal=error.signal_name)
        message, kind, frames = format_exception(error), messages.REFUSAL, []
        if (
            self.backend is None
            or isinstance(error, TransformError)
            or not adapter.is_refusal(self.backend, error)
        ):
            if self.stage == "run" and (missing_type := find_type_without_dtype(value)):
                message = f"this environment has no numpy type for {missing_type}: {message}"
            else:
                kind, frames = messages.ERROR, format_backend_frames(error)
        # One failed kernel leaves a GPU context unusable for every later case.
        is_fatal = isinstance(error, MemoryError) or not self._is_device_usable()
        if not isinstance(self.backend, CommandBackend):  # It restarts its program itself.
            is_fatal |= self.child_monitor.has_child_died(error)
        return Failure(0, kind, self.stage, message, "".join(frames), is_fatal)

    def _supports_device(self) -> bool:
        """Return the adapter's `supports_device` for the device, or True if it has none."""
        return not hasattr(self.backend, "supports_device") or bool(
            self.backend.supports_device(self.device)
        )

    def _is_device_usable(self) -> bool:
        """Return whether the device still works after an error."""
        try:
            return self.device == "CPU" or self._supports_device()
        except Exception:
            return False


def _convert_to_numpy(value: Any) -> Any:
    """Convert the runtime's tensor objects in `value` to numpy arrays.

    The conversion runs the runtime's code, so it must precede encoding, whose errors are not
    attributed to the backend.
    """
    if isinstance(value, (list, tuple)):
        return [_convert_to_numpy(item) for item in value]
    if isinstance(value, dict):
        return {key: _convert_to_numpy(item) for key, item in value.items()}
    is_tensor = hasattr(value, "__array__") and not isinstance(value, np.ndarray)
    return np.asarray(value) if is_tensor else value


def main(request_fd: str, reply_fd: str, control_fd: str) -> None:
    """Reply on `reply_fd` to each request on `request_fd`, until the host closes it.

    `control_fd` is the socket of the fork server, which this process may become.
    """
    for descriptor in (request_fd, reply_fd):
        os.set_inheritable(int(descriptor), False)
    server = Server(ForkServer(int(control_fd), [int(request_fd), int(reply_fd)]))
    stdout_fd, initial_pid = os.dup(1), os.getpid()
    with os.fdopen(int(request_fd), "rb") as requests, os.fdopen(int(reply_fd), "wb") as replies:
        while True:
            try:
                if not (request := messages.read(requests)):
                    return exit_process() if server.pid != initial_pid else None
                parts = server.handle_request(*request)
            except Exception as error:
                parts = messages.encode(make_harness_failure(error))
            if os.getpid() != server.pid:
                # The backend forked, and the child returned here. Only the parent may reply.
                os._exit(0)
            os.write(stdout_fd, messages.END_OF_OUTPUT)
            replies.writelines(parts)
            replies.flush()
