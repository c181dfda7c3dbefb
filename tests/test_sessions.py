"""The nox sessions of sessions.py, which run the pytest plugin."""

import json
import runpy
import sys

import pytest
from junitparser import JUnitXml
from support import (
    ROOT,
    configure_faulty_backends,
    select_node_cases,
    write_starter_noxfile,
)


@pytest.mark.filterwarnings("ignore:The session .* has already been registered")
def test_only_installation_settings_invalidate_host_environment(project):
    compute_digest = runpy.run_path(str(ROOT / "noxfile.py"))["compute_installation_digest"]
    text = (ROOT / "pyproject.toml").read_text()

    def is_invalidated(old, new):
        assert old in text
        path = project.write("pyproject.toml", text.replace(old, new))
        return compute_digest(path) != compute_digest(ROOT / "pyproject.toml")

    assert not is_invalidated("[project]", "# A comment.\n\n[project]")
    assert not is_invalidated("line-length = 100", "line-length = 99")
    for value in ('"rich>=', '"junitparser>=', '"hatchling>=', "onnx_matrix.cli:", "defaults/"):
        assert is_invalidated(value, f"{value}1")


@pytest.mark.slow
def test_nox_session_accepts_onnx_matrix_and_pytest_options(project):
    write_starter_noxfile(project)
    project.write("pytest.ini", "[pytest]\naddopts = -k nothing")
    project.env["PYTEST_ADDOPTS"] = "-k nothing"
    configure_faulty_backends(project, mine={"options": {"fault": "zeros", "only": "neg"}})
    common_options = [*select_node_cases("test_abs", "test_neg", "test_relu"), "--timeout", "30"]

    def run_nox(*options, status):
        return project(
            "-s",
            "mine",
            "--",
            *common_options,
            *options,
            command=[sys.executable, "-m", "nox"],
            status=status,
        ).text

    assert "1 passed, 2 deselected" in run_nox("-k", "test_abs", "-x", "--coverage", status=0)
    assert json.loads(project.read("reports/mine/coverage.json"))["traced"] == 1
    text = run_nox("-n", "2", status=1)
    assert "bringing up nodes" in text and "1 failed, 2 passed" in text and "again: " in text
    configure_faulty_backends(project, mine="good")
    assert "1 passed" in run_nox("--lf", status=0)
    assert list(project.read_outcomes().values()) == ["pass"] * 3
    assert JUnitXml.fromfile(str(project.directory / "reports/junit.xml")).tests == 3

    record_bytes = project.find_record_path().read_bytes()
    assert "selected no case" in run_nox("-k", "typo", status=1)
    assert project.find_record_path().read_bytes() == record_bytes
    assert "1 passed" in run_nox("official.py::node::test_abs", status=0)
    assert "failed in" not in run_nox("--python=/no/python", status=1)
