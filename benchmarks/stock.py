"""Sets up the stock runner, `onnx.backend.test`, in its fastest known configuration."""

from pathlib import Path

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import find_project
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.environments import ensure_environment

ORT_ADAPTER_PATH = DEFAULTS_DIRECTORY / "adapters" / "ort_backend.py"

# Only the requested CPU tests are collected, so that no time is spent on skipping the others.
_TEST_MODULE_TEMPLATE = """\
import os, re, sys

os.environ["ONNX_HOME"] = os.getcwd()
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, {directory!r})
import onnx.backend.test
from {module} import {class_name} as backend

cases = onnx.backend.test.BackendTest(backend, __name__).test_cases
for case in cases.values():
    for test in [test for test in vars(case) if test.startswith("test_")]:
        if not re.fullmatch({case_pattern!r} + "_cpu", test):
            delattr(case, test)
globals().update(cases)
del case, backend
"""


def write_test_module(
    path: Path,
    adapter_path: Path = ORT_ADAPTER_PATH,
    class_name: str = "OrtBackend",
    case_pattern: str = ".*",
) -> Path:
    """Write a pytest module to `path`, and return `path`.

    The module tests `class_name` of `adapter_path` on the cases that match `case_pattern`.
    """
    path.write_text(
        _TEST_MODULE_TEMPLATE.format(
            directory=str(adapter_path.parent),
            module=adapter_path.stem,
            class_name=class_name,
            case_pattern=case_pattern,
        )
    )
    return path


def make_pytest_command() -> list[str]:
    """Return the command for pytest in a copy of `ort-cpu`'s environment, installed if needed."""
    backend = find_backend(find_project(), "ort-cpu")
    requirements = [*backend.requirements, "pytest", "pytest-xdist"]
    python = ensure_environment("the stock runner", requirements, backend.pins, backend.python)
    options = ["-q", "--tb=native", "--junitxml=stock.xml", "-pno:cacheprovider"]
    return [python, "-m", "pytest", *options]
