"""`cache clear` keeps the entries that live processes use."""

import subprocess
import sys
import zipfile

from sample_models import make_case_files
from support import wait_until

from onnx_matrix.system import cache

ADAPTER_SOURCE = """
import pathlib, time, types
from onnx.reference import ReferenceEvaluator

def prepare(model, device):
    pathlib.Path("started").touch()
    while not pathlib.Path("resume").exists():
        time.sleep(0.02)
    evaluator = ReferenceEvaluator(model)
    names = evaluator.input_names
    return types.SimpleNamespace(run=lambda inputs: evaluator.run(None, dict(zip(names, inputs))))
"""
API_SOURCE = """
import sys, onnx_matrix
backend = onnx_matrix.backend("checker")
print("ready", flush=True)
sys.stdin.read()
"""


def test_clear_keeps_entries_of_running_command(project, monkeypatch):
    cache_directory = project.directory / "cache"
    project.env["ONNX_MATRIX_CACHE"] = str(cache_directory)
    (unused_entry := cache_directory / "cases/unused").mkdir(parents=True)
    (unused_entry / ".onnx-matrix").touch()
    with zipfile.ZipFile(project.directory / "models.zip", "w") as archive:
        for name, content in (make_case_files("first/") | make_case_files("second/")).items():
            archive.writestr(name, content)
    project.write("adapter.py", ADAPTER_SOURCE)
    run = project.start("run", "adapter.py", "--cases=models.zip", "-n1")
    wait_until((project.directory / "started").exists)
    monkeypatch.setenv("ONNX_MATRIX_CACHE", str(cache_directory))
    used_entries = cache.list_section_entries("archives")

    with cache.reserve_temporary_directory() as make_directory:
        temporary_directory = make_directory()
        assert f"(process {run.pid})" in project("cache", "clear", status=0).text
        assert temporary_directory.exists() and not unused_entry.exists()
    assert used_entries and cache.list_section_entries("archives") == used_entries
    project.write("resume", "")
    project.finish(run, status=0)
    assert "Kept" not in project("cache", "clear", status=0).text
    assert not cache.list_section_entries("archives")


def test_clear_keeps_environment_of_api_backend_until_its_process_dies(project):
    project.env["ONNX_MATRIX_CACHE"] = str(project.directory / "cache")
    process = project.start(command=[sys.executable, "-c", API_SOURCE], stdin=subprocess.PIPE)
    assert "ready\n" in iter(process.stdout.readline, "")
    (interpreter,) = project.directory.glob("cache/environments/*/bin/python")

    assert f"(process {process.pid})" in project("cache", "clear", status=0).text
    assert interpreter.exists()
    process.kill()
    project.finish(process)
    project("cache", "clear", status=0)
    assert not interpreter.exists()
