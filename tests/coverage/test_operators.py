"""Tests of the coverage of a backend that has no hooks."""

from fuzzing_setup import generate_graph_cases

from onnx_matrix.coverage.operators import TYPES, find_operator_features, list_operator_features


def test_features_of_generated_graphs_are_in_the_catalog():
    catalog = {kind: set(names) for kind, names in list_operator_features().items()}
    traces = [find_operator_features(item.model) for item in generate_graph_cases(1, 40)]
    assert sum(len(features.get(TYPES, ())) for features in traces) > 100
    for features in traces:
        assert all(catalog[kind].issuperset(names) for kind, names in features.items())
