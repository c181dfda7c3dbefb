"""Finds the parts of a graph that a candidate treats differently from its baseline."""

from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.generation.graph_case import GraphCase, find_required_nodes
from onnx_matrix.protocol import wire
from onnx_matrix.runner.scheduler import Scheduler


def compare_operators(
    candidate: Scheduler, baseline: Scheduler, graph_case: GraphCase, case: Case
) -> dict[str, bool]:
    """Return, for each operator of `graph_case`, whether it may explain outputs that differ.

    Even a difference in the last bit shows that code has changed. An operator is cleared if an
    identical output depends on it. The result is empty if either backend gives no outputs.
    """
    assert isinstance(case.source, InMemorySource)
    new, old = (item.compute_outputs(case, case.source.content) for item in (candidate, baseline))
    if not new or not old:
        return {}
    identical = [
        name
        for name, *values in zip(graph_case.outputs, new[0], old[0], strict=False)
        if wire.is_identical(*values)
    ]
    cleared = {node.qualified_op for node in find_required_nodes(graph_case.nodes, identical)}
    return {node.qualified_op: node.qualified_op not in cleared for node in graph_case.nodes}
