"""Simplifications of a graph case that keep its nodes: attributes, types, values and shapes.

Each of SIMPLIFICATIONS yields unevaluated candidates, which may be invalid.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.values import FLOAT32, INT32, UINT8
from onnx_matrix.reduction.editing import (
    convert_to_inputs,
    find_schema,
    get_all_arrays,
    get_data_arrays,
    iterate_node_sites,
    list_all_nodes,
    list_data_axes,
    list_formals,
    list_optional_attributes,
    map_subgraphs,
    remove_input,
    reshape_arrays,
    resize_axes,
    set_attributes,
    transform_arrays,
)
from onnx_matrix.reduction.operator_forms import iterate_forms_without, iterate_smaller_forms
from onnx_matrix.reduction.tables import iterate_smaller_tables
from onnx_matrix.reference.graph import Graph, Node, TensorType
from onnx_matrix.reference.registry import get_dtype, get_element_type
from onnx_matrix.reference.simulation import Array
from onnx_matrix.reference.tensor import Tensor, get_format

# A case at an older opset loads in more releases. Each of these begins a new IR version.
COMMON_OPSETS = (13, 17, 19, 21)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
LARGE_MAGNITUDE = 50
# If a bug depends on an attribute but not on its value, these make its shrunk cases identical.
_SIMPLER_ATTRIBUTE_VALUES = {
    "cubic": "linear",
    "bicubic": "bilinear",
    "not_smaller": "not_larger",
    "SAME_LOWER": "SAME_UPPER",
    "ceil": "floor",
    "round_prefer_ceil": "floor",
    "reflection": "border",
    "wrap": "edge",
    "reflect": "edge",
    "mul": "add",
    "max": "add",
    "min": "max",
    "RIGHT": "LEFT",
    "pytorch_half_pixel": "asymmetric",
    "half_pixel_symmetric": "asymmetric",
    "align_corners": "asymmetric",
}


def _remove_attributes(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates without a node's optional attributes: all of them, then one at a time."""
    for site in iterate_node_sites(graph_case):
        optional = list_optional_attributes(site.node, graph_case.opset)
        if len(optional) > 1:
            yield site.replace(set_attributes(site.node, **dict.fromkeys(optional)))
        for name in optional:
            yield from iterate_forms_without(graph_case, site, name)


def _simplify_attributes(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates with a simpler or smaller attribute, or with per-tensor quantization."""
    for site in iterate_node_sites(graph_case):
        for name, value in site.node.attributes.items():
            if isinstance(value, str) and (simpler := _SIMPLER_ATTRIBUTE_VALUES.get(value)):
                yield site.replace(set_attributes(site.node, **{name: simpler}))
        yield from iterate_smaller_forms(graph_case, site)
        yield from map(site.replace, iterate_smaller_tables(site.node))
        yield from quantize_per_tensor(graph_case, site.node)


def quantize_per_tensor(graph_case: GraphCase, node: Node) -> Iterator[GraphCase]:
    """Yield a candidate with a scalar for the scale of `node`, if that is an array with axes."""

    def remove_axis(other: Node) -> Node:
        shares_scale = other.inputs[1:2] == node.inputs[1:2]
        return set_attributes(other, axis=None, block_size=None) if shares_scale else other

    if node.op in ("QuantizeLinear", "DequantizeLinear") and np.ndim(
        get_all_arrays(graph_case).get(node.inputs[1], 0)
    ):
        graph_case = map_subgraphs(
            graph_case._replace(nodes=[*map(remove_axis, graph_case.nodes)]),
            lambda body: body._replace(nodes=[*map(remove_axis, body.nodes)]),
        )
        transforms = dict.fromkeys(node.inputs[1:], lambda x: x.flat[0] if x.size else x)
        yield transform_arrays(graph_case, transforms)


def _remove_inputs_and_outputs(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates in which a node lacks an optional or variadic input, or its last output."""
    for node, replace in iterate_node_sites(graph_case):
        for index, formal in reversed(list(enumerate(list_formals(node, graph_case.opset)))):
            is_spare = formal.is_variadic and index and not node.subgraphs  # A body needs them all.
            if node.inputs[index] and (formal.is_optional or is_spare):
                yield replace(remove_input(node, index, formal.is_variadic))
        schema = find_schema(node, graph_case.opset)
        if len(node.outputs) > 1 and (not schema or schema.outputs[-1].is_optional):
            outputs = list(node.outputs[:-1])
            while outputs and not outputs[-1]:
                outputs.pop()
            yield replace(node._replace(outputs=outputs))


def list_dtypes(graph_case: GraphCase) -> list[Any]:
    """Return the distinct dtypes of the data arrays and the type attributes of `graph_case`."""
    attribute_dtypes = (
        get_dtype(element_type)
        for node in list_all_nodes(graph_case)
        for key in _TYPE_ATTRIBUTES
        if isinstance(element_type := node.attributes.get(key), int) and element_type
    )
    array_dtypes = (x.dtype for x in get_data_arrays(graph_case).values())
    return list(dict.fromkeys([*array_dtypes, *attribute_dtypes]))


def _simplify_dtypes(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates with one dtype replaced by a preferred one: float32, int32, then uint8.

    In a quantized graph uint8 comes before int32, which no real model has for its activations.
    """
    is_quantized = any("uantize" in node.op for node in list_all_nodes(graph_case))
    preferred = [FLOAT32, UINT8, INT32] if is_quantized else [FLOAT32, INT32, UINT8]
    for old_dtype in list_dtypes(graph_case):
        for dtype in preferred[: preferred.index(old_dtype) if old_dtype in preferred else None]:
            yield replace_dtype(graph_case, old_dtype, dtype)


def replace_dtype(graph_case: GraphCase, old_dtype: Any, new_dtype: Any) -> GraphCase:
    """Replace `old_dtype` in the data arrays, the attributes and the subgraphs' types."""

    def replace_attributes(node: Node) -> Node:
        old_type, new_type = get_element_type(old_dtype), get_element_type(new_dtype)
        keys = [key for key in _TYPE_ATTRIBUTES if node.attributes.get(key) == old_type]
        changes: dict[str, Any] = dict.fromkeys(keys, new_type)
        for key, x in node.attributes.items():
            if isinstance(x, np.ndarray) and x.dtype == old_dtype and "float" in x.dtype.name:
                plain_key = key.removesuffix("_as_tensor")  # That form is only for float64.
                changes[key] = x.astype(new_dtype) if plain_key == key else None
                changes |= {} if plain_key == key else {plain_key: x.ravel().tolist()}
        return set_attributes(node, **changes)

    def replace_in_body(body: Graph) -> Graph:
        inputs, outputs = (
            {
                name: TensorType(new_dtype if item.dtype == old_dtype else item.dtype, item.dims)
                for name, item in declared.items()
            }
            for declared in (body.inputs, body.outputs)
        )
        nodes = [*map(replace_attributes, body.nodes)]
        return body._replace(nodes=nodes, inputs=inputs, outputs=outputs)

    def convert_array(x: Array) -> Array:
        if x.dtype == object:  # Equal strings become equal numbers.
            x = np.unique(x.astype(str), return_inverse=True)[1].reshape(x.shape)
        return x.astype(new_dtype)

    names = [name for name, x in get_data_arrays(graph_case).items() if x.dtype == old_dtype]
    converted = transform_arrays(graph_case, dict.fromkeys(names, convert_array))
    converted = map_subgraphs(converted, replace_in_body)
    return converted._replace(nodes=[*map(replace_attributes, converted.nodes)])


def make_small_integers(x: Array, allow_negative: bool = True) -> Array:
    """Return small integers with the shape and dtype of `x`."""
    cycle = [1, 3, -2, 2, -1] if allow_negative and get_format(x.dtype).low < 0 else [1, 3, 2]
    return np.resize(cycle, x.shape).astype(x.dtype)


def get_numeric_tensors(graph_case: GraphCase) -> dict[str, Tensor]:
    """Return the data arrays of `graph_case` that hold numbers, as tensors by name."""
    arrays = get_data_arrays(graph_case)
    return {name: Tensor.from_array(x) for name, x in arrays.items() if x.dtype != object}


def _simplify_values(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates with small integers instead of large, non-finite or fractional values."""
    tensors = get_numeric_tensors(graph_case)
    extreme_names = [name for name, x in tensors.items() if not x.max_abs < LARGE_MAGNITUDE]
    for names in [extreme_names, *([name] for name in extreme_names)] if extreme_names else ():
        yield transform_arrays(graph_case, dict.fromkeys(names, make_small_integers))
    # People read these values, and integers are easier to check than long fractions.
    if fractional_names := [
        name
        for name, x in tensors.items()
        if x.format.is_float and name not in extreme_names and x.granularity < 1 / 8
        if name in graph_case.feeds[0] or x.data.size > 1
    ]:
        yield transform_arrays(graph_case, dict.fromkeys(fractional_names, make_small_integers))


def _shorten_strings(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates in which the strings of an array are single letters, or are cut in half."""

    def make_letters(x: Array) -> Array:
        return np.resize(np.array(["a", "b", "c"], object), x.shape)

    def cut_strings(x: Array, part: int) -> Array:
        halves = [(s[: len(s) // 2], s[len(s) // 2 :])[part] if s[1:] else s for s in x.flat]
        return np.array(halves, object).reshape(x.shape)

    for name, x in get_data_arrays(graph_case).items():
        if x.dtype == object and any(len(text) > 1 for text in x.flat):
            for transform in (
                make_letters,
                lambda x: cut_strings(x, 0),
                lambda x: cut_strings(x, 1),
            ):
                yield transform_arrays(graph_case, {name: transform})


def find_negative_inputs(graph_case: GraphCase) -> list[str]:
    """Return the inputs of `graph_case` that hold a negative value, if it has only one node."""
    tensors = get_numeric_tensors(graph_case) if len(graph_case.nodes) == 1 else {}
    return [name for name, x in tensors.items() if x.format.low < 0 and (x.data < 0).any()]


def remove_signs(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates in which the negative inputs of a one-node graph are non-negative."""
    if names := find_negative_inputs(graph_case):
        yield transform_arrays(graph_case, dict.fromkeys(names, np.abs))
        yield transform_arrays(
            graph_case,
            dict.fromkeys(names, lambda x: make_small_integers(x, allow_negative=False)),
        )


def shrink_shapes(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates with shorter axes, longest first, if there is only one data set.

    An empty axis counts as the longest, so that it remains only if the failure needs it.
    """
    sizes = list_data_axes(graph_case)
    for size in sorted(set(sizes.values()) - {1}, key=lambda size: -(size or math.inf)):
        yield from resize_equal_axes(graph_case, size)


def resize_equal_axes(graph_case: GraphCase, size: int) -> Iterator[GraphCase]:
    """Yield candidates in which all axes of `size`, or one of them, are shorter or not empty."""
    axes = [axis for axis, x in list_data_axes(graph_case).items() if x == size]
    new_sizes = [n for n in dict.fromkeys((1, 2, size // 2)) if 0 < n < size] if size else [2, 1]
    # No checker knows which shapes a vendor's operator takes, so equal sizes stay equal there.
    has_vendor_node = any(x.domain not in ("", "ai.onnx.ml") for x in list_all_nodes(graph_case))
    single_axes = axes if 1 < len(axes) <= 6 and not has_vendor_node else []
    for selected in [axes, *([axis] for axis in single_axes)]:
        yield from (resize_axes(graph_case, dict.fromkeys(selected, n)) for n in new_sizes)


def _select_rows(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates with the second half of the only input's rows. Cropping keeps the first."""
    for name, axis in list_data_axes(graph_case) if len(graph_case.feeds[0]) == 1 else ():
        if not axis and len(graph_case.feeds[0].get(name, ())) > 1:
            yield reshape_arrays(graph_case, {name: lambda x: x[len(x) // 2 :]})


def _feed_data_operands(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates in which a node's constant first operand is an input instead."""
    weight_names = graph_case.constants.keys() - graph_case.feeds[0].keys()
    for node in graph_case.nodes:
        if node.inputs and weight_names.issuperset(filter(None, node.inputs)):
            yield convert_to_inputs(graph_case, node.inputs[:1])


def _lower_opset(graph_case: GraphCase) -> Iterator[GraphCase]:
    """Yield candidates at each of COMMON_OPSETS that is older than the opset of `graph_case`."""
    return (graph_case._replace(opset=x) for x in COMMON_OPSETS if x < graph_case.opset)


SIMPLIFICATIONS = [
    _remove_attributes,
    _simplify_attributes,
    _remove_inputs_and_outputs,
    _simplify_dtypes,
    _simplify_values,
    _shorten_strings,
    shrink_shapes,
    _select_rows,
    remove_signs,
    _feed_data_operands,
    _lower_opset,
]
