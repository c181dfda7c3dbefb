"""Tests that a finding is named after what its failure needs."""

import numpy as np
from reduction_setup import make_graph_case, make_ort_backend, shrink_and_diagnose, start_scheduler

from onnx_matrix.fuzzing.naming import describe_finding_cause, make_finding_name


def make_lstm_case(direction, direction_count):
    shapes = {
        "x": (2, 1, 3),
        "w": (direction_count, 8, 3),
        "r": (direction_count, 8, 2),
        "b": (direction_count, 16),
        "p": (direction_count, 6),
    }
    random = np.random.default_rng(0)
    inputs = {k: np.float32(random.integers(-4, 5, shape) / 4) for k, shape in shapes.items()}
    declarations = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    node = f'LSTM<hidden_size = 2, direction = "{direction}">(x, w, r, b, "", "", "", p)'
    return make_graph_case(f"({declarations}) => (float[?, ?, ?, ?] y) {{ y = {node} }}", **inputs)


def test_ignored_peepholes_have_one_name_and_cause_in_any_direction():
    with start_scheduler(make_ort_backend("ignore_peepholes")) as scheduler:
        first, second = (
            shrink_and_diagnose(scheduler, make_lstm_case(*arguments))
            for arguments in [("bidirectional", 2), ("reverse", 1)]
        )
    assert make_finding_name(first) == "LSTM-wrong-input=P"
    assert describe_finding_cause(first) == describe_finding_cause(second)


def test_error_inside_a_branch_is_named_after_its_node():
    graph = """(bool c, float[1, 2] x, int64[4] p) => (float[?, ?] y) { y = If(c) <
        then_branch = a () => (float[?, ?] t) { t = Pad<mode = "edge">(x, p) },
        else_branch = b () => (float[?, ?] e) { e = Identity(x) }> }"""
    inputs = {"c": np.array(True), "x": np.float32([[1, 2]]), "p": np.int64([0, -1, 0, -1])}
    with start_scheduler(make_ort_backend()) as scheduler:
        diagnosis = shrink_and_diagnose(scheduler, make_graph_case(graph, **inputs))
    assert (diagnosis.ops, make_finding_name(diagnosis)) == (["Pad"], "Pad-error-empty")


def test_operators_with_the_same_wrong_shape_share_their_family_name():
    attributes = '<auto_pad = "SAME_UPPER", dilations = [1, 2], kernel_shape = [2, 2]>'
    with start_scheduler(make_ort_backend()) as scheduler:
        first, second = (
            shrink_and_diagnose(
                scheduler,
                make_graph_case(
                    f"(float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) {{ y = {op}{attributes}(x) }}",
                    19,
                    x=np.ones((1, 1, 4, 4), np.float32),
                ),
            )
            for op in ("MaxPool", "AveragePool")
        )
    assert make_finding_name(first) == "Pool-wrong-auto_pad=SAME-dilations"
    assert describe_finding_cause(first) == describe_finding_cause(second)
