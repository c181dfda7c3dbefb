"""RetryPolicy in a new worker lose no failure, and attribute none to the wrong case."""

import pytest
from fakes.intermittent import is_faulty_case
from sample_records import make_result
from support import FAKES_DIRECTORY, get_fake_adapter, select_node_cases

from onnx_matrix.runner.retries import RetryPolicy

SELECTION = ["--suite=node", "--include=^test_(add|sub|mul|and|or|xor|equal)", "-n1"]


def run_intermittent_backend(project, class_name):
    """Run the backend `class_name` of intermittent.py, and return the outcomes by case name."""
    project("run", f"{FAKES_DIRECTORY / 'intermittent.py'}:{class_name}", *SELECTION, status=1)
    outcomes = project.read_outcomes()
    assert sum(map(is_faulty_case, outcomes)) > 12  # More than a worker's retry budget.
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "expected"), [("WrongOnce", "flaky"), ("CrashesInGarbageCollection", "crash")]
)
def test_only_faulty_cases_fail(project, class_name, expected):
    outcomes = run_intermittent_backend(project, class_name)
    assert outcomes == {case: expected if is_faulty_case(case) else "pass" for case in outcomes}


@pytest.mark.longest
@pytest.mark.slow
def test_crash_is_retried_after_retry_budget_is_exhausted(project):
    project.write(
        "expectations/intermittent.CorruptsNextCase.toml",
        '[[expect]]\noutcome = "unsupported"\nreason = "Exhaust retries."\nops = ["Add", "And"]\n',
    )
    assert set(run_intermittent_backend(project, "CorruptsNextCase").values()) == {"pass", "flaky"}
    assert (
        sum(line.get("attempts") == ["pass", "pass"] for line in project.read_results().values())
        == 10
    )


@pytest.mark.parametrize("outcome", ["mismatch", "error", "timeout"])
def test_state_corruption_is_detected_after_retry_budget_is_exhausted(outcome):
    retries = RetryPolicy()

    def get_final_result(op, retry_outcome):
        """Return the result of a failure of `op`, after a retry if one is due."""
        first, second = (
            make_result("a", attempt_outcome, op=op) for attempt_outcome in (outcome, retry_outcome)
        )
        is_due = retries.find_reason(first, "before")
        return retries.retry_case(first, "before", lambda _: second) if is_due else first

    repeated_failures = [get_final_result("Abs", outcome) for _ in range(11)]
    assert bool(repeated_failures[-1].attempts) == (outcome == "timeout")
    assert [get_final_result(op, "pass").after for op in ("", "Abs")] == ["before", "before"]
    retries.start_batch(has_fork_servers=False)
    assert bool(get_final_result("Abs", outcome).attempts) == (outcome == "timeout")


def test_state_corruption_gives_flaky_and_names_preceding_case(project):
    project(
        "run",
        get_fake_adapter("CorruptsState"),
        *select_node_cases("test_abs", "test_acos"),
        "-n",
        1,
        status=1,
    )

    assert project.read_outcomes() == {"test_abs": "pass", "test_acos": "flaky"}
    result = project.read_results()["test_acos"]
    assert result["attempts"] == ["mismatch", "pass"]
    assert "mismatch after node/test_abs, but pass in a fresh worker" in result["message"]
