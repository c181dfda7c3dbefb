"""Tests of repeating a step, aliasing its operands and nesting it in a subgraph."""

from random import Random

import numpy as np
import pytest

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.composition import (
    alias_operands,
    nest_in_branch,
    nest_in_loop,
    repeat_step,
)
from onnx_matrix.generation.graphs import add_dynamic_axes, make_graph_case
from onnx_matrix.generation.values import FLOAT32


def add_affine_nodes(builder):
    """Add `x * scale + bias`, in which only `x` is an input."""
    x, scale, bias = (
        builder.make_random_value([4, 3], FLOAT32, "quarters", probability)
        for probability in (0, 1, 1)
    )
    builder.add_node("Add", builder.add_node("Mul", x, scale), bias)


def compose_cases(compose):
    """Return the case that `compose` makes of `add_affine_nodes`, for each of several seeds."""
    builders = [Builder(Random(seed), 17, ()) for seed in range(12)]
    assert all(builder.try_step(compose, add_affine_nodes) for builder in builders)
    cases = [make_graph_case(builder) for builder in builders]
    assert not any(case.find_checker_error() for case in cases)
    return cases


def test_repeated_step_shares_constants_and_has_its_own_input_and_no_names():
    for case in compose_cases(repeat_step):
        assert [node.op for node in case.nodes] == ["Mul", "Add"] * 2
        assert (len(case.constants), len(case.feeds[0])) == (2, 2)
        assert not np.array_equal(*case.feeds[0].values())
        assert not any(node.name for node in case.model.graph.node)


def test_aliased_step_has_one_value_as_both_operands():
    nodes = [node for case in compose_cases(alias_operands) for node in case.nodes]
    assert {node.op for node in nodes if len(set(node.inputs)) == 1} == {"Mul", "Add"}


@pytest.mark.parametrize("compose", [nest_in_branch, nest_in_loop])
def test_nested_step_has_constants_in_both_scopes_and_reevaluates(compose):
    local_counts = set()
    for case in compose_cases(compose):
        (node,) = case.nodes
        body = next(body for body in node.subgraphs if body.nodes[0].op == "Mul")
        local_counts.add(len(body.constants))
        assert body.constants.keys().isdisjoint(case.constants)
        (y,) = case.outputs
        assert np.array_equal(case.prune_and_evaluate().values[0][y].data, case.values[0][y].data)
    assert local_counts == {0, 1, 2}


def test_dynamic_case_runs_at_up_to_three_distinct_sizes():
    size_counts = set()
    for seed in range(12):
        builder = Builder(Random(seed), 17, ())
        builder.add_node("Neg", builder.make_random_value([4], FLOAT32, "quarters", 0))
        case = add_dynamic_axes(builder, make_graph_case(builder))
        sizes = [len(x) for feed in case.feeds for x in feed.values()]
        assert len(set(sizes)) == len(sizes) == len(case.values)
        size_counts.add(len(sizes))
    assert size_counts == {2, 3}
