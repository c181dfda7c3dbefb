"""Loading a backend from a module or a file."""

import sys

from support import FAKES_DIRECTORY, get_fake_adapter, select_node_cases


def test_importable_module_runs_as_backend(project):
    project.write("runtime/__init__.py", "")
    adapter = get_fake_adapter("Correct").partition(":")[0]
    project.write(
        "runtime/backend.py",
        f"import runpy\nprepare = runpy.run_path({adapter!r})['Correct'].prepare",
    )
    project(
        "run",
        "runtime.backend",
        "--python",
        sys.executable,
        *select_node_cases("test_abs"),
        status=0,
    )
    assert project.read_outcomes("runtime.backend") == {"test_abs": "pass"}


def test_backend_class_imported_by_adapter_is_found(project):
    project.write(
        "mine.py",
        f"import sys\nsys.path.append({str(FAKES_DIRECTORY)!r})\n"
        "from misbehaving import Correct as Adapter\n",
    )
    project("run", "mine.py", *select_node_cases("test_abs"), status=0)
