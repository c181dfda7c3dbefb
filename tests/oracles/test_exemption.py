"""Tests of the misses of a suite's tolerance that the reference explains."""

import numpy as np
import pytest
from msgspec.structs import replace
from support import configure_faulty_backends, configure_faulty_ort, select_node_cases

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.oracles import exemption
from onnx_matrix.system import cache

SMALL_LOG_PROBABILITY = "test_logsoftmax_small_log_probability_float32_axis_1"


@pytest.mark.parametrize(
    ("fault", "outcome"), [("good", "pass"), ("zeros", "mismatch"), ("noisy", "mismatch")]
)
def test_only_rounding_is_exempt(project, fault, outcome):
    configure_faulty_backends(project, mine=fault)
    project("run", "mine", "ort-cpu", *select_node_cases("test_dft", SMALL_LOG_PROBABILITY))
    assert set(project.read_outcomes("mine").values()) == {outcome}
    assert set(project.read_outcomes("ort-cpu").values()) == {"unverified"}


def test_pass_that_becomes_an_exempt_miss_is_a_regression(project):
    accurate = "np.log(np.exp(z := x[0].astype(float)) / np.exp(z).sum(1, keepdims=True))"
    configure_faulty_ort(project, accurate={"output": accurate}, naive={})
    project("run", "accurate", "naive", *select_node_cases(SMALL_LOG_PROBABILITY), status=0)
    assert "Regressions: 1" in project("compare", "accurate", "naive", status=1).text


def test_wrong_oracle_backend_does_not_fail_a_correct_subject(project):
    configure_faulty_ort(project, wrong={"output": "y * 1.1"})
    project("run", "ort-cpu", "--against=wrong", *select_node_cases("test_exp"), status=0)
    result = project.read_results()["test_exp"]
    assert result["outcome"] == "unverified" and "wrong does not" in result["message"]


@pytest.mark.slow
def test_integer_fmod_is_not_exempt(project):
    configure_faulty_ort(project, subject={"output": "y // 2"})
    project("run", "subject", "--suite=edges", "--include=Mod_int.*_fmod", status=1)
    assert set(project.read_outcomes().values()) == {"mismatch"}


@pytest.mark.longest
@pytest.mark.slow
def test_case_that_contradicts_its_model_is_no_error(project):
    project("run", "ort-cpu", "--onnx=1.14.1", "--suite=node", "--op=CastLike")
    assert not {"error", "invalid"} & set(project.read_outcomes().values())


def test_stored_exemption_applies_only_to_the_same_case_and_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    case, x = Case(id="node/x", suite="node"), np.ones(2, np.float32)
    content, y = CaseData(b"model", ["y"], [DataSet([x], [x], {})]), np.nextafter(x, 2)
    variants = [
        (case, content, [[x]], ""),
        (case, content, [[y]], ""),
        (case, content, [[x.view(np.int32)]], ""),
        (case, content, [[x]], "oracle"),
        (replace(case, rtol=0.5), content, [[x]], ""),
        (case, content._replace(model=b"other"), [[x]], ""),
        (case, content._replace(data_sets=[DataSet([y], [x], {})]), [[x]], ""),
        (case, content._replace(data_sets=[DataSet([x], [y], {})]), [[x]], ""),
    ]
    reasons = ["", *map(str, range(1, len(variants)))]
    for arguments, reason in zip(variants, reasons, strict=True):
        monkeypatch.setattr(exemption, "_compute_exemption", lambda *_, reason=reason: reason)
        assert exemption.find_exemption(*arguments) == reason
    assert [exemption.find_exemption(*arguments) for arguments in variants] == reasons


@pytest.mark.slow
def test_softmax_that_rounding_decides_is_exempt_unless_its_error_is_larger(project):
    peaks = "np.float32(np.arange(y.size) < 4).reshape(y.shape) / 4"
    configure_faulty_ort(project, peaks={"output": peaks}, ones={"output": "np.ones_like(y)"})
    project("run", "peaks", "ones", "--suite=real", "--include=squeezenet", status=1)
    outcomes = [project.read_outcomes(name)["real/test_squeezenet"] for name in ("peaks", "ones")]
    assert outcomes == ["unverified", "mismatch"]
