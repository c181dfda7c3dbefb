"""Tests of which backends are timed, and of failures during timing."""

import pytest
from sample_models import write_network
from support import FAKES_DIRECTORY, configure_faulty_backends

LATE_FAULT_ADAPTER = """import itertools, os, sys
sys.path.append({directory!r})
from misbehaving import Correct

def prepare(model, device):
    rep, calls = Correct.prepare(model), itertools.count()
    run = rep.run
    rep.run = lambda inputs: {body}
    return rep
"""


@pytest.mark.slow
def test_mismatching_backend_is_not_timed(project):
    write_network(project, "net.onnx")
    configure_faulty_backends(project, correct="good", wrong="negates")
    assert (
        "wrong  net  not timed: mismatch"
        in project("measure", "correct", "wrong", "--cases=net.onnx", status=1).text
    )
    assert (
        project.read_results("correct")["net"]["timing"]["threads"] == 1
        and "timing" not in project.read_results("wrong")["net"]
    )


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["os.abort()", "[0 * run(inputs)[0]]"])
def test_failure_that_occurs_only_during_timing_is_recorded_as_flaky(project, fault):
    write_network(project, "m.onnx")
    body = f"run(inputs) if next(calls) < 20 else {fault}"
    project.write("late.py", LATE_FAULT_ADAPTER.format(directory=str(FAKES_DIRECTORY), body=body))
    pair = ["--baseline=ort-cpu", "--candidate=late.py", "--cases=m.onnx"]
    project("qualify", *pair, "--out=first", status=1)
    assert project.read_outcomes("late", "first") == {"m": "flaky"}
    project("qualify", *pair, "--records=first", status=1)
