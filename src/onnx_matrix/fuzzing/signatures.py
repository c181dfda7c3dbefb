"""Recognises, before any shrinking, a failure that probably repeats one that was shrunk."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from onnx_matrix.generation.graph_case import GraphCase, find_required_nodes
from onnx_matrix.records.causes import compute_cause
from onnx_matrix.records.result import Result
from onnx_matrix.reduction.symptoms import OUTCOMES_WITH_MESSAGES
from onnx_matrix.reference.graph import Graph, Node
from onnx_matrix.reference.tensor import Tensor

type Signature = frozenset[str]
# Probable duplicates are shrunk too, since some may be new bugs: at most one in this many graphs.
_GRAPHS_PER_DUPLICATE = 300
_BACKOFF_FACTOR = 4  # After each, its signature needs this many times as many matches for the next.


class ShrunkFailures:
    """The signatures of the shrunk failures by symptom, each with its culprit optimiser or ""."""

    def __init__(self) -> None:
        self._culprits: defaultdict[str, dict[Signature, str]] = defaultdict(dict)
        self._match_counts, self._recheck_counts = Counter[Signature](), Counter[Signature]()
        self._last_recheck_index = -_GRAPHS_PER_DUPLICATE

    def add_signature(self, result: Result, signature: Signature, culprit: str) -> None:
        """Record that a graph with `signature` has the symptom of `result` because of `culprit`."""
        self._culprits[_get_symptom(result)][signature] = culprit

    def match_failure(
        self, graph_case: GraphCase, result: Result, outputs: Sequence[str]
    ) -> dict[Signature, str]:
        """Return the culprit of each signature that the nodes of `outputs` contain."""
        nodes = find_required_nodes(graph_case.nodes, outputs)
        signature, culprits = compute_signature(graph_case, nodes), self._culprits
        return {x: y for x, y in culprits[_get_symptom(result)].items() if x <= signature}

    def take_recheck_turn(self, matches: Collection[Signature], graph_index: int) -> bool:
        """Count a duplicate of `matches`, and return whether to shrink it all the same.

        The back-off keeps the commonest bugs from taking every turn.
        """
        self._match_counts.update(matches)
        if graph_index < self._last_recheck_index + _GRAPHS_PER_DUPLICATE or any(
            self._match_counts[x] < _BACKOFF_FACTOR ** self._recheck_counts[x] for x in matches
        ):
            return False
        self._last_recheck_index = graph_index
        self._recheck_counts.update(matches)
        return True


def compute_signature(graph_case: GraphCase, nodes: Sequence[Node]) -> Signature:
    """Return the operators, producer-consumer edges and features of `nodes` and their subgraphs.

    A failure whose signature contains that of a shrunk failure is probably its duplicate.
    """
    nodes = list(Graph(nodes, {}, {}, {}).iterate_nodes())
    producer_ops = {name: node.op for node in nodes for name in node.outputs if name}
    signature = set()
    for node in nodes:
        signature.add(node.op)
        signature.update(
            f"{producer_ops[name]}>{node.op}" for name in node.inputs if name in producer_ops
        )
        signature.update(f"{node.op}:{trait}" for trait in _iterate_features(graph_case, node))
    return frozenset(signature)


def _iterate_features(graph_case: GraphCase, node: Node) -> Iterator[str]:
    """Yield the attributes of `node`, and the unusual dtypes and shapes of its tensors."""
    for name, value in node.attributes.items():
        yield (
            f"{name}={value}"
            if isinstance(value, str) and name not in ("equation", "keep_aspect_ratio_policy")
            else name
        )
    for index, name in enumerate((*node.inputs, *node.outputs)):
        if type(x := graph_case.values[0].get(name)) is Tensor:
            if not x.data.size and node.op != "Resize":  # For Resize, empty means omitted.
                yield "empty"
            if (index == 0 or "uantize" in node.op) and x.format.name != "float32":
                yield x.format.name
            if index == 1 and x.rank and node.op in ("QuantizeLinear", "DequantizeLinear"):
                yield "per_axis"


def _get_symptom(result: Result) -> str:
    """Return the cause in the message of `result` if its outcome has one, or else the outcome."""
    return compute_cause(result) if result.outcome in OUTCOMES_WITH_MESSAGES else result.outcome
