"""Worker start-up, and replacement after a crash."""

from pathlib import Path

import pytest
from fakes import misbehaving
from support import get_fake_adapter, select_node_cases


def test_startup_time_does_not_count_towards_case_timeout(project):
    project(
        "run",
        get_fake_adapter("SlowToStart"),
        *select_node_cases("test_abs"),
        "--timeout",
        1.5,
        status=0,
    )
    assert project.read_outcomes() == {"test_abs": "pass"}


@pytest.mark.parametrize("worker_count", [1, 2])
def test_startup_crash_is_reported_once(project, worker_count):
    output = project("run", get_fake_adapter("CrashesAtStartup"), "-n", worker_count, status=3).text

    assert output.count("cannot start") == 1
    assert "SIGABRT" in output and "libmagic.so is missing" in output
    assert not list(project.directory.glob("reports/**/results.jsonl"))
    assert not project.list_processes()


@pytest.mark.longest
@pytest.mark.slow
def test_crash_affects_only_its_own_case(project):
    project(
        "run",
        get_fake_adapter("Correct"),
        get_fake_adapter("CrashesOnTenPercent"),
        "--suite=node",
        "--shard=1/8",
        status=1,
    )

    correct, crashing = project.read_outcomes("*Correct"), project.read_outcomes("*TenPercent")
    crashing_cases = set(filter(misbehaving.CrashesOnTenPercent.is_crashing_case, correct))
    assert len(crashing_cases) > 15 and len(correct) > 250
    assert crashing == correct | dict.fromkeys(crashing_cases, "crash")
    assert project.read_record_lines("*TenPercent")[-1]["finished"]


TEMPORARY_FILE_ADAPTER = """
import os, tempfile

def is_fork_safe(device):
    return {is_fork_safe}

def prepare(model, device):
    with tempfile.NamedTemporaryFile() as file, open("paths.txt", "a") as log:
        print(file.name, file=log, flush=True)
        os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_fork_safe", [False, True])
def test_temporary_files_of_a_crashed_worker_are_deleted(project, is_fork_safe):
    project.write("crashing.py", TEMPORARY_FILE_ADAPTER.format(is_fork_safe=is_fork_safe))
    project("run", "crashing.py", *select_node_cases("test_abs", "test_neg"), "-n", 1, status=1)

    assert project.read_outcomes() == {"test_abs": "crash", "test_neg": "crash"}
    paths = project.read("paths.txt").splitlines()
    assert len(paths) >= 2 and not any(Path(path).exists() for path in paths)
