"""Reads .tar.gz and .zip files, and rejects entries whose paths lead outside the archive."""

import hashlib
import json
import os
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from onnx_matrix.cases import layout
from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.file_kinds import (
    DATA_KINDS,
    HEAD_BYTES,
    FileKind,
    Listing,
    classify_file,
    is_ignored_name,
    read_file_head,
)
from onnx_matrix.system.cache import build_once, get_cache_directory
from onnx_matrix.system.limits import MAX_ARCHIVE_DEPTH

MAX_UNPACKED_BYTES, _MAX_FILE_COUNT = 20 * 2**30, 500_000
_READ_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError)

type _Opener = Callable[[], Any]  # Opens one member as a binary file.
type _Visitor[T] = Callable[[str, _Opener], T]  # Takes a member's name and its opener.


def list_members(path: Path) -> dict[str, FileKind]:
    """Return the kind of each file in the archive `path`, by name."""

    def classify_member(name: str, open_member: _Opener) -> FileKind:
        return classify_file(PurePosixPath(name).name, lambda: open_member().read(HEAD_BYTES))

    kinds = _map_members_cached(path, "kinds", classify_member)
    return {name: FileKind(kind) for name, kind in kinds.items()}


def hash_members(path: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in the archive `path`, by name."""
    return _map_members_cached(
        path,
        "digests",
        lambda _, open_member: hashlib.file_digest(open_member(), "sha256").hexdigest(),
    )


def unpack(path: Path, directory: Path) -> dict[str, FileKind]:
    """Unpack the regular files of `path` into `directory`, and return their kinds by name."""

    def write_member(name: str, open_member: _Opener) -> FileKind:
        (target := directory / name).parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(open_member(), file)
        return classify_file(target.name, partial(read_file_head, target))

    return _map_members(path, write_member)


def unpack_cached(path: Path) -> Path:
    """Return a cache directory with the files of `path`, so that many cases share one unpacking."""

    def build_entry(directory: Path) -> None:
        unpack(path, directory / "files")

    return (
        build_once(get_cache_directory() / "archives" / _compute_cache_key(path), build_entry)
        / "files"
    )


def find_member_models(
    members: dict[str, FileKind],
) -> list[tuple[PurePosixPath, layout.ModelEntry]]:
    """Return each model among an archive's `members`, with the directory that contains it."""
    listings: dict[PurePosixPath, Listing] = defaultdict(dict)
    for name, kind in members.items():
        if not any(map(is_ignored_name, (member := PurePosixPath(name)).parts)):
            listings[member.parent][member.name] = kind
            for directory in member.parents[:-1]:
                listings[directory.parent][directory.name] = FileKind.DIRECTORY

    def find_in(directory: PurePosixPath) -> list[layout.ModelEntry]:
        return layout.find_models(
            listings[directory],
            lambda name: listings[PurePosixPath(posixpath.normpath(directory / name))],
            [".."] if directory.name.casefold() == layout.OPENCV_MODELS_DIRECTORY else [],
        )

    return [(directory, model) for directory in sorted(listings) for model in find_in(directory)]


def _map_members_cached(path: Path, label: str, visit: _Visitor[str]) -> dict[str, str]:
    """Return `_map_members(path, visit)`, cached under `label`: a .tar.gz must be read in full."""

    def build_entry(directory: Path) -> None:
        (directory / f"{label}.json").write_text(json.dumps(_map_members(path, visit)))

    directory = build_once(
        get_cache_directory() / "archives" / f"{_compute_cache_key(path)}-{label}", build_entry
    )
    return dict(json.loads((directory / f"{label}.json").read_bytes()))


def _compute_cache_key(path: Path) -> str:
    """Return a cache key that changes whenever the file `path` does."""
    try:
        stat = path.stat()
    except OSError as error:
        raise BrokenCaseError(f"{path.name}: {error.strerror}") from error
    identity = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]


def _map_members[T](path: Path, visit: _Visitor[T]) -> dict[str, T]:
    """Return the result of `visit` for each regular file in the archive `path`, by name.

    Raise BrokenCaseError if the archive is corrupt, exceeds a limit, has a path that leads outside
    it, or has a model and a link to a model or to data.
    """
    total_bytes, has_model, links, results = 0, False, [], {}
    try:
        for count, (name, size, open_member, is_link) in enumerate(_iterate_entries(path), 1):
            member, total_bytes = PurePosixPath(name.replace("\\", "/")), total_bytes + size
            if member.is_absolute() or ".." in member.parts:
                raise BrokenCaseError(
                    f'{path.name}: its entry "{name}" reaches outside the archive'
                )
            if total_bytes > MAX_UNPACKED_BYTES or count > _MAX_FILE_COUNT:
                limits = f"{MAX_UNPACKED_BYTES >> 30} GB or {_MAX_FILE_COUNT:,} files"
                raise BrokenCaseError(f"{path.name} unpacks to more than {limits}")
            if len(member.parts) > MAX_ARCHIVE_DEPTH:
                raise BrokenCaseError(
                    f"{path.name} exceeds the limit of {MAX_ARCHIVE_DEPTH} levels of directories"
                )
            kind = (
                FileKind.OTHER
                if any(map(is_ignored_name, member.parts))
                else classify_file(member.name)
            )
            has_model |= kind is FileKind.MODEL
            if open_member:
                results[str(member)] = visit(str(member), open_member)
            elif is_link and (kind is FileKind.MODEL or kind in DATA_KINDS):
                links.append(name)
    except _READ_ERRORS as error:
        raise BrokenCaseError.wrap_error(error, f"{path.name} is corrupt") from error
    if links and has_model:
        raise BrokenCaseError(
            f'{path.name}: its entry "{links[0]}" is a link, which is not unpacked. '
            "Pack it with `tar --dereference --hard-dereference`."
        )
    return results


def _iterate_entries(path: Path) -> Iterator[tuple[str, int, _Opener | None, bool]]:
    """Yield each entry's name, size, opener if it is a regular file, and whether it is a link."""
    if path.suffix.casefold() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            yield ".", sum(item.file_size for item in zipped.infolist()), None, False
            for item in zipped.infolist():
                yield item.filename, 0, None if item.is_dir() else partial(zipped.open, item), False
    else:
        with tarfile.open(path) as tar:
            for entry in tar:
                yield (
                    entry.name,
                    entry.size,
                    partial(tar.extractfile, entry) if entry.isreg() else None,
                    entry.issym() or entry.islnk(),
                )
