"""`onnx-matrix init`, and the tutorial in docs/project.md."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from support import ROOT, select_node_cases


@pytest.mark.longest
@pytest.mark.slow
def test_documented_backend_tutorial_runs(project):
    page = (ROOT / "docs/project.md").read_text().partition("**1.")[2].partition("**6.")[0]
    statuses = iter([0, 1, 0, 0])
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            for program, *arguments in map(shlex.split, block.splitlines()):
                project(
                    *arguments,
                    command=[Path(sys.executable).with_name(program)],
                    status=next(statuses),
                )
        else:
            name = "pyproject.toml" if language == "toml" else "adapters/cvdnn_backend.py"
            assert (project.directory / name).exists()
            project.write(name, block)
    assert next(statuses, None) is None
    assert len(project.read_outcomes()) == 2377 and project.read_outcomes()["test_relu"] == "pass"
    assert (project.directory / "reports/index.html").exists()


def test_init_does_not_overwrite_files(project):
    project.write("pyproject.toml", '[project]\nname = "existing"')
    project.write("noxfile.py", "# Existing.\n")
    assert "add_sessions()" in project("init", "My-Runtime", status=0).text
    files = {path: path.read_bytes() for path in project.directory.rglob("*") if path.is_file()}
    project("init", "my-runtime", status=0)

    assert files == {
        path: path.read_bytes() for path in project.directory.rglob("*") if path.is_file()
    }
    assert project.read("noxfile.py") == "# Existing.\n"
    assert project.read("pyproject.toml").startswith('[project]\nname = "existing"\n')
    output = project(
        "run", "my-runtime", "--python", sys.executable, *select_node_cases("test_abs"), status=1
    ).text
    assert "fill in adapters/my_runtime_backend.py" in output
