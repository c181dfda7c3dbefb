"""Tests of `--against`, which takes the expected outputs from another backend."""

import pytest
from reduction_setup import configure_injected_fault
from sample_models import MINILM_URL, make_model, write_models_without_data
from support import configure_faulty_backends, get_fake_adapter


def test_failing_oracle_is_inconclusive_and_subject_as_oracle_is_rejected(project):
    no_data_case = ["--suite", "node", "--include", "^test_abs$"]
    configure_faulty_backends(project, old="raises", new="good")
    assert "Cannot tell" in project("run", "new", *no_data_case, "--against", "old", status=3).text
    assert "with itself" in project("run", "new", *no_data_case, "--against", "new", status=2).text


def test_oracle_backend_verifies_deterministic_models_without_data(project):
    write_models_without_data(project)
    project(
        "run",
        "ort-cpu",
        "--cases",
        "no_data",
        "--against",
        "reference",
        "--shape",
        "n=10",
        status=0,
    )
    assert project.read_outcomes() == {"text": "pass", "random": "unverified", "fixed_size": "pass"}
    assert "changes from run to run" in project.read_results()["random"]["message"]

    project("report", status=0)
    report = project.read("reports/models.md")
    assert "| ort-cpu | 3 | 3 | 3 | 3 | 2 |" in report and "generated inputs" in report
    assert "limit: simulated rounding" in report
    assert report in project.read("reports/summary.md")


@pytest.mark.parametrize(
    ("backend", "oracle", "outcome"),
    [
        ("AddsRandomNoise", "Correct", "mismatch"),
        ("Correct", "AddsRandomNoise", "pass"),
        ("Correct", "Refuses", "pass"),
        ("Raises", "Correct", "error"),
    ],
)
def test_faulty_subject_fails_and_faulty_oracle_blames_no_correct_one(
    project, backend, oracle, outcome
):
    project.write("net.onnx", make_model().SerializeToString())
    project(
        "run",
        get_fake_adapter(backend),
        "--cases",
        "net.onnx",
        "--against",
        get_fake_adapter(oracle),
    )
    assert project.read_outcomes() == {"net": outcome}


@pytest.mark.longest
@pytest.mark.slow
def test_minilm_on_torch_matches_ort(project):
    project("run", "torch", "--cases", MINILM_URL, "--against", "ort-cpu", status=0)
    assert list(project.read_outcomes().values()) == ["pass"]


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["change_softmax_axis", "remove_attention_mask", "change_attention_scale"]
)
def test_fault_injected_into_minilm_is_a_mismatch(project, fault):
    configure_injected_fault(project, fault)
    project("run", "injected", "--cases", MINILM_URL, "--against", "ort-cpu", status=1)
    assert list(project.read_outcomes().values()) == ["mismatch"]
