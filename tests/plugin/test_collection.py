"""Collection of cases by pytest."""

import sys

import pytest
from case_selections import MIXED_CASES
from support import configure_faulty_backends, select_node_cases

PLUGIN_COMMAND = [sys.executable, "-m", "pytest", "-p", "onnx_matrix.plugin"]
OWN_TEST = """
import pytest

@pytest.fixture(scope="session")
def resource():
    yield
    raise OSError("the teardown fails")

def test_own(resource):
    assert False
"""


def test_keyword_option_works_without_path(project):
    project("--backend=ort-cpu", *MIXED_CASES, "-k", "abs", command=PLUGIN_COMMAND, status=0)
    assert project.read_outcomes() == {"test_abs": "pass"}


def test_setup_plan_runs_no_case(project):
    project("--backend=ort-cpu", *MIXED_CASES, "--setup-plan", command=PLUGIN_COMMAND, status=0)
    assert not (project.directory / "reports").exists()


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, pytest.param(1, marks=pytest.mark.longest)])
def test_own_tests_run_beside_cases(project, worker_count):
    configure_faulty_backends(project, mine={"options": {"fault": "zeros", "only": "neg"}})
    project.write("tests/test_own.py", OWN_TEST)
    options = ["--backend=mine", *select_node_cases("test_abs", "test_neg"), f"-n{worker_count}"]

    def run_pytest(*arguments, status):
        return project(*options, *arguments, command=PLUGIN_COMMAND, status=status).text

    assert "2 failed, 1 passed, 1 error" in run_pytest(status=1)
    project.write("tests/test_own.py", "def test_own(): pass")
    assert "1 failed, 1 passed" in run_pytest("--lf", "tests", status=1)
    assert project.read_outcomes() == {"test_abs": "pass", "test_neg": "mismatch"}


@pytest.mark.longest
@pytest.mark.slow
def test_own_tests_decide_exit_status_if_no_case_fails(project):
    project.write("test_own.py", "def test_passes(): pass\ndef test_fails(): assert False")
    options = ["--backend=ort-cpu", *select_node_cases("test_abs")]

    def run_pytest(*arguments, status):
        return project(*options, *arguments, command=PLUGIN_COMMAND, status=status).text

    assert "1 failed, 2 passed" in run_pytest(status=1)
    record_bytes = project.find_record_path().read_bytes()
    assert "1 passed, 2 deselected" in run_pytest("-k", "passes", status=0)
    assert "1 failed, 1 passed" in run_pytest("-x", status=1)
    assert project.find_record_path().read_bytes() == record_bytes
    assert "= 1 passed in" in run_pytest("official.py::node::test_abs", status=0)
