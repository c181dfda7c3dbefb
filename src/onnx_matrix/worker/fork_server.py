"""A fork server: a process that has imported a backend and run nothing, and forks each worker.

It has one worker at a time. `execution/worker_process.py` is the other end of its control socket.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import random
import signal
import socket
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..protocol.messages import FORK_SERVER_MESSAGE

_PR_SET_CHILD_SUBREAPER = 36


class ForkServer:
    """Serves requests on the socket `control_fd`. `pipe_fds` are the worker's two pipes."""

    def __init__(self, control_fd: int, pipe_fds: Sequence[int]) -> None:
        self._control, self._pipe_fds = socket.socket(fileno=control_fd), pipe_fds
        self._control.set_inheritable(False)
        # These are the threads of numpy's BLAS, which handles forks. Any later one may not.
        self._initial_thread_count = _count_threads()

    def can_fork(self) -> bool:
        """Return whether the system supports the server, and no thread or child would be lost."""
        try:
            has_children = bool(_list_children())
        except OSError:
            return False
        has_threads = threading.active_count() > 1 or _count_threads() > self._initial_thread_count
        handles_sigchld = signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL
        return not (has_children or has_threads or handles_sigchld)

    def serve(self) -> None:
        """Fork a worker now, and another on each request. This returns only in the workers."""
        # Adopt the descendants of a worker, so that they can be killed with it.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        random_state = random.getstate()
        while worker_pid := _fork_process():
            with open(os.devnull, "rb") as null:  # noqa: PTH123
                for descriptor in self._pipe_fds:  # The host must see EOF when the worker exits.
                    os.dup2(null.fileno(), descriptor, inheritable=False)
            self._control.send(FORK_SERVER_MESSAGE.pack(_wait_for_worker(worker_pid)))
            if not (received_fds := socket.recv_fds(self._control, 1, len(self._pipe_fds))[1]):
                exit_process()
            os.waitpid(worker_pid, 0)
            for received, descriptor in zip(received_fds, self._pipe_fds):
                os.dup2(received, descriptor, inheritable=False)
                os.close(received)
        self._control.send(FORK_SERVER_MESSAGE.pack(os.getpid()))  # It precedes every reply.
        self._control.close()
        random.setstate(random_state)  # Python has reseeded it, and the adapter may have a seed.
        atexit._clear()  # What the imports have created is the server's to clean up.


def exit_process() -> NoReturn:
    """Run this process's exit handlers, and exit without finalizing the objects that it shares."""
    atexit._run_exitfuncs()
    os._exit(0)


def _wait_for_worker(worker_pid: int) -> int:
    """Return the worker's exit status, once it has exited and its descendants are killed.

    It is not reaped, so that its id names no other process if the host is about to kill it.
    """
    info = os.waitid(os.P_PID, worker_pid, os.WEXITED | os.WNOWAIT)
    assert info
    while orphans := set(_list_children()) - {worker_pid}:
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status


def _fork_process() -> int:
    """Return the result of `os.fork`, without Python's warning about the threads of BLAS."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _count_threads() -> int:
    """Return the number of this process's native threads, or 0 if /proc does not tell."""
    return len(list(Path("/proc/self").glob("task/*")))


def _list_children() -> list[int]:
    """Return the ids of this process's children, zombies included."""
    return list(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
