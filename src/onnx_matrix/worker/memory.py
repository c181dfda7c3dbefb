"""Measures the memory of a worker, and of every process that its backend starts."""

from __future__ import annotations

import ctypes
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")
_GPU_DEVICE = re.compile(r"/dev/(nvidia\d|dri/|kfd|dxg|accel)")


class MemoryMeter:
    """Measures memory in bytes, as if the worker had prepared no model before the current one."""

    def __init__(self) -> None:
        self._bytes_at_start = _read_worker_memory()[0]
        self._offset = self._worker_peak = 0
        self._child_faults = _get_exited_children_usage().ru_minflt

    def start_model(self) -> None:
        """Reset the peaks, and exclude the memory that earlier models still occupy."""
        release_free_memory()
        for process in ("self", *_find_child_processes()):
            _reset_peak(process)
        self._offset, self._worker_peak = self._bytes_at_start - _read_worker_memory()[0], 0
        self._child_faults = _get_exited_children_usage().ru_minflt

    def save_peak(self) -> None:
        """Store the worker's peak. Call this before onnx-matrix itself allocates memory."""
        self._worker_peak = max(self._worker_peak, _read_worker_memory()[1])

    def discard_peak(self) -> None:
        """Reset the worker's peak, to exclude what onnx-matrix allocated since `save_peak`."""
        _reset_peak("self")

    def get_worker_resident_bytes(self) -> int:
        """Return the resident size of the worker alone."""
        return _read_worker_memory()[0]

    def get_resident_bytes(self) -> int:
        """Return the total resident size of the worker and the backend's processes."""
        children = (_read_sizes(pid, "status").get("VmRSS", 0) for pid in _find_child_processes())
        return self.get_worker_resident_bytes() + sum(children)

    def get_peak_bounds(self) -> tuple[int, int]:
        """Return a lower and an upper bound on the peak of all the processes together.

        They are equal without child processes. Children share pages, and reach their peaks at
        other times. Of those that have exited, the system keeps only the largest peak.
        """
        self.save_peak()
        worker_peak, children = self._worker_peak + self._offset, _find_child_processes()
        private_bytes = sum(
            _read_sizes(pid, "smaps_rollup").get("Private_Dirty", 0) for pid in children
        )
        child_peaks = sum(_read_sizes(pid, "status").get("VmHWM", 0) for pid in children)
        exited_usage = _get_exited_children_usage()
        if exited_usage.ru_minflt != self._child_faults:
            child_peaks += _convert_max_rss_to_bytes(exited_usage.ru_maxrss)
        lower_bound = max(
            worker_peak, self.get_worker_resident_bytes() + self._offset + private_bytes
        )
        return lower_bound, max(lower_bound, worker_peak + child_peaks)


def has_open_gpu() -> bool:
    """Return whether the worker or a child has opened a GPU, whose memory is not resident."""
    for process in ("self", *_find_child_processes()):
        for descriptor in (_PROC / process / "fd").glob("*"):
            with suppress(OSError):
                if _GPU_DEVICE.match(str(descriptor.readlink())):
                    return True
    return False


def release_free_memory() -> None:
    """Return the allocator's free pages to the system, if the C library has `malloc_trim`."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _find_child_processes() -> list[str]:
    """Return the ids of the supervisor's descendants, except the worker.

    The search starts at the supervisor, since it adopts the backend's daemons.
    """
    processes = [str(os.getppid())]
    for process in processes:
        for path in (_PROC / process).glob("task/*/children"):
            with suppress(OSError):
                processes += path.read_text().split()
    return [process for process in processes[1:] if process != str(os.getpid())]


def _read_worker_memory() -> tuple[int, int]:
    """Return the worker's resident bytes, and their peak since it was last reset."""
    if sizes := _read_sizes("self", "status"):
        return sizes["VmRSS"], sizes["VmHWM"]
    peak = _convert_max_rss_to_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return peak, peak


def _read_sizes(process: str, file_name: str) -> dict[str, int]:
    """Return the sizes in /proc/`process`/`file_name`, in bytes, or {} if it is unreadable."""
    try:
        text = (_PROC / process / file_name).read_text(errors="replace")
    except OSError:  # The process has exited, or the system has no /proc.
        return {}
    return {name: int(size) << 10 for name, size in re.findall(r"(\w+):\s*(\d+) kB", text)}


def _reset_peak(process: str) -> None:
    """Reset the peak resident size (VmHWM) of `process`, where the system allows it."""
    with suppress(OSError):
        (_PROC / process / "clear_refs").write_text("5")


def _get_exited_children_usage() -> resource.struct_rusage:
    """Return the resource usage of the child processes that have exited."""
    return resource.getrusage(resource.RUSAGE_CHILDREN)


def _convert_max_rss_to_bytes(max_rss: int) -> int:
    """Convert `ru_maxrss`, which is in bytes on macOS and in KiB elsewhere."""
    return max_rss if sys.platform == "darwin" else max_rss << 10
