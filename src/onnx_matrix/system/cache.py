"""The on-disk cache. An entry is a directory, and is used only after it is marked complete."""

import functools
import itertools
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from onnx_matrix.system.errors import RunError
from onnx_matrix.system.files import hold_lock, is_locked
from onnx_matrix.system.leases import acquire_lease, freeze_leases

logger = logging.getLogger(__name__)

_COMPLETION_MARKER = ".complete"  # Its modification time is the entry's last use.
# ONNX_MATRIX_CACHE may name a directory with unrelated content, so each entry has this file.
_OWNERSHIP_MARKER = ".onnx-matrix"
SECTIONS = (
    *("environments", "sources", "cases", "results", "reference", "archives"),
    *("downloads", "hub", "locale", "scratch"),
)


def get_cache_directory() -> Path:
    """Return the directory in ONNX_MATRIX_CACHE, or else the user's cache directory."""
    return _resolve_cache_directory(os.environ.get("ONNX_MATRIX_CACHE"))


@functools.cache
def _resolve_cache_directory(configured_path: str | None) -> Path:
    """Return `configured_path` as an absolute path, or the default if it is empty."""
    return (
        Path(configured_path).absolute()
        if configured_path
        else platformdirs.user_cache_path("onnx-matrix")
    )


def build_once(
    entry: Path,
    build: Callable[[Path], None],
    required_file: str = _COMPLETION_MARKER,
    description: str = "",
) -> Path:
    """Call `build` to fill `entry`, unless it is complete and has `required_file`. Return `entry`.

    A virtualenv cannot be moved, so the entry is built at its final path and marked complete last.
    If `description` is not empty, log whether the entry is reused, created or rebuilt. The caller
    must redact secrets in it.
    """
    if lease_if_complete(entry, required_file, description):
        return entry
    with lock_entry(entry):
        if lease_if_complete(entry, required_file, description):
            return entry
        if description:
            _log_build(entry, required_file, description)
        delete_entry(entry)
        claim_entry(entry)
        try:
            build(entry)
            (entry / _COMPLETION_MARKER).touch()
        except BaseException:
            delete_entry(entry)
            raise
    return entry


def _log_build(entry: Path, required_file: str, description: str) -> None:
    """Log that `entry` is about to be created or rebuilt, and why."""
    if (entry / _COMPLETION_MARKER).exists():
        logger.info("Rebuilding %s in %s: %s is missing", description, entry, required_file)
    elif (entry / _OWNERSHIP_MARKER).exists():
        logger.info("Rebuilding %s in %s: the previous build did not finish", description, entry)
    else:
        logger.info("Creating %s in %s: the cache has no entry with this key", description, entry)


@functools.cache  # Each worker looks up its environment, and one message is enough.
def _log_reuse(entry: Path, description: str) -> None:
    """Log that `entry` is reused, once per process."""
    logger.info("Reusing %s in %s: the entry with this key is complete", description, entry)


def lease_if_complete(entry: Path, required_file: str, description: str) -> bool:
    """Lease `entry`, and return whether it is complete and has `required_file`.

    If so, record the time of use, and log the reuse unless `description` is empty.
    """
    acquire_lease(get_cache_directory(), entry)
    is_complete = (entry / _COMPLETION_MARKER).exists() and (entry / required_file).exists()
    if is_complete:
        with suppress(OSError):  # The cache may be read-only.
            os.utime(entry / _COMPLETION_MARKER)
        if description:
            _log_reuse(entry, description)
    return is_complete


@contextmanager
def lock_entry(entry: Path) -> Iterator[None]:
    """Lease `entry`, and hold the exclusive lock for writing it."""
    acquire_lease(get_cache_directory(), entry)
    with hold_lock(_get_lock_path(entry), str(entry)):
        yield


def claim_entry(entry: Path) -> Path:
    """Create the cache entry `entry`, lease it until this process exits, and return it."""
    acquire_lease(get_cache_directory(), entry)
    return _create_entry(entry)


def _create_entry(entry: Path) -> Path:
    """Create the directory `entry` with its ownership marker, and return it.

    Raise RunError if it already has files but no marker.
    """
    entry.mkdir(parents=True, exist_ok=True)
    if not (entry / _OWNERSHIP_MARKER).exists():
        # Another process may have marked and filled the entry since that check.
        if any(entry.iterdir()) and not (entry / _OWNERSHIP_MARKER).exists():
            raise RunError(
                f"{entry} is not empty, and is not marked as a cache entry of onnx-matrix. "
                "Remove it, or set ONNX_MATRIX_CACHE to another directory."
            )
        (entry / _OWNERSHIP_MARKER).touch()
    return entry


def list_section_entries(section: str) -> list[Path]:
    """Return the sorted directories in `section` of the cache that have the ownership marker."""
    marked_entries = (
        marker.parent for marker in (get_cache_directory() / section).glob(f"*/{_OWNERSHIP_MARKER}")
    )
    return sorted(entry for entry in marked_entries if not entry.is_symlink())


def list_stale_entries(section: str, max_age_seconds: float) -> list[Path]:
    """Return the entries of `section` that were not built or used within `max_age_seconds`."""
    oldest_time = time.time() - max_age_seconds

    def is_recent(marker: Path) -> bool:
        """Return whether the file `marker` exists, and was modified after `oldest_time`."""
        with suppress(FileNotFoundError):
            return marker.stat().st_mtime > oldest_time
        return False

    return [
        entry
        for entry in list_section_entries(section)
        if not is_recent(entry / _COMPLETION_MARKER) and not is_recent(entry / _OWNERSHIP_MARKER)
    ]


def delete_entry(entry: Path) -> None:
    """Delete `entry` if it has the ownership marker.

    The marker is deleted last, so that an interrupted deletion can be repeated.
    """
    if not (entry / _OWNERSHIP_MARKER).exists():
        return
    (entry / _COMPLETION_MARKER).unlink(missing_ok=True)
    for path in [path for path in entry.iterdir() if path.name != _OWNERSHIP_MARKER]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    shutil.rmtree(entry, ignore_errors=True)


def delete_unused_entries(candidates: Iterable[Path]) -> dict[Path, set[int]]:
    """Delete the `candidates` that no live process leases. Return the others' process IDs."""
    used_entries = {}
    with freeze_leases(get_cache_directory()) as holders:
        for entry in candidates:
            if entry in holders:
                used_entries[entry] = holders[entry]
            else:
                delete_entry(entry)
                _get_lock_path(entry).unlink(missing_ok=True)
    return used_entries


def evict_oldest_entries(section: str, max_count: int) -> None:
    """Delete the unused entries of `section`, except the `max_count` that were written last."""
    entries = sorted(list_section_entries(section), key=lambda entry: entry.stat().st_mtime)
    if len(entries) > max_count:
        delete_unused_entries(entries[:-max_count])


def evict_beyond_size(section: str, max_bytes: int) -> None:
    """Delete the unused entries of `section` that were written first, down to `max_bytes`."""
    entries = sorted(list_section_entries(section), key=lambda entry: -entry.stat().st_mtime)
    totals = itertools.accumulate(compute_disk_usage([entry]) for entry in entries)
    if excess := [entry for entry, total in zip(entries, totals, strict=True) if total > max_bytes]:
        delete_unused_entries(excess)


def clear_section(section: str) -> dict[Path, set[int]]:
    """Delete the unused entries of `section`. Return the others, with any known process IDs."""
    if section != "scratch":
        return delete_unused_entries(list_section_entries(section))
    with _sweep_temporary_directories():
        return {entry: set() for entry in list_section_entries(section)}


def _get_lock_path(entry: Path) -> Path:
    """Return the path of the lock file of `entry`."""
    return entry.with_name(f"{entry.name}{_OWNERSHIP_MARKER}.lock")


@contextmanager
def reserve_temporary_directory() -> Iterator[Callable[[], Path]]:
    """Yield a function that returns a temporary directory, which it creates on the first call.

    The directory is deleted when the block ends. It is in the cache, since /tmp is often too small
    for a model. A killed process cannot delete its directories, so creating one first deletes those
    that are not locked.
    """
    with ExitStack() as stack:

        @functools.cache
        def get_directory() -> Path:
            with _sweep_temporary_directories() as parent:
                entry = _create_entry(Path(tempfile.mkdtemp(dir=parent)))
                stack.enter_context(hold_lock(entry / ".lock", ""))
            stack.callback(delete_entry, entry)
            return entry

        yield get_directory


@contextmanager
def _sweep_temporary_directories() -> Iterator[Path]:
    """Delete the temporary directories of dead processes, and yield their parent, locked."""
    parent = get_cache_directory() / "scratch"
    with hold_lock(parent / f"{_OWNERSHIP_MARKER}.lock", ""):
        for entry in list_section_entries("scratch"):
            with suppress(FileNotFoundError):  # Its owner has just removed it.
                if not is_locked(entry / ".lock"):
                    delete_entry(entry)
        yield parent


def compute_disk_usage(directories: Iterable[Path]) -> int:
    """Return the total size in bytes of the files in `directories`.

    Each inode counts once, since environments share most of their files through hard links.
    """
    files = (
        f"{parent}/{name}"  # A `Path` takes several times as long as the system call.
        for directory in directories
        for parent, _, names in os.walk(directory)
        for name in names
    )
    sizes = {}
    for file in files:
        with suppress(FileNotFoundError):  # A run in progress has just removed it.
            stat = os.lstat(file)
            sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())
