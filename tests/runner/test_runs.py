"""The record of a run that is interrupted, concurrent, or out of disk space."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest
from case_selections import SIX_CASES
from junitparser import JUnitXml
from support import (
    COMMAND,
    PYTEST_COMMAND,
    get_fake_adapter,
    restore_sigint,
    select_node_cases,
    wait_until,
)

from onnx_matrix.records.record import read_record

PYTEST_BACKEND_COMMAND = [*PYTEST_COMMAND, "--backend"]


def has_results(project):
    """Return whether any record of `project` contains a result."""
    return any(
        '"case"' in path.read_text() for path in project.directory.glob("reports/*/results.jsonl")
    )


def can_mount_tmpfs():
    """Return whether a tmpfs can be mounted in a new user namespace."""
    probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
    return shutil.which("unshare") and not subprocess.run(probe, capture_output=True).returncode


@pytest.mark.parametrize(
    ("interruption", "launcher"),
    [
        *[("ctrl-c", "-n2"), ("term", "-n1"), ("kill", "-n2")],
        *(
            pytest.param(interruption, launcher, marks=pytest.mark.slow)
            for interruption in ("ctrl-c", "kill")
            for launcher in ("--tx=2*popen", "pytest", "xdist")
        ),
        pytest.param("term", "pytest", marks=pytest.mark.slow),
    ],
)
def test_interrupted_run_keeps_results_and_leaves_no_process(project, interruption, launcher):
    project.configure_backend("fake", adapter=get_fake_adapter("Correct"))
    project("run", "fake", *select_node_cases("test_abs"), status=0)
    project.configure_backend("fake", adapter=get_fake_adapter("HangsOnAdd"))
    command = {
        "pytest": PYTEST_BACKEND_COMMAND,
        "xdist": [*PYTEST_COMMAND, "-n2", "--backend"],
    }.get(launcher) or [
        *COMMAND,
        "run",
        launcher,
    ]
    run = project.start("fake", *SIX_CASES, command=command, preexec_fn=restore_sigint)
    wait_until(lambda: list(project.directory.glob("daemon-*")) and has_results(project))

    if interruption == "ctrl-c":
        os.killpg(run.pid, signal.SIGINT)
    else:
        run.send_signal(signal.SIGTERM if interruption == "term" else signal.SIGKILL)
    project.finish(run, status=-9 if interruption == "kill" else 3)

    wait_until(lambda: not project.list_processes(), timeout=20)
    record = read_record(project.find_record_path())
    assert record.incomplete
    assert record.results and {result.outcome for result in record.results} == {"pass"}
    for junit_path in project.directory.glob("reports/**/junit.xml"):
        assert JUnitXml.fromfile(str(junit_path)).errors == 1
    (archived_path,) = project.directory.glob("reports/fake/history/*")
    assert not read_record(archived_path).incomplete
    assert "incomplete" in project("expect", "update", status=3).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "worker_option"),
    [([*COMMAND, "run"], "--tx=2*popen"), (PYTEST_BACKEND_COMMAND, "-n2")],
)
def test_killed_intermediate_process_loses_no_result(project, command, worker_option):
    run = project.start(get_fake_adapter("BlocksOnAdd"), *SIX_CASES, worker_option, command=command)
    (marker,) = wait_until(lambda: list(project.directory.glob("waiting-*")))
    worker = psutil.Process(int(marker.name.removeprefix("waiting-")))

    worker.parent().parent().kill()
    wait_until(lambda: not worker.is_running())
    project.write("resume", "")
    project.finish(run, status=0)

    assert list(project.read_outcomes().values()) == ["pass"] * 6
    assert not project.list_processes()


def test_concurrent_runs_of_one_backend_are_serialized(project):
    first = project.start("run", get_fake_adapter("BlocksOnAdd"), *SIX_CASES)
    wait_until(lambda: list(project.directory.glob("waiting-*")))
    second = project.start("run", get_fake_adapter("BlocksOnAdd"), *select_node_cases("test_abs"))
    assert "Waiting for another" in second.stdout.readline()
    project.write("resume", "")
    project.finish(first, status=0)
    project.finish(second, status=0)

    (archived_path,) = project.directory.glob("reports/*/history/*")
    records = [read_record(archived_path), read_record(project.find_record_path())]
    assert [
        (len(record.results), record.header.carried, record.incomplete) for record in records
    ] == [
        (6, 0, ""),
        (6, 5, ""),
    ]


@pytest.mark.skipif(not can_mount_tmpfs(), reason="needs user namespaces, to mount a tiny disk")
@pytest.mark.parametrize("worker_count", [1, 2])
def test_full_disk_leaves_incomplete_record(project, worker_count):
    script = 'mkdir disk && mount -t tmpfs -o size=16k tmpfs disk && "$@"; '
    script += "s=$?; cp -r disk reports; exit $s"
    command = ["unshare", "-rm", "sh", "-c", script, "sh", *COMMAND]
    selection = ["--op", "Add", "--op", "Mul", "--suite", "node", "-n", worker_count]
    output = project(
        "run", get_fake_adapter("Correct"), *selection, "--out", "disk", command=command, status=3
    ).text

    assert "No space left on device" in output
    record = read_record(project.find_record_path())
    assert record.incomplete and record.results
    assert not project.list_processes()


def test_failed_start_replaces_previous_successful_record(project):
    project("run", get_fake_adapter("Correct"), *select_node_cases("test_abs"), status=0)
    project(
        "run",
        get_fake_adapter("Correct"),
        *select_node_cases("test_abs"),
        "--python",
        "/no/python",
        status=3,
    )

    assert "no interpreter" in read_record(project.find_record_path()).incomplete
    assert JUnitXml.fromfile(str(project.directory / "reports/junit.xml")).errors == 1
