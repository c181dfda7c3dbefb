"""The page's graphs, error maps and scripts, which a browser unpacks when a reader asks for one."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from onnx_matrix.records.evidence import GraphSummary
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reports import messages
from onnx_matrix.system.text import escape_control_characters

MAX_EVIDENCE_BYTES = 12_000_000  # Before compression.
OMITTED = -1  # The index of an item that did not fit.
_MAX_LISTED_OUTPUTS = 8


class EvidenceStore:
    """JSON values, each stored once, until they total MAX_EVIDENCE_BYTES."""

    def __init__(self) -> None:
        self._indices: dict[bytes, int] = {}
        self._size = 0

    def add_item(self, item: Any) -> int:
        """Return the index of `item`, or OMITTED if it is new and does not fit."""
        line = msgspec.json.encode(item)
        if line not in self._indices and self._size + len(line) <= MAX_EVIDENCE_BYTES:
            self._indices[line] = len(self._indices)
            self._size += len(line)
        return self._indices.get(line, OMITTED)

    def add_graph(self, graph: GraphSummary | None) -> dict[str, Any] | None:
        """Store `graph` without its marks, which differ between backends. Return its reference."""
        if not graph:
            return None
        return {
            "index": self.add_item(replace(graph, marked_nodes=(), marked_tensors=())),
            "nodes": graph.marked_nodes,
            "tensors": graph.marked_tensors,
        }

    def compress_items(self) -> str:
        """Return the items as lines of JSON, in zlib's format and then in Base64."""
        return base64.b64encode(zlib.compress(b"\n".join(self._indices), 4)).decode()


def store_results(store: EvidenceStore, records: Sequence[Record]) -> dict[tuple[int, str], int]:
    """Store the evidence in `records`, and return its indices by column and case.

    Unexpected results come first, and refusals last, since the store may fill up.
    """
    failures = [
        (column, result)
        for column, record in enumerate(records)
        for result in record.results
        if result.graph or result.error_maps
    ]
    failures.sort(key=lambda pair: (pair[1].outcome is Outcome.UNSUPPORTED, not pair[1].surprise))
    return {
        (column, result.case): store.add_item(serialize_result(store, result))
        for column, result in failures
    }


def serialize_result(store: EvidenceStore, result: Result) -> dict[str, Any]:
    """Return the evidence of `result`: its graph, its maps, and the wrong outputs without one."""
    mapped_names = {error_map.output for error_map in result.error_maps}
    others = {x.output: x for x in reversed(result.differences) if x.output not in mapped_names}
    listed = [*reversed(others.values())][:_MAX_LISTED_OUTPUTS] if mapped_names else []
    return {
        "graph": store.add_graph(result.graph),
        "maps": result.error_maps,
        "others": [escape_control_characters(messages.format_difference(x)) for x in listed],
        "other_count": len(others),
    }
