"""Resolves Git LFS pointers. git-lfs runs in a temporary repository: the user's is only read."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.system.cache import build_once, get_cache_directory
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.files import compute_file_digest, hold_lock, read_bytes
from onnx_matrix.system.processes import get_isolated_variables, run_tool
from onnx_matrix.system.text import format_byte_size, print_notice

_POINTER = re.compile(
    rb"version https://git-lfs\S+\s.*?oid sha256:([0-9a-f]{64})\s+size (\d+)", re.S
)
_MAX_POINTER_BYTES = 1024
_TRANSPORT_SETTINGS = ("lfs.", "remote.", "http.", "credential.", "url.")


def get_size(path: Path) -> tuple[int, bool]:
    """Return the size of `path`, or of its target if it is a pointer, and whether it is one."""
    try:
        pointer = _read_pointer(path)
        return (pointer[1], True) if pointer else (path.stat().st_size, False)
    except OSError:
        return 0, False  # Opening the case reports the error.


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of `path`, or of its target if it is a pointer."""
    return pointer[0] if (pointer := _read_pointer(path)) else compute_file_digest(path)


def get_download_size(path: Path) -> int:
    """Return the total size of the uncached targets of the pointers at or under `path`."""
    if path.is_dir():
        return sum(map(get_download_size, path.iterdir()))
    pointer = _read_pointer(path) if path.is_file() else None
    return pointer[1] if pointer and not _get_cache_entry(pointer[0]).exists() else 0


def resolve_pointer(
    path: Path, get_temporary_directory: Callable[[], Path], keep_download: bool
) -> Path:
    """Return `path` or, if it is a pointer, a verified copy of its target.

    The copy is under `get_temporary_directory()`. With `keep_download` it is cached too.
    """
    if not (pointer := _read_pointer(path)):
        return path
    digest, size = pointer
    if keep_download or _get_cache_entry(digest).exists():
        directory = build_once(
            _get_cache_entry(digest), lambda entry: _download(path, digest, size, entry)
        )
        copy = Path(tempfile.mkdtemp(dir=get_temporary_directory()), path.name)
        copy.symlink_to(directory / "file")
        return copy
    directory = Path(tempfile.mkdtemp(dir=get_temporary_directory()))
    _download(path, digest, size, directory)
    return (directory / "file").rename(directory / path.name)


def _read_pointer(path: Path) -> tuple[str, int] | None:
    """Return the SHA-256 and size in the pointer file `path`, or None if it is not a pointer."""
    match = path.stat().st_size <= _MAX_POINTER_BYTES and _POINTER.match(read_bytes(path))
    return (match[1].decode(), int(match[2])) if match else None


def _get_cache_entry(digest: str) -> Path:
    """Return the cache directory for the download with the SHA-256 `digest`."""
    return get_cache_directory() / "downloads" / digest


def _download(path: Path, digest: str, size: int, directory: Path) -> None:
    """Download the target of the pointer `path` to `directory`/file, and verify its `digest`."""
    if not shutil.which("git-lfs"):
        raise BrokenCaseError(f"{path.name} is a Git LFS pointer, and git-lfs is not installed")
    if shutil.disk_usage(directory).free < 2 * size:
        raise RunError(
            f"not enough disk space in {get_cache_directory()} to fetch {path.name} "
            f"({format_byte_size(size)})"
        )
    env = get_isolated_variables() | {"GIT_TERMINAL_PROMPT": "0"}
    env.pop("GIT_LFS_SKIP_SMUDGE", None)  # It would disable the download.
    error_message = f"{path.name} is a Git LFS pointer that could not be fetched"

    def run_git(working_directory: Path, *arguments: str) -> str:
        return run_tool(["git", "-C", str(working_directory), *arguments], error_message, env)

    repository = directory / "repository"
    try:
        checkout_root = Path(run_git(path.parent, "rev-parse", "--show-toplevel").strip())
        run_git(directory, "init", "--quiet", repository.name)
        for setting in run_git(checkout_root, "config", "--local", "--null", "--list").split("\0"):
            key, _, value = setting.partition("\n")
            if key.startswith(_TRANSPORT_SETTINGS) and key != "lfs.storage":
                if key.endswith(".url") and ":" not in value:
                    value = (checkout_root / value).resolve().as_uri()
                run_git(repository, "config", "--add", key, value)
        if (checkout_root / ".lfsconfig").is_file():
            shutil.copy(checkout_root / ".lfsconfig", repository)
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {size}\n"
        (directory / "pointer").write_text(pointer)
        with hold_lock(get_cache_directory() / "onnx-matrix-download.lock", ""):
            print_notice(f"Fetching {path.name} ({format_byte_size(size)})")
            # The Model Zoo's .lfsconfig excludes every model from fetching.
            settings = "-c lfs.storage=lfs -c lfs.fetchexclude= -c lfs.fetchinclude="
            smudge = f'cd "$1" && git {settings} lfs smudge -- "$2" <../pointer >../file'
            run_tool(["sh", "-c", smudge, "sh", str(repository), path.name], error_message, env)
    except RunError as error:
        lines = [line.strip() for line in str(error).splitlines()]
        cause = next((line for line in lines[1:] if re.match("(?i)error|fatal", line)), lines[-1])
        raise BrokenCaseError(f"{error_message}: {cause}") from error
    shutil.rmtree(repository)
    if compute_file_digest(directory / "file") != digest:
        raise BrokenCaseError(f"what was fetched for {path.name} does not have its hash")
