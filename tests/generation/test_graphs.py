"""Tests of generating random graphs."""

from fuzzing_setup import generate_graph_cases

from onnx_matrix.reference.registry import OPERATORS


def test_generated_graphs_are_valid_deterministic_and_cover_the_operators():
    cases = generate_graph_cases(0, 2000)
    operators = {node.qualified_op for case in cases for node in case.graph.iterate_nodes()}
    assert len(operators) >= 245 and operators <= set(OPERATORS)
    assert [text for case in cases if (text := case.find_checker_error())] == []
    assert [case.model for case in generate_graph_cases(0, 50)] == [
        case.model for case in cases[:50]
    ]
