"""Tests of the error bound for rewrites that add or remove a quantization."""

import numpy as np
import pytest
from reduction_setup import GEMM_INPUT, GEMM_TEMPLATE, REQUANTIZED_GEMM_NODES
from sample_models import make_model

from onnx_matrix.cases.content import DataSet
from onnx_matrix.comparison.quantization_bound import compute_error_bounds


def test_only_a_requantized_product_has_a_nonzero_bound():
    for nodes, low, high in ((REQUANTIZED_GEMM_NODES, 0.25, 0.3), ("y = Gemm(a, W, b)", 0, 0)):
        graph = make_model(GEMM_TEMPLATE % (0.5, "0.1, 0.2", 0.05, nodes), 21)
        assert (
            low
            <= compute_error_bounds(graph, DataSet([GEMM_INPUT], None, {}))["y"].max()
            <= high + 1e-6
        )


def test_per_channel_bound_ignores_the_scales_of_other_channels():
    text = (GEMM_TEMPLATE % (0.5, "20, 30", 0.25, REQUANTIZED_GEMM_NODES)).replace(
        "(w, s, wz)", "(w, ws)"
    )
    graph = make_model(text.replace("int8 wz = {0}", "float[2] ws = {1e-9, 1000}"), 21)
    assert compute_error_bounds(graph, DataSet([GEMM_INPUT], None, {}))["y"][0, 0] <= 4 * 0.25


def test_second_quantization_after_a_no_op_has_a_bound_beside_a_string_output():
    graph = """(float[2] x, string[1] a) => (float[2] y, string[1] b)
        <float s = {0.5}, float s2 = {0.125}, int64[1] shape = {2}>
        { q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) e = Expand(d, shape)
          r = QuantizeLinear(e, s2) y = DequantizeLinear(r, s2) b = Identity(a) }"""
    data = DataSet([np.float32([2, 3]), np.array(["text"], object)], None, {})
    assert compute_error_bounds(make_model(graph, 21), data)["y"].min() >= 0.5


@pytest.mark.parametrize(
    "nodes", ["y = Identity(t)", "q = QuantizeLinear(t, s, z) y = DequantizeLinear(q, s, z)"]
)
def test_activations_of_16_bits_may_be_quantized_again(nodes):
    graph = f"""(uint16[1, 2] x) => (float[1, 1] y)
        <float s = {{1}}, uint16 z = {{0}}, uint8[2, 1] w = {{1, 1}}>
        {{ a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) t = MatMul(a, b) {nodes} }}"""
    data = DataSet([np.uint16([[1270, 3]])], None, {})
    assert 20 <= compute_error_bounds(make_model(graph, 21), data)["y"][0, 0] <= 21
