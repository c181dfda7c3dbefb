"""Read, write, lock and hash files, and format their paths."""

import fcntl
import hashlib
import itertools
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.text import print_notice


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, or else unchanged."""
    absolute_path = path.absolute()
    return str(
        absolute_path.relative_to(Path.cwd()) if absolute_path.is_relative_to(Path.cwd()) else path
    )


@contextmanager
def hold_lock(lock_path: Path, resource_name: str) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, which the system releases if this process dies.

    After a wait of one second, print a message that names `resource_name`, unless that is empty.
    """
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with lock_path.open("a") as file:
        notice_time = time.monotonic() + 1
        while not _try_lock(file):
            if resource_name and time.monotonic() > notice_time:
                print_notice(
                    f"Waiting for another onnx-matrix process, which is using {resource_name}"
                )
                resource_name = ""
            time.sleep(0.02)
        yield


def is_locked(lock_path: Path) -> bool:
    """Return whether any process holds the lock on `lock_path`."""
    with lock_path.open("a") as file:
        return not _try_lock(file)


def _try_lock(file: IO[str]) -> bool:
    """Try to lock `file` exclusively without blocking, and return whether that succeeded."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, read without a buffer.

    `Path.read_bytes` allocates one, which takes longer than reading a small file.
    """
    with path.open("rb", buffering=0) as file:
        return file.readall()


def read_text(path: Path) -> str:
    """Return the text of `path`, without any byte order mark. Raise UsageError if not UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{format_path(path)}: not UTF-8 text. Save it as UTF-8.") from error


def find_imported_files(path: Path, *search_directories: Path) -> list[Path]:
    """Return the Python file `path` and the local files that it imports, transitively.

    Modules are searched for in the directory of `path` and in `search_directories`.
    """
    paths = [path]
    for file in paths:
        for line in re.findall(rb"(?m)^\s*(?:from +(\w+)|import +([\w., ]+))", file.read_bytes()):
            names = re.findall(r"(?:^|,) *(\w+)", b"".join(line).decode())
            for name, directory in itertools.product(names, [path.parent, *search_directories]):
                module_paths = [
                    directory / f"{name}.py",
                    *sorted(directory.glob(f"{name}/**/*.py")),
                ]
                paths += [
                    candidate
                    for candidate in module_paths
                    if candidate.is_file() and candidate not in paths
                ]
    return paths


def get_file_version(path: bytes) -> tuple[int, ...]:
    """Return a value that changes when the file `path` is written or replaced."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_ino, status.st_size, status.st_ctime_ns


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: str | bytes, is_durable: bool = True) -> None:
    """Replace the file `path` with `content` atomically. On failure, leave it unchanged.

    With `is_durable`, wait for the disk, so that the content survives a loss of power.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)
