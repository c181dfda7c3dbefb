"""Tests of whole models in the interpreter: subgraphs, functions, and what runs share."""

import numpy as np
import onnx
import pytest

from onnx_matrix.reference import control
from onnx_matrix.reference.boundary import export_value
from onnx_matrix.reference.interpreter import Interpreter, NodeError, Run
from onnx_matrix.reference.registry import OPERATORS
from onnx_matrix.reference.simulation import SAMPLE_COUNT, Simulation

X = np.random.default_rng(0).standard_normal(100).astype(np.float32)


def parse_model(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def compute_outputs(text, opset=21, reading=0, **inputs):
    """Return the exact outputs of the graph `text`, and the open points that it meets."""
    simulation = Simulation(reading=reading)
    outputs = Interpreter(parse_model(text, opset)).compute_outputs(inputs, simulation)
    return outputs, simulation.open_points


def sample_output(text, **inputs):
    """Return the unrounded data of the output `y` in the exact run and in each sample."""
    runs = [Run(Simulation(index)) for index in (None, *range(SAMPLE_COUNT))]
    return [x.data for x in Interpreter(parse_model(text)).evaluate_runs([inputs], runs)["y"].items]


def test_loop_carries_a_growing_tensor_and_a_sequence():
    (grown, items), _ = compute_outputs(
        """g (float[1] x, int64 n) => (float[?] y, seq(float[?]) z) {
            empty = SequenceEmpty()
            y, z = Loop(n, "", x, empty) <body = b (int64 i, bool c, float[?] a, seq(float[?]) s)
                => (bool c, float[?] b, seq(float[?]) t) {
                b = Concat<axis = 0>(a, x)
                t = SequenceInsert(s, a)
            }>
        }""",
        x=np.float32([2]),
        n=np.int64(1100),
    )
    assert grown.tolist() == [2] * 1101 and list(map(len, items)) == list(range(1, 1101))


COUNTING_LOOP = """g (int64 n) => (int64[?, 1] y) <int64[1] zero = {0}, int64 one = {1}> {
    y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, int64[1] row) {
        d = Less(i, one)
        row = Unsqueeze(i, zero)
    }>
}"""


@pytest.mark.parametrize(
    ("trip_count", "reading", "length", "is_open"),
    [(0, 0, 0, False), (2, 0, 2, False), (4, 0, 2, True), (4, 1, 4, True)],
)
def test_body_condition_without_condition_input_is_open(trip_count, reading, length, is_open):
    (y,), open_points = compute_outputs(COUNTING_LOOP, reading=reading, n=np.int64(trip_count))
    assert y.shape == (length, 1) and bool(open_points) == is_open


def test_endless_loop_is_rejected(monkeypatch):
    monkeypatch.setattr(control, "_MAX_ITERATIONS", 20)
    text = """g (bool c) => (bool y) {
        y = Loop("", c, c) <body = b (int64 i, bool d, bool s) => (bool d, bool s) {}>
    }"""
    with pytest.raises(NodeError, match="limit of 20 iterations"):
        compute_outputs(text, c=np.True_)


def test_samples_find_a_tie_and_share_shape_arithmetic_inside_a_loop():
    text = """g (float[N] x, int64 n) => (float[1, N] y) <float k = {0.1}, float m = {10}> {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float[N] z) { BODY }>
    }"""
    inputs = {"x": np.float32([3] * 20), "n": np.int64(1)}
    tied = sample_output(text.replace("BODY", "a = Mul(x, k) b = Mul(a, m) z = Floor(b)"), **inputs)
    assert np.all(np.min(tied, 0) == 2) and np.all(np.max(tied, 0) == 3)
    sizes = "s = Shape(x) f = Cast<to = 1>(s) a = Mul(f, k) z = Floor(a)"
    assert np.ravel(sample_output(text.replace("BODY", sizes), **inputs)).tolist() == [2] * 9


def test_sample_that_fails_in_another_branch_is_unknown():
    y = sample_output(
        """g (float[1] x) => (float[1] y) <float k = {0.1}, float m = {10}, int64[1] i = {5}> {
            a = Mul(x, k)
            b = Mul(a, m)
            c = Greater(b, x)
            y = If(c) <
                then_branch = t () => (float[1] u) { u = Identity(x) },
                else_branch = e () => (float[1] v) { v = Gather(x, i) }>
        }""",
        x=np.float32([3]),
    )
    assert y[0] == 3 and np.isnan(y).any()


def test_scan_8_reverses_each_sequence_within_its_length():
    (total, rows), open_points = compute_outputs(
        """g (int64[2] n, float[2] s, float[2, 3] x) => (float[2] y, float[2, 3] z) {
            y, z = Scan(n, s, x) <num_scan_inputs = 1, directions = [1],
                body = b (float a, float e) => (float t, float t) { t = Add(a, e) }>
        }""",
        8,
        n=np.int64([3, 2]),
        s=np.float32([0, 10]),
        x=np.float32([[1, 2, 3], [4, 5, 6]]),
    )
    assert total.tolist() == [6, 19] and rows.tolist() == [[3, 5, 6], [15, 19, 0]]
    assert list(open_points.values()) == [1]


def test_empty_optional_has_no_element():
    text = """g (optional(float[1]) x) => (bool y, optional(float[1]) z) {
        y = OptionalHasElement(x)
        z = Identity(x)
    }"""
    assert compute_outputs(text, x=None)[0] == [False, None]


@pytest.mark.parametrize("function_opset", [16, 21])
def test_local_function_binds_attributes_defaults_and_omitted_inputs(function_opset):
    text = f"""g (float[2] x) => (float[2] y, float[2] z) {{
        y = local.F(x)
        z = local.F<slope = 0.25>(x)
    }}
    <domain: "local", opset_import: ["": {function_opset}]>
    F <slope: float = 0.5> (a, high) => (c) {{
        b = LeakyRelu<alpha: float = @slope>(a)
        c = Clip(b, "", high)
    }}"""
    outputs, _ = compute_outputs(text, x=np.float32([-4, 2]))
    assert np.array(outputs).tolist() == [[-2, 2], [-1, 2]]


def test_local_function_without_defaults_is_inlined():
    text = """g (float[2] x) => (float[2] y) { y = local.F(x) }
    <domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Neg(a) }"""
    assert [node.op for node in Interpreter(parse_model(text)).graph.nodes] == ["Neg"]


@pytest.mark.parametrize("op", ["Selu", "LogSoftmax"])
def test_missing_operator_is_computed_by_its_function_body(monkeypatch, op):
    text = f"g (float[N] x) => (float[N] y) {{ y = {op}(x) }}"
    expected, _ = compute_outputs(text, x=X)
    monkeypatch.delitem(OPERATORS, op)
    np.testing.assert_allclose(compute_outputs(text, x=X)[0], expected, 1e-6)


def test_float64_data_gets_the_float32_default_of_an_attribute():
    (y,), _ = compute_outputs("g (double x) => (double y) { y = LeakyRelu(x) }", x=np.float64(-1))
    assert y == -float(np.float32(0.01))


def test_some_samples_skip_a_narrowing_cast_only_if_a_node_follows():
    rounded = X.astype(np.float16).astype(float)
    final = sample_output("g (float[N] x) => (float16[N] y) { y = Cast<to = 10>(x) }", x=X)
    assert np.all(final == rounded)
    exact, *samples = sample_output(
        "g (float[N] x) => (float[N] y) { a = Cast<to = 10>(x) y = Cast<to = 1>(a) }", x=X
    )
    assert np.all(exact == rounded)
    assert sum(np.all(y == X) for y in samples) == sum(np.all(y == rounded) for y in samples) == 4


def test_runs_share_a_result_only_within_a_reading():
    text = "g () => (int32 y) <float k = {2.75}> { y = Cast<to = 6>(k) }"
    runs = [Run(Simulation(reading=reading), index) for index, reading in enumerate((0, 0, 1))]
    items = Interpreter(parse_model(text)).evaluate_runs([{}] * 3, runs)["y"].items
    assert list(map(export_value, items)) == [2, 2, 3]
    assert all(run.simulation.open_points for run in runs)


def test_unread_dropout_mask_is_not_open():
    text = "g (float[N] x) => (float[N] y) { y, mask = Dropout(x) }"
    (y,), open_points = compute_outputs(text, 7, x=X)
    assert np.all(y == X) and not open_points


def test_unknown_node_is_delegated():
    model = parse_model("g (float[N] x) => (float[N] y) { y = local.Twice(x) }")
    with pytest.raises(NodeError, match=r"lacks local\.Twice, at y"):
        Interpreter(model).compute_outputs({"x": X}, Simulation())
    interpreter = Interpreter(model, compute_missing=lambda _, rows: [[2 * x] for (x,) in rows])
    assert np.all(interpreter.compute_outputs({"x": X}, Simulation())[0] == 2 * X)
    assert interpreter.delegated_ops == {"local.Twice"}
