"""Finds the segments of a quantized model, in each of which rounding is amplified at most once."""

import re
from collections.abc import Collection, Iterable, Set

import onnx

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.graphs import iterate_subgraphs
from onnx_matrix.comparison.outputs import has_owner_rule
from onnx_matrix.reference.graph import Graph, Node
from onnx_matrix.system.text import format_truncated_list

# Runtimes fuse a node with the DequantizeLinear before it and the QuantizeLinear after it.
_CUT_OUTPUT_OPS = re.compile(r"QuantizeLinear|QLinear|QGemm")
# These quantize their first input themselves, or may.
_CUT_INPUT_OPS = re.compile(r"DynamicQuantize|MatMulNBits")
_QUANTIZED_OPS = re.compile(f"DequantizeLinear|{_CUT_OUTPUT_OPS.pattern}|{_CUT_INPUT_OPS.pattern}")
_TRANSPARENT_OPS = ("Transpose", "Reshape", "Cast", "Flatten")
_CONTROL_FLOW_OPS = ("If", "Loop", "Scan", "SequenceMap")


def find_cuts(graph: Graph, case: Case) -> set[str]:
    """Return the tensors at which to cut `graph`, on the way to outputs with the default rule.

    They include those of its subgraphs, whose names must be unique in the model.
    """
    needed = {name for name in graph.outputs if not has_owner_rule(case, name)}
    return _find_graph_cuts(graph, needed, set(), set(), False) - graph.outputs.keys()


def _find_graph_cuts(
    graph: Graph, outputs: Set[str], constants: set[str], dequantized: set[str], is_body: bool
) -> set[str]:
    """Return the cuts of `graph` and its subgraphs, on the way to `outputs`.

    `constants` and `dequantized` have those tensors of the outer scopes, and gain those of `graph`.
    """
    needed, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.referenced_names)
            nodes.append(node)
    nodes.reverse()
    constants.update(graph.constants)
    cuts, body_cuts, quantized = set[str](), set[str](), set[str]()
    divided = set[str]()  # The outputs of nodes that have a cut in a subgraph.
    for node in nodes:
        if node.op == "DequantizeLinear" or (
            node.op in _TRANSPARENT_OPS and node.inputs[0] in dequantized
        ):
            dequantized.add(node.outputs[0])
        if _has_quantized_op([node]) or not quantized.isdisjoint(node.referenced_names):
            quantized.update(node.outputs)
        if constants.issuperset(node.referenced_names):
            constants.update(node.outputs)
        elif _CUT_OUTPUT_OPS.match(node.op):
            cuts.add(node.outputs[0])
        elif _CUT_INPUT_OPS.match(node.op) or (
            node.op in ("MatMul", "Gemm")
            and node.inputs[1] in dequantized
            and node.inputs[0] not in dequantized
        ):
            cuts.add(node.inputs[0])
        elif node.qualified_op in _CONTROL_FLOW_OPS:
            for body in node.subgraphs:
                if found := _find_graph_cuts(
                    body, body.outputs.keys(), constants, dequantized, True
                ):
                    # Each iteration starts from the backend's own values.
                    body_cuts |= found
                    cuts.update(set(node.referenced_names) - dequantized)
                    divided.update(node.outputs)
    if is_body:
        cuts.update(outputs & quantized - dequantized)
    # A skip connection would carry one segment's errors into all later ones.
    depths: dict[str, int] = {}
    for node in nodes:
        depth = max((depths.get(name, 0) for name in node.referenced_names), default=0)
        cuts.update(
            name
            for name in node.referenced_names
            if 0 < depths.get(name, 0) < depth and name not in dequantized
        )
        depths |= {name: depth + (name in cuts or name in divided) for name in node.outputs}
    return (cuts & depths.keys()) - constants | body_cuts


def is_cut_op(op: str) -> bool:
    """Return whether the operator `op` may quantize a tensor."""
    return bool(_CUT_OUTPUT_OPS.match(op) or _CUT_INPUT_OPS.match(op))


def _has_quantized_op(nodes: Iterable[Node]) -> bool:
    """Return whether one of `nodes`, or a node of their subgraphs, quantizes or dequantizes."""
    return any(
        _QUANTIZED_OPS.match(node.op) or any(_has_quantized_op(x.nodes) for x in node.subgraphs)
        for node in nodes
    )


def find_quantized_branch(graph: Graph) -> Node | None:
    """Return the first If of `graph` that may have a cut in one of its branches, if any."""
    return next((x for x in graph.nodes if x.qualified_op == "If" and _has_quantized_op([x])), None)


def describe_segment(graph: onnx.GraphProto, cuts: Collection[str], end: str) -> str:
    """Return the first tensors, the last tensor `end` and the operators of a segment."""
    needed, ops, other_cuts = {end}, list[str](), set(cuts) - {end}
    sources, weights = list[str](), set[str]()

    def add_ancestors(scope: onnx.GraphProto) -> None:
        """Add the nodes of `scope` and of its subgraphs that compute `needed`, the last first."""
        sources.extend(info.name for info in scope.input)
        weights.update(tensor.name for tensor in scope.initializer)
        for node in reversed(scope.node):
            if is_needed := bool(needed.intersection(node.output) - other_cuts):
                needed.update(node.input)
                ops.append(node.op_type)
            for body in iterate_subgraphs(node):
                needed.update(info.name for info in body.output if is_needed)
                add_ancestors(body)

    add_ancestors(graph)
    starts = [name for name in (*cuts, *sources) if name in needed - weights and name != end]
    ops = [op for op in dict.fromkeys(reversed(ops)) if op != "Constant"]
    return f"{format_truncated_list(starts, 3)} -> {end} ({format_truncated_list(ops, 12)})"
