"""A new user's steps from `init` to a fixed finding, with the manual's commands and the wheel."""

import re
import shlex
import sys

import pytest
from source_trees import commit_all
from support import FAKES_DIRECTORY, ROOT

PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "tiny-runtime"
version = "1.0"
"""
UV = [sys.executable, "-m", "uv", "--quiet"]


def replace_once(project, name, old, new):
    """Replace the first `old` in the file `name` of `project` with `new`."""
    assert old in project.read(name)
    project.write(name, project.read(name).replace(old, new, 1))


@pytest.fixture
def run_step(project, tmp_path_factory):
    """A function that runs a step of docs/project.md, with the wheel installed in .venv."""
    wheel_directory = tmp_path_factory.mktemp("wheel")
    project.env.pop("PYTHONPATH", None)
    project("build", "--wheel", "-o", wheel_directory, ROOT, command=UV, status=0)
    project("venv", "--python", sys.executable, command=UV, status=0)
    packages = ["nox", *wheel_directory.glob("*.whl")]
    project("pip", "install", "--python=.venv", *packages, command=UV, status=0)
    project.env["PATH"] = f"{project.directory}/.venv/bin:{project.env['PATH']}"
    steps = re.split(r"\*\*\d\. ", (ROOT / "docs/project.md").read_text())

    def run_commands(number, *statuses):
        """Run the commands of step `number`, check their `statuses`, and return their output."""
        lines = re.search(r"```sh\n(.*?)```", steps[number], re.DOTALL)[1].splitlines()
        text = ""
        for words, status in zip(map(shlex.split, lines), statuses, strict=True):
            options = ["--seed=1", "--budget=10", "-n1"] if words[1:2] == ["fuzz"] else []
            text += project(*options, command=words, status=status).text
        return text

    return run_commands


@pytest.mark.longest
@pytest.mark.slow
def test_manual_leads_from_init_to_fixed_finding(project, run_step):
    source = (FAKES_DIRECTORY / "tiny_runtime.py").read_text()
    project.write("tiny_runtime.py", source)
    project.write("pyproject.toml", PYPROJECT)
    commit_all(project.directory)

    run_step(1, 0)
    replace_once(project, "pyproject.toml", "requirements = [", 'requirements = [".", ')
    replace_once(project, "pyproject.toml", 'package = ""', 'package = "tiny-runtime"')
    adapter = "adapters/cvdnn_backend.py"
    placeholder = f'raise NotImplementedError("fill in {adapter}")'
    replace_once(project, adapter, "from onnx", "import tiny_runtime\nfrom onnx")
    replace_once(project, adapter, placeholder, "self.session = tiny_runtime.Session(model)")
    replace_once(project, adapter, placeholder, "return self.session.run(inputs)")
    run_step(4, 1)
    assert project.read_outcomes()["test_floor"] == "pass"
    run_step(5, 0, 0)

    ops = 'only_ops = ["Abs", "Ceil", "Floor", "Neg"] # '
    replace_once(project, "pyproject.toml", "# only_ops = ", ops)
    text = run_step(6, 1, 0)
    assert "1 finding, 1 new" in text and "Building cvdnn" not in text
    (finding_path,) = project.directory.glob("reports/fuzz/cvdnn/Floor-*")
    assert "Wrong values from Floor" in project.read("expectations/cvdnn.toml")
    case_id = f"fuzz/{finding_path.name}"
    project("clean", "-dfX", "reports", command=["git"], status=0)  # As in a fresh clone.

    replace_once(project, "tiny_runtime.py", "np.trunc", "np.floor")
    assert f"{case_id}  pass (expected mismatch)" in run_step(7, 1, 0, 0)
    assert project.read_outcomes()[case_id] == "pass"

    # The bug returns, and the installed pytest plugin finds it.
    project.write("tiny_runtime.py", source)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text(), re.DOTALL)[1]
    project.write("tests/test_onnx.py", example.replace('"mine"', '"cvdnn"'))
    project.write("tests/test_own.py", "def test_own(): pass")
    text = project("-k", "fuzz or test_own", command=["pytest"], status=1).text
    assert "1 failed, 1 passed" in text and f"test_conformance[{case_id}]" in text
    text = project(
        "--backend=cvdnn",
        "--suite=fuzz",
        "-ponnx_matrix.plugin",
        "-m",
        "not onnx_matrix",
        command=["pytest"],
        status=1,
    ).text
    assert "1 failed, 1 passed" in text and f"findings.py::{case_id.replace('/', '::')}" in text
