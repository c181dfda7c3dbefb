"""Seeded property tests of the mutations."""

from contextlib import suppress
from random import Random

import numpy as np
import pytest
from fuzzing_setup import generate_graph_cases

from onnx_matrix.fuzzing.mutation import MUTATIONS, context, mutate_graph_case
from onnx_matrix.fuzzing.mutation.editor import Editor
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.protocol import wire
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.graph import Node


def generate_parents(count):
    """Return generated cases with one data set, static shapes and no default input."""
    return [
        item
        for item in generate_graph_cases(1, count)
        if not item.dynamic_axes and item.constants.keys().isdisjoint(item.feeds[0])
    ]


def test_mutants_are_valid_and_leave_their_parent_unchanged():
    rng, parents, names = Random(1), generate_parents(60), set()
    models = [parent.model.SerializeToString() for parent in parents]
    with np.errstate(all="ignore"):
        for parent in parents * 4:
            if mutant := mutate_graph_case(rng, parent, (), (), lambda: rng.choice(parents)):
                assert not mutant.graph_case.find_checker_error()
                names.update(mutant.mutation_names)
    assert len(names) >= 0.75 * len(MUTATIONS)
    assert models == [parent.model.SerializeToString() for parent in parents]


def test_changing_the_context_of_a_node_keeps_the_expected_outputs():
    rng, checked_count = Random(1), 0
    for parent in generate_parents(60):
        for mutation in (context.reroute_input, context.toggle_constant, context.nest_graph):
            editor = Editor(rng, parent, rng.randrange(len(parent.nodes)), (), lambda: None)
            with suppress(UndefinedError), np.errstate(all="ignore"):
                mutant = mutation(editor).prune_and_evaluate()
                assert wire.is_identical(mutant.data_sets[0].outputs, parent.data_sets[0].outputs)
                checked_count += 1
    assert checked_count > 60


def test_mode_is_not_moved_to_a_version_that_spells_it_differently():
    node = Node("GridSample", ["x", "grid"], ["y"], {"mode": "bilinear"})
    feed = {"x": np.ones((1, 1, 2, 2), np.float32), "grid": np.zeros((1, 1, 1, 2), np.float32)}
    graph_case = GraphCase([node], {}, [feed], ["y"], 19).prune_and_evaluate()
    with pytest.raises(UndefinedError):
        graph_case._replace(opset=20).prune_and_evaluate()
