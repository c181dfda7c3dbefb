"""The error bounds of the operators outside the standard domain, and of those on strings."""

from random import Random

import numpy as np
import pytest

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.graphs import OPERATOR_NAMES, make_graph_case
from onnx_matrix.generation.registry import OPERATOR_GENERATORS
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.evaluation import evaluate_node
from onnx_matrix.reference.graph import Node
from onnx_matrix.reference.registry import VENDOR_SCHEMAS, get_schema
from onnx_matrix.reference.stepwise import compute_model_outputs
from onnx_matrix.reference.tensor import Tensor


def test_each_vendor_schema_has_a_generator():
    assert set(VENDOR_SCHEMAS) == {op for op in OPERATOR_NAMES if op.startswith("com.")}


def test_simulated_result_is_within_the_bound():
    for op in (op for op in OPERATOR_NAMES if "." in op or op.startswith(("String", "TfIdf"))):
        opset = next(opset for opset in (21, 23) if get_schema(op, opset))
        builders = (Builder(Random(seed), opset, ()) for seed in range(40))
        with np.errstate(all="ignore"):
            cases = (
                make_graph_case(x) for x in builders if x.try_step(OPERATOR_GENERATORS[op], op)
            )
            case = next(filter(None, cases))
        outputs = compute_model_outputs(case.model, dict(case.feeds[0]))
        for name, actual in zip(case.outputs, outputs, strict=True):
            expected = case.values[0][name]
            if expected.is_exact:
                np.testing.assert_array_equal(actual, expected.array, op)
            else:
                assert np.abs(actual.astype(float) - expected.data).max() <= expected.tolerance, op


def classify_row(x, coefficients):
    """Return the label that a LinearClassifier of two scores gives the one row `x`."""
    attributes = {"coefficients": coefficients, "classlabels_ints": [3, 7]}
    node = Node("LinearClassifier", ["x"], ["label", "scores"], attributes, "ai.onnx.ml")
    return evaluate_node(node, 17, {"x": x})[0].data.item()


def test_label_is_refused_at_a_tie_and_where_rounding_decides_it():
    exact = Tensor.from_array([[1]], np.float32)
    assert classify_row(exact, [1.0, 1.0009765625]) == 7
    with pytest.raises(UndefinedError):
        classify_row(exact, [1.0, 1.0])
    with pytest.raises(UndefinedError):
        classify_row(Tensor(exact.data, exact.dtype, 1e-3, False), [1.0, 1.0009765625])


@pytest.mark.parametrize(
    ("shape", "weight_shape", "weight_dtype"),
    [
        ((1, 1, 2, 4), (4,), "f4"),
        ((0, 2, 4), (4,), "f4"),
        ((2, 4), (1,), "f4"),
        ((2, 4), (4,), "f2"),
    ],
)
def test_vendor_node_that_its_runtime_rejects_is_refused(shape, weight_shape, weight_dtype):
    node = Node("SkipSimplifiedLayerNormalization", ["x", "x", "w"], ["y"], {}, "com.microsoft")

    def evaluate_ones(x_shape, w_shape, w_dtype):
        x, w = np.ones(x_shape, "f4"), np.ones(w_shape, w_dtype)
        return evaluate_node(node, 17, {"x": Tensor.from_array(x), "w": Tensor.from_array(w)})[0]

    assert evaluate_ones((2, 4), (4,), "f4").data == pytest.approx(1)
    with pytest.raises(UndefinedError):
        evaluate_ones(shape, weight_shape, weight_dtype)
