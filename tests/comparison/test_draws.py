"""Tests of comparing outputs that are random draws, or are computed from them."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from output_comparison import compare_graph_outputs, make_float32
from sample_models import make_model

INF, NAN = np.inf, np.nan
DROPOUT_GRAPH = (
    "(float[2] x, float r, bool t) => (float[2] y, bool[2] m) { y, m = Dropout(x, r, t) }"
)


@pytest.mark.parametrize(
    ("nodes", "fault", "outcome"),
    [
        ("t = Add(x, n) y = Tanh(t)", lambda y: y, "unverified"),
        ("t = Add(x, n) y = Tanh(t)", lambda y: y * 0, "mismatch"),
        ("t = Sub(x, n) y = MatMul(t, x)", lambda y: y + 1, "mismatch"),
        ("t = Add(x, n) y = Softmax(t)", lambda y: y[::-1], "unverified"),
        ("t = Add(x, n) y = Softmax(t)", lambda y: np.where(np.eye(2), np.nan, y), "mismatch"),
        ("t = Add(x, n) y = Log(t)", lambda y: np.where(np.eye(2), np.nan, y), "mismatch"),
        ("t = Abs(n) y = Log(t)", lambda y: np.where(np.eye(2), np.nan, y), "unverified"),
        ("t = Add(x, n) y = Log(t)", lambda y: y * np.nan, "mismatch"),
    ],
)
def test_output_computed_from_a_draw_is_a_mismatch_only_if_implausible(nodes, fault, outcome):
    graph = (
        f"(float[2, 2] x) => (float[2, 2] y) {{ n = RandomNormalLike<scale = 0.001>(x) {nodes} }}"
    )
    x, evaluator = np.float32([[1, 2], [0.5, 3]]), ReferenceEvaluator(make_model(graph))
    expected, (actual,) = (evaluator.run(None, {"x": x}) for _ in range(2))
    assert (
        compare_graph_outputs(graph, [x], expected, [fault(actual).astype(np.float32)]) == outcome
    )


@pytest.mark.parametrize(
    ("training", "ratio", "y", "mask", "outcome"),
    [
        (True, 0.5, (2, 0), (True, False), "unverified"),
        (True, 0.5, (2, 0), (True, True), "mismatch"),
        (True, 0.5, (1, 0), (True, False), "mismatch"),
        (True, 0.0, (1, 3), (True, True), "pass"),
        (False, 0.5, (1, 3), (True, True), "pass"),
        (False, 0.5, (2, 0), (True, False), "mismatch"),
    ],
)
def test_dropout_output_must_be_consistent_with_its_mask_and_mode(
    training, ratio, y, mask, outcome
):
    inputs = [make_float32(1, 3), np.array(ratio, np.float32), np.array(training)]
    stored = [make_float32(1, 3), np.array([True, True])]
    assert (
        compare_graph_outputs(DROPOUT_GRAPH, inputs, stored, [make_float32(*y), np.array(mask)])
        == outcome
    )


@pytest.mark.parametrize(
    ("node", "actual", "outcome"),
    [
        ("Bernoulli(x)", make_float32(0, 1, 1), "unverified"),
        ("Bernoulli(x)", make_float32(1, 1, 1), "mismatch"),
        ("Bernoulli(x)", make_float32(0, 1), "mismatch"),
        ("RandomUniformLike<low = 2.0, high = 3.0>(x)", make_float32(2, 2.5, 3), "unverified"),
        ("RandomUniformLike<low = 2.0, high = 3.0>(x)", make_float32(2, 2.5, 0), "mismatch"),
        ("RandomNormalLike(x)", make_float32(0, NAN, 0), "mismatch"),
    ],
)
def test_draw_is_a_mismatch_if_impossible_and_otherwise_unverified(node, actual, outcome):
    graph = f"(float[3] x) => (float[3] y) {{ y = {node} }}"
    assert (
        compare_graph_outputs(graph, [make_float32(0, 0.5, 1)], [make_float32(0, 0, 1)], [actual])
        == outcome
    )


def test_deterministic_output_of_a_random_graph_is_compared():
    graph = "(float[1] x) => (float[1] y, float[1] z) { y = Bernoulli(x) z = Neg(x) }"
    stored = [make_float32(1), make_float32(-0.5)]
    assert (
        compare_graph_outputs(
            graph, [make_float32(0.5)], stored, [make_float32(0), make_float32(0.5)]
        )
        == "mismatch"
    )
