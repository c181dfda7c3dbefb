"""A baseline and a candidate run the same cases, and every criterion is checked or named."""

import pytest
from qualification_setup import OLD_AND_NEW, ORT_RELEASES, store_ort_record
from sample_models import TANH_GRAPH, make_case_files, write_files, write_model_case
from support import configure_faulty_backends, configure_faulty_ort, select_node_cases

from onnx_matrix.cases.selection import Selection
from onnx_matrix.config.project import find_project
from onnx_matrix.release.plans import make_qualification_plans

FIXED_FINDING_ENTRY = """
[[expect]]
outcome = "pass"
reason = "Fixed."
cases = ["fuzz/Sub-wrong"]
pins = [{ case = "fuzz/Sub-wrong", example = "abc" }]
"""


@pytest.mark.slow
def test_candidate_runs_the_adopted_findings_of_the_baseline(project):
    configure_faulty_ort(project, old={}, new={"replace": {"Sub": "Add"}})
    project.write("expectations/old.toml", FIXED_FINDING_ENTRY)
    files = make_case_files("expectations/findings/abc/")
    write_files(project, files | {"expectations/findings/abc/data.json": "{}"})
    selection = [*select_node_cases("test_abs", "Sub-wrong"), "--suite=fuzz"]
    assert "1 case regressed" in project("qualify", *OLD_AND_NEW, *selection, status=1).text


@pytest.mark.parametrize("is_stored", [False, True])
def test_settings_of_the_baseline_do_not_change_its_cases(project, monkeypatch, is_stored):
    configure_faulty_backends(project, old={"onnx": "1.15.0", "suites": ["simple"]}, new={})
    project.write("expectations/old.toml", FIXED_FINDING_ENTRY)
    monkeypatch.chdir(project.directory)
    options = {"selection": Selection()}
    old, new = make_qualification_plans(find_project(), ("old", "new"), [], options, is_stored)
    assert old.selection == new.selection and new.selection.onnx != "1.15.0"
    assert list(new.selection.findings) == ([] if is_stored else ["fuzz/Sub-wrong"])


def test_limit_that_applies_to_no_model_is_noted(project, qualify_stored):
    for backend in ORT_RELEASES[1::2]:
        store_ort_record(project, backend, "pass")
    status, text = qualify_stored(*ORT_RELEASES, policy="max_slowdown = 1.1")
    assert status == 0 and "limits on time and memory were not checked" in text


@pytest.mark.longest
@pytest.mark.slow
def test_expected_mismatch_does_not_exempt_a_copy_from_its_original(project):
    configure_faulty_ort(project, subject={})
    write_model_case(project, "original", TANH_GRAPH)
    write_model_case(project, "copies/right", TANH_GRAPH)
    write_model_case(project, "copies/wrong", TANH_GRAPH.replace("Tanh", "Sigmoid"))
    selection = ["--cases=copies", "--original=original.onnx"]
    project("run", "subject", *selection, status=1)
    project("expect", "update", status=0)
    path = "expectations/subject.toml"
    project.write(path, project.read(path).replace("untriaged = true", ""))
    text = project("qualify", "--candidate=subject", *selection, status=1).text
    assert "beyond the tolerance of the original" in text


def test_stored_run_with_an_original_is_no_evidence(project, qualify_stored):
    old, new = ORT_RELEASES[1::2]
    store_ort_record(project, old, "pass")
    store_ort_record(project, new, "pass", command=(new, "--original", "net.onnx"))
    status, text = qualify_stored(*ORT_RELEASES)
    assert status == 3 and "ran with --original" in text
