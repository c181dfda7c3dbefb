"""Tests of verdicts on models whose rounding errors are not small, independent and normal."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.output_rules import infer_output_rules
from onnx_matrix.config.project import find_project
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.pipeline import execute_once
from onnx_matrix.oracles.answer import ExactAnswer
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.runner.classifier import classify_comparison


@pytest.fixture(scope="module")
def worker():
    with Worker(find_backend(find_project(), "ort-cpu")) as worker:
        yield worker


def draw_normal(*shape, scale=1, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * scale).astype(dtype)


class Model:
    """A model with its exact answer, and the outputs of ONNX Runtime."""

    def __init__(self, worker, graph, inputs, precision=None, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
        )
        data, names = model.SerializeToString(), [value.name for value in model.graph.output]
        rules = infer_output_rules(model)
        case = Case(id="", suite="", has_derived_tolerance=True, outputs=rules, precision=precision)
        content = CaseData(data, names, [DataSet(list(inputs.values()), None, {})])
        self.answer = ExactAnswer(Reference(case, content))
        (self.outputs,) = execute_once(worker, case, content).outputs

    def classify_outputs(self, *outputs):
        return classify_comparison(self.answer.compare([list(outputs or self.outputs)]))


def replace_values(tensor, index, value):
    tensor = tensor.copy()
    tensor[index] = value
    return tensor


def test_integer_at_a_tie_passes_only_with_a_value_that_rounding_gives(worker):
    x = np.arange(1024).astype(np.uint8).reshape(16, 64)
    model = Model(
        worker,
        """(uint8[16, 64] x) => (uint8[16, 64] y)
        { f = Cast<to = 1>(x) s = Div(f, c) m = Mul(s, c) y = Cast<to = 2>(m) }""",
        {"x": x},
        c=np.float32(255),
    )
    assert model.classify_outputs(replace_values(x, (1, slice(9)), x[1, :9] - 1)) == "pass"
    assert model.classify_outputs(replace_values(x, 1, 0)) == "unverified"


def test_detections_may_change_order_but_not_values(worker):
    x, boxes = draw_normal(1000, 32, dtype=np.float16), draw_normal(1000, 4, scale=100)
    weights = draw_normal(32, dtype=np.float16)
    model = Model(
        worker,
        """(float16[1000, 32] x, float[1000, 4] b) => (float[100, 4] y, int64[100] i)
        { s = MatMul(x, w) v, i = TopK(s, k) y = Gather(b, i) }""",
        {"x": x, "b": boxes},
        w=weights,
        k=[100],
    )
    y, indices = model.answer.outputs[0]
    scores = (x.astype(float) @ weights.astype(float))[indices]
    ties = np.argsort(-np.diff(scores))[:5]
    for index in ties:
        order = replace_values(np.arange(100), [index, index + 1], [index + 1, index])
        assert model.classify_outputs(y[order], indices[order]) == "pass"
    assert model.classify_outputs(replace_values(y, ties, 0), indices) != "pass"
    assert model.classify_outputs(replace_values(y, ties, y[ties] + 3), indices) != "pass"
    assert model.classify_outputs(replace_values(y, ties, y[ties + 1]), indices) != "pass"
    assert model.classify_outputs(y, replace_values(indices, ties, -1)) != "pass"


def test_exact_values_do_not_get_the_noise_of_a_mask(worker):
    mask = np.where(draw_normal(8, 10) > 0, -1e9, 0).astype(np.float32)
    inputs = {"x": draw_normal(8, 11)[:, :10].round(), "m": mask}
    model = Model(
        worker, "(float[8, 10] x, float[8, 10] m) => (float[8, 10] y) { y = Add(x, m) }", inputs
    )
    assert model.classify_outputs() == "pass"
    assert model.classify_outputs(model.outputs[0] + np.float32(0.01)) == "mismatch"


@pytest.mark.parametrize(("dtype", "mask_value"), [(np.float32, -1e9), (np.float16, -1e4)])
def test_fully_masked_row_passes_only_with_a_value_that_rounding_gives(worker, dtype, mask_value):
    tensor = {np.float32: "float", np.float16: "float16"}[dtype] + "[16, 16]"
    mask = np.where(np.tri(16, k=-3), 0, mask_value).astype(dtype)
    x = draw_normal(16, 16, scale=0.5, dtype=dtype)
    model = Model(
        worker,
        f"""({tensor} x, {tensor} m) => ({tensor} y)
        {{ s = Add(x, m) p = Softmax(s) y = MatMul(p, x) }}""",
        {"x": x, "m": mask},
    )
    (exact,) = model.answer.outputs[0]
    absorbed = replace_values(exact, slice(3), x.astype(float).mean(0))
    assert {model.classify_outputs(y) for y in (exact, absorbed, *model.outputs)} == {"pass"}
    assert model.classify_outputs(replace_values(absorbed, slice(3), 0)) == "unverified"
    assert model.classify_outputs(replace_values(absorbed, 0, -absorbed[0])) == "unverified"


def test_fused_sum_may_skip_the_rounding_of_its_operand(worker):
    x, weights = draw_normal(64, 32), draw_normal(32, 32, scale=0.2)
    model = Model(
        worker,
        """(float[64, 32] x) => (float[64, 32] y) { m = MatMul(x, w) q = QuantizeLinear(m, s, z)
        d = DequantizeLinear(q, s, z) y = Add(d, x) }""",
        {"x": x},
        w=weights,
        s=np.float32(0.05),
        z=np.int8(0),
    )
    assert model.classify_outputs() == model.classify_outputs(x @ weights + x) == "pass"
    assert model.classify_outputs(x @ weights * np.float32(1.05) + x) == "mismatch"


@pytest.mark.parametrize("precision", [None, "float16"])
def test_scores_do_not_get_the_noise_of_coordinates_in_the_same_tensor(worker, precision):
    model = Model(
        worker,
        """(float[200, 32] x) => (float[200, 14] y)
        { b = MatMul(x, u) s = MatMul(x, w) p = HardSigmoid(s) y = Concat<axis = 1>(b, p) }""",
        {"x": draw_normal(200, 32)},
        precision,
        u=draw_normal(32, 4, scale=100),
        w=draw_normal(32, 10, scale=0.3),
    )
    (y,) = model.outputs
    assert model.classify_outputs(y.astype(precision or y.dtype).astype(y.dtype)) == "pass"
    wrong = np.where(y == 0, 0.5 if precision else 1e-4, y).astype(y.dtype)
    assert model.classify_outputs(wrong) != "pass"


TENTHS = np.full(20_000, 0.1, np.float32)
CORRECT_MODELS = {
    "cumulative sum": (
        "(float[20000] x) => (float[20000] y) { y = CumSum(x, a) }",
        {"x": TENTHS},
        {"a": 0},
    ),
    "scatter": (
        '(float[20000] x) => (float[4] y) { y = ScatterND<reduction = "add">(z, i, x) }',
        {"x": TENTHS},
        {"z": np.zeros(4, np.float32), "i": (np.arange(20_000) ** 2 % 7 % 4)[:, None]},
    ),
    "loop": (
        """(float[8] x) => (float[8] y) { y = Loop<body = b(int64 i, bool c, float[8] a) =>
        (bool d, float[8] s) { d = Identity(c) s = Add(a, x) }>(n, t, x) }""",
        {"x": draw_normal(8)},
        {"n": 1500, "t": True},
    ),
    "blur of a flat image": (
        "(float[1, 1, 64, 64] x) => (float[1, 1, 34, 34] y) { y = Conv(x, w) }",
        {"x": np.float32([[[[0.2, 0.9], [0.5, 1]]]]).repeat(32, 2).repeat(32, 3)},
        {"w": np.full((1, 1, 31, 31), 1 / 961, np.float32)},
    ),
    "underflow": (
        "(float[256] x) => (float[256] y) { s = Mul(x, x) y = Sqrt(s) }",
        {"x": draw_normal(256, scale=1e-21)},
        {},
    ),
}


@pytest.mark.parametrize("name", CORRECT_MODELS)
def test_systematic_rounding_passes(worker, name):
    graph, inputs, weights = CORRECT_MODELS[name]
    model = Model(worker, graph, inputs, **weights)
    if name == "underflow":
        assert model.classify_outputs() != "mismatch"
    else:
        assert model.classify_outputs() == "pass"
        assert model.classify_outputs(model.outputs[0] * np.float32(1.02)) == "mismatch"


def test_chaotic_and_saturated_models_are_no_mismatch(worker):
    chaotic = Model(
        worker,
        "(float[100, 1, 8] x) => (float[100, 1, 1, 32] y) { y = RNN<hidden_size = 32>(x, w, r) }",
        {"x": draw_normal(100, 1, 8)},
        w=draw_normal(1, 32, 8, scale=0.1),
        r=draw_normal(1, 32, 32, scale=0.6),
    )
    saturated = Model(
        worker,
        "(float[64] x) => (float[n] y) { p = Sigmoid(x) y = Unique(p) }",
        {"x": draw_normal(64, scale=20)},
    )
    assert "mismatch" not in (chaotic.classify_outputs(), saturated.classify_outputs())
    assert chaotic.classify_outputs(replace_values(chaotic.outputs[0], 3, 0)) == "mismatch"


def test_open_point_excuses_only_the_outputs_that_depend_on_it(worker):
    model = Model(
        worker,
        "(float[3] x, float[3] z) => (float[3] y, float[3] u) { y = Relu(x) u = Exp(z) }",
        {"x": np.float32([np.nan, 1, 2]), "z": draw_normal(3)},
    )
    y, u = model.outputs
    assert "NaN" in model.answer.find_open_point([[replace_values(y, 0, 0), u]])
    assert not model.answer.find_open_point([[y, -u]])


def test_loop_that_only_rounding_ends_is_refused(worker, monkeypatch):
    monkeypatch.setattr("onnx_matrix.reference.control._MAX_ITERATIONS", 100)
    with pytest.raises(UndefinedError, match="limit of 100 iterations"):
        Model(
            worker,
            """(float x) => (float y) { y = Loop<body = b(int64 i, bool c, float a) =>
            (bool d, float s) { q = Reciprocal(a) s = Add(a, q) d = Greater(s, a) }>(, t, x) }""",
            {"x": np.array(4000, np.float32)},
            t=True,
        )
