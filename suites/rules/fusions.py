"""The short sequences that optimisers rewrite, also in forms where the rewrite would be wrong.

The list follows the graph optimisations that ONNX Runtime and OpenVINO document: removing no-ops,
merging nodes, and folding steps into Conv, Gemm and the normalisations. A sequence is written
in ONNX's text syntax, with `x` as its input and the last value, or `y` and `z`, as its outputs.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from kit import Case, evaluate, get_element_type, make_model, make_rng, type_of
from onnx import helper, numpy_helper

OPSET = 17
_IMAGE_SHAPE, _SQUARE_SHAPE = (2, 3, 5, 6), (4, 4)
_CONV = "c = Conv<kernel_shape = [3, 3]>(x, w_3x3x3x3, b_3)"
_ACTIVATIONS = {
    "relu": "Relu({})",
    "sigmoid": "Sigmoid({})",
    "tanh": "Tanh({})",
    "leaky": "LeakyRelu<alpha = 0.3>({})",
    "hard": "HardSigmoid<alpha = 0.3, beta = 0.4>({})",
    "clip": "Clip({}, m1, p2)",
    "clip_above_zero": "Clip({}, p1, p2)",
    "clip_below_zero": "Clip({}, m2, m1)",
}
_NORM = "BatchNormalization({}, s_3, t_3, u_3, v_3)"
Pattern = tuple[str, tuple[int, ...], str]  # A name, the shape of x, and the nodes.


def cases() -> Iterator[Case]:
    for family in (
        _generate_no_op_patterns,
        _generate_transpose_patterns,
        _generate_pad_patterns,
        _generate_conv_patterns,
        _generate_matmul_patterns,
        _generate_normalization_patterns,
    ):
        for name, shape, text in family():
            yield _make_case(name, shape, text)
    for dtype, (first, second) in itertools.product(
        ("float32", "float64", "float16"), itertools.product(_ACTIVATIONS, repeat=2)
    ):
        if "clip" in first + second and all(
            re.match("relu|clip", name) for name in (first, second)
        ):
            text = f"a = {_ACTIVATIONS[first].format('x')} y = {_ACTIVATIONS[second].format('a')}"
            yield _make_case(f"{first}_then_{second}_{dtype}", (3, 7), text, dtype)
    for path in itertools.product(("float16", "float64", "int32", "int8", "bool"), repeat=2):
        steps = "a = Cast<to = {}>(x) b = Cast<to = {}>(a)".format(*map(get_element_type, path))
        yield _make_case(
            f"casts_{'_'.join(path)}", (3, 7), f"{steps} y = Cast<to = 1>(b)", is_exact=True
        )


def _make_case(
    name: str, shape: tuple[int, ...], text: str, dtype: str = "float32", is_exact: bool = False
) -> Case:
    """Return a case for the nodes in `text`, with a random `x` of `shape` and `dtype`."""
    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node)
    defined_names = {"x", "", *(output for node in nodes for output in node.output)}
    constant_names = sorted({value for node in nodes for value in node.input} - defined_names)
    outputs = [value for value in ("y", "z") if value in defined_names]
    x = (3 * make_rng(name).standard_normal(shape)).astype(dtype)
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_value_info("x", type_of(x))],
        [helper.make_empty_tensor_value_info(value) for value in outputs],
        [numpy_helper.from_array(_make_constant(value, dtype), value) for value in constant_names],
    )
    model = make_model(graph, OPSET)
    expected = evaluate(model, [x])
    for declared, value in zip(model.graph.output, expected, strict=True):
        declared.type.CopyFrom(type_of(value))
    # Merged arithmetic rounds differently; a skipped rounding to float16 must still be detected.
    return Case(name, model, [([x], expected)], {"rtol": 1e-6} if is_exact else {"atol": 1e-4})


def _make_constant(name: str, dtype: str) -> Any:
    """Return the constant that `name` encodes.

    `p2` and `m1` are 2 and -1; `i_0_m1` is the integers 0 and -1; `w_3x4` is random, 3 by 4.
    """
    kind, _, suffix = name.partition("_")
    if match := re.fullmatch(r"([pm])(\d+)(?:d(\d+))?", kind):
        value = float(f"{'-' * (match[1] == 'm')}{match[2]}.{match[3] or 0}")
        return np.full([int(size) for size in suffix.split("x") if size], value, dtype)
    if kind == "i":
        return np.array([int(item.replace("m", "-")) for item in suffix.split("_")])
    if kind in ("int8", "uint8"):
        return np.array(int(suffix), kind)
    values = make_rng(name).standard_normal([int(size) for size in suffix.split("x")])
    return (np.abs(values) + 0.5 if kind == "v" else values).astype(dtype)


def _generate_no_op_patterns() -> Iterator[Pattern]:
    steps = {
        "identity": "Identity(x)",
        "dropout": "Dropout(x)",
        "cast": "Cast<to = 1>(x)",
        "add_zero": "Add(x, p0)",
        "add_wider_zero": "Add(x, p0_2x1x1)",
        "zero_minus": "Sub(p0, x)",
        "times_one": "Mul(x, p1)",
        "times_deeper_one": "Mul(x, p1_1x1x1)",
        "one_over": "Div(p1, x)",
        "expand": "Expand(x, i_4_4)",
        "expand_rank": "Expand(x, i_1_4_4)",
        "reshape": "Reshape(x, i_0_m1)",
        "slice_all": "Slice(x, i_0, i_99)",
        "slice_step": "Slice(x, i_0, i_99, i_0, i_2)",
        "slice_back": "Slice(x, i_m1, i_m99, i_0, i_m1)",
        "power_one": "Pow(x, p1)",
    }
    for name, step in steps.items():
        yield f"noop_{name}", _SQUARE_SHAPE, f"a = {step} y = Tanh(a)"
        yield f"noop_{name}_shared", _SQUARE_SHAPE, f"y = {step} z = Tanh(y)"
    yield "reshapes", _SQUARE_SHAPE, "a = Reshape(x, i_2_8) y = Reshape(a, i_0_2_m1)"
    yield "squeeze_unsqueeze", (1, 4, 1), "a = Squeeze(x, i_0) y = Unsqueeze(a, i_2)"
    yield "reciprocal_times", _SQUARE_SHAPE, "a = Div(p1, x) y = Mul(a, w_4x4)"
    yield "two_over_times", _SQUARE_SHAPE, "a = Div(p2, x) y = Mul(a, w_4x4)"
    yield (
        "not_where",
        _SQUARE_SHAPE,
        "a = Less(x, p0) n = Not(a) y = Where(n, x, w_4x4) z = Cast<to = 1>(n)",
    )
    yield (
        "near_twins",
        _SQUARE_SHAPE,
        "a = Elu<alpha = 1.0>(x) b = Elu<alpha = 2.0>(x) y = Sub(a, b)",
    )
    for kind, zero in (("uint8", 128), ("int8", 0), ("uint8", 0)):
        zero_point = f"{kind}_{zero}"
        pair = f"q = QuantizeLinear({{0}}, {{1}}, {zero_point}) "
        pair += f"{{2}} = DequantizeLinear(q, {{1}}, {zero_point})"
        yield f"lossy_{kind}_{zero}", _SQUARE_SHAPE, pair.format("x", "p0d25", "y")
        yield (
            f"relu_lossy_{kind}_{zero}",
            _SQUARE_SHAPE,
            "a = Relu(x) " + pair.format("a", "p0d25", "y"),
        )
        yield (
            f"clip_lossy_{kind}_{zero}",
            _SQUARE_SHAPE,
            "a = Clip(x, m1, p2) " + pair.format("a", "p0d25", "y"),
        )
        second_pair = pair.replace("q =", "r =").replace("(q,", "(r,").format("a", "p0d25", "y")
        yield (
            f"lossy_twice_{kind}_{zero}",
            _SQUARE_SHAPE,
            f"{pair.format('x', 'p2', 'a')} {second_pair}",
        )


def _generate_transpose_patterns() -> Iterator[Pattern]:
    orders = [list(order) for order in itertools.permutations(range(3))]
    for order in orders:
        first, name = f"t = Transpose<perm = {order}>(x)", "".join(map(str, order))
        for second in orders[::2]:
            text = f"{first} r = Relu(t) y = Transpose<perm = {second}>(r)"
            yield f"transposes_{name}_{''.join(map(str, second))}", (3, 3, 3), text
        for label, step in {
            "matmul": "MatMul(t, w_3x3)",
            "softmax": "Softmax<axis = 1>(t)",
            "reduce": "ReduceSum<keepdims = 0>(t, i_1)",
            "add": "Add(t, w_3x1)",
            "reshape": "Reshape(t, i_9_3)",
        }.items():
            yield f"transpose_{name}_{label}", (3, 3, 3), f"{first} y = {step}"
    for order, (label, step) in itertools.product(
        ([0, 1], [1, 0]),
        {
            "gemm": "y = Gemm(t, w_4x4, b_4)",
            "gemm_flipped": "y = Gemm<transA = 1>(t, w_4x4, b_4)",
            "gemm_right": "y = Gemm(w_4x4, t, b_4)",
            "gemm_shared": "y = Gemm(t, w_4x4, b_4) z = Neg(t)",
            "matmul_vector": "y = MatMul(t, w_4)",
        }.items(),
    ):
        name, transpose = "".join(map(str, order)), f"Transpose<perm = {order}>"
        yield f"transpose_{name}_{label}", _SQUARE_SHAPE, f"t = {transpose}(x) {step}"
        if label == "gemm":
            yield f"gemm_transpose_{name}", _SQUARE_SHAPE, f"g = Gemm(x, w_4x4) y = {transpose}(g)"


def _generate_pad_patterns() -> Iterator[Pattern]:
    pads = {
        "zeros": "Pad(x, i_0_0_1_2_0_0_2_1)",
        "value": "Pad(x, i_0_0_1_2_0_0_2_1, p2)",
        "reflect": 'Pad<mode = "reflect">(x, i_0_0_1_2_0_0_2_1)',
        "crop": "Pad(x, i_0_0_m1_1_0_0_1_m1)",
        "batch": "Pad(x, i_1_0_1_1_0_0_1_1)",
    }
    windows = {
        "conv": "Conv<kernel_shape = [3, 3]>(p, w_2x3x3x3)",
        "conv_padded": "Conv<kernel_shape = [3, 3], pads = [1, 0, 0, 1]>(p, w_2x3x3x3)",
        "conv_same": 'Conv<kernel_shape = [3, 3], auto_pad = "SAME_UPPER">(p, w_2x3x3x3)',
        "maxpool": "MaxPool<kernel_shape = [3, 3]>(p)",
        "average": "AveragePool<kernel_shape = [3, 3]>(p)",
        "average_padded": "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(p)",
        "average_counted": "AveragePool<kernel_shape = [3, 3], count_include_pad = 1>(p)",
    }
    for (pad, first), (window, second) in itertools.product(pads.items(), windows.items()):
        yield f"pad_{pad}_{window}", _IMAGE_SHAPE, f"p = {first} y = {second}"


def _generate_conv_patterns() -> Iterator[Pattern]:
    tails = {
        **{name: step.format("c") for name, step in _ACTIVATIONS.items()},
        "norm": _NORM.format("c"),
        **{
            f"{op.lower()}_{shape}": f"{op}(c, k_{shape})"
            for op in ("Add", "Mul")
            for shape in ("3x1x1", "1x3x1x1", "3x1", "4", "2x3x3x4", "2x1x1x1", "1x1x1x1x1")
        },
    }
    for name, tail in tails.items():
        yield f"conv_{name}", _IMAGE_SHAPE, f"{_CONV} y = {tail}"
        yield f"conv_{name}_shared", _IMAGE_SHAPE, f"{_CONV} y = {tail} z = Neg(c)"
    yield (
        "conv_residual_relu",
        _IMAGE_SHAPE,
        f"{_CONV} d = Conv<kernel_shape = [3, 3]>(x, k_3x3x3x3) a = Add(c, d) y = Relu(a)",
    )
    yield (
        "norm_conv_padded",
        _IMAGE_SHAPE,
        f"n = {_NORM.format('x')} "
        "y = Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(n, w_2x3x3x3)",
    )
    yield (
        "convs_one_weight",
        _IMAGE_SHAPE,
        f"{_CONV} y = Mul(c, k_3x1x1) z = Conv<kernel_shape = [3, 3]>(x, w_3x3x3x3)",
    )


def _generate_matmul_patterns() -> Iterator[Pattern]:
    for shape, bias in itertools.product(
        [(4,), _SQUARE_SHAPE, (2, 4, 4)], ("1", "4", "4x1", "4x4", "2x1x1")
    ):
        yield (
            f"matmul_{len(shape)}d_add_{bias}",
            shape,
            f"m = MatMul(x, w_4x4) y = Add(m, b_{bias})",
        )
    for name, step in _ACTIVATIONS.items():
        yield f"gemm_{name}", _SQUARE_SHAPE, f"g = Gemm(x, w_4x4, b_4) y = {step.format('g')}"
    for name, step in {
        "times": "Mul(m, p2)",
        "over": "Div(m, p2)",
        "under": "Div(p2, m)",
        "times_row": "Mul(m, k_4)",
        "times_deeper": "Mul(m, p2_1x1x1)",
    }.items():
        yield f"matmul_{name}", _SQUARE_SHAPE, f"m = MatMul(x, w_4x4) y = {step}"
    yield "gemm_sum_beta", _SQUARE_SHAPE, "g = Gemm<beta = 0.5>(x, w_4x4) y = Sum(g, k_4x4)"
    yield "matmul_norm", (4, 4), f"m = MatMul(x, w_4x3) y = {_NORM.format('m')}"


def _generate_normalization_patterns() -> Iterator[Pattern]:
    for axes, power, scale in itertools.product(
        ("[-1]", "[1]", "[0]", "[1, 2]"), ("p2", "p4"), ("4", "4x1")
    ):
        mean, name = (
            f"ReduceMean<axes = {axes}>",
            f"{re.sub(r'[^0-9-]', '', axes).replace('-', 'm')}_{power}_{scale}",
        )
        tail = f"s = Pow(d, {power}) v = {mean}(s) e = Add(v, p0d01) r = Sqrt(e) "
        tail += f"n = Div(d, r) k = Mul(n, g_{scale})"
        yield (
            f"layernorm_{name}",
            (4, 4, 4),
            f"m = {mean}(x) d = Sub(x, m) {tail} y = Add(k, b_{scale})",
        )
        yield f"rmsnorm_{name}", (4, 4, 4), f"d = Neg(x) {tail} y = Neg(k)"
    for name, (root, half) in {
        "": ("p1d4142135", "p0d5"),
        "_other_root": ("p2", "p0d5"),
        "_other_half": ("p1d4142135", "p0d6"),
    }.items():
        gelu = f"d = Div(a, {root}) e = Erf(d) s = Add(e, p1) m = Mul(a, s) y = Mul(m, {half})"
        yield f"gelu{name}", _SQUARE_SHAPE, f"a = Neg(x) {gelu}"
        yield f"bias_gelu{name}", _SQUARE_SHAPE, f"a = Add(x, b_4) {gelu}"
    yield "swish", _SQUARE_SHAPE, "a = Mul(x, p1d702) s = Sigmoid(a) y = Mul(x, s)"
    yield (
        "swish_of_another",
        _SQUARE_SHAPE,
        "a = Mul(x, p2) s = Sigmoid(a) n = Neg(x) y = Mul(n, s)",
    )
    for axis in (0, 1):
        yield (
            f"bias_softmax_{axis}",
            _SQUARE_SHAPE,
            f"a = Add(x, b_4) y = Softmax<axis = {axis}>(a)",
        )
        yield (
            f"spelt_softmax_{axis}",
            _SQUARE_SHAPE,
            f"e = Exp(x) s = ReduceSum(e, i_{axis}) y = Div(e, s)",
        )
