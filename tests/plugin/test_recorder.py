"""The record and the exit status of a partial pytest run."""

import pytest
from case_selections import MIXED_CASES
from sample_models import TANH_GRAPH, write_model_case
from support import (
    PYTEST_COMMAND,
    get_fake_adapter,
    select_node_cases,
)


@pytest.mark.slow
@pytest.mark.longest
def test_record_and_exit_status_reflect_deselection_and_early_stop(project):
    project("--backend", "ort-cpu", *MIXED_CASES, "-k", "abs", command=PYTEST_COMMAND, status=0)
    assert project.read_record_lines()[0]["selection"]["narrowed_by_pytest"]

    project(
        "--backend",
        get_fake_adapter("OneNan"),
        *select_node_cases("test_abs", "test_neg"),
        "-x",
        command=PYTEST_COMMAND,
        status=1,
    )
    assert not project.read_record_lines("*OneNan")[-1]["finished"]
    project(
        "--backend",
        get_fake_adapter("OneNan"),
        "--op=Gemm",
        "-x",
        "-n2",
        command=PYTEST_COMMAND,
        status=1,
    )
    project("--backend", "ort-cpuu", command=PYTEST_COMMAND, status=2)
    project(
        "--backend", get_fake_adapter("CrashesAtStartup"), "-n", 2, command=PYTEST_COMMAND, status=3
    )


@pytest.mark.slow
@pytest.mark.longest
def test_run_stopped_by_exitfirst_stays_incomplete_after_partial_rerun(project):
    cases = select_node_cases("test_abs", "test_neg", "test_relu")
    project("--backend", get_fake_adapter("OneNan"), *cases, "-x", command=PYTEST_COMMAND, status=1)
    project("run", get_fake_adapter("OneNan"), *select_node_cases("test_abs"), status=1)
    assert "did not finish" in project("report", status=3).text
    project("run", get_fake_adapter("OneNan"), *cases, status=1)
    project("report", status=1)


@pytest.mark.longest
@pytest.mark.slow
def test_copy_is_timed_against_its_original_as_in_run(project):
    write_model_case(project, "original", TANH_GRAPH)
    selection = [*write_model_case(project, "copy", TANH_GRAPH), "--original=original.onnx"]
    project("--backend=ort-cpu", *selection, command=PYTEST_COMMAND, status=0)
    assert project.read_record_lines()[1]["timing"]["beside"] == "the original original"
