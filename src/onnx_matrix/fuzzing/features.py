"""The features of a node that the search tells apart without asking the backend."""

import math
from collections.abc import Hashable
from typing import Any

from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.reference.graph import Node
from onnx_matrix.reference.tensor import Tensor


def list_node_features(graph_case: GraphCase, node: Node) -> list[Hashable]:
    """Return the attributes of `node` as a whole and singly, and the form of each of its inputs.

    Each attribute is paired with the type and the form of the first input.
    """
    values, features = graph_case.values[0], list[Hashable]()
    dtype, form = None, None
    for index, name in reversed(list(enumerate(node.inputs[:4]))):
        if type(x := values.get(name)) is Tensor:
            dtype, form = x.dtype, (x.rank, min(x.data.size, 2))
            is_finite = not x.format.is_float or x.max_abs < math.inf
            features += (index, form, name in graph_case.constants), (index, dtype, is_finite)
    attributes = [(name, _classify_value(value)) for name, value in node.attributes.items()]
    features += [(item, trait) for item in attributes for trait in (dtype, form)]
    features.append((*attributes, len(node.inputs), len(node.outputs)))
    return features


def _classify_value(value: Any) -> Hashable:
    """Return the class of an attribute's `value`, of which each attribute has only a few."""
    if isinstance(value, str):
        return value if "->" not in value else len(value)
    if isinstance(value, int | float):
        return -1 if value < 0 else value if value in (0, 1) else 2
    if isinstance(value, list) and value and isinstance(value[0], int):
        return _classify_value(min(value)), _classify_value(max(value))
    return None
