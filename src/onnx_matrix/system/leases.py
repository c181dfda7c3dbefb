"""Record which cache entries live processes use, so that those are not deleted.

Each process lists its entries in one file, which it keeps locked until it exits. A lock on each
entry would need a file descriptor for each of thousands of archives.
"""

import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx_matrix.system.files import hold_lock, is_locked

_DIRECTORY_NAME = "onnx-matrix-leases"
_descriptors: dict[Path, int] = {}  # This process's lease file, by cache directory.
_leased_entries: set[Path] = set()
os.register_at_fork(after_in_child=_descriptors.clear)  # A child needs a lease file of its own.


def acquire_lease(cache_directory: Path, entry: Path) -> None:
    """Protect `entry`, which need not exist yet, from deletion until this process exits."""
    if entry in _leased_entries:
        return
    try:
        with _lock_lease_files(cache_directory) as directory:
            descriptor = _descriptors.get(cache_directory)
            if descriptor is None or not os.fstat(descriptor).st_nlink:
                _delete_expired_leases(directory)
                descriptor, _ = tempfile.mkstemp(".lease", f"{os.getpid()}-", directory)
                os.fchmod(descriptor, 0o644)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                _descriptors[cache_directory] = descriptor
            os.write(descriptor, os.fsencode(f"{entry.parent.name}/{entry.name}\0"))
    except OSError as error:
        # The complete entries of a read-only cache are still usable.
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
    _leased_entries.add(entry)


@contextmanager
def freeze_leases(cache_directory: Path) -> Iterator[dict[Path, set[int]]]:
    """Yield the process IDs that use each entry. No lease is granted until the block ends."""
    with _lock_lease_files(cache_directory) as directory:
        _delete_expired_leases(directory)
        holders: dict[Path, set[int]] = {}
        for path in directory.glob("*.lease"):
            process_id = int(path.name.partition("-")[0])
            for name in os.fsdecode(path.read_bytes()).split("\0")[:-1]:
                holders.setdefault(cache_directory / name, set()).add(process_id)
        yield holders


@contextmanager
def _lock_lease_files(cache_directory: Path) -> Iterator[Path]:
    """Yield the directory of the lease files, and hold its lock."""
    directory = cache_directory / _DIRECTORY_NAME
    with hold_lock(directory / "lock", "the cache"):
        yield directory


def _delete_expired_leases(directory: Path) -> None:
    """Delete the lease files in `directory` whose process has exited."""
    for path in directory.glob("*.lease"):
        if not is_locked(path):
            path.unlink()
