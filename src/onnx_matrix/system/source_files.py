"""List the files of a local source tree that are inputs of its build."""

import functools
import os
import re
import shutil
import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from onnx_matrix.system.cache import get_cache_directory
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.processes import get_isolated_variables, log_command

_BUILD_FILES = (
    *("pyproject.toml", "setup.py", "setup.cfg"),
    *("CMakeLists.txt", "Cargo.toml", "meson.build"),
)
# This is matched against the end of a path that git does not track.
_GENERATED_PATH = re.compile(
    r"/(\.(git|hg|svn|nox|tox|eggs|hypothesis|cache|coverage)|__pycache__|_skbuild|nohup\.out"
    r"|build/(lib|(lib|temp|bdist)\.[^/]+|scripts-[^/]+)|dist/[^/]+\.(whl|tar\.gz)"
    r"|[^/]+\.(egg-info|o|pyc|log|swp|(cpython-[^/.]+|abi3)\.so))$"
)
# A directory with one of these is a virtualenv, a cache, a build directory or onnx-matrix output.
_GENERATED_DIRECTORY_MARKERS = (
    *("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt", "meson-private"),
    *("onnx-matrix-files.json", "results.jsonl"),
)


class SourceFile(NamedTuple):
    """A build input, and whether git tracks it."""

    path: Path
    is_tracked: bool


def find_source_root(tree: Path, project_root: Path) -> Path:
    """Return the directory that a build of `tree` may read, which is `tree` or an ancestor."""
    repository = next(filter(is_repository, (tree, *tree.parents)), None)
    if repository and (repository == tree or run_git(tree, "ls-files")):
        return repository
    refers_to_parent = re.search(
        r"""\.\.[/"']|\.parent\.parent|\.parents\[""", read_build_files(tree)
    )
    return project_root if refers_to_parent and tree.is_relative_to(project_root) else tree


def list_source_files(root: Path) -> list[SourceFile]:
    """Return the files under `root` that git tracks, or that are neither ignored nor generated.

    A symbolic link to a path within `root` is listed as itself. Any other link is followed.
    """
    # Output that is redirected into the tree changes with each run.
    excluded_inodes = set()
    for target in (1, 2, get_cache_directory()):
        with suppress(OSError):
            status = os.stat(target)  # noqa: PTH116
            excluded_inodes.add((status.st_dev, status.st_ino))

    def is_generated(path: Path) -> bool:
        """Return whether `path` is the output of a build, a tool or this process."""
        status = path.lstat()
        if (status.st_dev, status.st_ino) in excluded_inodes or _GENERATED_PATH.search(str(path)):
            return True
        return (
            path.is_dir()
            and any((path / name).exists() for name in _GENERATED_DIRECTORY_MARKERS)
            and not any((path / name).exists() for name in (*_BUILD_FILES, "__init__.py"))
        )

    def visit_path(
        path: Path, is_tracked: bool, ancestors: frozenset[Path]
    ) -> Iterator[SourceFile]:
        """Yield the source files at or under `path`. `ancestors` prevents cycles of links."""
        if not is_tracked and path != root and is_generated(path):
            return
        if is_internal_link(path, root) or path.is_file():
            yield SourceFile(path, is_tracked)
        elif path.is_dir() and path.resolve() not in ancestors:
            for child, is_child_tracked in list_children(path):
                with suppress(FileNotFoundError):  # An editor's temporary file, for example.
                    yield from visit_path(child, is_child_tracked, ancestors | {path.resolve()})

    def list_children(directory: Path) -> Iterator[tuple[Path, bool]]:
        """Yield each path to visit in `directory`, and whether git tracks it."""
        if not is_repository(directory):
            yield from ((child, False) for child in directory.iterdir())
            return
        # Git lists a submodule or a nested repository as one directory.
        yield from ((directory / name, True) for name in _list_git_files(directory, "--cached"))
        for name in _list_git_files(directory, "--others", "--exclude-standard"):
            parents = (directory / parent for parent in Path(name).parents[:-1])
            if not any(map(is_generated_directory, parents)):
                yield directory / name, False

    is_generated_directory = functools.cache(is_generated)
    return sorted(set(visit_path(root, False, frozenset())))


def is_internal_link(path: Path, root: Path) -> bool:
    """Return whether `path` is a symbolic link to a path within `root`."""
    return path.is_symlink() and path.resolve().is_relative_to(root)


def read_build_files(tree: Path) -> str:
    """Return the concatenated text of the build files of `tree`, such as setup.py."""
    paths = filter(Path.is_file, (tree / name for name in _BUILD_FILES))
    return "\n".join(map(_read_build_file, paths))


def _read_build_file(path: Path) -> str:
    """Return the text of `path`. For valid TOML, return its values, which exclude comments."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    with suppress(tomllib.TOMLDecodeError):
        return repr(tomllib.loads(text)) if path.suffix == ".toml" else text
    return text


def is_repository(directory: Path) -> bool:
    """Return whether `directory` is the root of a repository that git can read.

    Git refuses to read another user's repository, which then counts as a plain directory.
    """
    with suppress(RunError):
        if (directory / ".git").exists() and shutil.which("git"):
            return not run_git(directory, "rev-parse", "--show-prefix")
    return False


def run_git(directory: Path, *arguments: str) -> str:
    """Run git in `directory` and return its stdout. Raise RunError if it fails.

    Unlike `run_tool`, this excludes warnings from the output, and preserves file names in any
    encoding.
    """
    command = ["git", "-C", str(directory), *arguments]
    log_command(command)
    process = subprocess.run(command, capture_output=True, env=get_isolated_variables())
    if process.returncode:
        message = process.stderr.decode(errors="replace").strip()
        raise RunError(f"git cannot read {directory}: {message}")
    return os.fsdecode(process.stdout).removesuffix("\n")


def _list_git_files(repository: Path, *flags: str) -> list[str]:
    """Return the paths that `git ls-files` lists with `flags`."""
    return run_git(repository, "ls-files", "-z", *flags).split("\0")[:-1]
