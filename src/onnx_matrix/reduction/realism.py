"""Whether a shrunk failure survives at the sizes and values that real models have."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.reduction.editing import (
    Axis,
    get_data_arrays,
    list_all_nodes,
    list_data_axes,
    list_formals,
    resize_axes,
    transform_arrays,
)
from onnx_matrix.reduction.trials import TrialOutcome, Trials
from onnx_matrix.reference.simulation import Array
from onnx_matrix.reference.tensor import get_format

_SIZES_BY_RANK = {1: 256, 2: 64, 3: 32, 4: 16}
_HIGH_RANK_SIZE = 8
_MAX_ELEMENTS = 1 << 17
_MAX_GROUPS = 12  # Of the axes that may have to grow together with one axis.
_MAX_WIDE_INTEGER = 100
# The formal inputs whose values are parameters of the operator, and not data.
_PARAMETER_NAMES = re.compile(r"\w*(scale|zero_point)s?|roi|min|max")


class Realism(NamedTuple):
    """What larger and random variants of a failing case showed."""

    grown_shapes: dict[str, tuple[int, ...]]  # Of the arrays that grew while it still failed.
    passing_sizes: dict[Axis, int]  # With any one of these sizes of an input's axis, it passes.
    random_values: TrialOutcome  # At the grown shapes.
    random_names: list[str]  # The arrays that got random values.


def measure_realism(trials: Trials, graph_case: GraphCase) -> Realism:
    """Grow each axis of `graph_case` with which it still fails, and then draw random values."""
    original_arrays, passing_sizes = get_data_arrays(graph_case), {}
    data_names = _list_data_names(graph_case)
    pending = [axis for axis in list_data_axes(graph_case) if axis[0] in data_names]
    for axis in sorted(pending, key=lambda axis: axis[0] not in graph_case.feeds[0]):
        size = _SIZES_BY_RANK.get(original_arrays[axis[0]].ndim, _HIGH_RANK_SIZE)
        current_size = list_data_axes(graph_case)[axis]
        if current_size == original_arrays[axis[0]].shape[axis[1]] < size:
            outcome, variant = trials.find_failing(_grow_axis(graph_case, axis, size))
            if variant and outcome is TrialOutcome.FAILS:
                graph_case = variant
            elif variant and axis[0] in graph_case.feeds[0]:
                passing_sizes[axis] = size
    grown_shapes = {
        name: x.shape
        for name, x in get_data_arrays(graph_case).items()
        if name in original_arrays and x.shape != original_arrays[name].shape
    }
    names = [
        name
        for name, x in get_data_arrays(graph_case).items()
        if name in data_names and x.dtype.kind not in "Ob" and x.size
    ]
    outcome = _try_random_values(trials, graph_case, names)
    return Realism(grown_shapes, passing_sizes, outcome, names)


def _list_data_names(graph_case: GraphCase) -> set[str]:
    """Return the names of the inputs and weights, as opposed to scales, bounds and coefficients."""
    parameter_names, weight_names = set[str](), set[str]()
    for node in list_all_nodes(graph_case):
        for name, formal in zip(node.inputs, list_formals(node, graph_case.opset), strict=True):
            if _PARAMETER_NAMES.fullmatch(formal.name) and "Normalization" not in node.op:
                parameter_names.add(name)
            elif re.search("MatMul|Gemm|Conv|Dequantize", node.op):
                weight_names.add(name)
    return {
        name
        for name, x in get_data_arrays(graph_case).items()
        if name in graph_case.feeds[0] or name in weight_names or x.size > 1
    } - parameter_names


def _grow_axis(graph_case: GraphCase, axis: Axis, size: int) -> Iterator[GraphCase]:
    """Yield candidates in which `axis` has `size`, with other axes that may have to equal it."""
    sizes, arrays = list_data_axes(graph_case), get_data_arrays(graph_case)
    others = [other for other, x in sizes.items() if x == sizes[axis] and other[0] != axis[0]]
    offset = axis[1] - arrays[axis[0]].ndim
    aligned = [(name, index) for name, index in others if index - arrays[name].ndim == offset]
    # A product's inner axis is the last of one operand, and the one before the last of the other.
    inner = [(name, index) for name, index in others if index == max(0, arrays[name].ndim - 2)]
    leading = [other for other in others if not other[1]]
    groups: list[list[Axis]] = [aligned, [], inner, leading, *([other] for other in others)]
    for group in itertools.islice(dict.fromkeys(map(tuple, groups)), _MAX_GROUPS):
        new_sizes = sizes | dict.fromkeys([axis, *group], size)
        counts = (
            math.prod(new_sizes[name, index] for index in range(x.ndim))
            for name, x in arrays.items()
        )
        if max(counts) <= _MAX_ELEMENTS:
            yield resize_axes(graph_case, dict.fromkeys([axis, *group], size))


def _try_random_values(trials: Trials, graph_case: GraphCase, names: list[str]) -> TrialOutcome:
    """Return the outcome of the first valid draw of the arrays `names`: signed or positive."""
    random = np.random.default_rng(0)

    def draw_values(x: Array, is_signed: bool) -> Array:
        if (number_format := get_format(x.dtype)).is_float:
            values = random.standard_normal(x.shape)
        else:
            limit = _MAX_WIDE_INTEGER if x.itemsize > 1 else math.inf
            low, high = max(number_format.low, -limit), min(number_format.high, limit)
            values = random.integers(
                int(low) if is_signed else 1, int(high), x.shape, endpoint=True
            )
        return np.asarray(values if is_signed else np.abs(values)).astype(x.dtype)

    for is_signed in (True, False) if names else ():
        transforms = dict.fromkeys(names, lambda x, signed=is_signed: draw_values(x, signed))
        outcome, _ = trials.run_variant(transform_arrays(graph_case, transforms))
        if outcome is not TrialOutcome.INCONCLUSIVE:
            return outcome
    return TrialOutcome.INCONCLUSIVE


def describe_realism(realism: Realism | None) -> list[str]:
    """Return sentences on what `realism` showed, and on what was not run."""
    if not realism:
        return ["Larger sizes and other values were not tried."]
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in realism.grown_shapes.items())
    sizes = "; or ".join(
        f"axis {index} of {name} is {size}" for (name, index), size in realism.passing_sizes.items()
    )
    values = (
        f"random values in {', '.join(realism.random_names)} (normal floats, uniform integers)"
        + " at those sizes" * bool(shapes)
    )
    sentences = [
        shapes and f"It still fails at larger sizes: {shapes}.",
        sizes and f"It passes when {sizes}.",
        "" if shapes or sizes else "No larger variant gave a verdict, so sizes are untested.",
        {
            TrialOutcome.FAILS: f"It still fails with {values}.",
            TrialOutcome.PASSES: f"It passes with one draw of {values}.",
            TrialOutcome.INCONCLUSIVE: "No variant with random values gave a verdict.",
        }[realism.random_values],
    ]
    return list(filter(None, sentences))
