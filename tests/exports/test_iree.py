"""Tests of exporting cases for IREE's command-line tools."""

import subprocess
from pathlib import Path

import pytest
from support import select_node_cases

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project


@pytest.mark.longest
@pytest.mark.slow
def test_iree_tools_compile_exported_cases_and_check_their_outputs(project):
    exportable_cases = [
        "test_abs",
        "test_and2d",
        "test_add_uint8",
        "test_add_uint64",
        "test_clip_example",
        "test_size",
    ]
    text = project(
        "export",
        "cases",
        "--format=iree",
        *select_node_cases(*exportable_cases, "test_equal_string", "test_bernoulli"),
        status=0,
    ).text
    assert "test_equal_string: a flag file cannot describe string" in text and "2 left out" in text
    assert {path.name for path in project.directory.glob("cases/node/*")} == set(exportable_cases)

    tools = Path(ensure_interpreter(find_backend(find_project(), "iree"))).parent
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    run_command = [
        tools / "iree-run-module",
        "--module=m.vmfb",
        "--flagfile=run_module_io_flags.txt",
    ]
    for name in exportable_cases:
        directory = project.directory / "cases/node" / name
        subprocess.run(
            [tools / "iree-compile", "model.mlir", "-o", "m.vmfb", *target],
            cwd=directory,
            check=True,
        )
        assert b"[SUCCESS]" in subprocess.check_output(run_command, cwd=directory)
        expected = directory / "output_0.bin"
        expected.write_bytes(bytes(byte ^ 1 for byte in expected.read_bytes()))
        assert subprocess.run(run_command, cwd=directory, capture_output=True).returncode == 1
