"""A fresh worker is a fork, where the adapter allows that."""

import random

import pytest
from support import FAKES_DIRECTORY, ROOT, select_node_cases

ADAPTER = str(FAKES_DIRECTORY / "forking.py")


def count_imports(project):
    """Return how many processes have imported the adapter."""
    return len(project.read("imports.log").split())


def test_crashes_and_timeouts_are_reported_without_importing_again(project):
    project.configure_backend("subject", adapter=ADAPTER, timeout=1)
    names = ("test_abs", "test_cos", "test_cosh", "test_erf", "test_floor", "test_sin")
    project("run", "subject", "-n1", *select_node_cases(*names), status=1)
    results = project.read_results()
    outcomes = [results[name]["outcome"] for name in names]
    assert outcomes == ["pass", "crash", "timeout", "crash", "unsupported", "pass"]
    assert results["test_cos"]["signal"] == "SIGABRT"
    assert results["test_cos"]["output"].count("last words") == 1
    assert "status 7" in results["test_erf"]["message"]
    assert "last words" not in results["test_erf"].get("output", "")
    assert count_imports(project) == 1
    assert not project.list_processes()


def test_every_unexpected_result_is_retried_in_a_clean_worker(project):
    project.configure_backend("subject", adapter=ADAPTER)
    project(
        "run", "subject", "-n1", "--suite=node", "--include=^test_(neg|relu|s[iq].*)$", status=1
    )
    results = project.read_results()
    corrupted = [result for result in results.values() if result.get("surprise")]
    assert corrupted and all(result["attempts"] == ["mismatch", "pass"] for result in corrupted)
    assert count_imports(project) == 1


def test_no_budget_limits_the_retries_of_ort_cpu(project):
    project.configure_backend("subject", extends="ort-cpu")
    project("run", "subject", "--suite=node", "--include=^test_(cast|image|bit)", status=1)
    unexpected = [result for result in project.read_results().values() if result.get("surprise")]
    assert len(unexpected) > 10 and all(len(result["attempts"]) == 2 for result in unexpected)


def test_worker_that_kills_the_fork_server_is_a_crash_and_the_run_continues(project):
    project.configure_backend("subject", adapter=ADAPTER)
    project("run", "subject", "-n1", *select_node_cases("test_exp", "test_sin"), status=1)
    assert project.read_outcomes() == {"test_exp": "crash", "test_sin": "pass"}
    assert "the parent of its process" in project.read_results()["test_exp"]["message"]
    assert not project.list_processes()


def test_fork_server_that_is_killed_once_fails_no_case(project):
    project.configure_backend("subject", adapter=ADAPTER)
    names = ("test_abs", "test_log", "test_sin")
    project("run", "subject", "-n1", *select_node_cases(*names), status=0)
    assert project.read_outcomes() == dict.fromkeys(names, "pass")
    assert count_imports(project) == 2
    assert not project.list_processes()


@pytest.mark.parametrize("keys", [{"env": {"START_THREAD": "1"}}, {"device": "CUSTOM"}], ids=str)
def test_process_with_a_thread_or_a_device_is_not_forked(project, keys):
    project.configure_backend("subject", adapter=ADAPTER, **keys)
    project("run", "subject", "-n1", *select_node_cases("test_floor"), status=1)
    assert count_imports(project) == 2


def test_workers_keep_the_seeds_and_leave_the_files_of_the_imports(project):
    project.configure_backend("subject", adapter=ADAPTER)
    project("run", "subject", "-n1", *select_node_cases("test_ceil", "test_floor"), status=1)
    assert project.read_outcomes() == {"test_ceil": "error", "test_floor": "unsupported"}
    details = project.read_record_lines()[0]["environment"]["details"]
    assert details["first_draw"] == str(random.Random(0).random())
    assert not list(project.directory.glob("tmp*"))


def test_subclass_does_not_inherit_fork_safety(project):
    project.write(
        "derived.py",
        f"import sys\nsys.path.append({str(ROOT / 'adapters')!r})\n"
        "import ort_backend\nclass Derived(ort_backend.OrtBackend): pass\n",
    )
    project.configure_backend("subject", extends="ort-cpu", adapter="derived.py:Derived")
    text = project("run", "subject", "-v", *select_node_cases("test_adam"), status=1).text
    assert "retrying" in text and "forking" not in text
