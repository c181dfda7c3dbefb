"""Detecting nodes that fell back from the requested device to the CPU, except shape arithmetic."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import onnx
import onnx.inliner

from onnx_matrix.cases.graphs import iterate_nodes, iterate_subgraphs
from onnx_matrix.cases.metadata import get_opset_versions

# Each node's name, its operator, and whether it ran on the device.
Placement = Sequence[tuple[str, str, bool]]

_SHAPE_OPS = {"Shape", "Size"}
# What exporters apply to shapes. An operator that can turn a shape into bulk data is not here.
_SHAPE_ARITHMETIC_OPS = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Clip", "Floor", "Ceil"),
    *("Sqrt", "Pow", "Reciprocal", "ReduceProd", "ReduceSum", "ReduceMin", "ReduceMax"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Where"),
    *("Cast", "CastLike", "Identity", "Gather", "Slice", "Split", "Concat", "Reshape"),
    *("Squeeze", "Unsqueeze", "Transpose"),
}
_MAX_RANK = 16


def has_only_shape_ops(model: onnx.ModelProto) -> bool:
    """Return whether `model` has Shape or Size nodes, and no others except Constant.

    A runtime may fold such a model to a constant, and then runs no node on any device.
    """
    ops = {node.op_type for node in model.graph.node} - {"Constant"}
    return bool(ops) and ops <= _SHAPE_OPS


def find_cpu_fallback_ops(model: onnx.ModelProto, placement: Placement) -> set[str]:
    """Return the operators that `placement` puts on the CPU, except for shape arithmetic."""
    graph = _inline_functions(model, {op for _, op, _ in placement}).graph
    nodes, compute_nodes = list(iterate_nodes(graph.node)), _find_compute_nodes(graph, [set()] * 4)
    # An adapter may name a node that has no name after its first output.
    compute_names = {node.name or "".join(node.output[:1]) for node in compute_nodes} - {""}
    shape_names = {node.name or "".join(node.output[:1]) for node in nodes} - compute_names - {""}
    compute_counts = Counter(node.op_type for node in compute_nodes)
    shape_counts = Counter(node.op_type for node in nodes) - compute_counts
    device_counts = Counter(op for _, op, is_on_device in placement if is_on_device)
    cpu_nodes = [
        (name, op)
        for name, op, is_on_device in placement
        if not is_on_device and name not in shape_names
    ]
    # A node with an unknown name is identified by its operator. It is shape arithmetic if the
    # device ran as many nodes of that operator as the graph has compute nodes.
    return {
        op
        for name, op in cpu_nodes
        if name in compute_names or not shape_counts[op] or device_counts[op] < compute_counts[op]
    }


def _inline_functions(model: onnx.ModelProto, kernel_ops: set[str]) -> onnx.ModelProto:
    """Return `model` with its functions, and function operators not in `kernel_ops`, inlined.

    Return `model` unchanged if inlining fails.
    """
    version = get_opset_versions(model).get("", 1)
    functions = {(item.domain, item.name) for item in model.functions}
    for op in (
        {node.op_type for node in iterate_nodes(model.graph.node)}
        - kernel_ops
        - _SHAPE_ARITHMETIC_OPS
    ):
        with suppress(onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(op, version)
            if schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
                functions.add(("", op))
    with suppress(
        RuntimeError, ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError
    ):
        if functions:
            inferred_model = onnx.shape_inference.infer_shapes(model)
            return onnx.inliner.inline_selected_functions(
                inferred_model, sorted(functions), inline_schema_functions=True
            )
    return model


def _find_compute_nodes(
    graph: onnx.GraphProto, outer_name_sets: Sequence[set[str]]
) -> list[onnx.NodeProto]:
    """Return the nodes of `graph` and its subgraphs, except constants and shape arithmetic.

    `outer_name_sets` has the enclosing graphs' shapes, ranks, constants and shape inputs.
    """
    # Sibling subgraphs may use one name for different values, so each gets copies. `ranks` holds
    # the shapes of shapes, from which ConstantOfShape can only make another shape.
    shapes, ranks, constants, shape_inputs = name_sets = [set(names) for names in outer_name_sets]
    small_initializers = {tensor.name for tensor in graph.initializer if _is_small(tensor.dims)}
    inputs = {value.name for value in graph.input}
    constants |= {"", *(small_initializers - inputs)}
    # Inputs such as CenterCropPad's `shape`. They count as data unless combined with a shape.
    shape_inputs |= (small_initializers & inputs) | {
        value.name
        for value in graph.input
        if (tensor := value.type.tensor_type).elem_type == onnx.TensorProto.INT64
        and len(tensor.shape.dim) == 1
        and 0 < tensor.shape.dim[0].dim_value <= _MAX_RANK
    }
    compute_nodes = []
    for node in graph.node:
        for subgraph in iterate_subgraphs(node):
            compute_nodes += _find_compute_nodes(subgraph, name_sets)
        data_inputs = {name for name in node.input if name not in shapes and name not in constants}
        if node.op_type == "Constant":
            if all(_is_small(attribute.t.dims) for attribute in node.attribute):
                constants.update(node.output)
        elif node.op_type in _SHAPE_OPS:
            shapes.update(node.output)
            ranks.update(() if data_inputs else node.output)
        elif (
            node.op_type in _SHAPE_ARITHMETIC_OPS
            and (
                not data_inputs
                or (data_inputs <= shape_inputs and not shapes.isdisjoint(node.input))
            )
        ) or (
            node.op_type == "ConstantOfShape"
            and (node.input[0] in ranks or _is_rank(graph, node.input[0]))
        ):
            shapes.update(node.output)
        else:
            compute_nodes.append(node)
    return compute_nodes


def _is_rank(graph: onnx.GraphProto, name: str) -> bool:
    """Return whether `name` is a constant that may be an exporter's folded shape of a shape."""
    tensors = [
        *(tensor for tensor in graph.initializer if tensor.name == name),
        *(
            item.t
            for node in graph.node
            if node.op_type == "Constant" and name in node.output
            for item in node.attribute
        ),
    ]
    return any(
        list(tensor.dims) == [1]
        and not tensor.external_data
        and onnx.numpy_helper.to_array(tensor)[0] <= _MAX_RANK
        for tensor in tensors
    )


def _is_small(dims: Sequence[int]) -> bool:
    """Return whether a tensor with `dims` is small enough to be an operand of shape arithmetic."""
    return len(dims) <= 2 and all(size <= _MAX_RANK for size in dims)
