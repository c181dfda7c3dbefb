"""Measures which sizes and values the data sets of a model have."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from onnx_matrix.cases.case import InputCoverage
from onnx_matrix.cases.models.dimensions import DeclaredShape, is_cache, read_declared_shape
from onnx_matrix.protocol.model_backend import get_required_inputs


def measure_coverage(graph: onnx.GraphProto, input_sets: Sequence[Sequence[Any]]) -> InputCoverage:
    """Return the coverage of `input_sets`, in which equal sizes are listed once."""
    inputs = get_required_inputs(graph)
    shapes: dict[str, DeclaredShape] = {}
    all_sizes = []
    for values in input_sets:
        sizes: dict[str, int] = {}
        for declared, value in zip(inputs, values, strict=True):
            if isinstance(value, np.ndarray):
                shapes[declared.name] = shape = read_declared_shape(declared, value.ndim)
                for name, size in zip(shape, value.shape, strict=False):
                    if isinstance(name, str):
                        sizes.setdefault(name, size)
        all_sizes.append(tuple(sizes.items()))
    return InputCoverage(
        shapes=shapes,
        sizes=tuple(map(dict, dict.fromkeys(all_sizes))),
        ranges=measure_ranges(inputs, input_sets),
    )


def measure_ranges(
    inputs: Sequence[onnx.ValueInfoProto], input_sets: Sequence[Sequence[Any]]
) -> dict[str, tuple[float, float]]:
    """Return the lowest and the highest value of each numeric input that is not a cache."""
    ranges = {
        declared.name: _measure_range(values[index] for values in input_sets)
        for index, declared in enumerate(inputs)
        if not is_cache(declared.name)
    }
    return {name: bounds for name, bounds in ranges.items() if bounds}


def _measure_range(values: Iterable[Any]) -> tuple[float, float] | None:
    """Return the extremes of the real tensors among `values`, or None unless they are finite."""
    with np.errstate(invalid="ignore"):
        extremes = [
            extreme.item()
            for value in values
            if isinstance(value, np.ndarray) and value.size and value.dtype.kind not in "OSUc"
            for extreme in (value.min(), value.max())
        ]
    if not extremes or not np.isfinite(np.array(extremes, float)).all():
        return None
    low, high = (
        float(f"{x:.3g}") if isinstance(x, float) else int(x)
        for x in (min(extremes), max(extremes))
    )
    return low, high
