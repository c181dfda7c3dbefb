"""Tests of the coverage that `run --coverage` and `qualify` report."""

import json

import numpy as np
import pytest
from sample_models import make_model, serialize_tensor
from support import FAKES_DIRECTORY

SELECTION = "--include=^test_(abs|neg|relu|sign)$"


def read_coverage(project, directory):
    return json.loads(project.read(f"reports/{directory}/coverage.json"))


def test_coverage_names_the_rule_the_fusion_and_the_kernels_of_onnx_runtime(project):
    graph = """(float[2, 2] a, float[2, 2] b, int32[2] c) => (float[2, 2] y, int32[2] z)
        { i = Identity(a) g = Gemm(i, b) y = Relu(g) z = Neg(c) }"""
    project.write("m/model.onnx", make_model(graph).SerializeToString())
    for index, x in enumerate(
        [np.eye(2, dtype="f"), np.float32([[1, 2], [3, 4]]), np.int32([1, 2])]
    ):
        project.write(f"m/test_data_set_0/input_{index}.pb", serialize_tensor(x))
    text = project("run", "ort-cpu", "--cases=m", "--coverage", status=0).text
    kinds = read_coverage(project, "ort-cpu")["kinds"]
    assert kinds["optimisers"]["reached"] == ["EliminateIdentity", "GemmActivationFusion"]
    assert kinds["ai.onnx kernels"]["reached"] == ["Neg-13 T=int32"]
    assert kinds["com.microsoft kernels"]["reached"] == ["com.microsoft.FusedGemm-1"]
    assert "GemmSumFusion" in kinds["optimisers"]["unreached"] and "never reached" in text
    assert "BiasDropoutFusion" not in kinds["optimisers"]["unreached"]  # It needs CUDA.


def test_crash_in_tracing_changes_no_outcome_and_a_refused_case_reaches_nothing(project):
    project.configure_backend(
        "traced", adapter=str(FAKES_DIRECTORY / "traced.py"), xfail={"relu": "no kernel"}
    )
    project("run", "traced", SELECTION, "--coverage", status=0)
    assert set(project.read_outcomes().values()) == {"pass", "unsupported"}
    coverage = read_coverage(project, "traced")
    assert (coverage["traced"], coverage["untraced"]) == (2, 1)
    assert coverage["kinds"] == {
        "kernels": {"reached": ["Abs", "Sign"], "unreached": ["Neg", "Relu"]}
    }
    project("run", "traced", SELECTION, status=0)
    with pytest.raises(FileNotFoundError):  # It described the previous record.
        read_coverage(project, "traced")


@pytest.mark.slow
def test_backend_without_hooks_gets_the_coverage_of_operators(project):
    project("run", "reference", "--include=^test_elu$", "--coverage", status=0)
    kinds = read_coverage(project, "reference")["kinds"]
    assert {kind: names["reached"] for kind, names in kinds.items()} == {
        "operator versions": ["Elu-22"],
        "operator types": ["Elu-22 float32"],
        "attributes": ["Elu-22 alpha"],
    }


@pytest.mark.slow
def test_qualification_notes_coverage_and_keeps_its_verdict_if_tracing_crashes(project):
    adapter = str(FAKES_DIRECTORY / "traced.py")
    project.configure_backend("traced", adapter=adapter)
    pair = ["--baseline=reference", "--candidate=traced", "--include=^test_(abs|neg)$"]
    text = project("qualify", *pair, status=0).text
    assert "1 traced model (1 more failed) reached 1 of 4 kernels" in text
