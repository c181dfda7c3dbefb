"""A backend whose requirements name a source tree runs a build of that tree's current state."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper
from sample_models import make_model
from source_trees import PYPROJECT, commit_all, run_git

SETUP_SOURCE = """
from setuptools import Extension, setup
setup(py_modules=[], ext_modules=[Extension("tiny", ["tiny.c"])])
"""
C_SOURCE = """
#include <Python.h>
#include "gain.h"
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny"};
PyMODINIT_FUNC PyInit_tiny(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "gain", GAIN);
    return module;
}
"""
ADAPTER_SOURCE = """
import os, types, tiny
def prepare(model, device, crash=False):
    if crash:
        os.abort()
    return types.SimpleNamespace(run=lambda inputs: [tiny.gain * abs(inputs[0])])
"""
# Print the gain once for each line of input, each time from a new worker.
API_SOURCE = """
import contextlib, sys, numpy, onnx, onnx_matrix
backend, node = onnx_matrix.backend("tiny"), onnx.helper.make_node("Abs", ["x"], ["y"])
for line in sys.stdin:
    with contextlib.suppress(onnx_matrix.BackendError):
        backend.run_node(node, [numpy.float32([1])], crash=True)
    print("gain", backend.run_node(node, [numpy.float32([1])])[0][0], flush=True)
"""


@pytest.fixture
def project(project, tmp_path_factory):
    """A project that is also the source tree of a C extension, with its own cache."""
    project.env["ONNX_MATRIX_CACHE"] = str(cache_directory := tmp_path_factory.mktemp("cache"))
    project.list_environments = lambda: list(cache_directory.glob("environments/*/pyvenv.cfg"))
    files = {"pyproject.toml": PYPROJECT, "setup.py": SETUP_SOURCE, "tiny.c": C_SOURCE}
    files |= {"gain.h": "#define GAIN 1\n", "adapter.py": ADAPTER_SOURCE}
    files["models/abs/model.onnx"] = make_model("(float[2] x) => (float[2] y) { y = Abs(x) }")
    for name, values in (("input", [-1, 2]), ("output", [1, 2])):
        tensor = numpy_helper.from_array(np.float32(values))
        files[f"models/abs/test_data_set_0/{name}_0.pb"] = tensor
    for name, content in files.items():
        project.write(name, content if isinstance(content, str) else content.SerializeToString())
    return project


@pytest.mark.longest
@pytest.mark.slow
def test_header_change_rebuilds_extension(project):
    commit_all(project.directory)
    assert "Building tiny" in project("run", "tiny", "--cases=models", status=0).text
    assert (
        "Building" not in project("qualify", "--cases=models", "--records=reports", status=0).text
    )

    project.write("gain.h", "#define GAIN 2\n")
    run_git(project.directory, "commit", "-qam.")
    output = project("qualify", "--cases=models", "--records=reports", status=3).text
    assert "Building tiny" in output and "has changed since its record" in output
    project("qualify", "--cases=models", status=1)
    project("run", "tiny", "--cases=models", status=1)
    commit = project.read_record_lines()[0]["environment"]["details"]["commit"]
    assert commit == run_git(project.directory, "rev-parse", "HEAD")
    assert len(project.list_environments()) == 1 and not (project.directory / "build").exists()


@pytest.mark.longest
@pytest.mark.slow
def test_rebuild_does_not_affect_live_backend(project):
    def read_gain():
        print(file=process.stdin, flush=True)
        return next(line for line in process.stdout if line.startswith("gain")).split()[1]

    process = project.start(command=[sys.executable, "-c", API_SOURCE], stdin=subprocess.PIPE)
    assert read_gain() == "1.0"
    project.write("gain.h", "#define GAIN 2\n")
    project("run", "tiny", "--cases=models", status=1)
    assert read_gain() == "1.0" and len(project.list_environments()) == 2
    project.finish(process, status=0)
    project("run", "tiny", "--cases=models", status=1)
    assert len(project.list_environments()) == 1


@pytest.mark.longest
@pytest.mark.slow
def test_records_survive_rebuild_with_same_product_and_compile_error_stops_run(project):
    project("run", "tiny", "--cases=models", status=0)
    project.write("README.md", "Text.")
    assert (
        "Building tiny" in project("qualify", "--cases=models", "--records=reports", status=0).text
    )
    project.write("gain.h", "#error broken header\n")
    assert "broken header" in project("run", "tiny", "--cases=models", status=3).text


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize("source", ["tiny @ .", "tiny @ git+{uri}@topic"])
def test_direct_reference_to_directory_or_branch_is_rebuilt(project, source):
    requirement = source.format(uri=project.directory.as_uri())
    project.write("pyproject.toml", PYPROJECT.replace('"."', f'"{requirement}"'))
    commit_all(project.directory)
    run_git(project.directory, "checkout", "-qb", "topic")
    project("run", "tiny", "--cases=models", status=0)
    project.write("gain.h", "#define GAIN 2\n")
    run_git(project.directory, "commit", "-qam.")
    project("run", "tiny", "--cases=models", status=1)


@pytest.mark.slow
def test_dependency_on_another_directory_is_refused(project, tmp_path_factory):
    kernels_directory = tmp_path_factory.mktemp("kernels")
    (kernels_directory / "setup.py").write_text(
        "import setuptools; setuptools.setup(name='kernels')"
    )
    dependency = f'version = "1"\ndependencies = ["kernels @ {kernels_directory.as_uri()}"]'
    project.write("pyproject.toml", PYPROJECT.replace('version = "1"', dependency))
    assert "dependency kernels" in project("run", "tiny", "--cases=models", status=2).text
