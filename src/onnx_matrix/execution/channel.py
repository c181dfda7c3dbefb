"""Exchanging frames with one worker process, while monitoring its time, memory and output."""

import contextlib
import fcntl
import os
import resource
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx_matrix.execution.worker_process import WorkerProcess
from onnx_matrix.protocol import frames, messages
from onnx_matrix.records.result import Outcome

# Far more than a record stores, so that a secret at the start of the stored part is not truncated
# before it is redacted.
TAIL_BYTES = 64_000
_CHECK_INTERVAL_SECONDS = 0.05
# The first is less than the fastest backend takes for one reply.
_SLEEP_SECONDS_PER_REPLY, _MAX_SLEEP_SECONDS = 0.0001, 0.005
_PIPE_BYTES = 16 * resource.getpagesize()  # One read of this size empties a pipe.
_MAX_WRITE_PARTS = 512  # Well below IOV_MAX, which is 1024 on Linux and macOS.


class Reply(NamedTuple):
    """A worker's reply to one request."""

    message: messages.Reply
    value: Any
    output: bytes  # The tail of the worker's stdout and stderr during the request.


class LostWorkerError(Exception):
    """The worker exited or was killed. `output` is the tail of its stdout and stderr."""

    def __init__(
        self,
        outcome: Outcome,
        message: str,
        output: bytes,
        signal_name: str = "",
        has_lost_server: bool = False,
    ) -> None:
        super().__init__(message)
        self.outcome, self.output, self.signal_name = outcome, output, signal_name
        self.has_lost_server = has_lost_server  # Whether the fork server exited before the worker.


class Channel:
    """A worker process and the pipes to it.

    Replies come in the order of the requests. Any number may be sent before the first is read.
    """

    def __init__(
        self,
        python: str,
        env: Mapping[str, str],
        memory_limit: float,
        previous_process: WorkerProcess | None,
    ) -> None:
        """Fork a worker from `previous_process`, or else start the interpreter `python`.

        `memory_limit` is in bytes. The caller must close `process` when it needs no more workers.
        """
        child_request_fd, self._request_fd = os.pipe()
        self._reply_fd, child_reply_fd = os.pipe()
        child_fds = [child_request_fd, child_reply_fd]
        if previous_process and previous_process.fork_worker(child_fds):
            self.process = previous_process
        else:
            if previous_process:
                previous_process.close()
            self.process = WorkerProcess(python, env, child_fds)
        for descriptor in child_fds:
            os.close(descriptor)
        self._output_fd = self.process.output_fd
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # A larger pipe takes a batch in one write.
                fcntl.fcntl(self._request_fd, fcntl.F_SETPIPE_SZ, 4 * _PIPE_BYTES)
        os.set_blocking(self._request_fd, False)
        os.set_blocking(self._output_fd, False)
        self._poll = select.poll()
        self._poll.register(self._reply_fd, select.POLLIN)
        self._poll.register(self._output_fd, select.POLLIN)
        self._memory_limit = memory_limit
        # Requests are encoded only as the pipe drains, since encoding copies their tensors.
        self._queued_requests: deque[tuple[messages.Request, Any]] = deque()
        self._write_buffers: deque[memoryview] = deque()
        self._read_buffer = bytearray()
        self._frames: deque[bytearray] = deque()
        self._output_tails = deque([b""])  # One for each request. The last is incomplete.
        self._sent_count = self._received_count = 0
        self._is_eof = self._is_corrupt = self._is_pipe_full = False
        self._exit_status: int | None = None

    @property
    def is_usable(self) -> bool:
        """Whether the process is alive or replies are pending.

        If it exited with replies pending, `receive_reply` reports that for the right request.
        """
        return self._sent_count > self._received_count or self.process.is_worker_alive

    def send_request(self, request: messages.Request, value: Any = None) -> None:
        """Queue `request`. It is written during `receive_reply`, so `value` must not change."""
        self._queued_requests.append((request, value))
        self._sent_count += 1
        self._poll.register(self._request_fd, select.POLLOUT)

    def expect_reply(self) -> None:
        """Count one reply that the worker sends without a request on this channel."""
        self._sent_count += 1

    def receive_reply(self, deadline: float) -> Reply:
        """Return the reply to the oldest pending request.

        Raise LostWorkerError if the worker exits, corrupts the pipe, or exceeds its memory limit or
        the monotonic time `deadline`.
        """
        if not self._frames:
            self._wait_for_replies(deadline)
        if not self._frames and not self._is_corrupt:
            raise self._reap_worker()
        try:
            if not self._frames:
                raise messages.CorruptMessageError
            message, value = messages.decode(self._frames.popleft())
        except messages.CorruptMessageError as error:
            raise self._kill_worker(
                Outcome.CRASH, "it wrote over its channel to the host"
            ) from error
        self._received_count += 1
        if len(self._output_tails) == 1:
            self._read_output()
        return Reply(
            message, value, self._output_tails.popleft() if len(self._output_tails) > 1 else b""
        )

    def close_request_pipe(self) -> None:
        """Send EOF to the worker, which then exits. Later calls do nothing."""
        if self._request_fd >= 0:
            os.close(self._request_fd)
            self._request_fd = -1

    def close(self, grace_seconds: float = 0) -> int:
        """Kill the worker and its descendants after `grace_seconds`, and return its exit status."""
        if self._exit_status is None:
            self.close_request_pipe()
            self._exit_status = self.process.end_worker(grace_seconds)
            self._read_output()
            os.close(self._reply_fd)
        return self._exit_status

    def _wait_for_replies(self, deadline: float) -> None:
        """Do I/O until all pending replies are read, or one is and a check interval has passed.

        Replies cost less when they are read together. EOF or a corrupt frame also ends the wait.
        """
        next_check_time = time.monotonic() + _CHECK_INTERVAL_SECONDS
        while (pending_count := self._sent_count - self._received_count - len(self._frames)) > 0:
            if self._is_eof or self._is_corrupt:
                return
            if time.monotonic() > next_check_time:
                if self._frames:
                    return
                self._check_limits(deadline)
                next_check_time = time.monotonic() + _CHECK_INTERVAL_SECONDS
            # Waking this thread for each small reply would cost both sides more than the reply.
            if (
                pending_count > 4
                and not (self._write_buffers or self._queued_requests)
                and not self._is_pipe_full
            ):
                time.sleep(min(pending_count * _SLEEP_SECONDS_PER_REPLY, _MAX_SLEEP_SECONDS))
            self._is_pipe_full = False
            for descriptor, _ in self._poll.poll(1000 * _CHECK_INTERVAL_SECONDS):
                if descriptor == self._output_fd:
                    self._read_output()
                elif descriptor == self._request_fd:
                    self._write_requests()
                else:
                    self._read_replies()

    def _write_requests(self) -> None:
        """Write as much of the queued requests as the pipe takes without blocking."""
        if not self._write_buffers:
            self._encode_requests()
        try:
            written_bytes = os.writev(self._request_fd, self._write_buffers)
        except BrokenPipeError:
            self._queued_requests.clear()  # EOF on the reply pipe will report the exit.
            written_bytes = sum(map(len, self._write_buffers))
        while self._write_buffers and written_bytes >= len(self._write_buffers[0]):
            written_bytes -= len(self._write_buffers.popleft())
        if written_bytes:
            self._write_buffers[0] = self._write_buffers[0][written_bytes:]
        if not self._write_buffers and not self._queued_requests:
            self._poll.unregister(self._request_fd)

    def _encode_requests(self) -> None:
        """Encode enough of `_queued_requests` into `_write_buffers` to fill the pipe."""
        size = 0
        while (
            self._queued_requests
            and size < 4 * _PIPE_BYTES
            and len(self._write_buffers) < _MAX_WRITE_PARTS
        ):
            parts = messages.encode(*self._queued_requests.popleft())
            self._write_buffers.extend(map(memoryview, parts))
            size += sum(map(len, parts))

    def _read_chunk(self, descriptor: int) -> bytes:
        """Read once from `descriptor`, and set `_is_pipe_full` if it was more than half full."""
        chunk = os.read(descriptor, _PIPE_BYTES)
        self._is_pipe_full |= len(chunk) > _PIPE_BYTES // 2
        return chunk

    def _read_replies(self) -> None:
        """Read from the reply pipe, and move each complete frame to `_frames`."""
        chunk = self._read_chunk(self._reply_fd)
        self._is_eof = not chunk
        self._read_buffer += chunk
        try:
            while len(self._read_buffer) >= frames.PREFIX.size:
                if len(self._read_buffer) < (size := messages.get_message_size(self._read_buffer)):
                    return
                if size < _PIPE_BYTES:
                    frame = self._read_buffer[:size]
                    del self._read_buffer[:size]
                else:  # A large frame takes over the buffer, which avoids a copy.
                    frame, self._read_buffer = self._read_buffer, self._read_buffer[size:]
                    del frame[size:]
                self._frames.append(frame)
        except messages.CorruptMessageError:
            self._is_corrupt = True

    def _read_output(self) -> None:
        """Read any available stdout and stderr into `_output_tails`, split by request."""
        with contextlib.suppress(BlockingIOError):
            parts = (self._output_tails[-1] + self._read_chunk(self._output_fd)).split(
                messages.END_OF_OUTPUT
            )
            self._output_tails.pop()
            self._output_tails.extend(part[-TAIL_BYTES:] for part in parts)

    def _check_limits(self, deadline: float) -> None:
        """Kill the worker and raise if it is past `deadline` or over its memory limit."""
        if time.monotonic() > deadline:
            raise self._kill_worker(Outcome.TIMEOUT, "it did not answer in time")
        if self.process.get_resident_bytes() > self._memory_limit:
            limit = f"{self._memory_limit / 2**30:.3g} GB"
            raise self._kill_worker(
                Outcome.CRASH, f"it was stopped for using more than {limit} of memory"
            )

    def _kill_worker(self, outcome: Outcome, message: str) -> LostWorkerError:
        """Kill the worker, and return the error with `outcome` and `message`."""
        self.close()
        return LostWorkerError(outcome, message, self._output_tails[0])

    def _reap_worker(self) -> LostWorkerError:
        """Wait for the worker to exit, and return the error that names its status or signal."""
        status = self.close(grace_seconds=2)
        subject = "the parent of its process" if self.process.has_lost_server else "its process"
        if status >= 0:
            message, name = f"{subject} exited with status {status}", ""
        else:
            name = next((item.name for item in signal.Signals if item == -status), str(-status))
            message = f"{subject} was killed by signal {name}"
        return LostWorkerError(
            Outcome.CRASH, message, self._output_tails[0], name, self.process.has_lost_server
        )
