"""Tests of `reduce` inside subgraphs, on other domains and on strings."""

import numpy as np
import onnx
from reduction_setup import make_ort_backend, parse_model

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.cases.metadata import read_metadata
from onnx_matrix.cases.output_rules import infer_output_rules
from onnx_matrix.reduction.evaluators import ExactEvaluator, convert_to_graph_case
from onnx_matrix.reduction.reducer import NUMPY_BACKEND, reduce_case
from onnx_matrix.reduction.shrinker import Shrinker

LOOP = """(float[4, 4] x) => (float[4, 4] y) <int64 n = {3}, bool go = {1}> {
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[4, 4] v) => (bool d, float[4, 4] w) {
        d = Identity(c) a = Tanh(v) b = Sin(a) e = Erf(b) f = Cos(e) g = Abs(f) w = Add(g, v)
    }> }"""
FOREST = """(float[4, 2] x) => (float[4, 1] y) { y = ai.onnx.ml.TreeEnsembleRegressor <
    n_targets = 1,
    nodes_treeids = [0, 0, 0, 1, 1, 1, 1, 1], nodes_nodeids = [0, 1, 2, 0, 1, 2, 3, 4],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF"],
    nodes_featureids = [0, 0, 0, 0, 0, 1, 0, 0], nodes_values = [0., 0., 0., 0., 0., 0.5, 0., 0.],
    nodes_truenodeids = [1, 0, 0, 1, 0, 3, 0, 0], nodes_falsenodeids = [2, 0, 0, 2, 0, 4, 0, 0],
    target_treeids = [0, 0, 1, 1, 1], target_nodeids = [1, 2, 1, 3, 4],
    target_ids = [0, 0, 0, 0, 0], target_weights = [1., 2., 3., 4., 8.]> (x) }"""
RANDOM = np.random.default_rng(0)


def reduce_model(fault, model, *inputs):
    """Return the bug that is left of `model` on ONNX Runtime with `fault`."""
    case = Case(
        id="model",
        suite="models",
        metadata=read_metadata(model),
        outputs=infer_output_rules(model),
        has_derived_tolerance=True,
    )
    names = [output.name for output in model.graph.output]
    content = CaseData(model.SerializeToString(), names, [DataSet(list(inputs), None, {})])
    return reduce_case(make_ort_backend(fault), NUMPY_BACKEND, case, content, 60).bug


def test_fault_that_needs_a_subgraph_keeps_only_its_node_inside_one():
    x = np.float32(RANDOM.standard_normal((4, 4)))
    bug = reduce_model("replace_erf_in_subgraphs", parse_model(LOOP), x)
    ops = [node.op_type for node in iterate_nodes(bug.model.graph.node)]
    assert sorted(ops) == ["Constant", "Erf", "If"]


def test_exact_evaluator_extracts_a_loop_body():
    model = parse_model(LOOP)
    evaluator = ExactEvaluator(model, None)
    candidate = convert_to_graph_case(model, [[np.float32(RANDOM.standard_normal((4, 4)))]])
    shrinker = Shrinker(
        evaluator.evaluate_case(candidate),
        lambda graph_case: "Erf" in str(graph_case.nodes),
        evaluator,
    )
    with np.errstate(all="ignore"):
        shrinker.drop_nodes()
    assert [node.op for node in shrinker.best.nodes] == ["Erf"]


def test_contrib_node_loses_the_attributes_and_sizes_that_its_fault_does_not_need():
    graph = """(float[2, 3, 8] x, float[2, 3, 8] s, float[8] g, float[8] b, float[8] c)
        => (float[2, 3, 8] y)
        { y = com.microsoft.SkipLayerNormalization<epsilon = 0.01>(x, s, g, b, c) }"""
    shapes = [(2, 3, 8), (2, 3, 8), 8, 8, 8]
    inputs = [np.float32(RANDOM.standard_normal(shape)) for shape in shapes]
    bug = reduce_model("ignore_skip_bias", parse_model(graph), *inputs)
    assert list(bug.model.graph.node[0].input) == ["x", "s", "g", "", "c"]
    assert bug.content.data_sets[0].inputs[0].size <= 4


def test_tree_ensemble_is_reduced_to_the_faulty_branch():
    x = np.float32([[-1, 0], [-1, 1], [-2, 1], [1, 2]])
    bug = reduce_model("replace_branch_mode", parse_model(FOREST), x)
    modes = onnx.helper.get_node_attr_value(bug.model.graph.node[0], "nodes_modes")
    assert modes == [b"BRANCH_GT", b"LEAF", b"LEAF"]
    assert len(bug.content.data_sets[0].inputs[0]) == 1


def test_strings_are_shortened():
    graph = "(string[2] a, string[2] b) => (string[2] y) { y = StringConcat(a, b) }"
    inputs = np.array([["silver birch", "oak"], ["copper beech", "elm"]], object)
    bug = reduce_model("swap_concatenated_strings", parse_model(graph, 20), *inputs)
    assert [[len(text) for text in x] for x in bug.content.data_sets[0].inputs] == [[1], [1]]
