"""Tests of the reference operators and their tolerances, against ONNX's expected outputs."""

import numpy as np
import onnx
import pytest

from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.evaluation import evaluate_graph, evaluate_node
from onnx_matrix.reference.graph import Node, from_proto
from onnx_matrix.reference.tensor import Tensor

# This case's stored output counts the overhang of a window, which the specification does not.
WINDOW_OVERHANG_CASE = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


def test_each_official_output_is_within_the_reference_tolerance():
    compared_count = 0
    for case in select_cases(
        Selection(suites=("node",), exclude=(WINDOW_OVERHANG_CASE, "_expanded"))
    ).cases:
        with open_case(case) as (_, content), np.errstate(all="ignore"):
            data = content.data_sets[0]
            try:
                graph = from_proto(onnx.load_model_from_string(content.model).graph)
                inputs = dict(zip(graph.inputs, map(Tensor.from_array, data.inputs), strict=True))
                values = evaluate_graph(graph, case.metadata.opset, inputs)
            except UndefinedError:
                continue
            compared_count += 1
            for name, expected in zip(graph.outputs, data.outputs, strict=True):
                actual = values[name]
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.id
                if expected.dtype == object:
                    assert actual.array.tolist() == expected.tolist(), case.id
                    continue
                np.testing.assert_allclose(
                    actual.array.astype(float),
                    expected.astype(float),
                    0,
                    actual.tolerance,
                    err_msg=case.id,
                )
    assert compared_count > 1100


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Add", [np.int8([127]), np.int8([1])], {}),
        ("Div", [np.int32([1]), np.int32([0])], {}),
        ("Max", [np.float32([np.nan]), np.float32([1])], {}),
        ("Cast", [np.float32([300])], {"to": onnx.TensorProto.UINT8}),
        ("ScatterND", [np.float32([1, 2]), np.int64([[0], [0]]), np.float32([3, 4])], {}),
        ("Mul", [np.float16([300]), np.float16([300])], {}),
    ],
)
def test_unspecified_behaviour_raises_undefined_error(op, inputs, attributes):
    values = {str(index): Tensor.from_array(x) for index, x in enumerate(inputs)}
    with pytest.raises(UndefinedError), np.errstate(all="ignore"):
        evaluate_node(Node(op, list(values), ["y"], attributes), 18, values)


def test_round_is_defined_at_an_exact_tie_and_undefined_at_an_inexact_one():
    def apply_round(x):
        return evaluate_node(Node("Round", ["x"], ["y"], {}), 18, {"x": x})[0]

    five = Tensor.from_array([5], np.float32)
    assert apply_round(five / 2).data.tolist() == [2] and apply_round(five / 2).tolerance == 0
    with pytest.raises(UndefinedError):
        apply_round(five / 10)
