"""Tests of exempting the mismatches of rewrites that are lossy by design."""

import numpy as np
import pytest
from reduction_setup import (
    GEMM_INPUT,
    GEMM_TEMPLATE,
    REQUANTIZED_GEMM_NODES,
    make_graph_case,
    make_ort_backend,
    start_scheduler,
)
from sample_models import make_model, serialize_tensor

from onnx_matrix.reduction.lossy import is_lossy_by_design


@pytest.mark.parametrize(
    ("parameters", "expected", "message"),
    [
        ((1e-5, "20, 30", 1), [20, 30], "so it is a bug"),
        ((0.5, "0.1, 0.2", 0.05), [1.85, 2.7], "lossy by design"),
    ],
)
@pytest.mark.slow
def test_lossy_rewrite_exempts_quantization_error_but_not_overflow(
    project, parameters, expected, message
):
    project.write(
        "m/model.onnx",
        make_model(GEMM_TEMPLATE % (*parameters, REQUANTIZED_GEMM_NODES), 21).SerializeToString(),
    )
    project.write("m/input_0.pb", serialize_tensor(GEMM_INPUT))
    project.write("m/output_0.pb", serialize_tensor(np.float32([expected])))
    project.write("m/data.json", '{"atol": 1e-5}')
    assert message in project("reduce", "ort-cpu", "--cases=m", "--out=bug", status=0).text


def test_two_lossy_rewrites_in_one_graph_are_exempt_together():
    graph = """(float[1] x, uint8[1, 1, 1] i) => (float[1] y, uint8[1, 1, 1] o)
        <float s = {0.5}, float r = {0.11}, float f = {0.0625}, uint8 z = {128},
         float[1, 1, 1] w = {0}, float[1] bias = {0.125}>
        { a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)
          c = QuantizeLinear(b, r, z) y = DequantizeLinear(c, r, z)
          d = DequantizeLinear(i, s) e = Conv(d, w, bias) o = QuantizeLinear(e, f) }"""
    case = make_graph_case(graph, 13, x=np.float32([0.3]), i=np.uint8([[[1]]])).make_case("graph")
    with start_scheduler(make_ort_backend()) as scheduler:
        result = scheduler.run_case(case)
        assert len(result.differences) == 2 and is_lossy_by_design(scheduler, case, result)
