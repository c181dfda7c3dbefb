"""Tests that files stored by earlier releases still load. Never edit those under formats/."""

import shutil

import pytest
from support import ROOT

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import find_project
from onnx_matrix.expectations.file import load_expectations
from onnx_matrix.records.loading import load_records
from onnx_matrix.reports.attachments import read_attachments

FORMAT_1 = ROOT / "tests/formats/1"
FORMAT_1_PINNED = ROOT / "tests/formats/1-pinned"  # Format 1, with the keys for pins and causes.


def test_stored_record_loads():
    (record,) = load_records([FORMAT_1])
    assert not record.incomplete and record.header.environment.version == "1.32.0"
    assert [(result.name, result.outcome, result.expected) for result in record.results] == [
        ("test_abs", "pass", ()),
        ("test_adam", "unsupported", ("unsupported",)),
        ("test_dft", "mismatch", ("mismatch",)),
    ]


def test_stored_expectation_file_loads():
    file = load_expectations(FORMAT_1 / "expectations.toml")
    assert [entry.ops for entry in file.expect] == [("DFT", "STFT"), ()]
    assert (file.expect[1].when.version, file.tolerance[0].atol) == ("<2.4", 1e-3)


def test_stored_settings_load(tmp_path, monkeypatch):
    shutil.copy(FORMAT_1 / "settings.toml", tmp_path / "pyproject.toml")
    monkeypatch.chdir(tmp_path)
    project = find_project()
    assert project.settings.waivers[0].version == "<1.33"
    assert find_backend(project, "ort-unoptimised").options == {"optimization": "none"}


def test_stored_record_with_differences_and_carried_results_loads():
    (record,) = load_records([FORMAT_1 / "carried.jsonl"])
    mismatch = next(result for result in record.results if result.outcome == "mismatch")
    assert not record.incomplete and record.header.is_rerun and mismatch.run == 1
    assert mismatch.differences[0].wrong == ("shape", "values")


def test_stored_model_result_without_the_flag_requires_verification():
    (record,) = load_records([FORMAT_1 / "models.jsonl"])
    assert [(result.needs_proof, result.has_oracle_override) for result in record.results] == [
        (True, False)
    ]


def test_stored_graph_and_error_map_load():
    (record,) = load_records([ROOT / "tests/formats/1-evidence"])
    (result,) = record.results
    assert [node.op for node in result.graph.nodes] == ["MatMul", "Add"]
    assert len(result.error_maps[0].levels) == 140 and result.error_maps[0].window.start == (0, 29)


def test_stored_finding_and_layers_load():
    ((_, finding),), (layers,), *_ = read_attachments([FORMAT_1])
    assert (finding.ops, finding.result.outcome) == (("Shape",), "crash")
    assert layers.layers[0].op == "MatMul"


def test_stored_pins_and_adopted_finding_match_a_new_run(project):
    shutil.copytree(FORMAT_1_PINNED, project.directory, dirs_exist_ok=True)
    shutil.copy(FORMAT_1_PINNED / "settings.toml", project.directory / "pyproject.toml")
    project("run", "mine", "--include=^test_(floor|neg|bitwise_not_2d)$", status=0)
    (record,) = load_records([FORMAT_1_PINNED / "results.jsonl"])
    pins = {result["pin"] for result in project.read_results().values()}
    assert {result.pin for result in record.results} == pins and len(pins) == 3
    assert "known  Floor-wrong" in project("fuzz", "mine", "--merge=fuzz", status=0).text


@pytest.mark.slow
def test_stored_crash_signatures_match_a_new_run(project):
    directory = ROOT / "tests/formats/1-crashes"
    shutil.copytree(directory, project.directory, dirs_exist_ok=True)
    shutil.copy(directory / "settings.toml", project.directory / "pyproject.toml")
    project("run", "mine", "--suite=node", "--include=^test_(abs|neg)$", "-n1", status=0)
    (record,) = load_records([directory / "results.jsonl"])
    results = project.read_results()
    assert len(record.results) == 2 and not any(x.get("unpinned") for x in results.values())
    assert all(results[x.name]["crashes"] == list(x.crashes) for x in record.results)
