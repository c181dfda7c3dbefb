"""Tests that a record counts only for the build, model and oracle that produced it."""

import json
import zipfile

import pytest
from qualification_setup import CUSTOM_OPERATOR_GRAPH, OLD_AND_NEW, ORT_RELEASES, store_ort_record
from sample_models import write_model_case
from sample_records import make_result, store_record
from support import FAKES_DIRECTORY, configure_faulty_backends, select_node_cases

from onnx_matrix.system.uv import Uv

ABS_CASE = select_node_cases("test_abs")
RUNTIME_PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "mine"
version = "2.0"
[tool.hatch.build.targets.wheel]
include = ["mine.py"]
[tool.uv]
find-links = ["dist"]
override-dependencies = ["mine==0.5"]
[tool.onnx-matrix.backends.mine]
adapter = "mine"
package = "mine"
requirements = [".", "onnx==1.24.0", "ml-dtypes==0.6.0"]
"""
AGAINST_FIELD = '"against":"x","suite"'


def build_wheel(project, version, fault):
    """Write a wheel of the package `mine` with `fault` to dist/, and return its path."""
    path = project.directory / f"dist/mine-{version}-py3-none-any.whl"
    path.parent.mkdir(exist_ok=True)
    dist_info = f"mine-{version}.dist-info"
    files = {
        "mine.py": make_runtime_source(fault),
        f"{dist_info}/METADATA": f"Metadata-Version: 2.1\nName: mine\nVersion: {version}",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.writestr(f"{dist_info}/RECORD", "".join(f"{name},,\n" for name in files))
    return path


def make_runtime_source(fault):
    """Return the source of fakes/faulty.py with `fault` as its default fault."""
    return (FAKES_DIRECTORY / "faulty.py").read_text().replace('fault="good"', f'fault="{fault}"')


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(
    ("invalidate", "message"),
    [
        (
            lambda project: write_model_case(project, "no_data", CUSTOM_OPERATOR_GRAPH),
            "the model or data of no_data has changed",
        ),
        (
            lambda project: configure_faulty_backends(project, old="good", new="zeros"),
            "in its options",
        ),
        (
            lambda project: configure_faulty_backends(project, old="noisy", new="good"),
            "old has changed",
        ),
        (
            lambda project: configure_faulty_backends(
                project, old="good", new={"options": {"fault": "good"}, "env": {"A": "1"}}
            ),
            "env",
        ),
        (
            lambda project: project("run", "old", "--cases=no_data.onnx", "--against=new"),
            "compared with new",
        ),
    ],
)
def test_stored_record_is_rejected_if_the_model_backend_or_oracle_changed(
    project, invalidate, message
):
    no_data_case = write_model_case(project, "no_data")
    configure_faulty_backends(project, old="good", new="good")
    project("run", "old", "new", *no_data_case, "--against", "old", status=0)
    project("qualify", *OLD_AND_NEW, *no_data_case, "--records", "reports", status=0)
    invalidate(project)
    assert (
        message
        in project("qualify", *OLD_AND_NEW, *no_data_case, "--records", "reports", status=3).text
    )


def test_record_of_several_builds_is_rejected(project):
    selection, policy = select_node_cases("test_abs", "test_neg"), {"required_backends": ["new"]}
    configure_faulty_backends(project, policy, new={"options": {"fault": "zeros", "only": "abs"}})
    project("run", "new", *selection, status=1)
    configure_faulty_backends(project, policy, new={"options": {"fault": "zeros", "only": "neg"}})
    project("run", "new", *ABS_CASE, status=0)
    assert (
        "mixture of builds" in project("qualify", *selection, "--records", "reports", status=3).text
    )


@pytest.mark.slow
@pytest.mark.longest
def test_release_source_tree_and_wheel_are_each_tested_as_their_own_build(project):
    project.write("pyproject.toml", RUNTIME_PYPROJECT)
    project.write("mine.py", make_runtime_source("zeros"))
    build_wheel(project, "0.5", "zeros")
    build_wheel(project, "1.0", "good")
    arguments = ["qualify", "--baseline", "mine@1.0", *ABS_CASE, "--candidate"]
    assert "pass -> mismatch" in project(*arguments, "mine", status=1).text
    assert (
        "0.5 mismatch -> 1.0 pass"
        in project("bisect", "mine", *ABS_CASE, "--from=0.5", "--to=1", status=0).text
    )

    project.write("mine.py", make_runtime_source("good"))
    wheel = f"mine@{build_wheel(project, '3.0', 'good')}"
    project("run", "mine@1.0", "mine", wheel, *ABS_CASE, status=0)
    for candidate in ("mine", wheel):
        project(*arguments, candidate, "--records", "reports", status=0)
    project.write("mine.py", make_runtime_source("zeros"))
    build_wheel(project, "3.0", "zeros")
    for candidate, part in (("mine", "code"), (wheel, "wheel")):
        assert f"{part}\n" in project(*arguments, candidate, "--records", "reports", status=3).text


@pytest.mark.slow
def test_project_uv_settings_do_not_affect_backend_environments(project, monkeypatch):
    project.write("pyproject.toml", '[tool.uv]\noverride-dependencies = ["ml-dtypes==0.5.4"]\n')
    project.env["ONNX_MATRIX_CACHE"] = str(project.directory / "cache")
    project("run", "checker", "--suite=simple", "--include=sign", status=0)
    assert project.read_record_lines()[0]["environment"]["packages"]["ml-dtypes"] == "0.6.0"

    default_sources = Uv.from_environment().source_key
    monkeypatch.setenv("UV_TORCH_BACKEND", "cpu")
    assert (
        Uv.from_environment().source_key
        != default_sources
        == Uv.from_environment(needs_gpu=True).source_key
    )


@pytest.mark.parametrize(
    ("invalidate", "message"),
    [
        (
            lambda project, path: path.write_text(
                path.read_text().replace('"suite"', AGAINST_FIELD)
            ),
            "was compared with x",
        ),
        (
            lambda project, path: path.write_text(
                path.read_text().replace('"suite"', '"relaxed":"Imprecise.","suite"')
            ),
            "with a [[tolerance]] that was removed",
        ),
        (lambda project, path: path.unlink(), "there is no record of ort-cpu@2.0"),
        (lambda project, path: path.write_bytes(path.read_bytes()[:-9]), "did not finish"),
        (
            lambda project, _: store_record(
                project, "ort-cpu@2.0", [make_result("node/test_abs")], "stored"
            ),
            "did not run",
        ),
        (
            lambda project, _: store_ort_record(
                project, "ort-cpu@2.0", "pass", corpus={"node": "onnx 1.17.0"}
            ),
            "1.17.0",
        ),
        (
            lambda project, _: store_ort_record(project, "ort-cpu@2.0", "pass", version="1.9"),
            "is of 1.9, not of 2.0",
        ),
    ],
)
def test_invalid_record_is_inconclusive_and_replaces_the_previous_verdict(
    project, qualify_stored, invalidate, message
):
    store_ort_record(project, "ort-cpu@1.0", "pass")
    path = store_ort_record(project, "ort-cpu@2.0", "pass")
    assert qualify_stored(*ORT_RELEASES)[0] == 0
    invalidate(project, path)
    status, text = qualify_stored(*ORT_RELEASES)
    assert status == 3 and message in text
    assert (
        json.loads(project.read("reports/qualification/qualification.json"))["verdict"]
        == "NOT QUALIFIED"
    )


@pytest.mark.slow
def test_stored_result_is_no_evidence_under_a_tighter_tolerance(project):
    entry = '[[tolerance]]\nreason = "Noise in zeros."\natol = {}\ncases = ["node/test_dft"]'
    project.configure_backend("other", extends="ort-cpu")
    project.write("expectations/other.toml", entry.format(1e-3))
    selection = ["--suite=node", "--include=^test_(dft|abs)$"]
    project("run", "ort-cpu", "other", *selection, status=0)
    command = [
        "qualify",
        "--baseline=ort-cpu",
        "--candidate=other",
        "--records=reports",
        *selection,
    ]
    for atol, is_stale in ((1e-3, False), (1e-2, False), (1e-9, True)):
        project.write("expectations/other.toml", entry.format(atol))
        assert ("may have been wider" in project(*command).text) == is_stale
