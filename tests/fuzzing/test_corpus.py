"""Tests of how the corpus divides the budget."""

from collections import Counter
from random import Random

from onnx_matrix.fuzzing.corpus import Corpus, Entry


def make_corpus(*names):
    corpus = Corpus(Random(1))
    for name in names:
        assert corpus.add_features(name, [1], False) and not corpus.add_features(name, [1], False)
        corpus.add_entry(name, Entry(None, ()))
    corpus.update_priorities()
    return corpus


def count_draws(corpus):
    corpus.update_priorities()
    return Counter(corpus.draw_entry()[0] for _ in range(200))


def test_target_that_was_tried_in_vain_yields_to_an_untried_one():
    corpus = make_corpus("Add")
    count_draws(corpus)
    corpus.add_features("Pad", [1], False)
    corpus.add_entry("Pad", Entry(None, ()))
    assert count_draws(corpus)["Pad"] > 180


def test_target_that_differs_from_the_baseline_gets_most_of_the_budget():
    corpus = make_corpus("Add", "Pad")
    for _ in range(10):
        corpus.record_comparison("Add", False)
        corpus.record_comparison("Pad", True)
    assert count_draws(corpus)["Pad"] > 180
