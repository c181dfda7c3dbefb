"""Tests of trying a shrunk failure at larger sizes and random values."""

import numpy as np
from reduction_setup import make_graph_case, make_ort_backend, start_scheduler

from onnx_matrix.reduction.realism import describe_realism, measure_realism
from onnx_matrix.reduction.trials import Trials


def test_report_tells_a_general_bug_from_one_that_needs_special_sizes_or_values():
    product = "(float[2, 2] x, float[2] w) => (float[2] y) { t = Transpose(x) y = MatMul(t, w) }"
    pool = "(float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) { y = GlobalMaxPool(x) }"
    empty = "(uint32[0] x, uint32[0, 1] w) => (uint32[1] y) { y = MatMul(x, w) }"
    cases = [
        make_graph_case(product, x=np.float32([[1, 2], [3, 5]]), w=np.float32([1, 3])),
        make_graph_case(pool, x=np.full((1, 1, 1, 1), -np.inf, np.float32)),
        make_graph_case(empty, x=np.zeros(0, np.uint32), w=np.zeros((0, 1), np.uint32)),
    ]
    with start_scheduler(make_ort_backend()) as scheduler:
        general, special_values, special_size = (
            " ".join(describe_realism(measure_realism(Trials(scheduler, failure), graph_case)))
            for graph_case in cases
            for failure in [scheduler.run_case(graph_case.make_case("graph"))]
        )
    assert "still fails at larger sizes: x [64, 64], w [64]" in general and "passes" not in general
    assert "x [16, 16, 16, 16]" in special_values and "passes with one draw" in special_values
    assert "It passes when axis 0 of x is 256" in special_size
