"""Mutations of a whole graph: a type, a size or the opset."""

from typing import Any

import numpy as np

from onnx_matrix.fuzzing.mutation.editor import Editor
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.graphs import OPSETS
from onnx_matrix.generation.values import FLOATS, INT8, INT64, INTEGERS, UINT8
from onnx_matrix.reduction.editing import list_data_axes, resize_axes, transform_arrays
from onnx_matrix.reduction.simplifications import replace_dtype
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.registry import get_schema
from onnx_matrix.reference.tensor import get_format

_QUANTIZED_DTYPES = (INT8, UINT8, np.dtype(np.int16), np.dtype(np.uint16))
# Besides small sizes, those around the widths of vector registers and tiles.
_SIZES = (0, 1, 1, 1, 2, 3, 4, 7, 8, 15, 16, 16, 17, 31, 32, 33, 64, 65, 129)
_MAX_ADDED_ELEMENTS = 8000


def change_dtype(editor: Editor) -> GraphCase:
    """Replace the type of a data input of the node, throughout the graph."""
    old = editor.get_value(editor.node.inputs[editor.draw_from(editor.list_data_indices())]).dtype
    require(old.kind not in "Ob")
    if not get_format(old).is_float:
        dtypes = _QUANTIZED_DTYPES if old in _QUANTIZED_DTYPES else (*INTEGERS, *FLOATS[:3])
    else:
        dtypes = (*dict.fromkeys(FLOATS), *FLOATS[-8:-1], *INTEGERS[:4])
    return replace_dtype(editor.graph_case, old, editor.draw_from(x for x in dtypes if x != old))


def change_opset(editor: Editor) -> GraphCase:
    """Select an opset in which the node has another version."""
    op = editor.node.qualified_op
    version = editor.get_schema(op).version
    opset = editor.draw_from(
        opset for opset in OPSETS if (schema := get_schema(op, opset)) and schema.version != version
    )
    require(is_portable(editor.graph_case, opset))
    return editor.graph_case._replace(opset=opset)


def is_portable(graph_case: GraphCase, opset: int) -> bool:
    """Return whether the reference can tell if `graph_case` is valid in `opset`.

    It accepts negative indices before opset 11.
    """
    for node in graph_case.nodes:
        old, new = (get_schema(node.qualified_op, item) for item in (graph_case.opset, opset))
        if not old or not new:
            return False
        if node.subgraphs or (old != new and opset < 11 <= graph_case.opset):
            return False
    return True


def change_size(editor: Editor) -> GraphCase:
    """Give all axes that have the size of one of the node's another size, or only one of them."""
    shape = editor.get_value(editor.node.inputs[editor.draw_input_index()]).shape
    old_size = editor.draw_from(shape)
    size = editor.draw_from(size for size in _SIZES if size != old_size)
    require(axes := [x for x, n in list_data_axes(editor.graph_case).items() if n == old_size])
    if editor.draw_bool(0.6 if old_size == 1 else 0.2):
        axes = [editor.choose(*axes)]
    for name, array in editor.graph_case.arrays.items():
        growth = (size / max(1, old_size)) ** sum(name == axis[0] for axis in axes)
        require(array.size * (growth - 1) <= _MAX_ADDED_ELEMENTS)
    return replace_size(resize_axes(editor.graph_case, dict.fromkeys(axes, size)), old_size, size)


def replace_size(graph_case: GraphCase, old_size: int, size: int) -> GraphCase:
    """Return `graph_case` with `size` for `old_size` in the target shape of each Reshape."""

    def replace_in_shape(shape: Any) -> Any:
        return np.where(shape == old_size, size, shape).astype(INT64)

    names = [x for node in graph_case.nodes if node.op == "Reshape" for x in node.inputs[1:]]
    return transform_arrays(graph_case, dict.fromkeys(names if size else (), replace_in_shape))
