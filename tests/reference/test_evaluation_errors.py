"""Which errors of an operator mean that a node is undefined, and which are bugs that propagate."""

import numpy as np
import onnx
import pytest

from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.evaluation import evaluate_graph, evaluate_node
from onnx_matrix.reference.graph import (
    Graph,
    Node,
    TensorType,
    from_proto,
    node_from_proto,
    to_model,
)
from onnx_matrix.reference.registry import OPERATORS
from onnx_matrix.reference.sequences import SequenceValue
from onnx_matrix.reference.stepwise import compute_node_outputs
from onnx_matrix.reference.tensor import Tensor

MATRIX = Tensor.from_array([[1, 2], [3, 4]], np.float32)
VALUES = {
    "matrix": MATRIX,
    "vector": Tensor.from_array([1, 2], np.float32),
    "sequence": SequenceValue(MATRIX.dtype, (MATRIX,)),
    "index": Tensor.from_array(1, np.int64),
    "indices": Tensor.from_array([1, 1], np.int64),
}


@pytest.mark.parametrize("error_type", [TypeError, AttributeError])
def test_bug_in_operator_propagates(monkeypatch, error_type):
    def raise_error(x):
        raise error_type("bug in Neg")

    monkeypatch.setitem(OPERATORS, "Neg", raise_error)
    with pytest.raises(error_type, match="bug in Neg"):
        evaluate_node(Node("Neg", ["matrix"], ["y"], {}), 18, VALUES)


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes"),
    [
        pytest.param("Add", 6, ["matrix", "matrix"], {"broadcast": 1}, id="attribute"),
        pytest.param("Exp", 1, ["matrix"], {"consumed_inputs": [0]}, id="legacy attribute"),
        pytest.param("Exp", 18, ["matrix"], {"alpha": 1.0}, id="attribute outside the schema"),
        pytest.param("Concat", 18, ["matrix"], {}, id="missing attribute"),
        pytest.param("Tile", 1, ["matrix"] * 3, {}, id="input count"),
        pytest.param("Add", 18, ["matrix"], {}, id="missing input"),
        pytest.param("Add", 18, ["matrix", ""], {}, id="omitted input"),
        pytest.param("Max", 18, ["matrix", ""], {}, id="omitted variadic input"),
        pytest.param("Mean", 18, [], {}, id="no variadic input"),
        pytest.param("Neg", 18, ["sequence"], {}, id="sequence for a tensor"),
        pytest.param("SequenceLength", 18, ["matrix"], {}, id="tensor for a sequence"),
        pytest.param("ReduceSum", 18, ["matrix", "index"], {}, id="scalar for a list"),
        pytest.param(
            "ReverseSequence",
            18,
            ["vector", "indices"],
            {"batch_axis": 0, "time_axis": 1},
            id="rank",
        ),
        pytest.param("Resize", 18, ["matrix"], {}, id="neither scales nor sizes"),
        pytest.param("Optional", 18, [""], {}, id="empty optional"),
        pytest.param("Constant", 18, [], {"value_string": "12"}, id="string constant"),
    ],
)
def test_unsupported_form_is_undefined(op, opset, inputs, attributes):
    with pytest.raises(UndefinedError):
        evaluate_node(Node(op, inputs, ["y"], attributes), opset, VALUES)


def test_sequence_as_subgraph_input_is_undefined():
    matrix_type = TensorType(MATRIX.dtype, [2, 2])
    body = Graph([], {"a": matrix_type, "b": matrix_type}, {}, {"b": matrix_type})
    with pytest.raises(UndefinedError):
        evaluate_node(
            Node("SequenceMap", ["sequence", "sequence"], ["y"], {"body": body}), 18, VALUES
        )


def test_reduce_prod_accepts_computed_integer_scalar():
    nodes = [Node("Neg", ["index"], ["negated"], {}), Node("ReduceProd", ["negated"], ["y"], {})]
    assert evaluate_graph(Graph(nodes, {}, {}, {}), 18, VALUES)["y"].array.tolist() == -1


def test_node_of_another_domain_round_trips_and_is_undefined():
    node = Node("Neg", ["matrix"], ["y"], {}, "com.example")
    model = to_model(Graph([node], {}, {}, {}), 18)
    assert {item.domain: item.version for item in model.opset_import} == {"": 18, "com.example": 1}
    assert from_proto(model.graph).nodes == [node]
    with pytest.raises(UndefinedError):
        evaluate_node(node, 18, VALUES)


def test_default_domain_is_normalized_and_not_serialized():
    node = node_from_proto(onnx.helper.make_node("Neg", ["matrix"], ["y"], domain="ai.onnx"))
    assert node.domain == ""
    assert not to_model(Graph([node], {}, {}, {}), 18).graph.node[0].HasField("domain")


def test_node_of_another_domain_falls_back_to_onnx_reference():
    node = onnx.helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml", threshold=1.5)
    opsets = [onnx.helper.make_opsetid("ai.onnx.ml", 1)]
    assert compute_node_outputs(node, {"x": np.float32([1, 2])}, opsets)["y"].tolist() == [0, 1]


def test_loop_that_passes_its_condition_through_is_refused_after_one_iteration():
    types = {"i": TensorType(np.int64, ()), "c": TensorType(np.bool_, ())}
    nodes = [Node("Identity", ["c"], ["d"], {}), Node("Neg", ["index"], ["n"], {})]
    body = Graph(nodes, types, {}, {"d": types["c"], "n": types["i"]})
    values = {**VALUES, "true": Tensor.from_array(True), "three": Tensor.from_array(3, np.int64)}
    (result,) = evaluate_node(Node("Loop", ["three", "true"], ["y"], {"body": body}), 13, values)
    assert result.array.tolist() == [-1] * 3
    calls = []
    with pytest.raises(UndefinedError):
        evaluate_node(Node("Loop", ["", "true"], ["y"], {"body": body}), 13, values, calls)
    assert len(calls) == 1
