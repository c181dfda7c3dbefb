"""Variations of a step, each of which makes one rare property of its nodes likely.

A blind search draws each such property a few times in a hundred, and so hardly ever two at once.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.composition import COMPOSITIONS, Step
from onnx_matrix.generation.graph_case import can_be_output
from onnx_matrix.generation.values import (
    BFLOAT16,
    BOOL,
    FLOAT8_DTYPES,
    FLOAT16,
    FLOAT64,
    INT4,
    INT8,
    INT32,
    INT64,
    STRING,
    UINT4,
    UINT8,
)
from onnx_matrix.reference.tensor import get_format

Variation = Callable[[Builder, Step], None]
_LONG_AXIS_SIZES = (15, 16, 17, 31, 33, 65)
_RARE_BRANCH_FACTOR = 3


@contextmanager
def _override_settings(builder: Builder, **settings: Any) -> Iterator[None]:
    """Set the attributes `settings` of `builder` until the context exits."""
    previous = {name: getattr(builder, name) for name in settings}
    vars(builder).update(settings)
    try:
        yield
    finally:
        vars(builder).update(previous)


def _apply_to_new_operands(builder: Builder, step: Step, **settings: Any) -> None:
    """Apply `step` with `settings`, and without the existing values, which those cannot affect."""
    with _override_settings(builder, operand_pool=[], **settings):
        step(builder)
        new_values = builder.operand_pool
    builder.operand_pool += new_values


def _use_dtype(dtypes: tuple[Any, ...], builder: Builder, step: Step) -> None:
    """Apply `step` with one of `dtypes` for each new operand that may have it."""
    dtype = builder.choose(*dtypes)
    is_wide_float = get_format(dtype).is_float and dtype.itemsize > 1
    float_dtype = dtype if is_wide_float else builder.float_dtype
    _apply_to_new_operands(builder, step, preferred_dtype=dtype, float_dtype=float_dtype)


def _use_axis_size(sizes: tuple[int, ...], builder: Builder, step: Step) -> None:
    """Apply `step` with one of `sizes` for a random axis of each new first operand."""

    def resize_shape(shape: list[int]) -> list[int]:
        axis = builder.draw_int(0, len(shape) - 1)
        return [*shape[:axis], builder.choose(*sizes), *shape[axis + 1 :]] if shape else shape

    _apply_to_new_operands(builder, step, shape_hook=resize_shape)


def _use_distribution(distributions: tuple[str, ...], builder: Builder, step: Step) -> None:
    """Apply `step` with one of `distributions` for most of its random operands."""
    _apply_to_new_operands(builder, step, preferred_distribution=builder.choose(*distributions))


def take_rare_branches(builder: Builder, step: Step) -> None:
    """Apply `step` with a higher probability for each unlikely decision of its generator."""
    with _override_settings(builder, rare_branch_factor=_RARE_BRANCH_FACTOR):
        step(builder)


def share_intermediate(builder: Builder, step: Step) -> None:
    """Apply `step`, and give any value between two of its nodes a consumer or a graph output."""
    start = len(builder.nodes)
    step(builder)
    nodes = builder.nodes[start:]
    consumed = {name for node in nodes for name in node.inputs}
    names = [y for node in nodes for y in node.outputs if y and y in consumed]
    if not (names := [name for name in names if can_be_output(builder.values[name])]):
        return
    if builder.depth or builder.draw_bool(0.5):
        builder.add_node("Flatten", builder.get_value(builder.choose(*names)), axis=0)
    else:
        builder.exposed_names.add(builder.choose(*names))


# A variation draws one dtype of a group, whose members runtimes tend to treat alike.
_DTYPE_GROUPS = (
    *((FLOAT16,), (FLOAT64,), (BFLOAT16,), FLOAT8_DTYPES, (INT4, UINT4), (INT8, UINT8)),
    *((INT32, INT64), (BOOL,), (STRING,)),
    *(tuple(map(np.dtype, x.split())) for x in ("int16 uint16", "uint32 uint64")),
)
DTYPE_VARIATIONS: dict[Variation, tuple[Any, ...]] = {
    functools.partial(_use_dtype, dtypes): dtypes for dtypes in _DTYPE_GROUPS
}
_DISTRIBUTION_GROUPS = (
    ("special", "masked", "negative_infinity"),
    ("large", "wide"),
    ("zeros", "ties"),
)
# Each has a weight.
VARIATIONS: dict[Variation, float] = {
    **dict.fromkeys(DTYPE_VARIATIONS, 0.6),
    **{functools.partial(_use_distribution, x): 1 for x in _DISTRIBUTION_GROUPS},
    functools.partial(_use_axis_size, (0,)): 3,
    functools.partial(_use_axis_size, (1,)): 1,
    functools.partial(_use_axis_size, _LONG_AXIS_SIZES): 1,
    take_rare_branches: 5,
    share_intermediate: 2,
    **dict.fromkeys(COMPOSITIONS, 0.8),
}
