"""Tests of the layer operators in a simulation, against ONNX Runtime and at their open points."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import onnx_matrix
from onnx_matrix.reference import attention, windows
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.evaluation import evaluate_node
from onnx_matrix.reference.graph import Node
from onnx_matrix.reference.interpreter import Interpreter, Run
from onnx_matrix.reference.simulation import SAMPLE_COUNT, Simulation
from onnx_matrix.reference.tensor import Tensor

GENERATOR = np.random.default_rng(0)


def draw_normal(*shape):
    return GENERATOR.standard_normal(shape, np.float32)


def draw_bytes(*shape):
    return GENERATOR.integers(0, 256, shape, np.uint8)


def make_case(op, opset, *inputs, output_count=1, **attributes):
    """Return a model of one node and its inputs by name. An input of None is omitted."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    outputs = [f"y{index}" for index in range(output_count)]
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, **attributes)],
        f"{op}-{opset}",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        list(map(helper.make_empty_tensor_value_info, outputs)),
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def simulate_case(model, feeds):
    """Return each output as [runs, *shape], with the exact run first."""
    runs = [Run(Simulation(index)) for index in (None, *range(SAMPLE_COUNT))]
    values = Interpreter(model).evaluate_runs([feeds], runs).values()
    return [np.array([item.data for item in value.items], float) for value in values]


def compute_reading(model, feeds, reading=0):
    """Return the first output in `reading`, flattened, and the reading counts of open points."""
    simulation = Simulation(reading=reading)
    output = Interpreter(model).compute_outputs(feeds, simulation)[0]
    return output.astype(float).ravel().tolist(), list(simulation.open_points.values())


def make_recurrent_case(op, gate_count, *inputs, direction_count=1, **attributes):
    w, r = (draw_normal(direction_count, gate_count * 8, n) / 4 for n in (5, 8))
    return make_case(op, 14, draw_normal(6, 3, 5), w, r, *inputs, hidden_size=8, **attributes)


def generate_cases():
    """Yield a case for each of many forms that ONNX Runtime computes correctly."""
    image, x = draw_normal(2, 4, 17, 22), draw_normal(16, 96)
    yield make_case("Conv", 11, image, draw_normal(6, 2, 3, 3), group=2, pads=[1] * 4)
    depthwise = {"group": 4, "strides": [2, 2], "auto_pad": "SAME_LOWER"}
    yield make_case("Conv", 1, image, draw_normal(4, 1, 1, 3), draw_normal(4), **depthwise)
    filters = draw_normal(4, 3, 3, 3)
    yield make_case("ConvTranspose", 11, image, filters, strides=[2, 2], output_shape=[36, 44])
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    yield make_case("MaxPool", 12, np.maximum(image, 0), output_count=2, **pool)
    yield make_case("AveragePool", 19, image, count_include_pad=1, **pool)
    yield make_case("LpPool", 18, image, p=3, **pool)
    vectors = np.abs(draw_normal(4, 4, 17, 22))
    yield make_case("BatchNormalization", 7, image, *vectors, spatial=0)
    yield make_case("GroupNormalization", 18, image, *draw_normal(2, 2), num_groups=2)
    yield make_case("GroupNormalization", 21, image + 30, *draw_normal(2, 4), num_groups=2)
    yield make_case("LayerNormalization", 17, x, *draw_normal(2, 96), stash_type=1)
    yield make_case("RMSNormalization", 23, x, draw_normal(96), stash_type=1)
    yield make_case("LpNormalization", 1, x * (x[:, :1] > 0))
    sizes, scales = np.int64([2, 4, 51, 30]), np.float32([1, 1, 0.6, 1.3])
    for mode in ("nearest", "linear", "cubic"):
        for name in ("half_pixel_symmetric", "asymmetric", "align_corners"):
            attributes = {"mode": mode, "coordinate_transformation_mode": name}
            yield make_case("Resize", 19, image, None, None, sizes, **attributes)
            yield make_case("Resize", 19, image, None, scales, **attributes)
        for name in ("zeros", "border", "reflection"):
            grid = draw_normal(2, 9, 9, 2)
            yield make_case("GridSample", 20, image, grid, mode=mode, padding_mode=name)
    yield make_case("Resize", 18, image, None, scales, mode="linear", antialias=1)
    yield make_case("Resize", 10, image, scales)
    yield make_case("Upsample", 7, image, scales=[1.0, 1, 2, 1.5], mode="linear")
    rois = np.float32(np.sort(GENERATOR.uniform(-4, 44, (8, 2, 2)), 1).reshape(8, 4))
    for opset, mode in ((10, "avg"), (16, "avg"), (16, "max")):
        attributes = {"mode": mode, "output_height": 3, "output_width": 4, "spatial_scale": 0.5}
        yield make_case("RoiAlign", opset, image, rois, np.arange(8) % 2, **attributes)
    yield make_case("MaxRoiPool", 1, image, np.insert(rois, 0, 1, 1), pooled_shape=[2, 4])
    offsets, mask = draw_normal(2, 36, 15, 20), draw_normal(2, 18, 15, 20)
    filters = draw_normal(6, 2, 3, 3)
    yield make_case("DeformConv", 19, image, filters, offsets, None, mask, group=2, offset_group=2)
    limits = np.int64([20]), np.float32([0.3]), np.float32([0.1])
    yield make_case("NonMaxSuppression", 11, draw_normal(2, 90, 4), draw_normal(2, 3, 90), *limits)
    attributes = {"direction_count": 2, "direction": "bidirectional", "output_count": 2}
    for op, gate_count in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        yield make_recurrent_case(op, gate_count, None, np.int32([6, 2, 0]), **attributes)
        yield make_recurrent_case(op, gate_count, clip=0.5)
    q, (k, v, past) = draw_normal(2, 4, 9, 8), draw_normal(3, 2, 2, 9, 8)
    attributes = {"is_causal": 1, "softcap": 2.0, "qk_matmul_output_mode": 3, "output_count": 4}
    yield make_case("Attention", 23, q, k, v, draw_normal(4, 9, 18), past, past, **attributes)
    yield make_case("Attention", 24, q, k, v, None, None, None, np.int64([9, 6]), is_causal=1)
    (q, k, v), rates = draw_normal(3, 2, 9, 16) / 3, np.abs(draw_normal(2, 9, 2)) / 2
    attributes = {"q_num_heads": 2, "kv_num_heads": 2, "output_count": 2}
    yield make_case("LinearAttention", 27, q, k, v, None, -rates, rates, **attributes)
    attributes = {"activation": "silu", "output_count": 2}
    yield make_case("CausalConvWithState", 27, q, draw_normal(9, 1, 4), **attributes)
    yield make_case("DFT", 20, draw_normal(4, 64, 1) + 9, onesided=1)
    yield make_case("DFT", 20, draw_normal(4, 33, 2), onesided=1, inverse=1)
    yield make_case("STFT", 17, draw_normal(1, 900, 1), np.int64(160), draw_normal(400))
    yield make_case("HammingWindow", 17, np.int64(400))
    yield make_case("MelWeightMatrix", 17, *np.int64([40, 512, 16000]), *np.float32([125, 7600]))
    yield make_case("DynamicQuantizeLinear", 11, x, output_count=3)
    scale, zero_point = np.float32([0.01]), np.uint8([120])
    a, b = (draw_bytes(15, 30), scale, zero_point), (draw_bytes(30, 7), scale * np.ones(7, "f"))
    yield make_case("QLinearMatMul", 10, *a, *b, draw_bytes(7), 10 * scale, zero_point)


@pytest.fixture(scope="module")
def runtime():
    return onnx_matrix.backend("ort-cpu")


@pytest.mark.parametrize("case", list(generate_cases()), ids=lambda case: case[0].graph.name)
def test_samples_cover_the_error_of_onnx_runtime(case, runtime, monkeypatch):
    # These limits make the small inputs take the paths that bound memory.
    monkeypatch.setattr(windows, "_MAX_PATCH_ELEMENTS", 2000)
    monkeypatch.setattr(attention, "_MAX_SCORE_ELEMENTS", 1000)
    for actual, (exact, *samples) in zip(
        runtime.run_model(*case), simulate_case(*case), strict=True
    ):
        assert actual.shape == exact.shape
        errors, deviations = actual - exact, np.sqrt(np.mean((samples - exact) ** 2, 0))
        assert np.mean((errors / np.maximum(deviations, 1e-30)) ** 2) < 4
        if case[0].graph.node[0].op_type not in ("MelWeightMatrix", "QLinearMatMul"):
            assert np.median(deviations) < 1e-3 * np.abs(exact).max()


ROW = np.float32([[[2, 4, 6]]])
OVERHANG = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}


@pytest.mark.parametrize(
    ("case", "expected_readings"),
    [
        (make_case("AveragePool", 19, ROW, **OVERHANG), [[3, 6], [3, 3]]),
        (
            make_case("Resize", 13, ROW, None, np.float32([1, 1, 1.25]), mode="linear"),
            [[2, 3.4, 5], [2, 4, 6]],
        ),
        (
            make_case(
                "MaxUnpool", 11, ROW[..., :1, None], [[[[2]]]], [1, 1, 2, 3], kernel_shape=[2, 2]
            ),
            [[0, 0, 2, 0, 0, 0], [0, 0, 0, 2, 0, 0]],
        ),
    ],
)
def test_each_reading_of_an_open_point_is_computed(case, expected_readings):
    for reading, expected in enumerate(expected_readings):
        assert compute_reading(*case, reading) == (pytest.approx(expected), [2])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("AveragePool", [ROW], OVERHANG),
        ("Resize", [ROW, np.float32([]), np.float32([1, 1, 1.25])], {"mode": "linear"}),
    ],
)
def test_open_point_has_no_bounded_result(op, inputs, attributes):
    values = {str(index): Tensor.from_array(x) for index, x in enumerate(inputs)}
    with pytest.raises(UndefinedError, match="ONNX"):
        evaluate_node(Node(op, list(values), ["y"], attributes), 19, values)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (
            make_case("AveragePool", 19, ROW, kernel_shape=[2], pads=[2, 0], count_include_pad=1),
            [0, 1, 3, 5],
        ),
        (make_case("MaxPool", 22, ROW, kernel_shape=[1], strides=[3], ceil_mode=1), [2]),
        (make_case("DynamicQuantizeLinear", 11, 0 * ROW, output_count=3), [0, 0, 0]),
        (
            make_case(
                "MatMulInteger",
                10,
                np.uint8([[3, 4], [5, 6]]),
                np.eye(2, dtype=np.uint8),
                np.uint8([1, 5]),
            ),
            [2, 3, 0, 1],
        ),
        (
            make_case(
                "GroupedMatMul",
                29,
                ROW[0],
                np.float32([[[1, 0, 0]], [[0, 1, 1]]]),
                [[1, 0]],
                transB=1,
            ),
            [10, 2],
        ),
        (
            make_case(
                "DequantizePacked", 29, np.uint8([128, *range(16)]), format="gguf:mxfp4", shape=[32]
            ),
            [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12] + [0] * 16,
        ),
    ],
)
def test_specified_form_has_no_open_point(case, expected):
    assert compute_reading(*case) == (expected, [])


def test_nearest_resize_flips_only_ties_that_float32_can_miss():
    x = np.arange(10, dtype=np.float32)
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    (tripled,) = simulate_case(*make_case("Resize", 13, x, None, None, [30], **attributes))
    assert (tripled == x.repeat(3)).all()
    (runs,) = simulate_case(*make_case("Resize", 13, x, None, None, [12], **attributes))
    assert runs[0, 6] == 5 and np.flatnonzero(np.ptp(runs, 0)).tolist() == [6]


def test_quantization_rounds_the_quotient_to_the_type_of_the_scale():
    x, scale = np.float32([0.35, 0.31]), np.float32(0.1)
    assert float(x[0]) / float(scale) < 3.5 == x[0] / scale
    (runs,) = simulate_case(*make_case("QuantizeLinear", 13, x, scale))
    assert runs[0].tolist() == [4, 3] and np.ptp(runs, 0).tolist() == [1, 0]


def test_quantization_by_a_power_of_two_keeps_its_ties():
    case = make_case("QuantizeLinear", 13, np.float32([0.375, 0.625]), np.float32([0.25]))
    assert (simulate_case(*case)[0] == 2).all()


@pytest.mark.parametrize("is_exact", [False, True])
def test_float8_quantization_of_an_inexact_value_sets_has_quantized(is_exact):
    values = {
        "x": Tensor(np.array([0.3]), np.dtype(np.float32), 0, is_exact),
        "scale": Tensor.from_array(0.1, np.float32),
        "zero": Tensor.from_array(0, ml_dtypes.float8_e4m3fn),
    }
    with (simulation := Simulation()).activate():
        (y,) = evaluate_node(Node("QuantizeLinear", list(values), ["y"], {}), 21, values)
    assert y.data.tolist() == [3] and simulation.has_quantized != is_exact


def test_exact_run_keeps_float64_accuracy_at_a_large_mean():
    x = np.array([[1e8 - 1, 1e8 + 1]])
    case = make_case("LayerNormalization", 17, x, np.ones(2), epsilon=1.0)
    assert compute_reading(*case)[0] == pytest.approx([-(0.5**0.5), 0.5**0.5], 1e-15)
