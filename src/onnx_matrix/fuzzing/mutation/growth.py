"""Mutations that add computation to a graph: new steps, near copies and parts of other graphs."""

import functools

from onnx_matrix.fuzzing.mutation.editor import Editor, rename_values
from onnx_matrix.fuzzing.mutation.nodes import (
    change_attribute,
    change_index_constant,
    swap_operands,
)
from onnx_matrix.fuzzing.mutation.whole_graph import is_portable
from onnx_matrix.generation.builder import Value
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.graphs import draw_step
from onnx_matrix.generation.quantized import add_qdq_pair
from onnx_matrix.generation.registry import OPERATOR_GENERATORS
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.tensor import Tensor, get_format

# The operators that optimisers most often fuse into a neighbour, or move across one.
_FUSIBLE_OPS = """
    Transpose Transpose Transpose Add Add Mul Mul Div Sub Relu Clip Cast Reshape Pad Slice Gather
    Concat Squeeze Unsqueeze Expand Shape MatMul Where
""".split()
_MAX_STEP_ATTEMPTS = 4


def _add_step(editor: Editor, x: Value) -> None:
    """Add a random operator or pattern that reads `x`."""
    if get_format(x.dtype).is_float:
        editor.float_dtype = x.dtype
    for _ in range(_MAX_STEP_ATTEMPTS):
        editor.operand_pool, editor.next_operand = [x], x
        if editor.draw_bool(0.08):
            editor.try_step(add_qdq_pair, x)
        elif editor.draw_bool(0.5):
            editor.try_step(OPERATOR_GENERATORS[op := editor.choose(*_FUSIBLE_OPS)], op)
        else:
            editor.try_step(draw_step(editor, ()))
        if any(x.name in node.referenced_names for node in editor.nodes):
            return
        editor.nodes.clear()
    require(False)


def add_consumer(editor: Editor) -> GraphCase:
    """Add a step that reads a result of the node."""
    _add_step(editor, editor.get_value(editor.choose(*editor.node.outputs)))
    return editor.make_mutant()


def insert_producer(editor: Editor) -> GraphCase:
    """Pass a data input of the node through a step that keeps its type and shape."""
    index = editor.draw_from(editor.list_data_indices())
    _add_step(editor, x := editor.get_value(editor.node.inputs[index]))
    y = editor.get_value(editor.nodes[-1].outputs[0])
    require(y.dtype == x.dtype and (y.shape == x.shape or not has_vendor_nodes(editor.graph_case)))
    return editor.replace_input(index, y)


def add_near_copy(editor: Editor) -> GraphCase:
    """Add a copy of the node that differs in one detail, and that must not be merged with it."""
    require(not editor.node.subgraphs and not editor.node.domain)
    mutant = editor.choose(change_attribute, change_index_constant, swap_operands)(editor)
    names = [y for y in editor.node.outputs if y]
    editor.append_node(mutant.nodes[editor.node_index])
    # An optimiser leaves a node alone if it computes an output of the graph.
    for name in (names[0], next(filter(None, editor.nodes[0].outputs))):
        editor.add_node("Transpose", editor.get_value(name))
    return editor.make_mutant()


def splice_donor(editor: Editor) -> GraphCase:
    """Append another graph, in which a result of the node replaces a data input."""
    x, donor = editor.get_value(editor.choose(*editor.node.outputs)), editor.draw_donor()
    require(not has_vendor_nodes(donor) and is_portable(donor, editor.opset))
    replaced = editor.draw_from(
        node.inputs[0]
        for node in donor.nodes
        if node.inputs and node.inputs[0] in donor.feeds[0]
        if donor.feeds[0][node.inputs[0]].dtype == x.dtype
    )
    get_name = functools.cache(
        lambda name: x.name if name == replaced else editor.make_name(name[0])
    )
    for arrays, added in ((editor.constants, donor.constants), (editor.feeds, donor.feeds[0])):
        arrays.update((get_name(name), y) for name, y in added.items() if name != replaced)
    mutant = editor.make_mutant()
    return mutant._replace(
        nodes=[*mutant.nodes, *(rename_values(node, get_name) for node in donor.nodes)],
        outputs=[*(y for y in mutant.outputs if y != x.name), *map(get_name, donor.outputs)],
    )


def share_operand(editor: Editor) -> GraphCase:
    """Replace a data input of the node by another value of its type and shape."""
    index = editor.draw_from(editor.list_data_indices())
    x, graph_case = editor.get_value(editor.node.inputs[index]), editor.graph_case
    earlier = (y for node in graph_case.nodes[: editor.node_index] for y in node.outputs)
    name = editor.draw_from(
        name
        for name in (*graph_case.arrays, *earlier)
        if name != x.name and type(y := editor.values.get(name)) is Tensor
        if (y.dtype, y.shape) == (x.dtype, x.shape)
    )
    return editor.replace_input(index, editor.get_value(name))


def has_vendor_nodes(graph_case: GraphCase) -> bool:
    """Return whether a node is outside the standard domain, where few shapes are specified."""
    return any(node.domain for node in graph_case.graph.iterate_nodes())
