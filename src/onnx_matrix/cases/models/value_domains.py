"""Finds what a graph requires of its inputs: indices, keys, noise scales and a maximum length."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

from onnx_matrix.cases.graphs import get_attribute, get_input_name
from onnx_matrix.cases.models.graph_index import LAYOUT_OPS, GraphIndex, Source

# For each operator, pairs of the position of an input of indices and that of their table.
_TABLE_INPUTS = {
    **dict.fromkeys(["Gather", "GatherElements", "GatherBlockQuantized"], ((1, 0),)),
    "ArrayFeatureExtractor": ((1, 0),),
    "EmbedLayerNormalization": ((0, 2), (1, 4), (8, 3)),
    "QEmbedLayerNormalization": ((0, 2), (1, 4)),
    "GroupQueryAttention": ((9, 7),),
    "RotaryEmbedding": ((3, 1),),
    "com.microsoft.RotaryEmbedding": ((1, 2),),
}
# The position of the input that has a row for each position in a sequence.
_POSITION_TABLE_INPUTS = {
    **dict.fromkeys(["EmbedLayerNormalization", "QEmbedLayerNormalization"], 3),
    "GroupQueryAttention": 7,
    "com.microsoft.RotaryEmbedding": 2,
}
_KEY_ATTRIBUTES = {
    "LabelEncoder": (
        "keys_strings",
        "keys_int64s",
        "keys_floats",
        "keys_tensor",
        "classes_strings",
    ),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
    "DictVectorizer": ("string_vocabulary", "int64_vocabulary"),
}
_NOISE_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
MAX_SCALE_ELEMENTS = 4  # A larger input is data, and no list of scales.


class KeySet(NamedTuple):
    """The values that one encoder looks up in an input."""

    keys: list[Any]
    source: Source
    is_strict: bool = False  # Whether any other value is an error.
    has_ngrams: bool = False  # Whether consecutive `keys` form phrases.


@dataclass
class ValueDomain:
    """What the graph does with the values of one input."""

    index_range: tuple[int, int] | None = None  # Both inclusive, if they index a table.
    is_only_indices: bool = True  # Whether each lookup takes all its values as they are.
    key_sets: list[KeySet] = field(default_factory=list)
    noise_scales: set[int] = field(default_factory=set)  # Flat indices of the scales of draws.


def find_value_domains(index: GraphIndex) -> defaultdict[str, ValueDomain]:
    """Return the domain of each input of the graph in `index`, by name."""
    domains = defaultdict[str, ValueDomain](ValueDomain)
    for source, row_count in _iterate_lookups(index):
        if source.name in index.input_names:
            domain, low = domains[source.name], max(0, -source.offset)
            old_low, old_high = domain.index_range or (0, row_count - 1 - source.offset)
            low = max(low, old_low)
            domain.is_only_indices &= not source.columns and not source.is_clamped
            domain.index_range = low, max(low, min(old_high, row_count - 1 - source.offset))
    for key_set in _iterate_key_sets(index):
        if key_set.source.name in index.input_names:
            domains[key_set.source.name].key_sets.append(key_set)
    for source in _iterate_noise_scales(index):
        shape = index.shapes.get(source.name, (None,))
        count = math.prod(size or math.inf for size in shape)
        if source.name in index.input_names and count <= MAX_SCALE_ELEMENTS:
            domains[source.name].noise_scales.update(source.columns or range(int(count)))
    return domains


def find_max_length(index: GraphIndex) -> int | None:
    """Return the length of the shortest table of positions in the graph, or None if it has none."""
    lengths = []
    for source, row_count in _iterate_lookups(index):
        node = index.producers.get(source.name)
        if node and node.op_type in ("Range", "CumSum") and not source.is_clamped:
            first = index.get_integers(node, 0) if node.op_type == "Range" else [1]
            lengths.append(row_count - source.offset - sum(first))
    for node in index.nodes:
        if (position := _look_up_operator(_POSITION_TABLE_INPUTS, node)) is not None:
            lengths.append(index.get_size(get_input_name(node, position), 0) or 0)
        elif node.op_type == "Slice" and _is_sliced_by_length(index, node):
            axes = index.get_integers(node, 3) or [0]
            lengths.append(max(index.get_size(node.input[0], axis) or 0 for axis in axes))
    return min((length for length in lengths if length > 1), default=None)


def _is_sliced_by_length(index: GraphIndex, node: onnx.NodeProto) -> bool:
    """Return whether the Slice `node` cuts a constant to a dynamic size that is not the batch."""
    data, ends = get_input_name(node, 0), get_input_name(node, 2)
    if data not in index.constant_names or not ends or ends in index.constant_names:
        return False
    producer = index.producers.get(ends)
    while producer and producer.op_type in LAYOUT_OPS:
        producer = index.producers.get(get_input_name(producer, 0))
    if producer and producer.op_type == "Shape":
        return bool(get_attribute(producer, "start", 0))
    return bool(producer and index.get_integers(producer, 1) != [0])


def _look_up_operator(table: dict[str, Any], node: onnx.NodeProto) -> Any:
    """Return the entry of `table` for the operator of `node`, with or without its domain."""
    return table.get(f"{node.domain}.{node.op_type}", table.get(node.op_type))


def _iterate_lookups(index: GraphIndex) -> Iterator[tuple[Source, int]]:
    """Yield each source of indices into a table of static size, with the table's row count."""
    for node in index.nodes:
        axis = get_attribute(node, "axis", 0) if node.op_type.startswith("Gather") else 0
        axis = -1 if node.op_type == "ArrayFeatureExtractor" else axis
        lookups = [
            (
                position,
                index.get_size(
                    get_input_name(node, table), get_attribute(node, "gather_axis", axis)
                ),
            )
            for position, table in _look_up_operator(_TABLE_INPUTS, node) or ()
        ]
        if node.op_type == "OneHot":
            lookups += ((0, depth) for depth in index.get_integers(node, 1))
        for position, row_count in lookups:
            if row_count and (name := get_input_name(node, position)):
                yield from ((source, row_count) for source in index.iterate_sources(name))


def _iterate_key_sets(index: GraphIndex) -> Iterator[KeySet]:
    """Yield the keys of each encoder, once for each type of key and each source of its input."""
    for node in index.nodes:
        key_lists = [
            get_attribute(node, name, []) for name in _KEY_ATTRIBUTES.get(node.op_type, ())
        ]
        if node.op_type == "CastMap" and get_attribute(node, "map_form", b"") == b"SPARSE":
            key_lists = [range(min(get_attribute(node, "max_map", 1), 1 << 16))]
        elif node.op_type == "Equal":
            constant = index.get_constant(get_input_name(node, 1))
            key_lists = [constant.flat] if constant is not None and constant.dtype == "O" else []
        for keys in key_lists:
            if isinstance(keys, onnx.TensorProto):
                is_omitted = keys.data_location == onnx.TensorProto.EXTERNAL
                keys = [] if is_omitted else onnx.numpy_helper.to_array(keys).ravel().tolist()
            keys = [key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys]
            is_strict = node.op_type == "CastMap" or not get_attribute(node, "zeros", 1)
            for source in index.iterate_sources(get_input_name(node, 0)) if keys else ():
                yield KeySet(keys, source, is_strict, node.op_type == "TfIdfVectorizer")


def _iterate_noise_scales(index: GraphIndex) -> Iterator[Source]:
    """Yield the sources of each factor of a random draw, and of each ratio of a Dropout."""
    noise_names = set[str]()
    for node in index.nodes:
        is_scaling = node.op_type == "Mul" and not noise_names.isdisjoint(node.input)
        is_forwarding = node.op_type in (*LAYOUT_OPS, "Div") and noise_names & {*node.input[:1]}
        for name in node.input if is_scaling else ():
            if name not in noise_names:
                yield from index.iterate_sources(name)
        if node.op_type == "Dropout" and get_input_name(node, 2):
            yield from index.iterate_sources(get_input_name(node, 1))
        if node.op_type in _NOISE_OPS or is_scaling or is_forwarding:
            noise_names.update(node.output)
