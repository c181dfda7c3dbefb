"""Discovery and naming of a project's backends, suites and report formats, each one file."""

import re
import shutil
import sys

import pytest
from support import ROOT, select_node_cases, write_starter_noxfile

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import Project, Settings
from onnx_matrix.system.errors import UsageError

OWN_BACKEND_PAGE = (ROOT / "docs/own-backend.md").read_text()
DOCUMENTED_ADAPTER_SOURCE = re.search(r"```python\n(.*?)```", OWN_BACKEND_PAGE, re.DOTALL)[1]
SUITE_SOURCE = """\
def cases():
    import numpy as np
    from kit import one_node

    yield one_node("right", "Neg", 13, [np.float32([1])], [np.float32([-1])])
    yield one_node("wrong", "Neg", 13, [np.float32([1])], [np.float32([1])])
"""
REPORT_FORMAT_SOURCE = (
    'FILES = {"cases.txt": lambda matrix: " ".join([*matrix.backends, *matrix.rows])}\n'
)
NOX = [sys.executable, "-m", "nox"]


@pytest.mark.slow
def test_backend_suite_and_report_format_each_need_one_new_file(project):
    for name in ("src", "adapters", "suites"):
        shutil.copytree(ROOT / name, project.directory / name)
    write_starter_noxfile(project)
    project.env["PYTHONPATH"] = str(project.directory / "src")
    project.write("adapters/tiny_backend.py", DOCUMENTED_ADAPTER_SOURCE)
    project.write("suites/rules/two.py", SUITE_SOURCE)
    project.write("src/onnx_matrix/reports/formats/listing.py", REPORT_FORMAT_SOURCE)

    project("-s", "tiny", "report", "--", "--suite=two", command=NOX, status=1)
    assert project.read_outcomes() == {"two/test_right": "pass", "two/test_wrong": "mismatch"}
    assert project.read_record_lines()[0]["environment"]["version"] == "1.32.0"
    assert project.read("reports/cases.txt") == "tiny two/test_right two/test_wrong"


def test_adapter_with_script_header_is_discovered(project):
    project.write("adapters/My_Own_backend.py", DOCUMENTED_ADAPTER_SOURCE)
    project.write("adapters/shared_backend.py", "# Not a backend, since it has no header.\n")
    write_starter_noxfile(project)
    for listing in (project("list", "backends").text, project("-l", command=NOX).text):
        assert "my-own" in listing and "shared" not in listing
    for name in ("My-Own", "adapters/My_Own_backend.py"):
        project("run", name, *select_node_cases("test_abs"), status=0)
        assert project.find_record_path().parent.name == "my-own"
        assert project.read_record_lines()[0]["environment"]["version"] == "1.32.0"
    assert "until it has a" in project("run", "shared", status=2).text


def test_adapter_file_name_cannot_collide_with_other_backend(project, monkeypatch):
    for path in ("reference.py", "old/rt.py", "new/rt.py"):
        project.write(path, DOCUMENTED_ADAPTER_SOURCE)
    assert "both be recorded as rt" in project("run", "new/rt.py", "old/rt.py", status=2).text
    project.write(
        "pyproject.toml", '[tool.onnx-matrix]\nrequired_backends = ["new/rt.py", "old/rt.py"]'
    )
    assert "both be recorded as rt" in project("qualify", status=2).text
    project("run", "reference.py", "reference.py", *select_node_cases("test_abs"), status=0)
    assert project.find_record_path().parent.name == "reference.py"

    monkeypatch.chdir(project.directory)
    backend = find_backend(Project(project.directory, Settings()), "old/rt.py@1.31.1")
    assert (backend.name, backend.pinned_version) == ("rt@1.31.1", "1.31.1")


def test_project_suites_and_variants_are_discovered(project):
    write_starter_noxfile(project)
    project.write("suites/rules/two.py", SUITE_SOURCE)
    project.write("suites/unrelated.py", "raise SystemExit('This is not for onnx-matrix.')")
    project.write("adapters/plain.toml", 'extends = "ort-cpu"\noptions = { optimization = "none" }')
    project.write("adapters/unrelated.toml", "colour = 1")

    project("-s", "plain", "--", "--suite=two", command=NOX, status=1)
    assert project.read_outcomes() == {"two/test_right": "pass", "two/test_wrong": "mismatch"}
    assert project.read_record_lines()[0]["options"] == {"optimization": "none"}
    project.write("suites/rules/node.py", SUITE_SOURCE)
    assert 'the name "node" is taken' in project("list", "cases", status=2).text


def test_home_directory_is_expanded_and_device_index_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    table = {"extends": "ort-cpu", "requirements": ["~/rt"], "interpreter": "~/bin/python"}
    tables = {"mine": table, "gpu": {"extends": "ort-cuda", "device": "cuda:x"}}
    project = Project(tmp_path, Settings(backends=tables))
    backend = find_backend(project, "mine")
    assert (*backend.requirements, backend.interpreter) == (f"{home}/rt", f"{home}/bin/python")
    with pytest.raises(UsageError, match="no valid index"):
        find_backend(project, "gpu")
