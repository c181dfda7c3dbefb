"""Checks that the requested shapes and ranges apply to a model's inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnx_matrix.cases.case import RequestedSize
from onnx_matrix.cases.content import BrokenCaseError, DataSet
from onnx_matrix.cases.models.dimensions import DeclaredShape, get_tensor_type
from onnx_matrix.cases.usages import get_element_type_name
from onnx_matrix.protocol import wire
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.system.errors import format_suggestion
from onnx_matrix.system.sizes import format_shape, get_bounds

Shapes = Mapping[str, Sequence[RequestedSize]]  # By the name of an input or of a dimension.
Ranges = Mapping[str, tuple[float, float]]


def list_input_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names that a range can be given for."""
    return {value.name for value in get_required_inputs(graph)}


def list_shape_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names that a shape can be given for."""
    inputs = get_required_inputs(graph)
    dims = {dim.dim_param for value in inputs for dim in get_tensor_type(value).shape.dim}
    return (dims - {""}) | {value.name for value in inputs}


def check_names(graph: onnx.GraphProto, shapes: Shapes, ranges: Ranges) -> None:
    """Raise BrokenCaseError if the `shapes` or `ranges` of data.json name nothing in `graph`."""
    for values, list_names, kind in (
        (shapes, list_shape_names, "input or dimension"),
        (ranges, list_input_names, "input"),
    ):
        if values and (unknown := values.keys() - (names := list_names(graph))):
            name = min(unknown)
            raise BrokenCaseError(
                f'data.json: the model has no {kind} "{name}".{format_suggestion(name, names)}'
            )


def check_generation_options(graph: onnx.GraphProto, shapes: Shapes, ranges: Ranges) -> None:
    """Raise BrokenCaseError unless generated inputs can have all of `shapes` and `ranges`."""
    for value in get_required_inputs(graph) if shapes or ranges else ():
        for dim in value.type.tensor_type.shape.dim:
            if len(size := shapes.get(dim.dim_param, (0,))) != 1:
                raise BrokenCaseError(
                    f'dimension "{dim.dim_param}" takes one size, not [{format_shape(size)}]'
                )
        if value.name in shapes and (conflict := _find_conflict(value, shapes[value.name], shapes)):
            raise BrokenCaseError(conflict)
        if value.name in ranges:
            _check_range(value, ranges[value.name])


def resolve_size_bounds(
    inputs: Sequence[onnx.ValueInfoProto], declared: Mapping[str, DeclaredShape], shapes: Shapes
) -> dict[str, tuple[int, int]]:
    """Return the range that `shapes` requests for each dimension in the `declared` shapes.

    Raise BrokenCaseError if the shape of one of `inputs` contradicts its declaration or another.
    """
    bounds: dict[str, tuple[int, int]] = {}
    for value in inputs:
        shape = declared[value.name]
        for name, dim in zip(shape, get_tensor_type(value).shape.dim, strict=False):
            if isinstance(name, str) and dim.dim_param in shapes:
                bounds[name] = get_bounds(shapes[dim.dim_param][0])
    for input_name, shape in declared.items():
        if (requested := shapes.get(input_name)) is not None and (
            len(requested) != len(shape)
            or any(
                size != (bounds.setdefault(name, size) if isinstance(name, str) else (name, name))
                for name, size in zip(shape, map(get_bounds, requested), strict=True)
            )
        ):
            raise BrokenCaseError(
                f'the shape [{format_shape(requested)}] does not match input "{input_name}", '
                f"which is [{format_shape(shape)}]"
            )
    return bounds


def check_stored_inputs(
    graph: onnx.GraphProto,
    data_sets: list[DataSet],
    shapes: Shapes,
    ranges: Ranges,
    are_options: bool,
) -> None:
    """Raise BrokenCaseError if a stored input is outside `shapes` or `ranges`.

    Those are from the command line if `are_options`, and otherwise from data.json.
    """
    for data in data_sets if shapes or ranges else ():
        for value, array in zip(get_required_inputs(graph), data.inputs, strict=True):
            key, conflict = "shape", _find_conflict(value, getattr(array, "shape", ()), shapes)
            if (
                not conflict
                and (bounds := ranges.get(value.name))
                and not _is_within(array, bounds)
            ):
                key, conflict = (
                    "range",
                    f'input "{value.name}" is not within the range {list(bounds)}',
                )
            if conflict:
                source = f"--{key}" if are_options else f'data.json: "{key}s"'
                raise BrokenCaseError(f"{source} does not change stored inputs: {conflict}")


def _find_conflict(
    value: onnx.ValueInfoProto, shape: Sequence[RequestedSize], shapes: Shapes
) -> str:
    """Return an error message if `shape`, of the input `value`, contradicts `shapes`, or ""."""
    dims = zip(value.type.tensor_type.shape.dim, shape, strict=False)
    for name, actual in [(value.name, list(shape)), *((dim.dim_param, [n]) for dim, n in dims)]:
        requested = shapes.get(name, actual)
        if len(requested) != len(actual) or any(
            not outer[0] <= inner[0] <= inner[1] <= outer[1]
            for outer, inner in zip(
                map(get_bounds, requested), map(get_bounds, actual), strict=True
            )
        ):
            return (
                f'input "{value.name}" has the shape [{format_shape(shape)}], '
                f'and "{name}" is given as [{format_shape(requested)}]'
            )
    return ""


def _check_range(value: onnx.ValueInfoProto, bounds: tuple[float, float]) -> None:
    """Raise BrokenCaseError if the element type of the input `value` cannot hold `bounds`."""
    type_name = get_element_type_name(get_tensor_type(value).elem_type)
    low, high = min(bounds), max(bounds)
    if "float" in type_name:
        limit = float(ml_dtypes.finfo(wire.get_dtype(type_name)).max)
        is_representable = -limit <= low and high <= limit and math.isfinite(high - low)
    elif "int" in type_name:
        limits = ml_dtypes.iinfo(wire.get_dtype(type_name))
        is_representable = limits.min <= math.ceil(low) and math.floor(high) <= limits.max
    else:
        is_representable = type_name != "string" and (
            type_name != "bool" or (low > -1 and high < 2)
        )
    if not is_representable:
        raise BrokenCaseError(
            f'input "{value.name}" is {type_name}, which cannot hold the range {list(bounds)}'
        )


def _is_within(array: Any, bounds: tuple[float, float]) -> bool:
    """Return whether `array` is a numeric tensor whose elements are all within `bounds`."""
    if not isinstance(array, np.ndarray) or array.dtype.kind == "O":
        return False
    low, high = limits = np.sort(bounds)
    if "float" in array.dtype.name:  # Rounding may have moved a value just beyond `bounds`.
        with np.errstate(over="ignore"):
            low, high = limits.astype(array.dtype)
    return not array.size or bool(low <= array.min() and array.max() <= high)
