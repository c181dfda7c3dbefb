"""Tests of `layers --original`: what a copy loses, and the nodes that must stay float32."""

import json

import numpy as np
import onnx
import pytest
from sample_models import make_model, write_network

COMMAND = ["layers", "ort-cpu", "--cases=copy.onnx", "--original=original.onnx"]


def write_model(project, file_name, nodes, type_name="float", **weights):
    """Write a model from x to y, in which each node is named after its output."""
    model = make_model(f"({type_name}[16, 32] x) => ({type_name}[16, 32] y) {{ {nodes} }}")
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    project.write(file_name, model.SerializeToString())


def test_loss_of_the_copy_is_separate_from_the_error_of_the_runtime(project):
    write_network(project, "original.onnx")
    write_network(project, "copy.onnx", scale_factor=1.01)
    report = json.loads(project(*COMMAND, "--json", status=1).text)
    assert report["first"] is None and report["output_error"] < 1e-6
    tensors = {item["tensor"]: item for item in report["loss"]["tensors"]}
    assert tensors["c"]["own"] == pytest.approx(0.01, 0.01)
    assert tensors["logits"]["exact"] == pytest.approx(0.01, 0.01)
    assert tensors["logits"]["own"] < 1e-6
    assert [node["tensor"] for node in report["loss"]["nodes"]] == ["c"]
    assert "Nodes without a name cannot be excluded" in project(*COMMAND, status=1).text


def test_identical_copy_needs_no_float32_node(project):
    for name in ("original.onnx", "copy.onnx"):
        write_network(project, name)
    assert json.loads(project(*COMMAND, "--json", status=0).text)["loss"]["nodes"] == []


@pytest.mark.parametrize(("scale", "reason"), [(2.0**9, "overflow"), (2.0**-12, "underflow")])
def test_nodes_outside_the_range_of_float16_must_stay_float32(project, scale, reason):
    nodes = "a = Mul(x, s) b = Mul(a, a) c = Sqrt(b) d = Div(c, s) y = Tanh(d)"
    write_model(project, "original.onnx", nodes, s=np.float32(scale))
    write_model(project, "copy.onnx", nodes, "float16", s=np.float16(scale))
    text = project(*COMMAND).text
    assert f"There is a float16 {reason} in b_node" in text
    assert 'nodes_to_exclude:\n["b_node", "c_node"]' in text
    assert "No tensor is beyond the noise" in text


def test_listed_node_is_the_one_whose_loss_reaches_the_output(project):
    """The weights of `a` lose more than those of `b`, but `a` adds little to the output."""
    weights = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    scales = {"a": np.float32(1), "b": np.float32(0.2), "c": np.float32(0.04)}
    products = " ".join(f"{name} = MatMul(x, w{name})" for name in scales)
    nodes = f"{products} small = Mul(a, k) y = Sum(small, b, c)"
    factor = np.float32(1e-3)
    write_model(project, "original.onnx", nodes, k=factor, wa=weights, wb=weights, wc=weights)
    dequantized = " ".join(f"w{name} = DequantizeLinear(q{name}, s{name})" for name in scales)
    parameters = {f"s{name}": scale for name, scale in scales.items()}
    parameters |= {f"q{x}": np.rint(weights / scale).astype(np.int8) for x, scale in scales.items()}
    write_model(project, "copy.onnx", f"{dequantized} {nodes}", k=factor, **parameters)
    loss = json.loads(project(*COMMAND, "--json").text)["loss"]
    assert loss["keep_float32"] == ["b_node"]
    assert loss["remaining_error"] < loss["output_error"] / 3


def test_mask_that_overflows_before_a_softmax_is_harmless(project):
    nodes = "a = Mul(x, s) b = Add(a, mask) y = Softmax(b)"
    for name, type_name, dtype in (
        ("original", "float", np.float32),
        ("copy", "float16", np.float16),
    ):
        mask = (np.finfo(dtype).min * (np.arange(32) > 20)).astype(dtype)
        write_model(project, f"{name}.onnx", nodes, type_name, s=dtype(16), mask=mask)
    loss = json.loads(project(*COMMAND, "--json").text)["loss"]
    assert all(node["reason"] == "loss" for node in loss["nodes"])
    assert max(tensor["simulated"] for tensor in loss["tensors"]) < 0.05
