"""Running cases under pytest, with and without xdist."""

import pytest
from case_selections import MIXED_CASES, MIXED_OUTCOMES
from junitparser import JUnitXml
from support import (
    PYTEST_COMMAND,
)


@pytest.mark.parametrize("worker_count", ["0", "2"])
def test_pytest_runs_cases_and_writes_record(project, worker_count):
    options = ["--backend", "ort-cpu", *MIXED_CASES, "-n", worker_count, "--junitxml=pytest.xml"]
    output = project(*options, command=PYTEST_COMMAND, status=0).text

    assert "1 passed, 1 skipped, 2 xfailed" in output
    assert project.read_outcomes() == MIXED_OUTCOMES and project.read_record_lines()[-1]["finished"]
    assert JUnitXml.fromfile(str(project.directory / "pytest.xml")).tests == 4
