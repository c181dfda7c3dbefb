"""Tests of single nodes in a simulation, in forms that no runtime is a reliable reference for."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from onnx_matrix.reference.boundary import export_value, import_value
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.evaluation import call_operator, find_operator
from onnx_matrix.reference.graph import Node
from onnx_matrix.reference.simulation import Simulation

INF, NAN = math.inf, math.nan
ONES = np.ones((2, 3, 2), np.float32)
E8M0 = {"to": TensorProto.FLOAT8E8M0}


def compute_output(op, opset, inputs, attributes, simulation):
    """Return the first output of a node in `simulation`."""
    node = Node(op, [f"x{index}" for index in range(len(inputs))], ["y"], attributes)
    with simulation.activate():
        outputs = call_operator(node, find_operator(node, opset), list(map(import_value, inputs)))
    return export_value(outputs[0])


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes", "expected"),
    [
        ("Cast", 24, [np.float32([1.1, 0.3, 0, INF])], E8M0, [2, 0.5, 2**-127, 2.0**127]),
        ("Cast", 24, [np.float32([0, INF, 4])], {**E8M0, "saturate": 0}, [NAN, NAN, 4]),
        ("Cast", 24, [np.float64([1 + 2**-8 + 1e-12])], {"to": 16}, [1 + 2**-7]),
        ("Cast", 24, [np.float32([2.5, -9])], {"to": TensorProto.FLOAT4E2M1}, [2, -6]),
        ("Cast", 25, [np.int32([2, 7, -3])], {"to": TensorProto.INT2}, [-2, -1, 1]),
        ("Cast", 1, [np.float32([3])], {"to": "INT32"}, [3]),
        ("BitCast", 26, [np.array([-1, 2], ml_dtypes.int4)], {"to": TensorProto.UINT4}, [15, 2]),
        (
            "Add",
            6,
            [ONES, np.float32([1, 2, 3])],
            {"broadcast": 1, "axis": 1},
            [[[2] * 2, [3] * 2, [4] * 2]] * 2,
        ),
        ("PRelu", 6, [-ONES, np.float32([1, 2, 3])], {}, [[[-1] * 2, [-2] * 2, [-3] * 2]] * 2),
        ("Relu", 1, [np.float32([-1, 2])], {"consumed_inputs": [0]}, [0, 2]),
        ("Tile", 1, [np.float32([[1, 2]]), np.float32(2), np.float32(1)], {}, [[1, 2, 1, 2]]),
        ("Pad", 1, [np.float32([1])], {"paddings": [1, 0], "value": 5.0}, [5, 1]),
        (
            "Pad",
            21,
            [np.int32([1, 2, 3]), np.int64([5, 0])],
            {"mode": "reflect"},
            [2, 1, 2, 3, 2, 1, 2, 3],
        ),
        ("Softplus", 22, [np.float64([-700, 700])], {}, [math.exp(-700), 700]),
        ("LogSoftmax", 13, [np.float64([0, -50, -INF])], {}, [-math.exp(-50), -50, -INF]),
        ("Gelu", 20, [np.float64([-8])], {}, [-4 * math.erfc(8 / math.sqrt(2))]),
        ("ReduceLogSumExp", 18, [np.float64([INF, 1])], {}, [INF]),
        ("LogCumSumExp", 29, [np.float64([-INF, 900, 900])], {}, [-INF, 900, 900 + math.log(2)]),
        ("Mod", 28, [np.float32([-1, 5, -1]), np.float32([3, -3, INF])], {}, [2, -1, INF]),
        (
            "BitShift",
            28,
            [np.int8([-8, -8, 8]), np.int8([1, 9, -1])],
            {"direction": "RIGHT"},
            [-4, -1, 0],
        ),
        ("Pow", 15, [np.int64([-1, 2]), np.int64([1001, 20])], {}, [-1, 2**20]),
        ("Gemm", 29, [np.int32([1, 2]), np.int32([[3], [4]]), np.int32([1])], {"beta": -2.0}, [9]),
        ("ReduceMean", 18, [np.int64([-4, -8])], {}, [-6]),
        ("CumProd", 26, [np.int32([2, 3, 2**30]), np.int64(0)], {"exclusive": 1}, [1, 2, 6]),
        (
            "ScatterND",
            29,
            [np.int32([0, 5]), np.int64([[0]]), np.int32([-3])],
            {"reduction": "mean"},
            [-2, 5],
        ),
        ("ScatterND", 18, [np.int32([0, 5]), np.int64([[0], [0]]), np.int32([7, 7])], {}, [7, 5]),
        ("Pack", 29, [np.arange(8, dtype=np.uint8)], {"bits": 3}, [136, 198, 250]),
        ("Unpack", 29, [np.uint8([102]), np.int64(4)], {"radix": 3, "group_size": 5}, [0, 1, 2, 0]),
    ],
)
def test_specified_result(op, opset, inputs, attributes, expected):
    y = compute_output(op, opset, inputs, attributes, simulation := Simulation())
    np.testing.assert_allclose(y.astype(float), np.array(expected, float), 1e-13, strict=True)
    assert not simulation.open_points


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes", "readings"),
    [
        ("Cast", 21, [np.float32([2.75, -0.25])], {"to": 6}, [[2, 0], [3, 0], [2, -1], [3, -1]]),
        ("ReduceMean", 18, [np.int32([-3, -4])], {}, [[-3], [-4], [-4], [-4]]),
        ("Softplus", 22, [np.float32([100])], {}, [[100], [INF]]),
        ("Clip", 13, [np.float16([INF])], {}, [[65504], [INF]]),
        (
            "Pad",
            21,
            [np.int32([1, 2, 3]), np.int64([-1, 1])],
            {"mode": "wrap"},
            [[2, 3, 2], [2, 3, 1]],
        ),
        ("Div", 14, [np.int32([1]), np.int32([0])], {}, [[1]]),
        ("ScatterND", 18, [np.int32([0]), np.int64([[0], [0]]), np.int32([7, 8])], {}, [[8]]),
    ],
)
def test_open_result_has_each_reading(op, opset, inputs, attributes, readings):
    for reading, expected in enumerate(readings):
        simulation = Simulation(reading=reading)
        assert compute_output(op, opset, inputs, attributes, simulation).tolist() == expected
        assert list(simulation.open_points.values()) == [len(readings)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Gather", [np.float32([1]), np.int64(1)], {}),
        ("Cast", [np.array(["one"], object)], {"to": 1}),
        ("Gelu", [ONES], {"approximate": "sigmoid"}),
        ("Pad", [np.float32([1]), np.int64([1, 1])], {"mode": "symmetric"}),
        ("OptionalGetElement", [None], {}),
        ("RegexFullMatch", [np.array(["a"], object)], {"pattern": r"\p{Greek}"}),
    ],
)
def test_invalid_or_unsupported_node_is_rejected(op, inputs, attributes):
    with pytest.raises(UndefinedError):
        compute_output(op, 21, inputs, attributes, Simulation())


def test_string_normalizer_removes_stopwords_in_any_case():
    attributes = {"stopwords": ["the"], "case_change_action": "UPPER"}
    y = compute_output("StringNormalizer", 10, [np.array([["The", "é"]])], attributes, Simulation())
    assert y.tolist() == [["É"]]


DRAW_COUNT = 40_000


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "mean", "variance"),
    [
        ("RandomUniform", [], {"shape": [DRAW_COUNT], "low": 1.0, "high": 4.0}, 2.5, 0.75),
        ("RandomNormalLike", [np.zeros(DRAW_COUNT)], {"mean": 3.0, "scale": 2.0}, 3, 4),
        ("Bernoulli", [np.full(DRAW_COUNT, 0.25)], {}, 0.25, 0.1875),
        ("Multinomial", [np.log([[2.0, 1, 1]])], {"sample_size": DRAW_COUNT}, 0.75, 0.6875),
        ("Dropout", [np.ones(DRAW_COUNT), np.float32(0.25), np.True_], {}, 1, 1 / 3),
    ],
)
def test_draws_have_their_distribution_and_differ_by_run(op, inputs, attributes, mean, variance):
    first, second = (compute_output(op, 22, inputs, attributes, Simulation(i)) for i in (None, 0))
    assert (first.mean(), first.var()) == pytest.approx((mean, variance), 0.03)
    assert not np.allclose(first, second)
