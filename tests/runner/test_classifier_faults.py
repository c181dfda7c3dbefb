"""The outcome of each faulty backend of fakes/misbehaving.py, through the real command."""

import pytest
from fakes import misbehaving
from junitparser import JUnitXml
from support import get_fake_adapter, select_node_cases


@pytest.mark.parametrize(
    "backend", misbehaving.SINGLE_CASE_BACKENDS, ids=lambda backend: backend.__name__
)
def test_faulty_backend_gets_expected_outcome_and_stage(project, backend):
    timeout = 1 if backend.outcome == "timeout" else 60
    project.configure_backend(
        "fake", adapter=get_fake_adapter(backend.__name__), memory_gb=0.5, timeout=timeout
    )
    # An expected outcome is not retried, so the case runs once.
    project.write(
        "expectations/fake.toml",
        f'[[expect]]\noutcome = "{backend.outcome}"\nreason = "On purpose."\n'
        f'cases = ["node/{backend.case}"]',
    )
    project("run", "fake", *select_node_cases(backend.case), status=0)

    assert project.read_results()
    for result in project.read_results().values():
        assert (result["outcome"], result["stage"]) == (backend.outcome, backend.stage)
        assert backend.message in result["message"]
        assert len(result.get("output", "")) < 5000
    (suite,) = JUnitXml.fromfile(str(project.directory / "reports/junit.xml"))
    assert all(case.is_passed == (backend.outcome == "pass") for case in suite)
    assert not project.list_processes()


def test_at_least_twenty_fake_backends_do_not_pass():
    assert sum(backend.outcome != "pass" for backend in misbehaving.SINGLE_CASE_BACKENDS) >= 20


def test_crash_is_retried_and_reported_with_signal_and_output(project):
    output = project(
        "run", get_fake_adapter("Segfaults"), *select_node_cases("test_abs"), status=1
    ).text

    result = project.read_results()["test_abs"]
    assert result["attempts"] == ["crash", "crash"]
    assert (result["signal"], result["output"]) == ("SIGSEGV", "final output")
    assert "node/test_abs  crash at run (expected pass)" in output
    assert "has no expectations yet" in output
