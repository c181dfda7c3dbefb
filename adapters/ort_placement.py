"""Finds out which of a session's nodes ONNX Runtime has assigned to a provider.

The assignment API is incomplete in earlier releases. Up to 1.26 at least, it omits the float16
nodes that the CPU runs between inserted casts, which would hide a fallback. Up to 1.28 at least, it
omits the nodes of a provider that prefers the NHWC layout. The verbose log has the final graph.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime as ort
from ort_log import capture_log

Placement = list[tuple[str, str, bool]]  # As `placement()` returns it.

HAS_ASSIGNMENT_API = hasattr(ort.InferenceSession, "get_provider_graph_assignment_info")
_IS_API_COMPLETE = tuple(map(int, re.findall(r"\d+", ort.__version__)[:2])) >= (1, 32)
_LOG_LINE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\] (.*)")
_PROVIDER_LINE = re.compile(r" (All nodes|Node\(s\)) placed on \[(\w+)\]")
_NODE_LINE = re.compile(r"  (\S+) \((.*?)\)?$")
_INSERTED_NODE = re.compile(r"Memcpy(To|From)Host |Cast InsertedPrecisionFreeCast_")


def find_placement(
    session: Any, provider: str, model: onnx.ModelProto, create_session: Callable[..., object]
) -> Placement:
    """Return the placement of the nodes of `session`, which runs `model` on `provider`.

    `create_session(**settings)` creates an equal session, with those SessionOptions attributes.
    """
    placement = [
        (node.name, node.op_type, subgraph.ep_name == provider)
        for subgraph in session.get_provider_graph_assignment_info()
        for node in subgraph.get_nodes()
    ]
    uses_provider = any(is_on_provider for _, _, is_on_provider in placement)
    if _IS_API_COMPLETE or (uses_provider and not _may_use_float16(model)):
        return placement
    logged = read_logged_placement(provider, create_session)
    return placement + [
        node for node in logged if node not in placement and not (node[2] and uses_provider)
    ]


def read_logged_placement(provider: str, create_session: Callable[..., object]) -> Placement:
    """Return the placement that a verbose session logs. Raise RuntimeError if it logs none.

    If all nodes are on one provider, the log does not name them. The result then has one unnamed
    node if that is `provider`, and is empty otherwise.
    """
    log = capture_log(lambda: create_session(log_severity_level=0)).decode(errors="replace")
    if not (lines := _LOG_LINE.findall(log)):
        raise RuntimeError(f"onnxruntime {ort.__version__} does not log where its nodes run")
    placement, is_on_provider = [], False
    for line in lines:
        if match := _PROVIDER_LINE.match(line):
            is_on_provider = match[2] == provider
            if match[1] == "All nodes" and is_on_provider:
                placement.append(("", "", True))
        elif (match := _NODE_LINE.match(line)) and not _INSERTED_NODE.match(
            f"{match[1]} {match[2]}"
        ):
            placement.append((match[2], match[1], is_on_provider))
    return placement


def _may_use_float16(message: Any) -> bool:
    """Return whether the protobuf `message` has a float16 type, or an attribute that may be one."""
    if isinstance(message, onnx.TensorProto):
        return message.data_type == onnx.TensorProto.FLOAT16
    for field, value in message.ListFields():
        if field.message_type:
            items = [value] if hasattr(value, "ListFields") else value
            if any(map(_may_use_float16, items)):
                return True
        elif field.name in ("elem_type", "i") and value == onnx.TensorProto.FLOAT16:
            return True
    return False
