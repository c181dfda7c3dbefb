"""Mutations of one node: its operator, its attributes and its operands."""

from typing import Any

import numpy as np

from onnx_matrix.fuzzing.mutation.editor import BROADCASTING_OPS, Editor
from onnx_matrix.generation.attributes import ATTRIBUTE_CHOICES
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.values import INT32, INT64, draw_array
from onnx_matrix.reduction.editing import remove_input, set_attributes
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.tensor import get_format

# The operators of each line take the same inputs.
_SIBLINGS = {
    op: line.split()
    for line in (
        "Add Sub Mul Div Min Max Pow Sum Mean PRelu Mod",
        "Equal Less Greater LessOrEqual GreaterOrEqual",
        "And Or Xor",
        "Relu LeakyRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign Gelu",
        "Neg Abs Sign Floor Ceil Round Sqrt Reciprocal Exp Erf Identity",
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare "
        "ReduceLogSum ReduceLogSumExp",
        "Softmax LogSoftmax Hardmax",
        "MaxPool AveragePool LpPool",
        "GlobalMaxPool GlobalAveragePool GlobalLpPool",
        "MatMul Gemm",
        "LayerNormalization RMSNormalization",
    )
    for op in line.split()
}
# The integer attributes that any neighbouring value may replace.
_GEOMETRIC_ATTRIBUTES = set(
    """axis axes perm pads strides dilations output_padding starts ends transA transB batch_dims
    batch_axis time_axis keepdims""".split()
)
_GEOMETRIC_DEFAULTS = {"axis": 0, "transA": 0, "transB": 0, "keepdims": 1}
# The inputs that are indices of which any neighbouring value is valid or clearly invalid.
_GEOMETRIC_INPUTS = set("axes axis pads starts ends steps repeats indices shape k".split())
_DISTRIBUTIONS = "rare rare rare normal integer positive wide ties zeros ones".split()
_SCALARS = (0, 1, 1, -1, 2, 0.5, 3, -2, 6, 0.125)


def replace_operator(editor: Editor) -> GraphCase:
    """Replace the node's operator by a similar one, which keeps the attributes that it has."""
    op = editor.draw_from(op for op in _SIBLINGS.get(editor.node.op, ()) if op != editor.node.op)
    names = editor.get_schema(op).attributes
    attributes = {key: x for key, x in editor.node.attributes.items() if key in names}
    return editor.make_mutant(editor.node._replace(op=op, attributes=attributes))


def change_attribute(editor: Editor) -> GraphCase:
    """Give an attribute of the node another value, or omit it."""
    node, required = editor.node, editor.get_schema(editor.node.qualified_op).attributes
    choices = {
        name: ATTRIBUTE_CHOICES.get(f"{node.op}.{name}") or ATTRIBUTE_CHOICES.get(name, ())
        for name in required
    }
    old_values = _GEOMETRIC_DEFAULTS | dict(node.attributes)
    name = editor.draw_from(
        name
        for name in required
        if choices[name] or (name in _GEOMETRIC_ATTRIBUTES and name in old_values)
    )
    value: Any = old_values.get(name)
    if name in node.attributes and not required[name] and editor.draw_bool(0.2):
        value = None
    elif choices[name]:
        value = editor.draw_from(item for item in choices[name] if item != value)
    elif name.startswith("trans"):
        value = 1 - value
    elif name == "perm":
        value = editor.random.sample(value, len(value))
    else:
        value = _perturb_integers(editor, np.array(value)).tolist()
        require(name not in ("strides", "dilations") or min(value) > 0)
        require(not name.startswith(("pads", "output", "batch")) or np.min(value) >= 0)
    # Runtimes reject this unless Resize is cubic or antialiased, where alone it has an effect.
    require(name != "exclude_outside" or not value)
    return editor.make_mutant(set_attributes(node, **{name: value}))


def change_index_constant(editor: Editor) -> GraphCase:
    """Change one element of an array that the node takes as axes, pads, bounds or indices."""
    formals = editor.get_schema(editor.node.qualified_op).inputs
    index, array = editor.draw_from(
        (index, array)
        for index, (formal, name) in enumerate(zip(formals, editor.node.inputs, strict=False))
        if formal.name in _GEOMETRIC_INPUTS
        if (array := editor.graph_case.arrays.get(name)) is not None
        if array.dtype in (INT32, INT64)
    )
    return editor.replace_input(index, editor.make_value(_perturb_integers(editor, array)))


def _perturb_integers(editor: Editor, array: Any) -> Any:
    """Return a copy of `array` in which one element has a nearby value."""
    require(array.size)
    array, index = array.copy(), editor.draw_int(0, array.size - 1)
    old = int(array.flat[index])
    old = old if abs(old) < 1000 else 0
    array.flat[index] = editor.choose(old + 1, old + 1, old - 1, old + 2, -old, -1, 0, 1)
    return array


def swap_operands(editor: Editor) -> GraphCase:
    """Exchange two data inputs of the node."""
    require(len(indices := editor.list_data_indices()) > 1 and "Conv" not in editor.node.op)
    inputs, (first, second) = list(editor.node.inputs), editor.random.sample(indices, 2)
    inputs[first], inputs[second] = inputs[second], inputs[first]
    return editor.make_mutant(editor.node._replace(inputs=inputs))


def drop_optional_input(editor: Editor) -> GraphCase:
    """Omit an optional input of the node."""
    formals, node = editor.get_schema(editor.node.qualified_op).inputs, editor.node
    require(not node.subgraphs)
    index = editor.draw_from(
        index
        for index, (formal, name) in enumerate(zip(formals, node.inputs, strict=False))
        if name and formal.is_optional
    )
    return editor.make_mutant(remove_input(node, index))


def change_broadcasting(editor: Editor) -> GraphCase:
    """Give an array of a broadcasting node another rank, or other dimensions of size 1."""
    require(editor.node.op in BROADCASTING_OPS)
    x = editor.get_value(editor.node.inputs[index := editor.draw_input_index()])
    require(x.name in editor.graph_case.arrays and x.tensor.data.size)
    if editor.node.op in ("MatMul", "Gemm") and index < 2:
        vector = [x.shape[-1 if index == 0 or x.rank < 2 else -2]]
        shape = editor.choose(vector, x.shape[-2:], [1, *x.shape], [2, *x.shape])
    elif editor.draw_bool(0.4):
        shape = [*editor.choose([1], [1], [1, 1], [2]), *x.shape]
    else:
        shape = editor.draw_broadcast_shape(editor.get_value(editor.node.outputs[0]).shape)
    y = editor.make_value(np.resize(x.tensor.array, shape), None, x.name in editor.constants)
    return editor.replace_input(index, y)


def redraw_values(editor: Editor) -> GraphCase:
    """Give a data array of the node other values, most often extreme ones."""
    index = editor.draw_from(editor.list_data_indices())
    x = editor.get_value(editor.node.inputs[index])
    require(x.name in editor.graph_case.arrays and x.dtype != object)
    if x.tensor.data.size == 1 and editor.draw_bool(0.7):
        number, limits = editor.choose(*_SCALARS), get_format(x.dtype)
        require(limits.low <= number <= limits.high)
        array = np.full(x.shape, number).astype(x.dtype)
    else:
        array = draw_array(editor.random, x.shape, x.dtype, editor.choose(*_DISTRIBUTIONS))
    return editor.replace_input(index, editor.make_value(array, None, x.name in editor.constants))
