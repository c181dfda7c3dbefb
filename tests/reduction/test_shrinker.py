"""Tests of minimizing node sets and generated graphs."""

import numpy as np
from fuzzing_setup import generate_graph_cases
from hypothesis import given
from hypothesis import strategies as st
from reduction_setup import make_graph_case

from onnx_matrix.reduction.shrinker import Shrinker, minimize_nodes


@given(
    st.integers(1, 300).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=4))
    )
)
def test_node_minimization_ends_at_the_culprit_nodes(problem):
    node_count, culprits = problem
    steps = [list(range(node_count)), *minimize_nodes(list(range(node_count)), culprits.issubset)]
    assert steps[-1] == sorted(culprits)


def test_indexed_tree_ensemble_shrinks_to_the_needed_branch():
    graph = """(float[2, 1] x) => (float[2, 1] y) { y = ai.onnx.ml.TreeEnsemble <n_targets = 1,
        tree_roots = [0, 2], nodes_featureids = [0, 0, 0], nodes_modes = uint8[3] {0, 6, 6},
        nodes_splits = float[3] {1, 0, 0}, membership_values = float[4] {2, nan, 3, nan},
        nodes_trueleafs = [1, 1, 1], nodes_truenodeids = [0, 1, 3],
        nodes_falseleafs = [0, 1, 1], nodes_falsenodeids = [1, 2, 4],
        leaf_targetids = [0, 0, 0, 0, 0], leaf_weights = float[5] {1, 2, 3, 4, 5}> (x) }"""

    def has_member_two(candidate):
        attributes = candidate.nodes[0].attributes
        return 2 in attributes.get("membership_values", ()) and 6 in attributes["nodes_modes"]

    shrinker = Shrinker(make_graph_case(graph, 23, x=np.float32([[2], [3]])), has_member_two)
    shrinker.simplify_case()
    attributes = shrinker.best.nodes[0].attributes
    assert attributes["nodes_modes"].tolist() == [6]
    assert attributes["leaf_weights"].tolist() == [2, 3]


def test_shrinking_keeps_graphs_valid_and_ends_at_the_culprit_node():
    for case in generate_graph_cases(1, 60):
        culprit = case.nodes[0].op
        if (
            case.find_checker_error()
            or "Sequence" in culprit
            or culprit == "Optional"
            or "uantize" in culprit
        ):
            continue
        shrinker = Shrinker(
            case, lambda candidate, op=culprit: any(node.op == op for node in candidate.nodes)
        )
        with np.errstate(all="ignore"):
            shrinker.drop_nodes()
            shrinker.simplify_case()
        assert [node.op for node in shrinker.best.nodes] == [culprit]
        assert not shrinker.best.find_checker_error()
