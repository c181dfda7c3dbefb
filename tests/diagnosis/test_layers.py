"""Tests of `layers` on one model: against the exact answer, and beside another backend."""

import json
import re

import numpy as np
import onnx
import pytest
from sample_models import make_model, write_network
from support import COMMAND, configure_faulty_ort

WRONG_TANH = {"replace": {"Tanh": "Softsign"}}
TRANSPOSED_VECTOR = ["--suite=found", "--include=transpose_matmul_vector"]


def run_layers(project, *arguments, status, **options):
    """Return the JSON output of `layers`."""
    return json.loads(project("layers", *arguments, "--json", status=status, **options).text)


def list_wrong_tensors(report):
    return [layer["tensor"] for layer in report["layers"] if layer["is_beyond_noise"]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_layers_names_only_the_wrong_node(project, dtype):
    write_network(project, "net.onnx", dtype)
    configure_faulty_ort(project, wrong=WRONG_TANH)
    report = run_layers(project, "wrong", "--cases=net.onnx", status=1)
    assert (report["first"], report["outcome"], report["vanishes"]) == ("b", "mismatch", False)
    assert list_wrong_tensors(report) == ["b"]
    last = report["layers"][-1]
    assert last["inherited"] > 0.1 and last["own"] < 2e-3
    text = project("layers", "ort-cpu", "--cases=net.onnx", status=0).text
    assert "No tensor is beyond the noise" in text


def test_layers_finds_the_same_node_with_one_tensor_in_each_batch(project):
    write_network(project, "net.onnx")
    configure_faulty_ort(project, wrong=WRONG_TANH)
    script = (
        "import runpy, onnx_matrix.diagnosis.layers.model as model; model._MAX_BATCH_BYTES = 1;"
        "runpy.run_module('onnx_matrix', run_name='__main__')"
    )
    command = [COMMAND[0], "-c", script]
    report = run_layers(project, "wrong", "--cases=net.onnx", status=1, command=command)
    assert list_wrong_tensors(report) == ["b"] and len(report["layers"]) == 4


@pytest.mark.parametrize("settings", [{}, {"rtol": 1e-3, "atol": 1e-5}])
def test_wrong_oracle_backend_does_not_fail_a_right_subject(project, settings):
    write_network(project, "net/model.onnx")
    project.write("net/data.json", json.dumps(settings))
    configure_faulty_ort(project, wrong=WRONG_TANH)
    report = run_layers(project, "ort-cpu", "--cases=net", "--against=wrong", status=0)
    assert report["other"]["has_wrong_outputs"] and list_wrong_tensors(report["other"]) == ["b"]
    text = project("layers", "wrong", "--cases=net", "--against=ort-cpu", status=1).text
    assert "The outputs of ort-cpu are within the noise" in text


def test_layers_suggests_reduce_if_exposing_tensors_removes_the_fault(project):
    text = project("layers", "ort-cpu", *TRANSPOSED_VECTOR, status=1).text
    assert re.search(r"To find its nodes: onnx-matrix reduce .* --include '\^\S+\$' --out", text)


def test_layers_fails_if_only_a_later_call_is_wrong(project):
    write_network(project, "net.onnx")
    configure_faulty_ort(project, drift={"output": "y * (1 + (call > 1) / 20)"})
    assert run_layers(project, "drift", "--cases=net.onnx", status=1)["first"] is None


def test_layers_is_unfinished_if_the_backend_fails_with_exposed_tensors(project):
    graph = "(float[4, 8] x) => (float[4] y) { t = Tanh(x) y = ReduceMax<axes=[1], keepdims=0>(t) }"
    project.write("net.onnx", make_model(graph).SerializeToString())
    configure_faulty_ort(project, fragile={"output": "y.reshape(4)"})
    report = run_layers(project, "fragile", "--cases=net.onnx", status=3)
    assert report["outcome"] == "pass" and "with tensors exposed" in report["failure"]


def test_oracle_backend_computes_the_nodes_that_the_reference_lacks(project):
    graph = """(float[4, 4] x) => (float[4, 4] y) <float[4, 4] i> {
        i = com.microsoft.Inverse(x)
        y = Tanh(i)
    }"""
    model = make_model(graph)
    model.opset_import.add(domain="com.microsoft", version=1)
    project.write("net.onnx", model.SerializeToString())
    configure_faulty_ort(project, wrong=WRONG_TANH)
    assert "Inverse" in run_layers(project, "wrong", "--cases=net.onnx", status=3)["failure"]
    report = run_layers(project, "wrong", "--cases=net.onnx", "--against=ort-cpu", status=1)
    assert (report["first"], report["delegated"]) == ("y", ["com.microsoft.Inverse"])


def test_layers_finds_a_small_fault_behind_many_quantizations(project):
    nodes = " ".join(
        f"m{i} = MatMul(d{i}, w) a{i} = {'Tanh' if i == 10 else 'Relu'}(m{i})"
        f" q{i} = QuantizeLinear(a{i}, s, z) d{i + 1} = DequantizeLinear(q{i}, s, z)"
        for i in range(12)
    )
    constants = "<float s = {0.04}, int8 z = {0}>"
    model = make_model(f"(float[16, 32] d0) => (float[16, 32] d12) {constants} {{{nodes}}}")
    weights = np.random.default_rng(0).standard_normal((32, 32), np.float32) / 4
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    project.write("net.onnx", model.SerializeToString())
    configure_faulty_ort(project, wrong={"replace": {"Tanh": "Erf"}})
    assert list_wrong_tensors(run_layers(project, "wrong", "--cases=net.onnx", status=1)) == ["a10"]
    assert run_layers(project, "ort-cpu", "--cases=net.onnx", status=0)["first"] is None
