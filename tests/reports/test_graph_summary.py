"""Tests of graph summaries: which nodes they select, and which values they withhold."""

import msgspec
import numpy as np
import pytest
from sample_models import make_model, make_weighted_model

from onnx_matrix.reports.graph_summary import Focus, summarize_graph


def make_chain(length):
    nodes = " ".join(f"[n{index}] t{index + 1} = Neg(t{index})" for index in range(length))
    return make_model(f"(float[n] t0) => (float[n] t{length}) {{ {nodes} }}")


@pytest.mark.parametrize(
    ("focus", "last_name"),
    [
        (Focus(), "n499"),
        (Focus(["t300"]), "n299"),
        (Focus(message="Non-zero status code while running Neg node. Name:'n77'"), "n77"),
    ],
)
def test_large_graph_is_cut_at_its_failure_and_has_concrete_shapes(focus, last_name):
    graph = summarize_graph(make_chain(500), {"t0": np.zeros(3, np.float32)}, focus, False)
    assert (graph.node_count, len(graph.nodes), graph.nodes[-1].name) == (500, 12, last_name)
    assert {tensor.type for tensor in graph.tensors} == {"float32[3]"}
    assert graph.marked_nodes == (11,) * bool(focus.message)


@pytest.mark.parametrize("is_public", [False, True])
def test_weights_and_inputs_are_included_only_for_a_public_model(is_public):
    model = make_weighted_model("""(float[1, 2] x, bool c) => (float[2] y)
        <float[2] bias = {7001, 1}, float scale = {7002}, int64[1] shape = {-1}> {
        a = Constant<value = float[1] {7003}>() b = Constant<value_floats = [7004.0]>()
        d = Constant<value_float = 7005.0>()
        r = ai.onnx.ml.LinearRegressor<coefficients = [7006.0, 1.0]>(x)
        k = ai.onnx.ml.LabelEncoder<keys_int64s = [7007], values_strings = ["7008"]>(shape)
        e = If(c) <then_branch = t () => (float[1] p) <float[1] w = {7009}> { p = Neg(w) },
            else_branch = f () => (float[1] q) { q = Constant<value = float[1] {7010}>() }>
        s = Sum(r, bias, scale, a, b, d, e) y = Reshape(s, shape) }""")
    graph = summarize_graph(model, {"x": np.float32([[7011, 1]])}, Focus(), is_public)
    text = msgspec.json.encode(graph).decode()
    assert {str(value) in text for value in range(7001, 7012)} == {is_public}
    assert '"values":"[-1]"' in text


def test_long_names_lose_their_common_prefix_and_keep_their_marks():
    prefix = "Celu_test_celu_expanded_function_"
    model = make_model(
        "(float x) => (float y) { @a = Neg(x) @b = Abs(@a) y = Neg(@b) }".replace("@", prefix)
    )
    graph = summarize_graph(model, {}, Focus([f"{prefix}b"]), True)
    assert [tensor.name for tensor in graph.tensors] == ["x", "…a", "…b", "y"]
    assert graph.marked_tensors == (2,)


def test_constant_that_is_an_output_is_hidden():
    model = make_model("() => (float y) { y = Constant<value_float = 7001.0>() }")
    assert summarize_graph(model, {}, Focus(), False).nodes[0].attributes == (
        "value_float = (hidden)",
    )


@pytest.mark.filterwarnings("error")
def test_long_names_lose_their_common_prefix_without_a_warning():
    first, second = (f"Softplus_test_softplus_expanded_function_{x}" for x in ("exp", "eps"))
    model = make_model(f"(float[2] {first}) => (float[2] {second}) {{ {second} = Neg({first}) }}")
    graph = summarize_graph(model, {}, Focus(), True)
    assert [tensor.name for tensor in graph.tensors] == ["…exp", "…eps"]


def test_long_list_of_values_is_cut_between_two_values():
    model = make_model("(float[20] x) => (float[20] y) { y = Neg(x) }")
    graph = summarize_graph(model, {"x": np.full(20, -0.123456, np.float32)}, Focus(), True)
    assert graph.tensors[0].values == f"[{'-0.123456, ' * 7}…]"
