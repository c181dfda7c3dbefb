"""Tests of matching a failure to the cause of an earlier finding."""

import json
import re
import tomllib

import numpy as np
import pytest
from fuzzing_setup import WRONG_TANH_FAULT, configure_fuzz_target, fuzz_operator, make_fuzz_job
from reduction_setup import make_graph_case, shrink_and_diagnose, start_scheduler
from support import FAKES_DIRECTORY, ROOT, configure_faulty_ort

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.selection import Selection
from onnx_matrix.expectations.file import parse_expectations
from onnx_matrix.fuzzing.duplicates import DuplicateDetector


@pytest.mark.slow
@pytest.mark.longest
def test_finding_with_an_adopted_name_but_another_cause_is_new(project):
    def replace_operators(**replacements):
        configure_faulty_ort(project, subject={"replace": replacements})

    replace_operators(Floor="Ceil", Sin="Cos")
    fuzz_operator(project, "Floor", status=1)
    project("expect", "update", "subject", "--findings=reports/fuzz/subject", status=0)
    assert "known  Floor-wrong" in fuzz_operator(project, "Floor", "--out=other", status=0)

    replace_operators(Floor="Neg")
    assert re.search(r"new    Floor-wrong-\w+", fuzz_operator(project, "Floor", status=1))
    project("expect", "update", "subject", "--findings=reports/fuzz/subject", status=0)
    fuzz_operator(project, "Floor", status=0)


@pytest.mark.slow
def test_adopted_fault_on_negative_inputs_does_not_match_one_on_positive_inputs(project):
    only_abs = {"only_ops": ["Abs"], "adapter": str(FAKES_DIRECTORY / "faulty_ort.py")}
    wrong_sign = "np.where(x[0] == -1, -y, y) if x and y.shape == x[0].shape else y"
    for output in (wrong_sign, f"np.minimum({wrong_sign}, 2)"):
        project.configure_backend(
            "subject", extends="ort-cpu", options={"output": output}, **only_abs
        )
        text = fuzz_operator(project, "Abs", status=1)
        project("expect", "update", "subject", "--findings=reports/fuzz/subject", status=0)
    assert re.search(r"new    Abs-wrong-[0-9a-f]{6}\n", text)


@pytest.mark.slow
def test_two_causes_with_one_name_stay_separate_findings_after_merge(project):
    for directory, op in (("a", "Sub"), ("b", "Mul")):
        fault = WRONG_TANH_FAULT.replace("Tanh", op).replace("Neg", "Add")
        command = configure_fuzz_target(project, fault)
        project(*command[:2], f"--op={op}", *command[3:], f"--out={directory}", status=1)
        assert (project.directory / directory / "Culprit-wrong").is_dir()
    project("expect", "update", "faulty", "--findings=a", status=0)
    text = project("fuzz", "faulty", "--merge", "a", "b", "--out=all", status=1).text
    assert "known  Culprit-wrong\n" in text and "new    Culprit-wrong-" in text
    paths = (project.directory / "all").glob("Culprit*/finding.json")
    assert {json.loads(path.read_text())["ops"][0] for path in paths} >= {"Sub", "Mul"}


@pytest.mark.slow
@pytest.mark.longest
def test_fault_in_another_operator_of_the_family_is_new(project):
    configure_faulty_ort(project, subject={"replace": {"ReduceL1": "ReduceL2"}})
    assert "new    ReduceL1-wrong" in fuzz_operator(project, "ReduceL1", status=1)
    project("expect", "update", "subject", "--findings=reports/fuzz/subject", status=0)
    replacements = {"ReduceL1": "ReduceL2", "ReduceMax": "ReduceMin"}
    configure_faulty_ort(project, subject={"replace": replacements})
    text = fuzz_operator(project, "ReduceMax", "--out=other", status=1)
    assert "new    ReduceMax-wrong" in text and "known  ReduceMax" not in text


def test_finding_adopted_under_an_older_name_and_cause_keeps_its_name():
    root = ROOT / "tests/formats/1-pinned"
    text = (root / "expectations/mine.toml").read_text().replace("Floor-wrong", "Rounding-wrong")
    entry = parse_expectations(tomllib.loads(text), "").expect[-1]
    backend = Backend(name="mine", adapter=str(root / "mine.py"))
    graph_case = make_graph_case(
        "(float[2] x) => (float[2] y) { y = Floor(x) }", x=np.float32([1, 2])
    )
    with start_scheduler(backend) as scheduler:
        job = make_fuzz_job(backend, [entry], root / "expectations")
        context = scheduler.provenance.environment.get_run_context(Selection())
        detector = DuplicateDetector(job, context, scheduler)
        _, adopted, _ = detector.identify_failure(shrink_and_diagnose(scheduler, graph_case))
    assert adopted.name == "Rounding-wrong"
