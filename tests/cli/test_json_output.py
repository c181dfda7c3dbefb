"""The option --json. Each document must keep the fields of its sample in formats/1-json/."""

import json
import shutil
import subprocess

import pytest
from support import (
    COMMAND,
    ROOT,
    configure_faulty_backends,
    get_fake_adapter,
    select_node_cases,
)

SAMPLES = ROOT / "tests/formats/1-json"
TWO_CASES = select_node_cases("test_abs", "test_neg")


def list_fields(value, path=""):
    """Return the path and the type of each field in the JSON `value`, except package names."""
    if isinstance(value, dict) and not path.endswith(".packages"):
        return {field for key in value for field in list_fields(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {field for item in value for field in list_fields(item, f"{path}[]")}
    return {(path, float if type(value) is int else type(value))}


@pytest.fixture
def run_json(project):
    """A function that runs a command with --json, and returns its parsed standard output."""
    configure_faulty_backends(
        project,
        good="good",
        mine={"options": {"fault": "zeros", "only": "neg"}},
        broken={"adapter": get_fake_adapter("CrashesAtStartup")},
    )

    def run_command(*arguments, status, sample=""):
        process = subprocess.run(
            [*COMMAND, *arguments, "--json"],
            cwd=project.directory,
            env=project.env,
            capture_output=True,
            text=True,
        )
        assert process.returncode == status, process.stderr
        document = (
            json.loads(process.stdout, parse_constant=pytest.fail) if process.stdout else None
        )
        if sample:
            stored = json.loads((SAMPLES / f"{sample}.json").read_text())
            assert document["format"] == 1 and not list_fields(stored) - list_fields(document)
        return document

    return run_command


def test_list_prints_backends_and_cases(run_json):
    backends = run_json("list", "backends", status=0, sample="list-backends")["backends"]
    assert {"mine", "ort-cpu"} <= {entry["backend"] for entry in backends}
    cases = run_json("list", "cases", *TWO_CASES, status=0, sample="list-cases")["cases"]
    assert [(entry["case"], entry["ops"]) for entry in cases] == [
        ("node/test_abs", ["Abs"]),
        ("node/test_neg", ["Neg"]),
    ]


def test_usage_error_prints_no_document(run_json):
    assert run_json("run", "no-such-backend", status=2) is None


@pytest.mark.slow
def test_run_and_report_print_records(project, run_json):
    (record,) = run_json("run", "mine", *TWO_CASES, status=1, sample="run")["records"]
    assert record["unexpected"] == ["node/test_neg"]
    assert (record["counts"]["pass"], record["counts"]["mismatch"]) == (1, 1)
    assert record["results"] == list(project.read_results().values())

    document = run_json("report", status=1, sample="report")
    assert document["records"][0]["results"] == record["results"]
    assert "reports/index.html" in document["files"]
    assert all((project.directory / name).exists() for name in document["files"])

    document = run_json("run", "broken", "good", *TWO_CASES, status=3)
    assert [entry["backend"] for entry in document["errors"]] == ["broken"]
    assert [entry["backend"] for entry in document["records"]] == ["good"]
    assert run_json("run", "good", "--failed", status=0)["records"] == []


@pytest.mark.longest
@pytest.mark.slow
def test_qualify_prints_its_verdict_file(project, run_json):
    arguments = ["--baseline=good", "--candidate=mine", *TWO_CASES]
    document = run_json("qualify", *arguments, status=1, sample="qualify")
    assert document == json.loads(project.read("reports/qualification/qualification.json"))
    assert document["verdict"] == "NOT QUALIFIED"


@pytest.mark.longest
@pytest.mark.slow
def test_measure_prints_timings_and_failures(run_json):
    document = run_json("measure", "mine", *TWO_CASES, status=1, sample="measure")
    assert document["records"][0]["results"][0]["timing"]["median"] > 0
    assert [entry["case"] for entry in document["failures"]] == ["node/test_neg"]


def test_fuzz_prints_merged_findings(project, run_json):
    shutil.copytree(ROOT / "tests/formats/1-pinned", project.directory, dirs_exist_ok=True)
    shutil.copy(project.directory / "settings.toml", project.directory / "pyproject.toml")
    document = run_json("fuzz", "mine", "--merge=fuzz", status=0, sample="fuzz-merge")
    (finding,) = document["findings"]
    assert (finding["name"], finding["category"]) == ("Floor-wrong", "known")
    assert (project.directory / finding["directory"] / "model.onnx").exists()


@pytest.mark.longest
@pytest.mark.slow
def test_fuzz_prints_why_search_is_inconclusive(project, run_json):
    project.write("refusing.py", "def prepare(model, device):\n    raise NotImplementedError\n")
    arguments = ["refusing.py", "--budget=1", "--seed=1", "-n1"]
    search = run_json("fuzz", *arguments, status=3, sample="fuzz")["search"]
    assert (search["seed"], search["compared"]) == (1, 0)
    assert "computed no graph" in search["inconclusive"] and "only_ops" in search["inconclusive"]
