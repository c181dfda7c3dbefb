"""Mutations of what surrounds a node, after which it still computes the same values.

They test the conditions of an optimiser's rewrite, and its interplay with other rewrites.
"""

import numpy as np

from onnx_matrix.fuzzing.mutation.editor import Editor, rename_values
from onnx_matrix.generation.builder import Value
from onnx_matrix.generation.graph_case import GraphCase, can_be_output
from onnx_matrix.generation.values import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from onnx_matrix.reduction.editing import convert_to_constant, convert_to_inputs
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.graph import Graph, Node
from onnx_matrix.reference.registry import get_element_type
from onnx_matrix.reference.tensor import get_format

_MAX_CONSTANT_NODE_ELEMENTS = 4000


def expose_value(editor: Editor) -> GraphCase:
    """Make a result that the node reads or writes an output of the graph."""
    graph_case = editor.graph_case
    name = editor.draw_from(
        name
        for name in (*editor.node.inputs, *editor.node.outputs)
        if name and name not in graph_case.arrays and name not in graph_case.outputs
        if can_be_output(editor.values[name])
    )
    return editor.make_mutant(outputs=[name])


def toggle_constant(editor: Editor) -> GraphCase:
    """Turn a constant of the node into an input of the graph, or the reverse."""
    name = editor.draw_from(name for name in editor.node.inputs if name in editor.graph_case.arrays)
    if name in editor.constants:
        require(not editor.node.domain)  # A vendor's operator may need a constant.
        return convert_to_inputs(editor.graph_case, [name])
    return convert_to_constant(editor.graph_case, name)


def use_constant_node(editor: Editor) -> GraphCase:
    """Give the node one of its initializers as the result of a Constant node."""
    x = editor.get_value(editor.node.inputs[index := editor.draw_input_index()])
    require(x.name in editor.constants and x.tensor.data.size <= _MAX_CONSTANT_NODE_ELEMENTS)
    return editor.replace_input(index, editor.add_node("Constant", value=editor.constants[x.name]))


def reroute_input(editor: Editor) -> GraphCase:
    """Pass an input of the node through nodes that cancel out."""
    indices = editor.list_data_indices()
    use_any = not indices or (editor.draw_bool(0.15) and not editor.node.domain)
    index = editor.draw_input_index() if use_any else editor.choose(*indices)
    return editor.replace_input(
        index, _add_round_trip(editor, editor.get_value(editor.node.inputs[index]))
    )


def _add_round_trip(editor: Editor, x: Value) -> Value:
    """Add nodes whose result equals `x`. The first is folded into `x` if that is an array."""

    def add_first(op: str, **parameters: object) -> Value:
        y = editor.add_node(op, x, **parameters)
        if x.name not in editor.graph_case.arrays or editor.draw_bool(0.2):
            return y
        return editor.make_value(y.tensor.array, constant_probability=x.name in editor.constants)

    kind = editor.draw_int(0, 11)
    if kind < 4:
        require(x.rank > 1)
        axes = list(range(x.rank))
        perm = editor.choose(
            editor.random.sample(axes, x.rank),
            [*axes[:-2], axes[-1], axes[-2]],
            [0, *axes[2:], 1],
        )
        inverse = np.argsort(perm).tolist()
        return editor.add_node("Transpose", add_first("Transpose", perm=perm), perm=inverse)
    if kind < 6:
        require(x.dtype != object)
        is_float = get_format(x.dtype).is_float
        dtype = editor.choose(
            *((FLOAT16, FLOAT32, FLOAT64) if is_float else (INT32, INT64, FLOAT32))
        )
        require(x.tensor.is_exact and np.array_equal(x.tensor.array.astype(dtype), x.tensor.array))
        y = add_first("Cast", to=get_element_type(dtype))
        return editor.add_node("Cast", y, to=get_element_type(x.dtype))
    if kind < 8:
        require(x.tensor.data.size)
        y = add_first("Reshape", shape=editor.choose([-1], [1, -1], [-1, *x.shape[-1:]]))
        is_computed = x.rank and editor.draw_bool(0.3)
        shape = editor.add_node("Shape", x, **_omit_range(editor)) if is_computed else x.shape
        return editor.add_node("Reshape", y, shape=shape)
    if kind == 8:
        axes = [editor.draw_axis(x.rank + 1)]
        return editor.add_node("Squeeze", add_first("Unsqueeze", axes=axes), axes=axes)
    if kind == 9:
        axis = editor.draw_axis(x.rank)
        require(x.shape[axis] > 1)
        sizes = [size := editor.draw_int(1, x.shape[axis] - 1), x.shape[axis] - size]
        parts = editor.add_multi_output_node("Split", x, outputs=2, axis=axis, split=sizes)
        return editor.add_node("Concat", *parts, axis=axis)
    if kind == 10:
        return editor.add_node("Expand", x, shape=x.shape)
    return editor.add_node("Identity", x)


def _omit_range(editor: Editor) -> dict[str, None]:
    """Return the parameters with which Shape gives every dimension."""
    return dict.fromkeys(editor.get_schema("Shape").attributes)


def nest_graph(editor: Editor) -> GraphCase:
    """Move the nodes into both branches of an If, which read the arrays from the outer scope."""
    graph_case = editor.graph_case
    require(not any(node.subgraphs for node in graph_case.nodes))
    attributes = {}
    for key in ("then_branch", "else_branch"):
        names = {y: editor.make_name("v") for node in graph_case.nodes for y in node.outputs}
        names |= {name: name for name in graph_case.arrays}
        nodes = [rename_values(node, names.__getitem__) for node in graph_case.nodes]
        outputs = {names[y]: declared for y, declared in graph_case.graph.outputs.items()}
        attributes[key] = Graph(nodes, {}, {}, outputs)
    condition = editor.make_value(editor.draw_bool(0.5), BOOL, 0.5)
    results = [editor.make_name("v") for _ in graph_case.outputs]
    node = Node("If", [condition.name], results, attributes)
    return editor.make_mutant()._replace(nodes=[node], outputs=results)
