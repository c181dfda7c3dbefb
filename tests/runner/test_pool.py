"""Runner processes: their death is no outcome, and they do not outlive the host."""

import contextlib
import os
import signal

import psutil
import pytest
from support import FAKES_DIRECTORY, wait_until

SLOW_ADAPTER = f"""import pathlib, sys, time
sys.path.append({str(FAKES_DIRECTORY)!r})
from misbehaving import Correct

def prepare(model, device):
    while model.graph.name == "test_cos" and not pathlib.Path("continue").exists():
        pathlib.Path("waiting").touch()
        time.sleep(0.01)
    return Correct.prepare(model)
"""
SELECTION = ("--suite=node", "--include=^test_(abs|ceil|cos|exp|neg|sin)$", "-n2")


def start_blocked_run(project):
    """Return the process of a run, once one of its two runners is blocked in test_cos."""
    project.write("slow.py", SLOW_ADAPTER)
    process = project.start("run", "slow.py", *SELECTION)
    wait_until((project.directory / "waiting").exists)
    return process


def test_cases_of_a_killed_runner_run_again(project):
    process = start_blocked_run(project)
    for runner in psutil.Process(process.pid).children():
        runner.kill()
    project.write("continue", "")
    project.finish(process, status=0)
    assert list(project.read_outcomes().values()) == ["pass"] * 6


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda item: item.name)
def test_finished_results_are_kept_and_no_process_survives_the_host(project, number):
    process = start_blocked_run(project)
    wait_until(lambda: len(project.read_results()) == 5)
    os.kill(process.pid, number)
    project.finish(process)
    wait_until(lambda: not project.list_processes(), timeout=10)
    assert len(project.read_results()) == 5


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda item: item.name)
def test_failure_is_not_lost_when_its_runner_dies_during_the_retry(project, number):
    project.write(
        "slow.py",
        SLOW_ADAPTER.replace(
            "    while model",
            """    if model.graph.name == "test_cos" and not pathlib.Path("failed").exists():
        pathlib.Path("failed").touch()
        raise RuntimeError("only the first attempt fails")
    while model""",
        ),
    )
    process = project.start("run", "slow.py", *SELECTION)
    wait_until((project.directory / "waiting").exists)
    for runner in psutil.Process(process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # The main process may stop it first.
            runner.send_signal(number)
    assert "died before it had retried node/test_cos" in project.finish(process, status=3).text
    assert project.read_outcomes()["test_cos"] == "error"
