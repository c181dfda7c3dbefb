"""`onnx-matrix run`, and the files that it writes."""

import shutil
import subprocess
import sys

import pytest
from case_selections import MIXED_CASES, MIXED_OUTCOMES
from junitparser import JUnitXml
from support import ROOT
from uv import find_uv_bin


def test_run_writes_records_and_merged_junit(project):
    project("run", "ort-cpu", "checker", *MIXED_CASES, "-n", 2, status=0)

    header, *_, footer = project.read_record_lines("ort-cpu")
    assert header["environment"]["version"] == header["environment"]["packages"]["onnxruntime"]
    assert (header["format"], header["corpus"]) == (1, {"node": "onnx 1.24.0"})
    assert footer["finished"] and project.read_outcomes("ort-cpu") == MIXED_OUTCOMES
    assert set(project.read_outcomes("checker").values()) == {"unverified"}
    suites = list(JUnitXml.fromfile(str(project.directory / "reports/junit.xml")))
    cases = {(case.classname, case.name): case for suite in suites for case in suite}
    assert len(cases) == 8
    assert [key for key, case in cases.items() if case.is_passed] == [("ort-cpu.node", "test_abs")]
    reason = project.read_results("ort-cpu")["test_averagepool_1d_dilations_same_lower"]["reason"]
    assert (
        reason in cases["ort-cpu.node", "test_averagepool_1d_dilations_same_lower"].result[0].text
    )
    assert {item.name: item.value for item in suites[1].properties()}["version"] == "1.32.0"


def test_missing_or_wrong_expectation_fails_run_and_names_case(project):
    expectations = (ROOT / "expectations/ort-cpu.toml").read_text()
    project.write(
        "expectations/ort-cpu.toml",
        expectations.replace(
            '"node/test_averagepool_1d_dilations_same_lower",', '"node/test_abs",'
        ),
    )
    output = project("run", "ort-cpu", *MIXED_CASES, status=1).text
    assert "node/test_averagepool_1d_dilations_same_lower  mismatch (expected pass)" in output
    assert "node/test_abs  pass (expected mismatch)" in output


def test_run_ignores_user_pytest_settings(project):
    project.env["PYTEST_ADDOPTS"] = "-k nothing"
    project.write("conftest.py", "raise SystemExit")
    project.write("pytest.ini", "[pytest]\naddopts = -k nothing")
    project("run", "ort-cpu", *MIXED_CASES, "-n", 2, status=0)
    assert project.read_outcomes() == MIXED_OUTCOMES


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.longest)])
def test_installed_package_runs_outside_checkout(project, tmp_path_factory, source):
    uv, install_directory = find_uv_bin(), tmp_path_factory.mktemp("install")
    if source == "wheel":
        subprocess.run([uv, "build", "--out-dir", install_directory, ROOT], check=True)
        (requirement,) = install_directory.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    subprocess.run([uv, "venv", "--python", sys.executable, install_directory / "env"], check=True)
    subprocess.run(
        [uv, "pip", "install", "--python", install_directory / "env", requirement], check=True
    )

    project("run", "ort-cpu", command=[install_directory / "env/bin/onnx-matrix"], status=0)
    assert len(project.read_outcomes()) == 2377
    assert [path.name for path in project.directory.iterdir()] == ["reports"]
