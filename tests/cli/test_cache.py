"""`onnx-matrix cache prune`."""

import os
import time

import pytest

from onnx_matrix.system import cache


@pytest.fixture
def make_entry(project, monkeypatch):
    """A function that creates a directory in the cache, with `markers` that are `age_days` old."""
    project.env["ONNX_MATRIX_CACHE"] = str(project.directory / "cache")
    monkeypatch.setenv("ONNX_MATRIX_CACHE", project.env["ONNX_MATRIX_CACHE"])

    def make_directory(name, age_days, markers=(".onnx-matrix", ".complete")):
        modification_time = time.time() - age_days * 24 * 3600
        for marker in markers:
            path = project.write(f"cache/{name}/{marker}", "")
            os.utime(path, (modification_time, modification_time))
        return project.directory / "cache" / name

    return make_directory


def test_prune_deletes_only_stale_environments_of_onnx_matrix(project, make_entry):
    stale = make_entry("environments/stale", 31)
    abandoned = make_entry("environments/abandoned", 31, [".onnx-matrix"])
    recent = make_entry("environments/recent", 29)
    unrelated = [
        make_entry("environments/foreign", 99, ["pyvenv.cfg"]),
        make_entry("downloads/model", 99),
        target := make_entry("elsewhere/target", 99),
    ]
    stale.with_name("link").symlink_to(target)

    assert "Deleted 2 environments unused for 30 days" in project("cache", "prune", status=0).text
    assert not stale.exists() and not abandoned.exists() and recent.exists()
    assert "Deleted 1 environment " in project("cache", "prune", "--days=0", status=0).text
    assert not recent.exists() and all(any(path.iterdir()) for path in unrelated)


def test_prune_keeps_reused_and_leased_environments(project, make_entry):
    entry = make_entry("environments/old", 99)
    cache.build_once(entry, lambda _: pytest.fail("a complete entry was rebuilt"))

    assert not cache.list_stale_entries("environments", 3600)
    assert f"(process {os.getpid()})" in project("cache", "prune", "--days=0", status=0).text
    assert (entry / ".complete").exists()


def test_days_option_does_not_clear_cache(project, make_entry):
    entry = make_entry("environments/recent", 0)
    assert "cache prune" in project("cache", "clear", "--days=30", status=2).text
    assert "whole number" in project("cache", "prune", "--days=-1", status=2).text
    assert entry.exists()
