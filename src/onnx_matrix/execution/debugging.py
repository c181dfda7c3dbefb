"""A worker whose case runs on the user's terminal, in a debugger."""

import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.content import DataSet
from onnx_matrix.execution.channel import LostWorkerError, Reply
from onnx_matrix.execution.client import Worker
from onnx_matrix.protocol import messages, wire
from onnx_matrix.protocol.messages import WorkerInfo
from onnx_matrix.records.result import Outcome
from onnx_matrix.system.cache import reserve_temporary_directory
from onnx_matrix.system.processes import make_worker_command


class DebuggedWorker(Worker):
    """A worker that buffers one case's requests, and runs them when the first reply is read."""

    def __init__(
        self, backend: Backend, debugger_command: Sequence[str], data_sets: list[DataSet]
    ) -> None:
        """Run the worker under `debugger_command`, or in pdb if that is empty."""
        super().__init__(backend)
        self._debugger_command, self._data_sets = debugger_command, data_sets
        self._requests = messages.encode(self.make_start_request())
        self._replies: deque[Reply] | None = None

    def wait_until_ready(self) -> WorkerInfo:
        """Return placeholder info. Loading may be what fails, so it happens in the debugger."""
        self.info = self.info or WorkerInfo(messages.VERSION, "", {}, {}, True, None, "", "")
        return self.info

    def send_request(self, request: messages.Request, value: Any = None) -> None:
        """Append `request` and its `value` to the buffer."""
        self._requests += messages.encode(request, value)

    def _read_reply(self, deadline: float) -> Reply:
        """Return the next reply, ignoring `deadline`. The first call runs the debugger."""
        if self._replies is None:
            self._replies = deque(self._run_debugger())
            if self._replies and isinstance(self._replies[0].message, WorkerInfo):
                self._replies.popleft()
        if not self._replies:
            raise LostWorkerError(Outcome.CRASH, "its process ended before it answered", b"")
        return self._replies.popleft()

    def _run_debugger(self) -> Iterator[Reply]:
        """Run the buffered requests in the debugger, and yield their replies after it exits."""
        with reserve_temporary_directory() as get_directory:
            directory = get_directory()
            (directory / "requests").write_bytes(b"".join(self._requests))
            (directory / "data_sets").write_bytes(
                wire.encode({}, [data[:2] for data in self._data_sets])
            )
            (directory / "replies").touch()
            command = make_worker_command(
                self.python, "debug", str(directory), "" if self._debugger_command else "pdb"
            )
            with subprocess.Popen([*self._debugger_command, *command], env=self.env) as debugger:
                while debugger.poll() is None:
                    with suppress(KeyboardInterrupt):  # Ctrl-C is for the debugger.
                        debugger.wait()
            with (directory / "replies").open("rb") as replies:
                while reply := messages.read(replies):
                    yield Reply(*reply, b"")
