"""The operating-system process of a worker, which a fork server provides where that is safe."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Mapping, Sequence

from onnx_matrix.protocol.messages import FORK_SERVER_MESSAGE
from onnx_matrix.system.processes import SupervisedProcess, make_worker_command

_TIMEOUT = 30  # For a fork server to fork or to reap a worker, in seconds.


class WorkerProcess:
    """A supervised interpreter that is the first worker, or becomes a fork server for many.

    `worker/fork_server.py` decides which, once it has imported the backend.
    """

    def __init__(self, python: str, env: Mapping[str, str], pipe_fds: Sequence[int]) -> None:
        """Start the interpreter `python`, whose first worker gets the two `pipe_fds`."""
        self._control, child_control = socket.socketpair(socket.AF_UNIX, socket.SOCK_STREAM)
        with child_control:
            fds = [*pipe_fds, child_control.fileno()]
            command = make_worker_command(python, "server", *map(str, fds))
            self._process = SupervisedProcess(command, env, fds)
        self.output_fd = self._process.output.fileno()
        self._worker_pid: int | None = None  # Of the latest forked worker.
        self.has_lost_server = False  # Whether the fork server exited before its worker.

    @property
    def is_fork_server(self) -> bool:
        """Whether the interpreter has forked a worker, and has not been lost since."""
        self._worker_pid = self._worker_pid or self._receive_control(0)
        return bool(self._worker_pid)

    @property
    def is_worker_alive(self) -> bool:
        """Whether the current worker has not exited."""
        if self.is_fork_server:
            return not self._poll_control(0)
        return self._process.supervisor.poll() is None

    def fork_worker(self, pipe_fds: Sequence[int]) -> bool:
        """Start the next worker on `pipe_fds`, and return whether a fork server was there to."""
        with contextlib.suppress(ConnectionError):
            if self.is_fork_server:
                socket.send_fds(self._control, [b"f"], pipe_fds)
                self._process.forget_descendants()
                self._worker_pid = self._receive_control(_TIMEOUT)
                return bool(self._worker_pid)
        return False

    def get_resident_bytes(self) -> int:
        """Return the resident memory of the worker and its descendants, in bytes."""
        return self._process.get_resident_bytes(includes_program=not self.is_fork_server)

    def end_worker(self, grace_seconds: float = 0) -> int:
        """Kill the worker and its descendants after `grace_seconds`, and return its exit status."""
        if self.is_fork_server and self._worker_pid:
            if not self._poll_control(grace_seconds):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._worker_pid, signal.SIGKILL)
            if (status := self._receive_control(_TIMEOUT)) is not None:
                return status
            self._worker_pid, self.has_lost_server = None, True
        return self._process.terminate(grace_seconds)

    def close(self, grace_seconds: float = 0) -> None:
        """Kill every process after `grace_seconds`, and release the descriptors."""
        self._control.close()
        self._process.terminate(grace_seconds)
        self._process.output.close()

    def _poll_control(self, timeout: float) -> bool:
        """Return whether a message or EOF arrives on the control socket in `timeout` seconds."""
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        return bool(poll.poll(1000 * timeout))

    def _receive_control(self, timeout: float) -> int | None:
        """Return the next message of the control socket, or None at EOF or after `timeout`."""
        with contextlib.suppress(ConnectionError):
            if self._poll_control(timeout) and (
                data := self._control.recv(FORK_SERVER_MESSAGE.size)
            ):
                return int(FORK_SERVER_MESSAGE.unpack(data)[0])
        return None
