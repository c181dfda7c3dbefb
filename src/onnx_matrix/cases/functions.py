"""Checks the limits on a model's local functions, whose calls every graph traversal follows."""

import graphlib
from collections import Counter
from collections.abc import Iterable

import onnx

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.system.limits import MAX_FUNCTION_DEPTH, MAX_INLINED_NODES

type _OperatorId = tuple[str, str, str]  # The domain, the name and the overload.


def check_function_calls(model: onnx.ModelProto) -> None:
    """Raise BrokenCaseError if the functions of `model` recurse, or exceed a limit."""
    calls = {
        (function.domain, function.name, function.overload): _count_operators(function.node)
        for function in model.functions
    }
    try:
        callees_first = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(name for _, name, _ in error.args[1][::-1][:10])
        raise BrokenCaseError(
            f"its functions are recursive, which ONNX forbids: {cycle}"
        ) from error
    depths: dict[_OperatorId, int] = {}
    node_counts: dict[_OperatorId, int] = {}

    def count_inlined_nodes(operators: Counter[_OperatorId]) -> int:
        return sum(count * node_counts.get(callee, 1) for callee, count in operators.items())

    for function in filter(calls.__contains__, callees_first):
        depths[function] = 1 + max((depths.get(callee, 0) for callee in calls[function]), default=0)
        if depths[function] > MAX_FUNCTION_DEPTH:
            raise BrokenCaseError(
                f'function "{function[1]}" exceeds the limit of {MAX_FUNCTION_DEPTH} nested calls'
            )
        node_counts[function] = max(1, count_inlined_nodes(calls[function]))
    if count_inlined_nodes(_count_operators(model.graph.node)) > MAX_INLINED_NODES:
        raise BrokenCaseError(
            f"with its functions inlined, it exceeds the limit of {MAX_INLINED_NODES:,} nodes"
        )


def _count_operators(nodes: Iterable[onnx.NodeProto]) -> Counter[_OperatorId]:
    """Return how often each operator occurs in `nodes` and their subgraphs."""
    return Counter((node.domain, node.op_type, node.overload) for node in iterate_nodes(nodes))
