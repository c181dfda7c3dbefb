"""Names the dynamic dimensions of a model's inputs, and tells batches from lengths and sides."""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

import onnx

type DeclaredShape = tuple[int | str, ...]  # Fixed sizes, and the names of dynamic dimensions.

_UNNAMED = re.compile(r"|\?|None|-1|unk__\d+")


class Role(Enum):
    """What a dynamic dimension probably counts."""

    BATCH = auto()
    LENGTH = auto()
    CACHE_LENGTH = auto()
    CHANNELS = auto()
    HEIGHT = auto()
    WIDTH = auto()


class Dimension(NamedTuple):
    """A dynamic dimension, as the first input that has it declares it."""

    name: str
    role: Role
    input_name: str
    is_last_axis: bool
    # Unnamed dimensions on the same axis are usually one batch or length, and prefer one size.
    unnamed_axis: int | None


def is_cache(name: str) -> bool:
    """Return whether the input `name` suggests a decoder's key-value cache."""
    return bool(re.search(r"(?i)past|cache", name))


def get_tensor_type(value: onnx.ValueInfoProto) -> Any:
    """Return the type of the tensor that `value` is, or that its sequence or optional holds."""
    declared = value.type
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type


def read_declared_shape(value: onnx.ValueInfoProto, default_rank: int = 0) -> DeclaredShape:
    """Return the shape of the input `value`, which has `default_rank` if it declares none.

    An unnamed dimension is named after its input and axis, as in `x[0]`.
    """
    tensor = get_tensor_type(value)
    if not tensor.HasField("shape"):
        return tuple(f"{value.name}[{axis}]" for axis in range(default_rank))
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else f"{value.name}[{axis}]"
        if _UNNAMED.fullmatch(dim.dim_param)
        else dim.dim_param
        for axis, dim in enumerate(tensor.shape.dim)
    )


def list_dimensions(shapes: dict[str, DeclaredShape], is_audio: bool = False) -> list[Dimension]:
    """Return the dynamic dimensions in `shapes`, which are by input name, in order of use.

    If `is_audio`, each unnamed one but a last axis is the batch, as in a recurrent state.
    """
    dimensions: dict[str, Dimension] = {}
    for input_name, shape in shapes.items():
        for axis, name in enumerate(shape):
            if isinstance(name, str) and name not in dimensions:
                is_unnamed, is_last = name == f"{input_name}[{axis}]", axis == len(shape) - 1
                role_axis = 0 if is_audio and is_unnamed and not is_last else axis
                dimensions[name] = Dimension(
                    name,
                    _choose_role(input_name, shape, role_axis),
                    input_name,
                    is_last,
                    role_axis if is_unnamed else None,
                )
    return list(dimensions.values())


def _choose_role(input_name: str, shape: DeclaredShape, axis: int) -> Role:
    """Return the role of the dynamic `axis` of the input `input_name`."""
    if not axis:
        return Role.BATCH
    if is_cache(input_name):
        return Role.CACHE_LENGTH
    if len(shape) != 4 or not any(isinstance(x, str) or x in (1, 3) for x in shape[1::2]):
        return Role.LENGTH
    if shape[3] in (1, 3):
        return (Role.HEIGHT, Role.WIDTH)[axis - 1]
    return (Role.CHANNELS, Role.HEIGHT, Role.WIDTH)[axis - 1]
