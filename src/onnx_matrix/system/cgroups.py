"""The CPU and memory limits of this process's control groups (v1 and v2), as in a container."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC_DIRECTORY = Path("/proc/self")


def read_cpu_limit() -> float:
    """Return the lowest CPU quota, in processors, or infinity if there is none."""
    limits = [math.inf]
    for directory in _find_group_directories("cpu"):
        match (
            _read_file(directory / "cpu.max")
            or _read_file(directory / "cpu.cfs_quota_us")
            + _read_file(directory / "cpu.cfs_period_us")
        ).split():
            case [quota, period] if quota.isdecimal():  # No quota is "max" in v2, and -1 in v1.
                limits.append(int(quota) / int(period))
    return min(limits)


def read_memory_limit() -> float:
    """Return the lowest memory limit, in bytes, or infinity if there is none."""
    values = []
    for directory in _find_group_directories("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            values.append(_read_file(directory / name).strip())
        # In v1 this includes the ancestors that a container's mount hides.
        statistics = _read_file(directory / "memory.stat")
        values += re.findall(r"^hierarchical_memory_limit (\d+)", statistics, re.MULTILINE)
    return min((int(value) for value in values if value.isdecimal()), default=math.inf)


def _find_group_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's group for `controller`, and of its ancestors."""
    groups: dict[str, PurePosixPath] = {}
    for line in _read_file(PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(group))
    for line in _read_file(PROC_DIRECTORY / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        filesystem_type, *_, options = filesystem.split(" ")
        key = {"cgroup": controller, "cgroup2": ""}.get(filesystem_type)
        if key not in groups or (key and key not in options.split(",")):
            continue
        root, mount_point = map(_unescape_path, mount.split(" ")[3:5])
        # A container may mount its own group as the root, under another name than the host's.
        parts = groups[key].relative_to(root).parts if groups[key].is_relative_to(root) else ()
        for depth in range(len(parts) + 1):
            yield Path(mount_point, *parts[:depth])


def _unescape_path(field: str) -> str:
    """Decode the octal escapes in a path from /proc/self/mountinfo."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_file(path: Path) -> str:
    """Return the text of `path`, or an empty string if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def get_processor_count() -> int:
    """Return how many processors this process can use, within its container's quota."""
    return math.ceil(min(os.process_cpu_count() or 1, read_cpu_limit()))


def get_memory_limit() -> int:
    """Return how many bytes this process can use, within its container's limit."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(physical_bytes, read_memory_limit()))
