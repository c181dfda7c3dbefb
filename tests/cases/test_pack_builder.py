"""Concurrent builds of suites, and their cancellation."""

import os
import signal
import sys

import pytest
from support import restore_sigint, wait_until

from onnx_matrix.cases.pack_builder import _compute_max_thread_count

RULES = """\
# {directory} makes the cache key unique.
import os, time
from pathlib import Path
import numpy as np
from kit import one_node


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.02)


def cases():
    yield one_node("abs", "Abs", 13, [np.float32([-1])], [np.float32([1])])
    with open("{name}.started", "a") as file:
        print(os.getpid(), file=file)
    {statement}
"""
LIST_CASES = ("list", "cases", "--suite=first", "--suite=second")
needs_two_threads = pytest.mark.skipif(
    _compute_max_thread_count() < 2, reason="one build at a time"
)


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    """A cache that the tests of this module share."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def write_suites(project, cache_directory):
    """A function that writes a suite for each keyword, which ends by running that statement."""
    project.env["ONNX_MATRIX_CACHE"] = str(cache_directory)

    def write_rules(**statements):
        for name, statement in statements.items():
            rules = RULES.format(directory=project.directory, name=name, statement=statement)
            project.write(f"suites/rules/{name}.py", rules)

    return write_rules


@needs_two_threads
def test_suites_are_built_concurrently_and_once(project, write_suites):
    write_suites(first="wait_for_file('second.started')", second="wait_for_file('first.started')")
    for process in [project.start(*LIST_CASES) for _ in range(2)]:
        assert "second/test_abs" in project.finish(process, 0).text
    assert [len(project.read(f"{name}.started").split()) for name in ("first", "second")] == [1, 1]


@needs_two_threads
def test_an_error_cancels_the_other_builds(project, write_suites):
    write_suites(first="wait_for_file('never')", second="wait_for_file('first.started'); 1 / 0")
    process = project.start(*LIST_CASES)
    text, _ = process.communicate(timeout=120)
    assert process.returncode and "could not get the second cases:" in text
    assert "ZeroDivisionError" in text
    assert not project.list_processes()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_complete_entry(project, write_suites, signal_number):
    write_suites(first="wait_for_file('resume')", second="wait_for_file('resume')")
    process = project.start(*LIST_CASES, preexec_fn=restore_sigint)
    wait_until((project.directory / "first.started").exists)
    os.killpg(process.pid, signal_number)
    assert project.finish(process).status
    wait_until(lambda: not project.list_processes())
    project.write("resume", "")
    assert project(*LIST_CASES, status=0).text.count("Building the") == 2


def test_listing_a_built_suite_imports_neither_numpy_nor_onnx(project, write_suites):
    write_suites(first="pass", second="pass")
    project(*LIST_CASES, status=0)
    command = [sys.executable, "-X", "importtime", "-m", "onnx_matrix"]
    lines = project(*LIST_CASES, command=command, status=0).text.splitlines()
    assert not {"numpy", "onnx"} & {line.rpartition("|")[2].strip() for line in lines}
