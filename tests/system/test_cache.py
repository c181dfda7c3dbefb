"""Concurrent and interrupted builds of cache entries."""

from pathlib import Path

import pytest
from support import wait_until

from onnx_matrix.system import cache


def test_concurrent_commands_build_cache_once(project):
    project.env["ONNX_MATRIX_CACHE"] = str(project.directory / "cache")
    runs = [project.start("list", "cases", "--suite", "simple") for _ in range(2)]
    outputs = [project.finish(run, status=0).text for run in runs]

    assert all("23 cases" in output for output in outputs)
    assert "".join(outputs).count("Building") == "".join(outputs).count("Installing") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry_pattern", ["environments/*/lib/*/site-packages/onnx", "cases/*/unpacked"]
)
def test_partially_built_cache_entry_is_rebuilt(project, entry_pattern):
    project.env["ONNX_MATRIX_CACHE"] = str(project.directory / "cache")
    run = project.start("list", "cases", "--suite", "simple")
    wait_until(lambda: list((project.directory / "cache").glob(entry_pattern)))
    run.kill()
    project.finish(run)
    wait_until(lambda: not project.list_processes(), timeout=10)

    output = project("list", "cases", "--suite", "simple", status=0).text
    assert "23 cases" in output and "Building" in output
    assert ("Installing" in output) == entry_pattern.startswith("environments")


def test_entry_that_another_process_fills_meanwhile_is_not_foreign(tmp_path, monkeypatch):
    entry, iterate_directory = tmp_path / "reference" / "entry", Path.iterdir

    def fill_and_iterate(path):
        if path == entry:
            (entry / cache._OWNERSHIP_MARKER).touch()
            (entry / "result").touch()
        return iterate_directory(path)

    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(Path, "iterdir", fill_and_iterate)
    assert cache.claim_entry(entry) == entry
