"""Tests of how the steps of new graphs are weighted."""

from collections import Counter
from random import Random

import numpy as np

from onnx_matrix.fuzzing.steps import Origin, StepChooser
from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.graphs import OPSETS, generate_graph_case
from onnx_matrix.generation.variations import VARIATIONS


def generate_guided_cases(chooser, count, opsets=(18,)):
    """Yield the graph case and the origins of its nodes for each of `count` attempts."""
    rng = Random(1)
    for _ in range(count):
        chooser.origins = {}
        with np.errstate(all="ignore"):
            attempt = generate_graph_case(rng, rng.choice(opsets), choose_step=chooser.draw_step)
        if attempt:
            yield attempt[0], chooser.origins


def count_operators(chooser):
    cases = generate_guided_cases(chooser, 40)
    return Counter(x.key for _, items in cases for x in items.values() if isinstance(x.key, str))


def test_steps_with_findings_new_features_or_differences_are_drawn_most():
    chooser = StepChooser()
    for _ in range(50):
        chooser.record_finding([Origin("Abs")])
    chooser.record_features(Origin("Neg"), range(400_000), 1)
    chooser.update_weights(lambda op: 100 if op == "Relu" else 1)
    assert {op for op, _ in count_operators(chooser).most_common(3)} == {"Abs", "Neg", "Relu"}


def test_step_that_only_repeats_a_finding_is_avoided():
    chooser = StepChooser()
    for _ in range(20):
        chooser.record_finding([Origin("Abs")])
        chooser.record_finding([Origin("Neg")])
        chooser.record_duplicate([Origin("Neg")])
    chooser.update_weights(lambda _: 1)
    counts = count_operators(chooser)
    assert counts["Abs"] > 10 * counts["Neg"]


def test_varied_graphs_are_valid_and_use_every_variation():
    cases = list(generate_guided_cases(StepChooser(), 200, OPSETS))
    assert [text for case, _ in cases if (text := case.find_checker_error())] == []
    used = {item for _, origins in cases for x in origins.values() for item in x.variations}
    assert used == set(VARIATIONS)


def test_variation_ends_with_its_step_even_if_that_fails():
    def get_settings(builder):
        names = "preferred_dtype float_dtype preferred_distribution shape_hook rare_branch_factor"
        return [getattr(builder, name) for name in names.split()]

    for variation in VARIATIONS:
        settings = get_settings(builder := Builder(Random(1), 18, ()))
        assert not builder.try_step(variation, lambda x: x.get_schema("Missing"))
        assert get_settings(builder) == settings
