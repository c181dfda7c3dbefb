"""Tests of complete `fuzz` runs: options, findings and exit status."""

import re
import signal
import subprocess

import onnx
import pytest
from fuzzing_setup import WRONG_TANH_FAULT, configure_fuzz_target, fuzz_operator
from support import configure_faulty_ort, restore_sigint, wait_until

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project
from onnx_matrix.records.findings import read_findings


def test_fuzz_ignores_include_and_applies_only_ops(project):
    keys = {"include": {"^test_conv": "Only these."}, "only_ops": ["relu", "Abs"]}
    project.configure_backend("subject", extends="ort-cpu", **keys)
    text = project("fuzz", "subject", "--seed=1", "--budget=0.3", "-n1", status=0).text
    assert re.search(r"compared [1-9][\d,]* graphs of .* and 2 operators", text)
    assert "not among the only_ops" in fuzz_operator(project, "Neg", status=2)


@pytest.mark.slow
@pytest.mark.longest
def test_explicit_timeout_equal_to_the_default_is_applied(project):
    # The backend sleeps once, on the first output that is not the one-node probe's.
    skip_delay = "'SLEPT' in os.environ or np.array_equal(y, [-1, -1])"
    delay = f"y if {skip_delay} else os.environ.update(SLEPT='1') or time.sleep(11) or y"
    configure_faulty_ort(project, subject={"output": delay})
    options = ["--op=Relu", "--seed=2", "--budget=0.1", "-n1", "--timeout=120"]
    assert "(1 pass)" in project("fuzz", "subject", *options, status=0).text


def test_finding_is_named_after_its_optimizer_and_can_be_merged_and_adopted(project):
    command = configure_fuzz_target(project, WRONG_TANH_FAULT)
    assert "new    Culprit-wrong" in project(*command, "--out=one", status=1).text
    directory = project.directory / "one/Culprit-wrong"
    assert [node.op_type for node in onnx.load(directory / "model.onnx").graph.node] == ["Tanh"]
    report = project.read("one/Culprit-wrong/report.md")
    assert (
        "The optimiser that causes it is Culprit" in report
        and "\nactual " in report
        and str(project.directory) not in report
    )
    project("run", "ort-cpu", "--cases", directory, status=0)
    project("run", "faulty", "--cases", directory, status=1)
    assert not list((project.directory / "one").glob(".*"))

    assert (
        "Culprit-wrong" in project("fuzz", "faulty", "--merge", "one", "--out=all", status=1).text
    )
    assert project.read("all/Culprit-wrong/report.md") == report
    project("expect", "update", "faulty", "--findings=all", status=0)
    assert (
        "known  Culprit-wrong"
        in project("fuzz", "faulty", "--merge", "one", "--out=all", status=0).text
    )
    assert "has findings of faulty" in project("fuzz", "reference", "--out=all", status=2).text


def test_sigint_keeps_the_findings_and_ends_all_processes(project):
    process = project.start(
        *configure_fuzz_target(project, WRONG_TANH_FAULT, budget=600),
        "--out=f",
        preexec_fn=restore_sigint,
    )
    while "new: Culprit-wrong" not in (line := process.stdout.readline()):
        assert line
    process.send_signal(signal.SIGINT)
    assert "What it had found is kept" in project.finish(process, status=3).text
    assert (project.directory / "f/Culprit-wrong/repro.py").exists()
    wait_until(lambda: not project.list_processes())


def test_backend_that_computes_nothing_is_inconclusive(project):
    # With this seed, the checker rejects one of the first graphs. That must not count as a pass.
    text = project("fuzz", "checker", "--budget=0.5", "--seed=519264", "-n1", status=3).text
    assert "Cannot tell" in text
    assert 'Did you mean "Resize"' in project("fuzz", "checker", "--op=Resizee", status=2).text


@pytest.mark.slow
def test_fuzzing_ort_finds_optimizer_bugs_whose_scripts_fail(project):
    text = project("fuzz", "ort-cpu", "--budget=15", "--seed=11", "--out=f").text
    assert "fault of onnx-matrix" not in text
    directories = [
        project.directory / "f" / finding.name
        for finding in read_findings(project.directory / "f", "ort-cpu")
        if finding.optimizer and finding.result.outcome != "crash"
    ]
    assert len(directories) >= 3
    python = ensure_interpreter(find_backend(find_project(), "ort-cpu"))
    for directory in directories[:3]:
        stderr = subprocess.run([python, directory / "repro.py"], capture_output=True).stderr
        assert b"AssertionError" in stderr or b"ONNXRuntimeError" in stderr
