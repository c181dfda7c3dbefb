"""Tests that the expressions in repro.py rebuild their models and values."""

import base64
import math
import zlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from fuzzing_setup import generate_graph_cases
from sample_models import make_model

from onnx_matrix.reduction.literals import FUNCTIONS, LiteralWriter


def evaluate(expression):
    names = {
        "np": np,
        "onnx": onnx,
        "base64": base64,
        "zlib": zlib,
        "inf": math.inf,
        "nan": math.nan,
    }
    names |= {name: getattr(onnx, name) for name in ("TensorProto", "helper", "numpy_helper")}
    exec("".join(FUNCTIONS.values()), names)
    return eval(expression, names)


def normalize_graph(graph):
    """Sort the attributes of `graph` at any depth, as `make_node` does."""
    for node in graph.node:
        node.attribute.sort(key=lambda item: item.name)
        for item in node.attribute:
            normalize_graph(item.g)
    return onnx.printer.to_text(graph), [x.raw_data for x in graph.initializer]


def test_generated_models_are_rebuilt():
    for graph_case in generate_graph_cases(3, 60):
        rebuilt = evaluate(LiteralWriter().format_model(model := graph_case.model, "model.onnx"))
        assert normalize_graph(rebuilt.graph) == normalize_graph(model.graph)
        assert (rebuilt.opset_import, rebuilt.ir_version) == (model.opset_import, model.ir_version)


@pytest.mark.parametrize(
    "array",
    [
        np.float32([[0.1, -0.0], [np.inf, np.nan]]),
        np.array(2**64 - 1, np.uint64),
        np.zeros((0, 3), np.float16),
        np.array([-8, 7], ml_dtypes.int4),
        np.array([1.5, np.nan], ml_dtypes.bfloat16),
        np.random.default_rng(0).standard_normal(1000),
    ],
    ids=lambda array: array.dtype.name,
)
def test_array_is_rebuilt_bit_for_bit(array):
    rebuilt = evaluate(LiteralWriter().format_value(array))
    assert (rebuilt.dtype, rebuilt.shape) == (array.dtype, array.shape)
    assert rebuilt.tobytes() == array.tobytes()


def test_text_from_a_model_stays_text():
    text = '\'"""\\\n{x}); raise SystemExit # \u2028'
    model = make_model()
    model.graph.name = model.graph.node[0].name = model.graph.input[0].name = text
    rebuilt = evaluate(LiteralWriter().format_model(model, "")).graph
    assert rebuilt.name == rebuilt.node[0].name == rebuilt.input[0].name == text
    model.graph.node[0].attribute.append(onnx.helper.make_attribute(text, text))
    assert evaluate(LiteralWriter().format_model(model, "")) == model
    assert evaluate(LiteralWriter().format_value(np.array([text], object))).tolist() == [text]
