"""Tests of `qualify` on real releases, wheels and fuzzed graphs."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest
from fuzzing_setup import configure_fuzz_target
from qualification_setup import ABS_AND_NEG_CASES, qualify_faulty_backends
from sample_models import write_model_case
from support import parse_printed_command, select_node_cases


@pytest.mark.slow
def test_fuzzed_graph_that_only_the_baseline_passes_blocks(project):
    configure_fuzz_target(project, 'if node.op_type == "Add": node.op_type = "Sub"')
    arguments = [
        "qualify",
        "--baseline=ort-cpu",
        "--candidate=faulty",
        *select_node_cases("test_abs"),
        "-n1",
    ]
    text = project(*arguments, "--fuzz=1", status=1).text
    assert "from fuzzing that only the baseline gets right" in text and "fuzz/Add-" in text
    assert "whole models" not in text


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("if len(model.graph.node) > 3: raise NotImplementedError('large')", 1, "unsupported"),
        (
            "cls.uses = getattr(cls, 'uses', 0) + 1; "
            "node.op_type = 'Neg' if cls.uses > 25 and node.op_type == 'Relu' else node.op_type",
            3,
            "could not be confirmed",
        ),
    ],
)
def test_fuzzing_detects_lost_support_and_state_dependent_failures(project, fault, status, message):
    configure_fuzz_target(project, fault)
    project.configure_backend("unoptimized", extends="ort-cpu", options={"optimization": "none"})
    project.write("adapters/faulty.toml", 'extends = "ort-cpu"\nadapter = "../faulty.py:Faulty"\n')
    arguments = [
        "qualify",
        "--baseline=unoptimized",
        "--candidate=faulty",
        *select_node_cases("test_abs"),
        "-n1",
    ]
    assert message in project(*arguments, "--fuzz=1.5", status=status).text


@pytest.mark.longest
@pytest.mark.slow
def test_zipmap_output_and_draw_multiplied_by_zero_are_compared(project):
    header = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]> g (float[n, 2] x)'
    zipmap = (
        "=> (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x) }"
    )
    project.write("maps.onnx", onnx.parser.parse_model(header + zipmap).SerializeToString())
    project(
        "qualify", "--baseline=ort-cpu", "--candidate=ort-cpu@1.32.0", "--cases=maps.onnx", status=0
    )
    zeroed_draw = """(float[n, 2] x) => (float[n, 2] y) <float k = {0}>
        { r = RandomNormalLike(x) s = Mul(r, k) y = Add(x, s) }"""
    qualify_faulty_backends(
        project, "good", "negates", *write_model_case(project, "zeroed_draw", zeroed_draw), status=1
    )


@pytest.mark.slow
@pytest.mark.longest
@pytest.mark.parametrize(
    ("old", "new", "selection", "status"),
    [
        ("1.31.1", "1.32.0", ["--suite=edges", "--suite=fusions"], 0),
        ("1.20.1", "1.21.0", ["--suite=edges", "--op=Sign"], 1),
        ("1.28.0", "1.29.0", ["--suite=node", "--op=Attention"], 0),
    ],
)
def test_ort_releases_qualify_unless_a_case_regressed(project, old, new, selection, status):
    pair = [f"--baseline=ort-cpu@{old}", f"--candidate=ort-cpu@{new}"]
    text = project("qualify", *pair, *selection, status=status).text
    if status:
        assert "edges/test_Sign_int64_limits" in text
        assert (
            f"{old} pass -> {new} "
            in project(*parse_printed_command(text, "which release"), status=0).text
        )


@pytest.mark.slow
def test_downgrade_to_a_release_that_needs_numpy_1_reports_regressions(project):
    pair = ["--baseline", "ort-cpu", "--candidate", "ort-cpu@1.17.3"]
    text = project(
        "qualify", *pair, *select_node_cases("test_abs", "test_acos"), "--out", "evidence", status=1
    ).text

    assert "Acos, pass -> unsupported" in text and "node/test_abs" not in text
    verdict = json.loads(project.read("evidence/qualification.json"))
    assert verdict["records"][1]["packages"]["numpy"].startswith("1.")
    assert {"index.html", "junit.xml", "qualification.md", "ort-cpu", "ort-cpu@1.17.3"} <= {
        path.name for path in (project.directory / "evidence").iterdir()
    }


@pytest.mark.slow
def test_local_wheel_qualifies_as_the_candidate(project):
    pip = [shutil.which("python3") or sys.executable, "-m", "pip", "download", "--no-deps", "-q"]
    version = f"--python-version={sys.version_info.major}.{sys.version_info.minor}"
    subprocess.run(
        [*pip, version, "-d", project.directory / "my build", "onnxruntime==1.31.1"], check=True
    )
    (wheel,) = project.directory.glob("my build/*.whl")

    project(
        "qualify",
        "--baseline",
        "ort-cpu",
        "--candidate",
        f"ort-cpu@{wheel}",
        *ABS_AND_NEG_CASES,
        status=0,
    )
    header = project.read_record_lines("ort-cpu@1.31.1-wheel", "reports/qualification")[0]
    assert header["environment"]["version"] == "1.31.1"
