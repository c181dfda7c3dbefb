"""Compares the basic operators with ONNX Runtime: their values, and the size of their errors."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_matrix
from onnx_matrix.reference.boundary import export_value
from onnx_matrix.reference.interpreter import Interpreter, Run
from onnx_matrix.reference.simulation import SAMPLE_COUNT, Simulation

RNG = np.random.default_rng(0)


def draw_floats(*shape, scale=1, dtype=np.float32):
    return (scale * RNG.standard_normal(shape)).astype(dtype)


def draw_integers(*shape, low=-50, high=50, dtype=np.int32):
    return RNG.integers(low, high, shape).astype(dtype)


def make_strings(*texts):
    return np.array(texts, object)


X, WIDE, CUBE = draw_floats(40, 50, scale=3), draw_floats(64, 1000), draw_floats(3, 4, 5)
SPECIAL = np.float32([0, -0.0, 0.3, -1.0625, 464, 465, 1e6, -1e6, 1e-9, np.inf, -np.inf, np.nan])
INTEGERS, DIVISORS = (
    draw_integers(6, 7),
    draw_integers(7, low=1, high=9) * np.int32([1, -1] * 4)[:7],
)
ROWS = draw_integers(400, 1, low=0, high=40, dtype=np.int64)
TOKENS = draw_integers(3, 40, low=0, high=4)
GRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
    "ngram_counts": [0, 2, 6],
    "pool_int64s": [0, 1, 1, 2, 3, 3, 0, 1, 2],
    "ngram_indexes": [4, 0, 1, 3, 2],
    "weights": [0.1, 0.2, 0.3, 0.4, 0.5],
}
# The operator, the opset, the inputs and the attributes.
CASES = [
    *((op, 22, [X], {}) for op in "Erf Sigmoid Tanh Softplus Mish Gelu Selu Elu Exp".split()),
    *((op, 22, [X], {}) for op in "Softsign HardSigmoid HardSwish LeakyRelu Sinh Atan".split()),
    *((op, 22, [X * 1e4], {}) for op in ("Sin", "Cos", "Softsign")),
    *((op, opset, [CUBE], {}) for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (11, 13)),
    *((op, 18, [WIDE], {}) for op in ("Softmax", "LogSoftmax")),
    *(
        (f"Reduce{name}", 18, [WIDE, np.int64([1])], {})
        for name in "Sum Mean L1 L2 SumSquare LogSumExp Max".split()
    ),
    *((f"Reduce{name}", 18, [INTEGERS, np.int64([1])], {}) for name in ("Mean", "L1", "L2")),
    ("ReduceProd", 18, [1 + WIDE / 50, np.int64([1])], {}),
    ("ReduceLogSumExp", 18, [np.float32([[-np.inf, -np.inf], [-np.inf, 1]]), np.int64([1])], {}),
    ("Softmax", 13, [np.float32([[-np.inf, 0, 1], [-3e38, 2, 1]])], {}),
    ("Gelu", 20, [X], {"approximate": "tanh"}),
    ("Gelu", 20, [X.astype(float)], {"approximate": "tanh"}),
    ("Selu", 6, [X], {}),
    ("CumSum", 14, [np.abs(WIDE), np.int64(1)], {"exclusive": 1, "reverse": 1}),
    ("CumSum", 14, [WIDE, np.int64(1)], {}),
    ("Pow", 15, [np.abs(X), X], {}),
    ("Pow", 15, [INTEGERS, np.int32([0, 1, 2, 3, 4, 2, 1])], {}),
    ("Pow", 15, [np.int64([1, -1, 2, 10]), np.float32([-3, -3, -1, 0.5])], {}),
    ("Div", 14, [INTEGERS, DIVISORS], {}),
    *(("Mod", 13, [INTEGERS, DIVISORS], {"fmod": fmod}) for fmod in (0, 1)),
    ("Mod", 13, [X * 100, X[0]], {"fmod": 1}),
    ("BitShift", 11, [np.uint8([255, 3]), np.uint8([7, 1])], {"direction": "LEFT"}),
    ("Shrink", 9, [X], {"bias": 0.3, "lambd": 1.5}),
    ("Shrink", 9, [INTEGERS], {"bias": 2.0, "lambd": 10.5}),
    ("Clip", 13, [SPECIAL[:-1], np.float32(0)], {}),
    ("Clip", 6, [X], {"max": 0.1}),
    ("PRelu", 16, [CUBE, draw_floats(4, 1)], {}),
    *(
        ("Cast", opset, [SPECIAL], {"to": to, "saturate": saturate})
        for opset in (19, 24)
        for to in range(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ + 1)
        for saturate in (0, 1)
    ),
    *(("Cast", 21, [SPECIAL], {"to": to}) for to in (8, 9, 10, 11, 16)),
    *(("Cast", 21, [X], {"to": to}) for to in (3, 7, 10, 16)),
    *(("Cast", 21, [INTEGERS * 1_000_001], {"to": to}) for to in (1, 2, 8, 21, 22)),
    *(
        ("Cast", 24, [np.abs(X)], {"to": TensorProto.FLOAT8E8M0, "round_mode": mode})
        for mode in ("up", "down", "nearest")
    ),
    ("Cast", 21, [make_strings("1e-5", "-INF", "nan", "3.14")], {"to": 1}),
    ("Cast", 21, [make_strings("-7", "9007199254740993")], {"to": 7}),
    ("Cast", 21, [X.astype(ml_dtypes.bfloat16)], {"to": 10}),
    ("Gemm", 13, [WIDE, WIDE[:40], X[:, 0].copy()], {"transB": 1, "alpha": 0.3, "beta": 2.0}),
    ("Einsum", 12, [draw_floats(4, 30, 64), draw_floats(4, 64, 20)], {"equation": "bij,bjk"}),
    ("Einsum", 12, [X, X, X], {"equation": "ij,kj,kl->il"}),
    ("Einsum", 12, [CUBE, CUBE[:1]], {"equation": "b...j, b...j -> ..."}),
    ("Einsum", 12, [INTEGERS, INTEGERS], {"equation": "ij,kj->ik"}),
    ("Det", 11, [draw_floats(200, 6, 6)], {}),
    ("TopK", 11, [INTEGERS // 20, np.int64([4])], {"largest": 0}),
    ("ArgMax", 13, [INTEGERS // 20], {"axis": -1, "select_last_index": 1}),
    ("Unique", 11, [np.int64(TOKENS[:2] // 2)], {"axis": 1, "sorted": 0}),
    ("Unique", 11, [make_strings("b", "a", "b", "")], {}),
    *(
        ("Pad", 19, [CUBE, np.int64([0, 2, -1, 1, 1, 2])], {"mode": mode})
        for mode in ("constant", "reflect", "edge", "wrap")
    ),
    ("Pad", 10, [CUBE], {"pads": [0, 0, 1, 0, 2, 0], "value": 1.5}),
    ("Slice", 13, [CUBE, *np.int64([[-99], [-99], [2], [-1]])], {}),
    ("Squeeze", 13, [CUBE[:1], np.int64([])], {}),
    ("Split", 13, [draw_floats(2304), np.int64([768] * 3)], {}),
    ("Range", 11, [*np.float32([0.5, 300, 0.1])], {}),
    ("Range", 11, [*np.float32([0, 0.3, 0.1])], {}),
    ("Range", 11, [*np.int64([10, -300_000, -3])], {}),
    ("OneHot", 11, [np.int64([-1, 5, 2000]), np.int64(1500), np.float32([2, 3])], {}),
    ("OneHot", 9, [np.int64([-1, 1]), np.int64(3), np.float32([2, 3])], {}),
    ("NonZero", 13, [np.float32(2)], {}),
    ("Gather", 13, [make_strings("a", "b"), np.int64(-1)], {}),
    ("Scatter", 9, [CUBE, np.int64([[[1, 0]]]), np.float32([[[7, 8]]])], {"axis": 1}),
    *(
        ("ScatterND", 18, [X, ROWS, 1 + draw_floats(400, 50) / 4], {"reduction": reduction})
        for reduction in ("add", "mul", "max")
    ),
    ("Dropout", 10, [CUBE], {}),
    ("StringConcat", 20, [make_strings("a", "é"), np.array("z", object)], {}),
    ("StringSplit", 20, [make_strings("a,b,,c", "", ",")], {"delimiter": ",", "maxsplit": 2}),
    ("StringSplit", 20, [make_strings("  a  b c", "", "d ")], {"maxsplit": 1}),
    *(
        (
            "RegexFullMatch",
            20,
            [make_strings("ab1", "é٣", "a.b", "", "[&", "A\v")],
            {"pattern": text},
        )
        for text in (
            r"\w+",
            r"\pL+\p{Nd}",
            r"[[:alpha:]]+[^\D]",
            r"\Qa.\E\x{62}",
            r"[[&]*",
            r"(?i)a\S",
        )
    ),
    *(("TfIdfVectorizer", 9, [TOKENS], {**GRAMS, "mode": mode}) for mode in ("TF", "IDF", "TFIDF")),
]
OUTPUT_COUNTS = {"TopK": 2, "Unique": 4, "Split": 3, "StringSplit": 2, "Dropout": 2}


def make_model(op, opset, inputs, attributes):
    """Return a model of one node with its outputs declared, and its inputs by name."""
    feeds = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs)}
    names = [f"y{index}" for index in range(OUTPUT_COUNTS.get(op, 1))]
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = map(helper.make_empty_tensor_value_info, names)
    graph = helper.make_graph(
        [helper.make_node(op, feeds, names, **attributes)], "g", infos, outputs
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    return onnx.shape_inference.infer_shapes(model), feeds


def measure_error(items, actual):
    """Return the root mean square of the error of `actual`, in deviations of the samples.

    `items` has the exact run and its samples. Where they all agree, `actual` must too.
    """
    expected, actual = export_value(items[0]), np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not items[0].format.is_float:
        np.testing.assert_array_equal(actual, expected)
        return 0
    exact, *samples = (np.asarray(item.data) for item in items)
    with np.errstate(all="ignore"):
        deviations = np.sqrt(np.mean(np.square(samples - exact), 0))
    is_noisy = deviations > 0
    np.testing.assert_array_equal(actual.astype(float)[~is_noisy], exact[~is_noisy])
    errors = (actual.astype(float)[is_noisy] - exact[is_noisy]) / deviations[is_noisy]
    return np.sqrt(np.square(errors).sum() / max(1, errors.size))


@pytest.fixture(scope="module")
def backend():
    return onnx_matrix.backend("ort-cpu")


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_runtime_is_within_the_simulated_error(backend, case):
    model, feeds = make_model(*case)
    runs = [Run(Simulation(index)) for index in (None, *range(SAMPLE_COUNT))]
    values = Interpreter(model).evaluate_runs([feeds], runs)
    for value, actual in zip(values.values(), backend.run_model(model, feeds), strict=True):
        assert measure_error(value.items, actual) < 2
