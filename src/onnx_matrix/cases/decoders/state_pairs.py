"""Finds the output that holds the next value of each input that is a cache or a state."""

import re
from collections.abc import Mapping

import onnx

from onnx_matrix.protocol.model_backend import get_required_inputs

CACHE_NAME = re.compile(r"(?i)past|cache|pkv")
_STATE_NAME = re.compile(r"(?i)past|cache|state|hidden|mem|prev|(^|_)[hc]x?\d*($|_)")
# These words tell the two ends of a state apart, as in `past.0` and `present.0`, or `h0` and `hn`.
_DIRECTION_WORDS = re.compile(
    r"(?:past|present)(?:_key_values?)?"
    r"|(?<![a-z])(?:in|input|out|output|new|next|prev|previous|updated|initial|final)(?![a-z])"
    r"|(?:(?<=^[hc])|(?<=^state))_?[0n]$"
)
# The index of each cache input, and of the output that extends it.
_CACHE_OPERANDS = {
    "Concat": {0: 0},
    "GroupQueryAttention": {3: 1, 4: 2},
    "MultiHeadAttention": {6: 1, 7: 2},
    "Attention": {4: 1, 5: 2},
}


def find_state_pairs(graph: onnx.GraphProto, names: Mapping[str, str]) -> dict[int, int]:
    """Return the output's index for each required input that has one, by the input's index.

    `names` is `DecoderConfig.names`. Without it, an output matches by its name, or as the result of
    the node that extends a cache.
    """
    inputs, output_names = get_required_inputs(graph), [value.name for value in graph.output]
    by_stem = {_get_stem(name): name for name in output_names}
    extensions = {
        node.input[source]: node.output[target]
        for node in graph.node
        for source, target in _CACHE_OPERANDS.get(node.op_type, {}).items()
        if source < len(node.input) and target < len(node.output)
        if CACHE_NAME.search(node.input[source]) and node.output[target] in output_names
    }
    pairs = {}
    for index, value in enumerate(inputs):
        name = _apply_name_patterns(value.name, names) or extensions.get(value.name)
        if not name and _STATE_NAME.search(value.name):
            name = by_stem.get(_get_stem(value.name))
        if name in output_names and _is_same_kind(value, graph.output[output_names.index(name)]):
            pairs[index] = output_names.index(name)
    return pairs or _pair_by_order(graph)


def _get_stem(name: str) -> str:
    """Return what the input and the output of one state have in common in their names."""
    return "_".join(re.findall(r"[a-z]+|\d+", _DIRECTION_WORDS.sub("", name.casefold())))


def _apply_name_patterns(name: str, patterns: Mapping[str, str]) -> str:
    """Return the output's name for the input `name` by the `patterns` of genai_config.json."""
    for key, pattern in patterns.items():
        if key.startswith("past_") and (
            match := re.fullmatch(re.escape(pattern).replace("%d", r"(\d+)", 1), name)
        ):
            output_pattern = patterns.get(key.replace("past_", "present_", 1), "")
            return output_pattern.replace("%d", "".join(match.groups()))
    return ""


def _pair_by_order(graph: onnx.GraphProto) -> dict[int, int]:
    """Pair the cache inputs with the outputs after the first, whose names an exporter made up."""
    inputs = get_required_inputs(graph)
    indices = [
        index
        for index, value in enumerate(inputs)
        if CACHE_NAME.search(value.name) and len(value.type.tensor_type.shape.dim) > 2
    ]
    pairs = dict(zip(indices, range(1, len(graph.output)), strict=False))
    is_complete = len(indices) == len(graph.output) - 1 and all(
        _is_same_kind(inputs[index], graph.output[output]) for index, output in pairs.items()
    )
    return pairs if is_complete else {}


def _is_same_kind(first: onnx.ValueInfoProto, second: onnx.ValueInfoProto) -> bool:
    """Return whether two tensors have the same type, and no fixed sizes that differ."""
    tensors = first.type.tensor_type, second.type.tensor_type
    dims = [[max(0, dim.dim_value) for dim in tensor.shape.dim] for tensor in tensors]
    return 0 < tensors[0].elem_type == tensors[1].elem_type and (
        not all(dims)
        or (
            len(dims[0]) == len(dims[1])
            and all(0 in sizes or sizes[0] == sizes[1] for sizes in zip(*dims, strict=True))
        )
    )
