"""Runner processes: the one mechanism for parallel work, on this machine or another.

A runner process calls one function of onnx-matrix with a job. The host sends it pickled requests,
and it replies with typed messages, so nothing that it sends is ever unpickled.
"""

import logging
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

import msgspec

from onnx_matrix.runner.host_link import GRACE_SECONDS, Envelope, logger, start_local_process
from onnx_matrix.runner.remote import relay_to_remote
from onnx_matrix.system.errors import MatrixError, RunError

LOCAL = ""  # In place of an execnet specification.


class RunnerProcess[Message]:
    """The host's end of a process that calls `target(job, link)`, with a `HostLink`.

    `target` is `module:function`, and `job.subject` is the backend whose secrets are redacted.
    `spec` is an execnet specification, or LOCAL.
    """

    def __init__(
        self, spec: str, target: str, job: Any, message_type: type[Message], may_fork: bool
    ) -> None:
        """Start the process. `may_fork` must be false if the job uses a device."""
        self.spec = spec
        self._decoder = msgspec.msgpack.Decoder(Envelope[message_type])  # type: ignore[valid-type]
        child_requests, self._requests = Pipe(duplex=False)
        self._replies, child_replies = Pipe(duplex=False)
        self._pid = 0
        if spec == LOCAL:
            self._pid = start_local_process(child_requests, child_replies, may_fork)
        else:
            arguments = (spec, child_requests, child_replies)
            threading.Thread(target=relay_to_remote, args=arguments, daemon=True).start()
        self.send_request((target, job, logger.isEnabledFor(logging.INFO)))

    def fileno(self) -> int:
        """Return the descriptor that is readable when `receive_messages` would not block."""
        return self._replies.fileno()

    def send_request(self, request: Any) -> None:
        """Send `request`. None ends the requests. A lost process shows in `receive_messages`."""
        with suppress(OSError):
            self._requests.send_bytes(pickle.dumps(request))

    def receive_messages(self) -> Iterator[Message]:
        """Yield the messages of the next envelope, and then raise any failure in it.

        Raise EOFError if the process has exited.
        """
        try:
            envelope: Envelope[Message] = self._decoder.decode(self._replies.recv_bytes())
        except OSError as error:  # It exited in the middle of an envelope.
            raise EOFError from error
        for line in envelope.log_lines:
            logger.info("%s", line)
        yield from envelope.messages
        if envelope.failure:
            envelope.failure.raise_error()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the process, unless its requests were ended with None."""
        self._requests.close()

    def drain_messages(self, deadline: float) -> list[Message]:
        """Interrupt the process, and return its last messages. Kill it at the time `deadline`."""
        messages: list[Message] = []
        self.interrupt()
        with suppress(EOFError):
            while not self._replies.closed and self._replies.poll(deadline - time.monotonic()):
                with suppress(MatrixError):
                    for message in self.receive_messages():
                        messages.append(message)
        self._replies.close()
        if pid := self._pid:
            self._pid = 0
            with suppress(ChildProcessError):  # The system reaps it if SIGCHLD is ignored.
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        return messages


def wait_for_messages[Process: RunnerProcess[Any]](processes: Sequence[Process]) -> list[Process]:
    """Return those of `processes` that have an envelope or have exited, once there is one."""
    return wait(processes)  # type: ignore[arg-type, return-value]


def receive_until[Message](
    processes: Sequence[RunnerProcess[Message]], is_last: Callable[[Message], bool], purpose: str
) -> Iterator[Message]:
    """Yield the messages of `processes` as they arrive, until each has sent its last one.

    Raise the error that one of them reports, or a RunError that names `purpose` if one exits early.
    """
    running = list(processes)
    while running:
        for process in wait_for_messages(running):
            try:
                for message in process.receive_messages():
                    if is_last(message):
                        running.remove(process)
                    yield message
            except EOFError:
                name = f"the {purpose} process {process.spec}".strip()
                raise RunError(f"{name} exited unexpectedly") from None


def stop_processes[Message](processes: Sequence[RunnerProcess[Message]]) -> list[Message]:
    """Interrupt `processes`, wait for them to exit, and return the messages in transit."""
    for process in processes:
        process.interrupt()
    deadline = time.monotonic() + 2 * GRACE_SECONDS
    return [message for process in processes for message in process.drain_messages(deadline)]
