"""Finds the equations that a graph imposes on the dynamic dimensions of its inputs."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx

from onnx_matrix.cases.graphs import get_attribute, get_input_name
from onnx_matrix.cases.models.dimensions import DeclaredShape, Dimension, Role, get_tensor_type

type _Size = int | str | None
type InferredShapes = dict[str, Sequence[_Size]]

# Inputs meet in the first layers, and shape inference takes a second for 6,000 nodes.
_MAX_INFERRED_NODES = 1500
_BROADCASTING_OPS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Mean", "Max", "Min", "Where", "PRelu"),
    *("And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
# The positions of the query and the past key among the inputs, and of the present key.
_CACHED_ATTENTION_OPS = {
    ("com.microsoft", "GroupQueryAttention"): (0, 3, 1),
    ("com.microsoft", "MultiHeadAttention"): (0, 6, 1),
}


class Relation(NamedTuple):
    """`total` is the sum of `terms`. A name that no input has is of an intermediate value."""

    total: str
    terms: tuple[int | str, ...]


def find_relations(
    model: onnx.ModelProto, shapes: InferredShapes, dimensions: list[Dimension]
) -> list[Relation]:
    """Return the relations among `dimensions`, given the inferred `shapes` of `model`.

    Where they conflict, an earlier one takes precedence.
    """
    relations = [
        *_parse_expressions({item.name for item in dimensions}),
        *_iterate_graph_relations(model, shapes),
        *_relate_mask_to_cache(dimensions),
    ]
    return list(dict.fromkeys(item for item in relations if item.total not in item.terms))


def _parse_expressions(names: set[str]) -> Iterator[Relation]:
    """Yield a relation for each of `names` that is a sum, such as `past + 2*new - 1`."""
    for name in sorted(names):
        terms: list[int | str] = []
        for term in map(str.strip, re.sub(r"-\s*(?=\d+\s*(\+|$))", "+-", name).split("+")):
            if re.fullmatch(r"-?\d{1,9}", term):
                terms.append(int(term))
            elif product := re.fullmatch(r"(\d{1,3})\s*\*\s*(\w+)", term):
                terms += [product[2]] * int(product[1])
            else:
                terms.append(term)
        if len(terms) > 1 and not names.isdisjoint(terms):
            yield Relation(name, tuple(terms))


def _relate_mask_to_cache(dimensions: list[Dimension]) -> Iterator[Relation]:
    """Yield that a decoder's mask spans its cache and its new tokens, as names alone suggest."""
    masks = [item for item in dimensions if "mask" in item.input_name.casefold()]
    past, new = (
        [item.name for item in dimensions if item.role is role and item not in masks][:1]
        for role in (Role.CACHE_LENGTH, Role.LENGTH)
    )
    for mask in masks:
        if past and new and mask.is_last_axis and mask.role is Role.LENGTH:
            yield Relation(mask.name, (*past, *new))


def infer_shapes(model: onnx.ModelProto, input_shapes: dict[str, DeclaredShape]) -> InferredShapes:
    """Return the symbolic shape of each value that onnx can infer from `input_shapes` alone."""
    if not any(isinstance(size, str) for shape in input_shapes.values() for size in shape):
        return {}
    partial = onnx.ModelProto(ir_version=max(4, model.ir_version), opset_import=model.opset_import)
    partial.graph.node.extend(model.graph.node[:_MAX_INFERRED_NODES])
    partial.graph.initializer.extend(model.graph.initializer)
    for value in model.graph.input:
        if value.name in input_shapes:
            copy = partial.graph.input.add(name=value.name, type=value.type)
            if value.type.HasField("tensor_type"):
                element_type = value.type.tensor_type.elem_type
                declared = onnx.helper.make_tensor_type_proto(
                    element_type, input_shapes[value.name]
                )
                copy.type.CopyFrom(declared)
    try:
        graph = onnx.shape_inference.infer_shapes(partial, data_prop=True).graph
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError:
        graph = partial.graph  # The runtime reports a malformed model.
    shapes: InferredShapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    return shapes | _read_shapes([*graph.input, *graph.value_info])


def _read_shapes(values: Sequence[onnx.ValueInfoProto]) -> InferredShapes:
    """Return the shape of each of `values` that has one, with None for an unknown size."""
    return {
        value.name: [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or None
            for dim in get_tensor_type(value).shape.dim
        ]
        for value in values
        if value.type.tensor_type.HasField("shape")
    }


def _iterate_graph_relations(model: onnx.ModelProto, shapes: InferredShapes) -> Iterator[Relation]:
    """Yield the relations that the nodes of `model` require, given the inferred `shapes`."""
    annotated = _read_shapes(model.graph.value_info) | shapes
    outputs = _read_shapes(model.graph.output)
    declared_sums = []  # Exporters often declare wrong names for outputs, so these come last.
    for node in model.graph.node[:_MAX_INFERRED_NODES]:
        operands = [shapes.get(name, ()) for name in node.input]
        result = shapes.get(node.output[0], ()) if node.output else ()
        if positions := _CACHED_ATTENTION_OPS.get((node.domain, node.op_type)):
            query, past = (annotated.get(get_input_name(node, x), ()) for x in positions[:2])
            present = outputs.get([*node.output, ""][positions[2]], ())
            if len(query) == 3 and len(past) == len(present) == 4:
                declared_sums += _relate_sum(present[2], [past[2], query[1]])
        elif node.op_type == "Concat" and result and {*map(len, operands)} == {len(result)}:
            axis = get_attribute(node, "axis", 0) % len(result)
            for index, (size, *sizes) in enumerate(zip(result, *operands, strict=True)):
                yield from _relate_sum(size, sizes) if index == axis else _equate(size, *sizes)
            if len(declared := outputs.get(node.output[0], ())) == len(result):
                declared_sums += _relate_sum(declared[axis], [x[axis] for x in operands])
        elif node.op_type in _BROADCASTING_OPS and not get_attribute(node, "broadcast", 0):
            for column in itertools.zip_longest(*map(reversed, [result, *operands])):
                yield from _equate(*(size for size in column if size != 1))
        elif len(operands) > 1 and all(operands[:2]):
            yield from _equate(*_get_contracted_sizes(node, *operands[:2]))
    yield from declared_sums


def _get_contracted_sizes(
    node: onnx.NodeProto, left: Sequence[_Size], right: Sequence[_Size]
) -> list[_Size]:
    """Return the two sizes that `node` sums over, if it is a product of `left` and `right`."""
    if node.op_type in ("MatMul", "MatMulInteger"):
        return [left[-1], right[-2:][0]]
    if node.op_type == "MatMulNBits":
        return [left[-1], get_attribute(node, "K", None)]
    if node.op_type == "Gemm" and len(left) == len(right) == 2:
        is_left_transposed, is_right_transposed = (
            bool(get_attribute(node, name, 0)) for name in ("transA", "transB")
        )
        return [left[not is_left_transposed], right[is_right_transposed]]
    if node.op_type in ("Conv", "ConvInteger") and len(left) == len(right) > 2:
        group_count = get_attribute(node, "group", 1)
        return [left[1], right[1] * group_count if isinstance(right[1], int) else None]
    return []


def _equate(*sizes: _Size) -> Iterator[Relation]:
    """Yield the relations that make the known `sizes` equal."""
    for left, right in itertools.combinations(dict.fromkeys(filter(None, sizes)), 2):
        yield from _relate_sum(left, [right]) or _relate_sum(right, [left])


def _relate_sum(total: _Size, terms: Sequence[_Size]) -> list[Relation]:
    """Return the relation of `total` to `terms`, unless `total` is fixed or a term is unknown."""
    known_terms = tuple(filter(None, terms))
    is_known = isinstance(total, str) and len(known_terms) == len(terms)
    return [Relation(str(total), known_terms)] if is_known else []
