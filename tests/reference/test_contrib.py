"""Tests of the com.microsoft operators: a runtime's outputs are within the simulated rounding."""

import functools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx_matrix
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import Interpreter, Run
from onnx_matrix.reference.registry import OPERATORS, VENDOR_SCHEMAS
from onnx_matrix.reference.simulation import SAMPLE_COUNT, Simulation

RANDOM = np.random.default_rng(0)
MAX_DEVIATIONS = 8
CASES = {}
get_backend = functools.cache(onnx_matrix.backend)


def draw_normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def draw_scales(*shape, dtype=np.float32):
    return np.asarray(RANDOM.uniform(0.01, 0.03, shape), dtype)


def draw_levels(*shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(RANDOM.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def draw_quantized(*shape, dtype=np.uint8):
    """Return quantized values with their scale and zero point."""
    return [
        draw_levels(*shape, dtype=dtype),
        draw_scales(),
        dtype(120 if dtype == np.uint8 else -5),
    ]


def draw_weights(*shape):
    """Return int8 weights of 7 bits, with which no uint8 by int8 kernel saturates."""
    return draw_levels(*shape, dtype=np.int8) // 2


def make_model(op, inputs, outputs=("y",), **attributes):
    """Return a model of one node, and its feeds. Only the first of `inputs` is not a constant."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    first, *constants = (
        numpy_helper.from_array(np.asarray(x), name)
        for name, x in zip(names, inputs, strict=True)
        if name
    )
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info("x0", first.data_type, first.dims)],
        [
            # onnxruntime cannot infer the type of MultiHeadAttention's qk.
            helper.make_tensor_value_info(name, first.data_type, None)
            if name == "qk"
            else helper.make_empty_tensor_value_info(name)
            for name in outputs
            if name
        ],
        constants,
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {
        "x0": np.asarray(inputs[0])
    }


def add_case(op, variant, inputs, outputs=("y",), **attributes):
    CASES[f"{op}-{variant}"] = make_model(op, inputs, outputs, **attributes)


def simulate_model(model, feeds):
    """Return each output's exact tensor and samples, and the exact run's open points."""
    runs = [Run(Simulation(index)) for index in (None, *range(SAMPLE_COUNT))]
    values = Interpreter(model).evaluate_runs([feeds], runs)
    return [values[x.name].items for x in model.graph.output], runs[0].simulation.open_points


def assert_within_rounding(actual, exact, *samples):
    """Assert that `actual` differs from `exact` by no more than the spread of `samples` allows."""
    assert (actual.dtype, actual.shape) == (exact.dtype, exact.shape)
    errors = np.array([sample.data.astype(float) - exact.data for sample in samples])
    difference = np.abs(actual.astype(float) - exact.data)
    if exact.format.is_float:
        variance = np.maximum(np.mean(errors**2, 0), np.mean(errors**2))
        assert (difference <= MAX_DEVIATIONS * np.sqrt(variance)).all()
        assert np.mean(errors**2) <= 0.03**2 * np.mean(exact.data**2)  # The test can fail.
    else:
        assert (difference <= np.abs(errors).max(0)).all()
        assert np.abs(errors).max() <= 1


def add_block_quantized_cases():
    def add_matmul(variant, bits=4, k=96, dtype=np.float32, zero=None, rest=(), **attributes):
        block_count = -(-k // 32)
        inputs = [draw_normal(2, 3, k, dtype=dtype), draw_levels(24, block_count, 4 * bits)]
        inputs += [draw_scales(24, block_count, dtype=dtype), zero, *rest]
        add_case("MatMulNBits", variant, inputs, K=k, N=24, bits=bits, block_size=32, **attributes)

    for bits in (2, 4, 8):
        zero = draw_levels(24, -(-3 * bits // 8))
        add_matmul(f"{bits}_bits", bits)
        add_matmul(f"{bits}_bits_zero_point_and_partial_block", bits, 80, zero=zero)
        add_matmul(f"{bits}_bits_int8", bits, zero=zero, accuracy_level=4)
        inputs = [draw_levels(10, 6 * bits), np.int64([[1, -2], [9, 1]]), draw_scales(10, 3)]
        add_case("GatherBlockQuantized", f"{bits}_bits", inputs, bits=bits, block_size=16)
        inputs.append(zero[:10])
        add_case("GatherBlockQuantized", f"{bits}_bits_zero", inputs, bits=bits, block_size=16)
    float_zero = draw_normal(24, 3) + 8
    add_matmul("float_zero_point", zero=float_zero)
    add_matmul("g_idx", rest=[np.int32(RANDOM.permutation(96) // 32)], zero=float_zero)
    add_matmul("bias", rest=[None, draw_normal(24)])
    add_matmul("float16", dtype=np.float16)
    add_matmul("accuracy_level_2", accuracy_level=2)
    add_matmul("accuracy_level_3", accuracy_level=3)
    for dtype, gather_axis, quantize_axis in (
        (ml_dtypes.int4, 0, 1),
        (ml_dtypes.uint4, 0, 0),
        (ml_dtypes.int4, 1, 0),
    ):
        shape = (20, 2) if quantize_axis else (2, 20)
        inputs = [draw_scales(*shape), draw_levels(*shape, dtype=dtype)]
        inputs = [draw_levels(20, 20, dtype=dtype), np.int32([17, -20, 3, 20]), *inputs]
        axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
        variant = f"axes_{gather_axis}_{quantize_axis}"
        add_case("GatherBlockQuantized", variant, inputs, block_size=16, **axes)


def make_gqa_inputs(length, past_length, lengths, is_packed=False, dtype=np.float32):
    """Return the required inputs of a GroupQueryAttention with 4 and 2 heads of 32 columns."""
    batch_size = len(lengths)
    qkv = [draw_normal(batch_size, length, width, dtype=dtype) for width in (128, 64, 64)]
    return [
        *([np.concatenate(qkv, 2), None, None] if is_packed else qkv),
        *(draw_normal(batch_size, 2, past_length, 32, dtype=dtype) for _ in range(2)),
        np.int32(lengths) - 1,
        np.int32(max(lengths)),
    ]


def add_gqa_cases():
    def add_gqa(variant, inputs, outputs=("y", "k", "v"), **attributes):
        add_case(
            "GroupQueryAttention",
            variant,
            inputs,
            outputs,
            num_heads=4,
            kv_num_heads=2,
            **attributes,
        )

    caches, no_caches = [draw_normal(20, 16), draw_normal(20, 16)], [None, None]
    for phase, (length, past_length, lengths) in {
        "prompt": (5, 0, [5, 5]),
        "padded_prompt": (5, 0, [5, 2]),
        "step": (1, 6, [7, 7]),
        "ragged_step": (1, 10, [7, 3]),
        "continued_prompt": (3, 4, [7]),
    }.items():
        inputs = make_gqa_inputs(length, past_length, lengths)
        packed = make_gqa_inputs(length, past_length, lengths, is_packed=True)
        bias = draw_normal(1, 4, length, max(lengths))
        positions = RANDOM.integers(10, size=(len(lengths), length))
        add_gqa(phase, inputs)
        add_gqa(f"{phase}_packed_rotary", [*packed, *caches], do_rotary=1, scale=0.1)
        if phase != "padded_prompt":  # There, onnxruntime's kernels differ in the padding.
            add_gqa(f"{phase}_window", inputs, local_window_size=2)
        add_gqa(f"{phase}_softcap_bias", [*inputs, *no_caches, None, bias], softcap=1.5)
        add_gqa(f"{phase}_sink", [*inputs, *no_caches, None, None, draw_normal(4)])
        add_gqa(f"{phase}_positions", [*inputs, *caches, positions], do_rotary=1)
    inputs = make_gqa_inputs(3, 4, [7])
    partial_caches = [cache[:, :8] for cache in caches]
    add_gqa("partial_interleaved", [*inputs, *partial_caches], do_rotary=1, rotary_interleaved=1)
    add_gqa("smooth_softmax", inputs, smooth_softmax=1)
    add_gqa("bidirectional", inputs, causal=0)
    add_gqa("scores", inputs, ("y", "k", "v", "qk"), qk_output=1)
    add_gqa("weights", inputs, ("y", "k", "v", "qk"), qk_output=2)
    add_gqa("float16", make_gqa_inputs(3, 4, [7], dtype=np.float16))
    query, key, value, *rest = make_gqa_inputs(3, 7, [7])
    add_gqa("shared_cache", [query, key[:, :0], value[:, :0], *rest, *caches], do_rotary=1)
    inputs = make_gqa_inputs(3, 0, [3])
    add_gqa("no_cache", [*inputs[:3], None, None, *inputs[5:]])


def add_attention_cases():
    x, weights, bias = draw_normal(2, 4, 16), draw_normal(16, 48) / 4, draw_normal(48)
    qkv, past = [draw_normal(2, 4, 16) for _ in range(3)], draw_normal(2, 2, 2, 3, 8)
    padding = np.int32([[1, 1, 1, 1], [1, 0, 1, 0]])
    for variant, mask in {
        "no_mask": None,
        "lengths": np.int32([4, 2]),
        "key_mask": padding,
        "query_key_mask": padding[:, None] | np.eye(4, dtype=np.int32),
    }.items():
        add_case("Attention", variant, [x, weights, bias, mask], num_heads=2)
        add_case("MultiHeadAttention", variant, [*qkv, bias, mask], num_heads=2)
    add_case("Attention", "left_padding", [x, weights, bias, np.int32([4, 3, 1, 0])], num_heads=2)
    inputs = [x, weights, bias, None, past]
    add_case("Attention", "past", inputs, ("y", "p"), num_heads=2, unidirectional=1, scale=0.2)
    add_case("Attention", "bias", [*inputs[:4], None, draw_normal(1, 2, 4, 4)], num_heads=2)
    add_case("Attention", "widths", inputs[:3], num_heads=2, qkv_hidden_sizes=[12, 12, 24])
    inputs = [*qkv, bias, None, draw_normal(2, 1, 4, 7), *past]
    add_case("MultiHeadAttention", "past", inputs, "ykv", num_heads=2, unidirectional=1)
    add_case("MultiHeadAttention", "cross", [x, *past, bias], num_heads=2)
    add_case("MultiHeadAttention", "scores", qkv, ("y", "k", "v", "qk"), num_heads=2)
    inputs = [*qkv, None, padding]
    add_case("MultiHeadAttention", "filter", inputs, num_heads=2, mask_filter_value=-2.0)
    inputs = [draw_levels(2, 4, 16), draw_weights(16, 48), bias, draw_scales(), draw_scales(48) / 4]
    inputs += [np.int32([7, 5]), np.uint8(128), np.zeros(48, np.int8), past]
    add_case("QAttention", "past", inputs, ("y", "p"), num_heads=2, unidirectional=1)
    caches, positions = [draw_normal(9, 4), draw_normal(9, 4)], RANDOM.integers(9, size=(2, 4))
    add_case("RotaryEmbedding", "offset", [x, np.int64([3]), *caches])
    add_case(
        "RotaryEmbedding", "heads", [draw_normal(2, 3, 4, 8), positions, *caches], interleaved=1
    )
    inputs = [draw_normal(2, 4, 32), positions, *caches]
    add_case("RotaryEmbedding", "partial", inputs, num_heads=2, rotary_embedding_dim=8)


def add_normalization_cases():
    for dtype in (np.float32, np.float16):
        x, skip = draw_normal(2, 3, 64, dtype=dtype), draw_normal(1, 3, 64, dtype=dtype)
        vectors, name = [draw_normal(64, dtype=dtype) for _ in range(3)], dtype.__name__
        outputs = ("y", "", "", "sum")
        add_case("SkipLayerNormalization", name, [x, skip, *vectors], outputs, epsilon=0.1)
        add_case("SkipSimplifiedLayerNormalization", name, [x, skip, *vectors[:2]], outputs)
        add_case("SimplifiedLayerNormalization", name, [x, vectors[0]], epsilon=0.1)
    x, vectors = draw_normal(2, 3, 64), [draw_normal(64), draw_normal(64)]
    add_case("SkipLayerNormalization", "statistics", [x, x, vectors[0]], "ymi")
    add_case("SimplifiedLayerNormalization", "axis", [x, draw_normal(3, 64)], "yi", axis=1)
    ids, mask = np.int32([[4, 0, 2], [1, 1, 3]]), np.int32([[1, 1, 1], [1, 0, 0]])
    tables = [draw_normal(5, 64) for _ in range(3)]
    add_case("EmbedLayerNormalization", "segments", [ids, mask, *tables, *vectors, mask], "yms")
    inputs = [ids, None, *tables[:2], None, *vectors, None, ids[:1]]
    add_case("EmbedLayerNormalization", "positions", inputs, "ym")


def add_fused_cases():
    x, bias = 3 * draw_normal(5, 16), draw_normal(16)
    add_case("Gelu", "default", [x])
    add_case("BiasGelu", "default", [x, bias])
    add_case("FastGelu", "default", [x])
    add_case("FastGelu", "bias", [x, bias])
    add_case("QuickGelu", "default", [x])
    add_case(
        "QuickGelu",
        "alpha",
        [
            x,
        ],
        alpha=1.0,
    )
    add_case("FusedMatMul", "matrix", [x, draw_normal(2, 4, 5)], transA=1, transB=1, alpha=0.3)
    inputs = [draw_normal(4, 2, 3, 5), draw_normal(6, 2, 3, 5)]
    add_case("FusedMatMul", "batch", inputs, transBatchA=1, transBatchB=1, transB=1)
    inputs = [x, draw_normal(16, 16) / 8, bias]
    add_case("FusedGemm", "relu", inputs, activation="Relu", transB=1, beta=0.5)
    parameters = {"activation_alpha": 0.1, "activation_beta": 0.4}
    add_case("FusedGemm", "hard_sigmoid", inputs, activation="HardSigmoid", **parameters)
    inputs = [draw_normal(1, 4, 5, 5), draw_normal(6, 2, 3, 3), draw_normal(6)]
    add_case("FusedConv", "clip", inputs, group=2, activation="Clip", activation_params=[0.0, 6.0])
    inputs.append(draw_normal(1, 6, 5, 5))
    add_case("FusedConv", "residual", inputs, group=2, pads=[1] * 4, activation="Relu")


def add_integer_product_cases():
    a, a_scale, a_zero = draw_quantized(6, 32)
    b, bias = draw_weights(32, 8), draw_normal(8)
    for variant, shape in (("per_tensor", ()), ("per_column", (8,))):
        scale, zero = draw_scales(*shape), draw_weights(*shape) // 8
        add_case("DynamicQuantizeMatMul", variant, [draw_normal(2, 3, 32), b, scale, zero, bias])
        add_case("MatMulIntegerToFloat", variant, [a, b, a_scale, scale, a_zero, zero, bias])
        inputs = [a, a_scale, a_zero, b.T, scale, zero, np.int32(1000 * bias)]
        add_case("QGemm", f"{variant}_float", inputs, transB=1, alpha=0.5)
        add_case("QGemm", variant, [*inputs, np.float32(0.13), np.uint8(100)], transB=1)
    add_case(
        "DynamicQuantizeMatMul", "zeros", [np.zeros((2, 32), np.float32), b, scale, zero, bias]
    )
    for direction, count, shape in (("reverse", 1, (1,)), ("bidirectional", 2, (2, 32))):
        inputs = [draw_normal(5, 3, 12), draw_weights(count, 12, 32), draw_weights(count, 8, 32)]
        inputs += [draw_normal(count, 64), np.int32([5, 2, 4]), None, draw_normal(count, 3, 8)]
        inputs += [draw_normal(count, 24), *[draw_scales(*shape) / 4, np.zeros(shape, np.int8)] * 2]
        add_case(
            "DynamicQuantizeLSTM", direction, inputs, "yhc", hidden_size=8, direction=direction
        )


def add_qlinear_cases():
    for dtype in (np.uint8, np.int8):
        name = dtype.__name__
        a, b = draw_quantized(2, 4, 6, 6, dtype=dtype), draw_quantized(4, 1, 6, dtype=dtype)
        output = [np.float32(0.031), dtype(a[2] + 3)]
        probabilities = [np.float32(1 / 256), dtype(np.iinfo(dtype).min)]
        add_case("QLinearAdd", name, [*a, *b, *output])
        add_case("QLinearMul", name, [*a, *b, *output])
        add_case("QLinearSigmoid", name, [*a, *probabilities])
        add_case("QLinearLeakyRelu", name, [*a, *output], alpha=0.2)
        for opset in (11, 13):
            add_case("QLinearSoftmax", f"{name}_{opset}", [*a, *probabilities], axis=2, opset=opset)
        for is_last in (0, 1):
            variant, window = f"{name}_{is_last}", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}
            add_case("QLinearAveragePool", variant, [*a, *output], channels_last=is_last, **window)
            add_case("QLinearGlobalAveragePool", variant, [*a, *output], channels_last=is_last)
        add_case("QLinearConcat", name, [*output, *a, a[0], *output], axis=-1)
        add_case("QLinearWhere", name, [draw_normal(6, 6) > 0, *a, *b, *output])
    a, b = ([draw_levels(6, 6), np.float32(0.5), np.uint8(0)] for _ in range(2))
    add_case("QLinearAdd", "ties", [*a, *b, np.float32(1), np.uint8(1)])
    for dtype in (np.uint8, np.int16):
        parameters = [draw_scales(4), draw_levels(4, dtype=dtype) // 2]
        add_case("QuantizeLinear", dtype.__name__, [draw_normal(4, 9), *parameters], axis=0)
        add_case("DequantizeLinear", dtype.__name__, [draw_levels(9, 4, dtype=dtype), *parameters])


add_block_quantized_cases()
add_gqa_cases()
add_attention_cases()
add_normalization_cases()
add_fused_cases()
add_integer_product_cases()
add_qlinear_cases()


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_is_within_the_simulated_rounding(name):
    model, feeds = CASES[name]
    outputs = get_backend("ort-cpu").run_model(model, feeds)
    for actual, items in zip(outputs, simulate_model(model, feeds)[0], strict=True):
        assert_within_rounding(actual, *items)


def test_each_operator_has_a_case():
    tested_ops = {f"com.microsoft.{name.partition('-')[0]}" for name in CASES}
    untested_ops = {op for op in OPERATORS if op.startswith("com.microsoft.")} - tested_ops
    # The suite contrib checks each operator that has a schema against onnxruntime, which has no
    # kernel for the remaining one.
    assert untested_ops - VENDOR_SCHEMAS.keys() == {"com.microsoft.QLinearReduceMean"}


def test_g_idx_selects_packed_zero_points():
    """onnxruntime 1.32 ignores packed zero points if there is a g_idx, so it gets floats."""
    zero = draw_levels(24, 4) % 16
    inputs = [draw_normal(2, 128), draw_levels(24, 4, 16), draw_scales(24, 4)]
    group_indices = np.int32(RANDOM.permutation(128) // 32)
    packed, unpacked = (
        make_model("MatMulNBits", [*inputs, item, group_indices], K=128, N=24, block_size=32)
        for item in (zero[:, ::2] | zero[:, 1::2] << 4, np.float32(zero))
    )
    (actual,) = get_backend("ort-cpu").run_model(*unpacked)
    assert_within_rounding(actual, *simulate_model(*packed)[0][0])


def test_omitted_zero_points_are_zero_of_the_input_type():
    scale = np.float32(0.5)
    inputs = [np.int8([-4, 6]), scale, None, np.int8([3]), scale, None, scale / 2]
    model, feeds = make_model("QLinearMul", inputs)
    (y,) = Interpreter(model).compute_outputs(feeds, Simulation())
    assert (y.dtype, y.tolist()) == (np.int8, [-12, 18])


def test_qlinear_reduce_mean_requantizes_the_mean():
    inputs = [np.uint8([[10, 20], [30, 50]]), np.float32(0.5), np.uint8(10), np.float32(0.25)]
    model, feeds = make_model("QLinearReduceMean", inputs, axes=[1], keepdims=0)
    assert Interpreter(model).compute_outputs(feeds, Simulation())[0].tolist() == [10, 60]


@pytest.mark.parametrize("is_query_packed", [False, True])
def test_packed_multi_head_attention_equals_the_separate_form(is_query_packed):
    qkv = draw_normal(2, 4, 2, 3, 8)
    separate = [qkv[:, :, :, index].reshape(2, 4, 16) for index in range(3)]
    packed = [qkv] if is_query_packed else [separate[0], qkv[:, :, :, 1:]]
    actual, expected = (
        simulate_model(*make_model("MultiHeadAttention", inputs, num_heads=2))[0][0][0].data
        for inputs in (packed, separate)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_only_unspecified_results_are_left_open():
    for name, (model, feeds) in CASES.items():
        simulation = Simulation()
        Interpreter(model).compute_outputs(feeds, simulation)
        is_open = any(
            x in name for x in ("padded_prompt", "ragged_step", "QueryAttention-scores", "cross")
        )
        assert bool(simulation.open_points) == is_open, name


@pytest.mark.parametrize(("num_heads", "is_open"), [(3, False), (2, True)])
def test_rotary_embedding_is_open_if_num_heads_contradicts_the_shape(num_heads, is_open):
    inputs = [draw_normal(1, 3, 2, 4), np.int64([[0, 1]]), draw_normal(2, 2), draw_normal(2, 2)]
    model, feeds = make_model(
        "RotaryEmbedding", inputs, num_heads=num_heads, rotary_embedding_dim=4
    )
    assert bool(simulate_model(model, feeds)[1]) == is_open


def test_group_query_attention_ignores_the_cache_beyond_seqlens_k():
    inputs = make_gqa_inputs(1, 10, [7, 3])
    for cache in inputs[3:5]:
        cache[0, :, 6:] = cache[1, :, 2:] = np.nan
    model, feeds = make_model(
        "GroupQueryAttention", inputs, ("y", "", ""), num_heads=4, kv_num_heads=2
    )
    (items,), open_points = simulate_model(model, feeds)
    assert all(np.isfinite(item.data).all() for item in items)
    assert set(open_points.values()) == {0}


@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [
        ("MatMulNBits-4_bits", "weight_prepacked", 1),
        ("MatMulNBits-4_bits", "unknown", 1),
        ("GroupQueryAttention-step", "sliding_window_cache", 1),
        ("GroupQueryAttention-step", "k_quant_type", "PER_TENSOR"),
        ("Attention-no_mask", "do_rotary", 1),
        ("QLinearSigmoid-uint8", "alpha", 1.0),
        ("FusedGemm-relu", "activation_alpha", 1.0),
        ("FusedConv-clip", "unknown", 1),
    ],
)
def test_unimplemented_attribute_raises_undefined_error(name, attribute, value):
    original, feeds = CASES[name]
    model = type(original).FromString(original.SerializeToString())
    model.graph.node[0].attribute.append(helper.make_attribute(attribute, value))
    with pytest.raises(UndefinedError):
        Interpreter(model).compute_outputs(feeds, Simulation())
