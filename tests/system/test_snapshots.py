"""The digest and the copy of a source tree."""

import pytest
from source_trees import PYPROJECT, commit_all, run_git

from onnx_matrix.system.snapshots import take_snapshot


@pytest.mark.parametrize("has_repository", [False, True])
def test_snapshot_changes_with_source_only(project, has_repository):
    root = project.directory / "tree"
    project.write("tree/pyproject.toml", PYPROJECT)
    project.write("tree/expectations/tiny.toml", "")
    project.write("outside/gain.h", "")
    (root / "include").symlink_to(project.directory / "outside")
    if has_repository:
        commit_all(root)
    initial = take_snapshot(root, root)
    for name in (
        *("reports/tiny/junit.xml", "expectations/tiny.toml", ".nox/a/b.py", "run.log"),
        *("build/temp.linux/a.c", "tiny.egg-info/a", "tiny.cpython-314-x86_64-linux-gnu.so"),
        *("env/pyvenv.cfg", "env/a.py", "target/CACHEDIR.TAG", "out/CMakeCache.txt"),
        *("shards/1/tiny/results.jsonl", "dist/tiny-1-py3-none-any.whl", "__pycache__/a"),
    ):
        project.write(f"tree/{name}", "generated")
    project.write("tree/pyproject.toml", f"{PYPROJECT}timeout = 5\n")
    digests = [take_snapshot(root, root).digest]
    assert digests == [initial.digest]

    for name in ("CMakeLists.txt", "src/lib.rs", "build/config.cmake", "../outside/gain.h"):
        project.write(f"tree/{name}", "source")
        digests.append(take_snapshot(root, root).digest)
    assert len(set(digests)) == len(digests)
    assert take_snapshot(root, root, project.directory / "copy").digest == digests[-1]
    assert (
        project.read("copy/include/gain.h") == "source"
        and not (project.directory / "copy/env").exists()
    )


def test_comment_in_pyproject_does_not_change_snapshot(project):
    project.write("README.md", "Outside the tree.")
    tree = project.write("tree/pyproject.toml", PYPROJECT).parent
    digest = take_snapshot(tree, project.directory).digest
    project.write("tree/pyproject.toml", f"# See ../README.md, and setuptools_scm.\n{PYPROJECT}")
    assert take_snapshot(tree, project.directory).digest == digest


def test_snapshot_covers_repository_and_submodules(project):
    root = project.directory / "repository"
    project.write("library/kernel.c", "1")
    commit_all(project.directory / "library")
    project.write("repository/python/setup.py", "")
    project.write("repository/.gitignore", "ignored")
    (root / "link.c").symlink_to("library/kernel.c")
    commit_all(root)
    run_git(root, "submodule", "-q", "add", "../library")
    commit = commit_all(root)
    project.write("repository/ignored", "")
    snapshots = [take_snapshot(root / "python", root, project.directory / "copy")]
    assert snapshots[0].commit == commit and project.read("copy/link.c") == "1"
    assert run_git(project.directory / "copy", "rev-parse", "HEAD") == commit
    assert not run_git(project.directory / "copy", "status", "--porcelain")

    for name in ("library/untracked.h", "library/kernel.c", "untracked.c"):
        project.write(f"repository/{name}", "2")
        snapshots.append(take_snapshot(root / "python", root))
        assert snapshots[-1].commit == f"{commit}-dirty"
    assert len({snapshot.digest for snapshot in snapshots}) == len(snapshots)
