"""A backend's long-lived worker process, which is replaced after it exits or is killed.

All text from a worker enters the host here, so this module redacts the secrets in it.
"""

import logging
import re
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from packaging.utils import canonicalize_name

from onnx_matrix.backends import machine
from onnx_matrix.backends.backend import Backend
from onnx_matrix.execution.channel import TAIL_BYTES, Channel, LostWorkerError, Reply
from onnx_matrix.execution.worker_process import WorkerProcess
from onnx_matrix.protocol import messages
from onnx_matrix.protocol.messages import CheckOptions, Command, Failure, Start, Success, WorkerInfo
from onnx_matrix.records.crashes import compute_crash_signature
from onnx_matrix.records.result import Outcome, Stage
from onnx_matrix.system import cgroups
from onnx_matrix.system.cache import reserve_temporary_directory
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.errors import RunError, UsageError
from onnx_matrix.system.text import escape_surrogates

logger = logging.getLogger(__name__)
_START_TIMEOUT = 600
_EXCERPT_LENGTH = 2000  # In characters, of an output's tail and of each end of a message.
_CRASH_OUTPUT_LENGTH = TAIL_BYTES - 2 * _EXCERPT_LENGTH  # A stack trace follows a fatal message.


@dataclass(eq=False)
class BackendError(Exception):
    """The backend refused, failed, crashed or timed out, and so gave no outputs."""

    outcome: Outcome
    stage: Stage
    message: str
    output: str = ""
    signal: str = ""
    seconds: float = 0
    is_of_transformed: bool = False  # Whether the runtime refused what a transform returned.
    crash_signature: str = ""
    has_lost_server: bool = False  # Whether the fork server exited before the worker.

    def __str__(self) -> str:
        return f"{self.outcome} at {self.stage}: {self.message}"


class Worker(AbstractContextManager["Worker"]):
    """The client of a worker for one backend. It has at most one process at a time."""

    def __init__(
        self,
        backend: Backend,
        worker_count: int = 1,
        timing_thread_count: int = 0,
    ) -> None:
        """Install `backend` if necessary, without starting a process.

        `worker_count` workers share the machine.
        With `timing_thread_count`, the worker is for timing, and runs the backend as a user would.
        """
        backend = machine.pin_sources(backend)
        self.backend = backend
        self.secrets = backend.secrets
        self.python = machine.ensure_interpreter(backend)
        self.env = machine.make_worker_variables(backend, worker_count)
        self._is_timed = bool(timing_thread_count)
        if timing_thread_count:
            self.env = machine.make_timing_variables(self.env, backend, timing_thread_count)
        default_limit = 0.8 * cgroups.get_memory_limit() / min(worker_count, 2)
        self._memory_limit = backend.memory_gb * machine.GB if backend.memory_gb else default_limit
        self._channel: Channel | None = None
        self._process: WorkerProcess | None = None  # It outlives a worker if it is a fork server.
        self.info: WorkerInfo | None = None  # Of the current process, once it is ready.
        self._case_output, self._temporary_directories = b"", ExitStack()
        self.last_case_id = ""  # The id of the latest case in the current process.
        self.version = ""  # Of the backend, once a process is ready.

    def launch_process(self, load_only: bool = False) -> None:
        """Replace any current process, without waiting for the new one to load the backend.

        With `load_only`, it skips the checks of the options and the device.
        """
        self.end_worker()
        previous_process = self._process
        self._channel = Channel(self.python, self.env, self._memory_limit, previous_process)
        self._process = self._channel.process
        if self._process is previous_process:
            logger.info("forking a worker for %s", self.backend.name)
            self._channel.expect_reply()  # To the `Start` that the fork server has read.
        else:
            logger.info("starting a worker for %s with %s", self.backend.name, self.python)
            self._channel.send_request(self.make_start_request()._replace(load_only=load_only))

    def wait_until_ready(self) -> WorkerInfo:
        """Start a process unless one is usable, and return its info once it has loaded.

        The wait does not count towards any case's timeout.
        """
        if not self._channel or not self._channel.is_usable:
            self.launch_process()
        if not self.info:
            try:
                self.info = self._receive_worker_info()
            except BaseException:
                self.stop_process()
                raise
        return self.info

    def make_start_request(self) -> Start:
        """Return the request that loads the backend, after creating its temporary directory."""
        backend = self.backend
        package = canonicalize_name(backend.package)
        required_options, inherited_options = backend.list_option_sets()
        return Start(
            messages.VERSION,
            backend.adapter,
            backend.device,
            backend.options,
            backend.hooks,
            package,
            backend.has_local_code,
            command=Command(
                backend.command, backend.files, backend.long_lived, backend.version_command
            )
            if backend.command
            else None,
            is_timed=self._is_timed,
            temporary_directory=str(
                self._temporary_directories.enter_context(reserve_temporary_directory())()
            ),
            required_options=required_options,
            inherited_options=inherited_options,
            built_in_directory=str(DEFAULTS_DIRECTORY / "adapters"),
            setting_values=backend.setting_values,
        )

    def check_options(self, options: dict[str, Any]) -> None:
        """Raise UsageError unless the adapter accepts `options` on top of the backend's own."""
        self.wait_until_ready()
        self.send_request(CheckOptions(self.backend.options | options))
        self.receive_reply(Stage.PREPARE, _START_TIMEOUT)

    def send_request(self, request: messages.Request, value: Any = None) -> None:
        """Queue `request` and its `value` for the current process."""
        assert self._channel, "wait_until_ready() must be called first"
        self._channel.send_request(request, value)

    def receive_reply(self, stage: Stage, timeout: float) -> tuple[Success, Any]:
        """Return the reply to the oldest pending request, and its value.

        Raise BackendError if the backend fails, which is at `stage` if it crashes or exceeds
        `timeout` seconds. Raise RunError if the harness fails, and UsageError for a bad option.
        """
        started = time.monotonic()
        try:
            reply, value, raw_output = self._read_reply(started + timeout)
        except LostWorkerError as error:
            self.end_worker()
            logger.info("lost the worker of %s: %s", self.backend.name, error)
            elapsed = time.monotonic() - started
            output = self._redact_output(self._case_output + error.output)
            failure = BackendError(
                error.outcome, stage, str(error), output, error.signal_name, elapsed
            )
            failure.has_lost_server = error.has_lost_server
            raise self._add_crash_signature(failure, error.output) from error
        except BaseException:
            self.stop_process()  # Otherwise a late reply would be matched to the next request.
            raise
        self._case_output = (self._case_output + raw_output)[-TAIL_BYTES:]
        if isinstance(reply, Success):
            return reply, value
        assert isinstance(reply, Failure)
        if reply.is_fatal:
            self.end_worker()
        message = self._redact_message(reply)
        if reply.kind == messages.HARNESS_ERROR:
            raise RunError(f"{self.backend.name}: {message}")
        if reply.kind == messages.INVALID_OPTION:
            raise UsageError(f"{self.backend.name}: {message}")
        stage, output_text = Stage(reply.stage), self._redact_output(self._case_output)
        is_error = reply.kind == messages.ERROR
        if line := is_error and self._find_refusal_line(message, output_text):
            message = message if line in message else f"{line}\n{message}"
        if reply.kind == messages.REFUSAL or line:
            raise BackendError(
                Outcome.UNSUPPORTED,
                stage,
                message,
                seconds=reply.seconds,
                is_of_transformed=reply.is_of_transformed,
            )
        traceback = escape_surrogates(self.secrets.redact(reply.traceback))
        output = f"{output_text}\n{traceback}".strip("\n")
        outcome = Outcome.CRASH if reply.kind == messages.CRASH else Outcome.ERROR
        failure = BackendError(outcome, stage, message, output, reply.signal, reply.seconds)
        raise self._add_crash_signature(failure, raw_output)

    def _add_crash_signature(self, failure: BackendError, output: bytes) -> BackendError:
        """Set the signature of `failure` from the raw `output` if it is a crash, and return it.

        `output` is that of the failed request alone, since the earlier ones were not fatal.
        """
        if failure.outcome is Outcome.CRASH:
            text = self._redact_output(output, _CRASH_OUTPUT_LENGTH)
            failure.crash_signature = compute_crash_signature(
                failure.stage, failure.signal, failure.message, text
            )
        return failure

    def _find_refusal_line(self, message: str, output: str) -> str:
        """Return the first line of `message` or `output` that matches `refusals`, or ""."""
        lines = f"{message}\n{output}".splitlines()
        return next(
            (
                line
                for line in lines
                for pattern in self.backend.refusals
                if re.search(pattern, line)
            ),
            "",
        )

    def begin_case(self, case_id: str) -> None:
        """Attribute the following replies and output to `case_id`."""
        self.last_case_id, self._case_output = case_id, b""

    def __exit__(self, *_: object) -> None:
        self.stop_process()

    def request_shutdown(self) -> None:
        """Tell the process to exit, without waiting for it. `stop_process` must follow."""
        if self._channel:
            self._channel.close_request_pipe()

    @property
    def is_forked(self) -> bool:
        """Whether a fork server provides the workers, which makes a fresh one cheap."""
        return bool(self._process and self._process.is_fork_server)

    def stop_process(self, grace_seconds: float = 0) -> None:
        """Kill any current worker after `grace_seconds`, and then any fork server."""
        try:
            self.end_worker(grace_seconds)
        finally:
            if process := self._process:
                self._process = None
                process.close(grace_seconds)
            self._temporary_directories.close()

    def end_worker(self, grace_seconds: float = 0) -> None:
        """Kill any current worker after `grace_seconds`, so that the next case gets a fresh one."""
        channel, self._channel, self.info, self.last_case_id = self._channel, None, None, ""
        if channel:
            channel.close(grace_seconds)
        if not self.is_forked:  # The next fork inherits the directory.
            self._temporary_directories.close()

    def _read_reply(self, deadline: float) -> Reply:
        """Return the next reply, unredacted. Raise LostWorkerError if none comes by `deadline`."""
        assert self._channel, "send_request() must be called first"
        return self._channel.receive_reply(deadline)

    def _receive_worker_info(self) -> WorkerInfo:
        """Return the redacted reply to `Start`, and update `version` and `backend` from it.

        Raise UsageError or RunError if the backend cannot start or is not the requested build.
        """
        assert self._channel
        name = self.backend.name
        try:
            reply, _, output = self._channel.receive_reply(time.monotonic() + _START_TIMEOUT)
        except LostWorkerError as error:
            reply, output = Failure(0, messages.ERROR, Stage.LOAD, str(error)), error.output
        if isinstance(reply, Failure):
            if reply.kind == messages.ADAPTER_NOT_FOUND:
                raise UsageError(self._redact_message(reply))
            if reply.kind == messages.INVALID_OPTION:
                raise UsageError(f"{name}: {self._redact_message(reply)}")
            headline = f"{name} cannot start on {self.python}: {self._redact_message(reply)}"
            raise RunError("\n  ".join([headline, *self._redact_output(output).splitlines()[-8:]]))
        if not isinstance(reply, WorkerInfo) or reply.version != messages.VERSION:
            raise RunError(f"onnx-matrix was updated while {name} ran. Run it again.")
        is_pinned = self.backend.pinned_version or self.backend.snapshots
        if reply.shadowed_by and is_pinned and not self.backend.interpreter:
            raise RunError(
                f"{name} imports {reply.shadowed_by}, and not the build that it names. "
                "Remove that directory from its PYTHONPATH and sys.path."
            )
        self.version = reply.program_version or reply.packages.get(
            canonicalize_name(self.backend.package), ""
        )
        self.backend.check_release(self.version)
        self.backend = self.backend.drop_option_sets(reply.unavailable_options)
        details = {
            escape_surrogates(key): escape_surrogates(text)
            for key, text in self.secrets.redact_settings(reply.details).items()
        }
        return reply._replace(details=details)

    def _redact_message(self, failure: Failure) -> str:
        """Return the message of `failure`, redacted and with a long middle cut out."""
        return escape_surrogates(
            self.secrets.redact(failure.message, _EXCERPT_LENGTH, _EXCERPT_LENGTH)
        )

    def _redact_output(self, output: bytes, length: int = _EXCERPT_LENGTH) -> str:
        """Return the last `length` characters of `output`, decoded and redacted."""
        text = output[-TAIL_BYTES:].decode(errors="replace").strip()
        return self.secrets.redact(text, tail_length=length)
