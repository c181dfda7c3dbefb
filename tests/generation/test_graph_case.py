"""Tests of the validity of graph cases, where a gap would blame a backend for our error."""

from random import Random

import ml_dtypes
import numpy as np
import pytest
from reduction_setup import make_graph_case

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.graph_case import resize_axis
from onnx_matrix.generation.graphs import add_dynamic_axes
from onnx_matrix.reference.conditions import UndefinedError


def test_checker_sees_an_error_after_the_node_of_a_vendor():
    graph = """(float[2] x, string[1, 1] s) => (float[2] y, string[1, 1] t)
        { y = com.microsoft.Gelu(x) t = StringNormalizer(s) }"""
    case = make_graph_case(graph, x=np.float32([1, 2]), s=np.array([["a"]], object))
    assert not case.find_checker_error()
    assert "[1,C]" in case._replace(dynamic_axes=frozenset([("s", 0)])).find_checker_error()


@pytest.mark.parametrize("size", [1, 3])
def test_bias_of_a_vendor_node_stays_static(size):
    graph = f"""(float[{size}] b) => (float[1, {size}] y)
        <float[1, {size}] x = {{{", ".join("1" * size)}}}> {{ y = com.microsoft.BiasGelu(x, b) }}"""
    case = make_graph_case(graph, b=np.ones(size, np.float32))
    for seed in range(10):
        assert add_dynamic_axes(Builder(Random(seed), 17, ()), case) is case


def test_mode_is_undefined_before_its_opset():
    graph = '(float[2] x) => (float[3] y) <int64[2] p = {1, 0}> { y = Pad<mode = "wrap">(x, p) }'
    case = make_graph_case(graph, 19, x=np.float32([1, 2]))
    with pytest.raises(UndefinedError):
        case._replace(opset=18).prune_and_evaluate()


def test_vendor_node_takes_no_bfloat16_before_opset_13():
    graph = "(bfloat16[1] x) => (bfloat16[1] y) { y = com.microsoft.Gelu(x) }"
    case = make_graph_case(graph, 13, x=np.ones(1, ml_dtypes.bfloat16))
    with pytest.raises(UndefinedError):
        case._replace(opset=12).prune_and_evaluate()


def test_weight_that_may_be_added_repeatedly_is_inexact():
    graph = """(int64[6] x) => (float[1] y) { y = TfIdfVectorizer<mode = "TFIDF",
        min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0],
        ngram_indexes = [0], pool_int64s = [1], weights = [0.3]>(x) }"""
    y = make_graph_case(graph, x=np.ones(6, np.int64)).values[0]["y"]
    assert 0 < abs(y.array[0] - sum([np.float32(0.3)] * 6)) <= y.tolerance


def test_empty_axis_of_strings_grows_to_strings():
    assert resize_axis(np.empty(0, object), 0, 2).tolist() == ["a", "a"]
