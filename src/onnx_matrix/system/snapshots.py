"""Identify a local source tree by its content, and copy it for a build.

A build in the tree itself could reuse stale objects, and would overwrite the binaries of a run in
progress.
"""

import hashlib
import os
import re
import shutil
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from onnx_matrix.system.declarations import get_tool_table
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.files import compute_file_digest
from onnx_matrix.system.source_files import (
    SourceFile,
    find_source_root,
    is_internal_link,
    is_repository,
    list_source_files,
    read_build_files,
    run_git,
)

_VERSION_FROM_GIT = re.compile(
    r"setuptools.scm|hatch.vcs|versioneer|versioningit|dynamic.versioning"
)
_LIBRARY = re.compile(r"\.(a|dylib|so(\.\d+)*)$")
_YEAR_1990 = 631152000  # A wheel cannot store a time before 1980.


class Snapshot(msgspec.Struct, frozen=True):
    """The state of one source tree."""

    tree: str
    project_root: str  # Its reports/ and expectations/ are excluded from the digest.
    digest: str
    commit: str  # With "-dirty" if the files differ from it. Empty without a repository.


def take_snapshot(tree: Path, project_root: Path, destination: Path | None = None) -> Snapshot:
    """Return the snapshot of `tree`. With `destination`, copy its source root there first.

    The digest is then that of the copy, so it matches the files that are built even if the tree is
    being edited.
    """
    root = find_source_root(tree, project_root)
    files = list_source_files(root)
    commit = _describe_commit(root)
    if destination:
        files = _copy_files(root, files, destination)
        if commit and commit != _describe_commit(root):
            commit = f"{commit.removesuffix('-dirty')}-dirty"
    output_prefixes = tuple(f"{project_root / name}/" for name in ("reports", "expectations"))
    digest = hashlib.sha256()
    for path, is_tracked in files:
        if str(path).startswith(output_prefixes):
            continue
        name = path.relative_to(root)
        with suppress(FileNotFoundError):
            content = _identify_file((destination or root) / name, destination or root)
            digest.update(os.fsencode(f"{name}\0{content}\0"))
        if commit and not is_tracked:
            commit = f"{commit.removesuffix('-dirty')}-dirty"
    if commit and _VERSION_FROM_GIT.search(read_build_files(tree)):
        digest.update(os.fsencode(run_git(root, "describe", "--always", "--tags")))
    return Snapshot(str(tree), str(project_root), digest.hexdigest()[:16], commit)


def _describe_commit(root: Path) -> str:
    """Return the HEAD commit of `root`, with "-dirty" if modified, or "" without a commit."""
    if is_repository(root):
        with suppress(RunError):  # It has no commit yet.
            return run_git(root, "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*")
    return ""


def _identify_file(path: Path, root: Path) -> str:
    """Return the text that represents the file `path`, under `root`, in a snapshot's digest."""
    if is_internal_link(path, root):
        return f"link to {path.resolve().relative_to(root)}"
    if path.name == "pyproject.toml":
        with suppress(ValueError):
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            (get_tool_table(document, path) or {}).clear()  # A new waiver needs no rebuild.
            return repr(document)
    return f"{compute_file_digest(path)} {path.stat().st_mode & 0o100}"


def _copy_files(root: Path, files: Sequence[SourceFile], destination: Path) -> list[SourceFile]:
    """Copy `files` and the git history from `root` to `destination`. Return the copied files.

    A file that was deleted in the meantime is skipped.
    """
    directories = {root, *(parent for file in files for parent in file.path.parents)}
    repositories = sorted(
        path for path in directories if path.is_relative_to(root) and _describe_commit(path)
    )
    for repository in repositories:
        _clone_history(repository, destination / repository.relative_to(root))
    copied_files = []
    for file in files:
        target = destination / file.path.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if is_internal_link(file.path, root):
                linked_path = destination / file.path.resolve().relative_to(root)
                target.symlink_to(linked_path.relative_to(target.parent, walk_up=True))
            else:
                shutil.copy2(file.path, target)
                if _LIBRARY.search(target.name):  # It may be stale. If make can, it rebuilds it.
                    os.utime(target, (_YEAR_1990, _YEAR_1990))
            copied_files.append(file)
    return copied_files


def _clone_history(repository: Path, destination: Path) -> None:
    """Clone `repository` to `destination` with shared objects and no working tree files.

    A build may ask git for its version.
    """
    commit = run_git(repository, "rev-parse", "HEAD")
    run_git(repository, "clone", "--quiet", "--shared", "--no-checkout", ".", str(destination))
    run_git(destination, "update-ref", "--no-deref", "HEAD", commit)
    run_git(destination, "read-tree", "HEAD")
