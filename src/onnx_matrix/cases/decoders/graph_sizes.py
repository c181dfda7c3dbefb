"""Reads a decoder's head size, vocabulary size and number of positions from its graph."""

import re

import onnx

from onnx_matrix.cases.decoders.config import DecoderConfig
from onnx_matrix.cases.graphs import iterate_all_nodes, list_graphs

_VALUE_PRESERVING_OPS = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "DequantizeLinear")
_POSITION_TABLE_NAME = re.compile(r"(?i)wpe|embed_positions|pos(ition)?_?emb")
# The index of the input that has a row for each position, by the operator's domain and name.
_ROTARY_TABLES = {
    ("com.microsoft", "GroupQueryAttention"): 7,
    ("com.microsoft", "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}


def find_graph_sizes(
    model: onnx.ModelProto, config: DecoderConfig, tokens_name: str, positions_name: str
) -> DecoderConfig:
    """Return `config`, completed by the graph and limited to the sizes of its tables.

    `tokens_name` and `positions_name` are the inputs that index those tables.
    """
    nodes = list(iterate_all_nodes(model))
    graphs = list_graphs(model.graph, nodes)
    dims = {tensor.name: tensor.dims for graph in graphs for tensor in graph.initializer}
    vocabulary_sizes, position_counts = [config.vocabulary_size], [config.position_count]
    origins, widths, head_size = dict[str, str](), dict[str, int](), 0
    for node in (node for node in nodes if node.input and node.output):
        sources = [origins.get(name, name) for name in node.input]
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        shapes = [dims.get(name, ()) for name in sources]
        if node.op_type in _VALUE_PRESERVING_OPS:
            origins[node.output[0]] = sources[0]
        elif node.op_type.startswith("Gather") and len(shapes[0]) == 2 and len(sources) > 1:
            row_count = shapes[0][attributes.get("axis", attributes.get("gather_axis", 0)) % 2]
            if sources[1] == tokens_name:
                vocabulary_sizes.append(row_count)
            elif sources[1] == positions_name or _POSITION_TABLE_NAME.search(sources[0]):
                position_counts.append(row_count)
        elif node.op_type in ("MatMul", "MatMulNBits") and len(shapes) > 1 and shapes[1]:
            widths[node.output[0]] = attributes.get("N", shapes[1][-1])
        elif node.op_type == "Add":
            widths[node.output[0]] = max(widths.get(name, 0) for name in sources)
        index = _ROTARY_TABLES.get((node.domain, node.op_type), len(shapes))
        position_counts += [shape[0] for shape in shapes[index : index + 1] if len(shape) == 2]
        if node.op_type == "GroupQueryAttention" and len(sources) > 2:
            # Its values have the heads of the cache, or else are packed with the queries and keys.
            head_count = attributes.get("kv_num_heads", 0)
            if not sources[2]:
                head_count = 2 * head_count + attributes.get("num_heads", 0)
            head_size = head_size or widths.get(sources[2] or sources[0], 0) // max(1, head_count)
    return config._replace(
        head_size=config.head_size or head_size,
        vocabulary_size=min(filter(None, vocabulary_sizes), default=0),
        position_count=min(filter(None, position_counts), default=0),
    )
