"""Starting a runner process on this machine, and that process's connection to the host."""

import logging
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from onnx_matrix.system.errors import MatrixError, RunError, UsageError, format_internal_error
from onnx_matrix.system.secrets import Secrets
from onnx_matrix.system.tuning import configure_process

GRACE_SECONDS = 2  # For a worker, or an interrupted runner process, to exit by itself.
# Messages accumulate for this long, since waking the host for each would cost more than a case.
_FLUSH_SECONDS = 0.05
logger = logging.getLogger("onnx_matrix")


class RunFailure(msgspec.Struct):
    """Why a run cannot continue. It is not the outcome of a case."""

    message: str
    is_usage_error: bool = False

    @classmethod
    def from_error(cls, error: Exception, secrets: Secrets) -> RunFailure:
        """Return the failure that reports `error`, with `secrets` redacted."""
        is_anticipated = isinstance(error, MatrixError | OSError)
        message = str(error) if is_anticipated else format_internal_error(error)
        return cls(secrets.redact(message), isinstance(error, UsageError))

    def raise_error(self) -> NoReturn:
        """Raise this failure as a UsageError or a RunError."""
        raise (UsageError if self.is_usage_error else RunError)(self.message)


class Envelope[Message](msgspec.Struct):
    """What a runner process has produced since its last envelope."""

    messages: list[Message] = []
    log_lines: list[str] = []
    failure: RunFailure | None = None


def start_local_process(requests: Connection, replies: Connection, may_fork: bool) -> int:
    """Start a process that serves the two pipes, close them here, and return its id.

    A fork saves importing onnx-matrix again, but is safe only in a process with one thread.
    """
    with requests, replies:
        fds = [requests.fileno(), replies.fileno()]
        if not may_fork or len(list(Path("/proc/self").glob("task/*"))) != 1:
            source = f"from {__name__} import serve_descriptors; serve_descriptors()"
            command = [sys.executable, "-P", "-c", source, *map(str, fds)]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds)
            process.returncode = 0  # The caller reaps it.
            return process.pid
        if pid := os.fork():
            return pid
        try:
            # The host's locks and pipes must not stay open. Its objects still own their numbers.
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, null, *fds}:  # noqa: PTH208
                os.dup2(null, descriptor, inheritable=descriptor == 0)
            _serve_host(requests, replies)
        finally:
            os._exit(1)


class HostLink(logging.Handler):
    """A runner process's connection to the host. It forwards log records too."""

    def __init__(self, requests: Connection, replies: Connection) -> None:
        super().__init__()
        self.is_interrupted = False
        self._replies, self._envelope = replies, Envelope[Any]()
        self._send_lock, self._requests = threading.RLock(), queue.SimpleQueue[Any]()
        threading.Thread(target=self._read_requests, args=[requests], daemon=True).start()

    def receive_request(self) -> Any:
        """Send any queued messages, and return the next request, which is None after the last."""
        self.flush()
        return self._requests.get()

    def send_message(self, message: Any) -> None:
        """Queue `message`, which reaches the host within _FLUSH_SECONDS."""
        with self._send_lock:
            self._envelope.messages.append(message)

    def emit(self, record: logging.LogRecord) -> None:
        """Queue the text of `record` for the host's log."""
        with self._send_lock:
            self._envelope.log_lines.append(record.getMessage())

    def flush(self, failure: RunFailure | None = None) -> None:
        """Send the queued messages and log lines, and then any `failure`."""
        # An interrupt must not cut an envelope in two.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            with self._send_lock, suppress(OSError):
                envelope, self._envelope = self._envelope, Envelope()
                envelope.failure = failure
                if envelope.messages or envelope.log_lines or failure:
                    self._replies.send_bytes(msgspec.msgpack.encode(envelope))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _read_requests(self, requests: Connection) -> None:
        """Queue the host's requests, and interrupt the main thread if they end too early."""
        try:
            while True:
                while not requests.poll(_FLUSH_SECONDS):
                    self.flush()
                self._requests.put(request := requests.recv())
                if request is None:
                    return
        except EOFError, OSError:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(2 * GRACE_SECONDS)
        except Exception as error:
            self.flush(RunFailure.from_error(error, Secrets()))
        os._exit(1)


def _serve_host(requests: Connection, replies: Connection) -> NoReturn:
    """Run the job that the host sends on `requests`, report any error, and exit."""

    def interrupt_once(*_: object) -> None:
        """Raise KeyboardInterrupt, and ignore later signals, which would cut the clean-up short."""
        signal.signal(signal.SIGTERM, lambda *_: None)
        link.is_interrupted = True
        raise KeyboardInterrupt

    # The host decides what Ctrl-C means. SIG_IGN would be inherited by the workers.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    configure_process()
    link, secrets = HostLink(requests, replies), Secrets()
    try:  # The interrupt may also come after the job, while its last messages are being sent.
        try:
            signal.signal(signal.SIGTERM, interrupt_once)
            target, job, is_verbose = link.receive_request()
            logger.handlers, logger.propagate, secrets = [link], False, job.subject.secrets
            logger.setLevel(logging.INFO if is_verbose else logging.WARNING)
            pkgutil.resolve_name(target)(job, link)
        except Exception as error:
            link.flush(RunFailure.from_error(error, secrets))
        finally:
            link.flush()
    finally:
        os._exit(0)


def serve_descriptors() -> NoReturn:
    """Serve the two pipes whose descriptors are the command's arguments."""
    _serve_host(*map(Connection, map(int, sys.argv[1:])))
