"""Tests of an adopted finding as a regression test, and of a project's default run."""

import json
import shutil
import subprocess
import tomllib

import pytest
from fuzzing_setup import fuzz_operator
from sample_models import make_case_files, write_files
from sample_records import make_record, make_result
from support import ROOT, configure_faulty_ort

from onnx_matrix.expectations.file import Condition, parse_expectations
from onnx_matrix.expectations.findings import list_examples
from onnx_matrix.expectations.update import update_expectations

ONLY_FINDINGS = "--include=^fuzz/"


def check_damaged_findings_are_rejected(project):
    """Check that no damaged copy of the finding in found/ is adopted, or leaves a file behind."""

    def replace_with_link(path):
        path.unlink()
        path.symlink_to(project.directory / "pyproject.toml")

    def set_example(path):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"example": "../../outside"}))

    damages = {
        "test_data_set_0": shutil.rmtree,
        "data.json": replace_with_link,
        "finding.json": set_example,
    }
    for index, (name, damage_file) in enumerate(damages.items()):
        copy = shutil.copytree(project.directory / "found", project.directory / f"damaged{index}")
        damage_file(copy / "Floor-wrong" / name)
        project("expect", "update", "subject", f"--findings={copy}", status=2)
    assert not {"outside", "expectations"} & {path.name for path in project.directory.iterdir()}


@pytest.mark.slow
@pytest.mark.longest
def test_adopted_finding_runs_until_it_is_fixed_and_afterwards(project):
    def run_findings(status, replacement):
        configure_faulty_ort(project, subject={"replace": {"Floor": replacement}})
        project("run", "subject", ONLY_FINDINGS, status=status)
        return project.read_outcomes()

    configure_faulty_ort(project, subject={"replace": {"Floor": "Ceil"}})
    fuzz_operator(project, "Floor", "--out=found", status=1)
    check_damaged_findings_are_rejected(project)
    project("expect", "update", "subject", "--findings=found/Floor-wrong", status=0)
    project.write(".gitignore", "*.onnx\n*.pb\n*.json\ntest_data*/\n")
    subprocess.run(["git", "init", "-q"], cwd=project.directory, check=True)
    command = ["git", "ls-files", "--others", "--ignored", "--exclude-standard", "expectations"]
    assert not subprocess.check_output(command, cwd=project.directory)
    assert run_findings(0, "Ceil") == {"fuzz/Floor-wrong": "mismatch"}
    assert run_findings(1, "Floor") == {"fuzz/Floor-wrong": "pass"}
    project("report", status=1)
    project("expect", "update", "subject", status=0)
    project("report", status=0)
    assert run_findings(0, "Floor") == {"fuzz/Floor-wrong": "pass"}

    assert run_findings(1, "Ceil") == {"fuzz/Floor-wrong": "mismatch"}
    assert "new    Floor-wrong" in project("fuzz", "subject", "--merge=found", status=1).text
    project("expect", "update", "subject", "--findings=found", status=0)
    assert run_findings(0, "Ceil") == {"fuzz/Floor-wrong": "mismatch"}
    assert "known  Floor-wrong" in project("fuzz", "subject", "--merge=found", status=0).text


def test_default_run_has_stored_findings_and_the_projects_cases(project):
    shutil.copytree(ROOT / "tests/formats/1-pinned", project.directory, dirs_exist_ok=True)
    settings = f'[tool.onnx-matrix]\ncases = "models"\n{project.read("settings.toml")}'
    project.write("pyproject.toml", settings)
    write_files(project, make_case_files("models/net/"))
    project("run", "mine", "--include=^fuzz/|^net$|^test_abs$")
    assert project.read_outcomes().keys() == {"fuzz/Floor-wrong", "net", "test_abs"}
    finding = project.read_results()["fuzz/Floor-wrong"]
    assert (finding["outcome"], finding.get("surprise")) == ("mismatch", None)

    next(project.directory.glob("expectations/findings/*/*/output_0.pb")).unlink()
    assert "lacks the finding's case" in project("run", "mine", "--suite=fuzz", status=1).text
    assert "left out fuzz/Floor-wrong" in project("expect", "update", "mine", status=0).text
    project("run", "mine", "--suite=fuzz", status=1)


def test_finding_stays_a_test_if_it_becomes_unverified():
    text = (ROOT / "tests/formats/1-pinned/expectations/mine.toml").read_text()
    result = make_result("fuzz/Floor-wrong", "unverified", suite="fuzz")
    context = make_record("mine", []).header.run_context
    update = update_expectations(text, [result], context, Condition(), is_full_run=False)
    file = parse_expectations(tomllib.loads(update.text), "mine.toml")
    assert update.removed and list_examples(file) == {"fuzz/Floor-wrong": "f2e986fa6140"}
