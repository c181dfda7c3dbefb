"""Detects the death of an adapter's child process, after which every later case would fail."""

from __future__ import annotations

import os
from pathlib import Path


class ChildProcessMonitor:
    """Tracks the worker's child processes from one request to the next."""

    def __init__(self) -> None:
        self._children_file = Path(f"/proc/self/task/{os.getpid()}/children")
        self._is_supported, self._child_pids = self._children_file.exists(), set[str]()

    def record_children(self) -> None:
        """Store the ids of the current child processes. Call this after a successful request."""
        if self._is_supported:
            try:
                # Most adapters have no child, and waitid detects that much faster than /proc.
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                self._child_pids = set()
            else:
                self._child_pids = set(self._children_file.read_text().split())

    def has_child_died(self, error: BaseException) -> bool:
        """Return whether a recorded child has exited, or `error` indicates a closed connection."""
        return isinstance(error, (EOFError, ConnectionError)) or not all(
            map(_is_alive, self._child_pids)
        )


def _is_alive(pid: str) -> bool:
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
