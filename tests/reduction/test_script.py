"""Tests that repro.py alone fails on a faulty runtime and passes on a correct one."""

import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace
from reduction_setup import make_graph_case, make_ort_backend, parse_model, start_scheduler

from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.comparison.noise import Noise
from onnx_matrix.records.record import Environment
from onnx_matrix.records.result import Difference, MismatchKind, Outcome, Result, Stage
from onnx_matrix.reduction.bug import Bug, collect_bug
from onnx_matrix.reduction.script import make_script
from onnx_matrix.reduction.symptoms import OptimizerBisection

TRANSPOSED_PRODUCT = (
    "(float[2, 2] x) => (float[2] y) <float[2] w = {1, 3}> { t = Transpose(x) y = MatMul(t, w) }"
)
QUANTIZED_RELU = """(float[2] x) => (int4[2] y) <int4 zero = {3}, float scale = {0.5}>
    { t = Relu(x) y = QuantizeLinear(t, scale, zero) }"""
UNOPTIMIZED = 'disabled_optimizers=["MatmulTransposeFusion", "ReluQuantRewrite"], providers='


@pytest.mark.parametrize(
    ("graph", "x"),
    [(TRANSPOSED_PRODUCT, [[1, 2], [3, 5]]), (QUANTIZED_RELU, [-2.5, 1])],
    ids=["float32", "int4"],
)
def test_ort_script_uses_only_its_api_and_passes_without_the_fusion(tmp_path, graph, x):
    backend = make_ort_backend()
    case = make_graph_case(graph, 21, x=np.float32(x)).make_case("bug")
    with start_scheduler(backend) as scheduler:
        result = scheduler.run_case(case)
        script = make_script(
            collect_bug(scheduler, backend, case, result, OptimizerBisection(), "")
        )
    assert not script.files and script.detects_failure and "harness" not in script.text

    def run_script(text):
        (tmp_path / "repro.py").write_text(text)
        command = [ensure_interpreter(backend), tmp_path / "repro.py"]
        return subprocess.run(command, capture_output=True, text=True)

    assert "AssertionError: Not equal to tolerance: y" in run_script(script.text).stderr
    assert run_script(script.text.replace("providers=", UNOPTIMIZED)).returncode == 0


ROWS = [{1: np.array(0.25, np.float32)}, {1: np.array(0.5, np.float32)}]
UNIT_NOISE = Noise(np.full(1000, 1e-3))


@pytest.mark.parametrize(
    ("expected", "noise", "right", "wrong"),
    [
        # An error of 8 deviations is below the limit of one element, but not of a thousand.
        (np.ones(1000), UNIT_NOISE, "np.full(1000, 1.001)", "np.full(1000, 1.008)"),
        (ROWS, None, "[{1: 0.25}, {1: 0.5}]", "[{1: 0.25}, {1: 0.6}]"),
        (np.array(["a"], object), None, "np.array(['a'])", "np.array(['b'], object)"),
        (np.int64([2**60 + 1]), None, "np.int64([2**60 + 1])", "np.int64([2**60])"),
        (np.arange(2.0**18), None, "np.arange(2.0**18)", "np.zeros(2**18)"),
    ],
    ids=["bias", "maps", "strings", "int64", "large"],
)
def test_check_accepts_the_right_output_and_no_other(
    tmp_path, monkeypatch, expected, noise, right, wrong
):
    monkeypatch.chdir(tmp_path)  # The script changes both.
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = parse_model("(float x) => (float y) { y = Neg(x) }").SerializeToString()
    data_set = DataSet([np.array(1, np.float32)], [expected], {}, noise=noise and [noise])
    source = InMemorySource(CaseData(model, ["y"], [data_set]))
    difference = Difference(output="y", wrong=(MismatchKind.VALUES,))
    result = Result(case="c", outcome=Outcome.MISMATCH, stage=Stage.COMPARE, message="", seconds=0)
    bug = Bug(
        backend=Backend(name="b", adapter="b", script="outputs = [OUTPUT]"),
        case=Case(id="c", suite="", source=source, has_derived_tolerance=bool(noise)),
        result=replace(result, differences=(difference,)),
        actual_outputs=[[eval(wrong)]],
        environment=Environment(),
        bisection=OptimizerBisection(),
        origin="",
        transformed_model=None,
        options={},
    )
    script = make_script(bug)
    assert script.detects_failure and script.reads_files == (np.size(expected) > 1000)
    for name, content in script.files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)
    # The script runs in this process: it would only restart itself for the variables.
    text = script.text.replace("os.execve(", "(")
    names = {"__file__": str(tmp_path / "repro.py")}
    exec(text.replace("OUTPUT", right), dict(names))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(text.replace("OUTPUT", wrong), dict(names))
