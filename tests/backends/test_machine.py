"""Checks of the driver and the system packages that a backend needs."""

import shutil

import gpu_stubs
import pytest
from gpu_stubs import needs_compiler
from serialized_files import make_tar
from support import select_node_cases

from onnx_matrix.backends import machine
from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import list_environments
from onnx_matrix.cases.case import Case, FileSource
from onnx_matrix.config.project import find_project


@needs_compiler
@pytest.mark.parametrize(
    ("backend", "driver_version", "compatible_backend"),
    [
        ("ort-cuda", "12040", "ort-cuda@1.26.0"),
        ("ort-cuda@1.24.4", "11080", "ort-cuda@1.18.1"),
        ("torch-cuda", "12080", "torch-cuda@2.10.0"),
    ],
)
def test_old_driver_stops_run_before_installation(
    project, backend, driver_version, compatible_backend
):
    project.env |= {
        "LD_LIBRARY_PATH": str(gpu_stubs.build_driver(project.directory)),
        "STUB_CUDA": driver_version,
    }
    output = project("run", backend, *select_node_cases("test_abs"), status=3).text
    assert (
        "too old" in output
        and compatible_backend in output
        and "Installing the environment of " + backend not in output
    )


def test_missing_system_package_is_reported(project):
    project.configure_backend("ort-web", system={"no-such-node": "nodejs"})
    assert (
        "apt-get install nodejs"
        in project("run", "ort-web", *select_node_cases("test_abs"), status=3).text
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_rebuilt_npm_archive_is_installed_again(project, monkeypatch):
    monkeypatch.setenv("ONNX_MATRIX_CACHE", str(project.directory / "cache"))
    monkeypatch.chdir(project.directory)
    project.configure_backend("mine", command=["true"], npm=["./rt.tgz"])
    manifest = b'{"name": "rt", "version": "1.0.0"}'
    for code in (b"old", b"new"):
        project.write("rt.tgz", make_tar({"package/package.json": manifest, "package/a.js": code}))
        (directory,) = list_environments(find_backend(find_project(), "mine"))
        assert (directory / "node_modules/rt/a.js").read_bytes() == code


def test_model_files_get_more_workers_than_as_many_operator_cases(monkeypatch):
    monkeypatch.setattr(machine, "compute_max_worker_count", lambda _: 8)
    case, model = Case(id="c", suite="s"), Case(id="m", suite="s", source=FileSource(b"m.onnx"))
    selections = [[case] * 30, [model] * 3, [model] * 30, [model] * 300]
    assert [machine.compute_default_worker_count(x, []) for x in selections] == [1, 1, 4, 8]
