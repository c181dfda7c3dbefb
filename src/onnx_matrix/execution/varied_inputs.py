"""Other inputs for a model that has only one set, on which a stale output would look correct."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import Array, DataSet
from onnx_matrix.cases.decoders.calls import get_links
from onnx_matrix.execution.session import get_named_inputs
from onnx_matrix.protocol import wire


def iterate_varied_data_sets(case: Case, data_sets: list[DataSet]) -> Iterator[DataSet]:
    """Yield the one set of inputs in `data_sets`, with other values in the inputs of one size.

    The largest come first, since small inputs are often axes or sizes. Yield nothing unless `case`
    is a user's model without random outputs, whose `data_sets` all have the same inputs.
    """
    if not case.is_repeated or not data_sets:
        return
    first = data_sets[0]
    is_random = any(rule.get("random") for rule in first.allowed.values())
    names, inputs = get_named_inputs(first)
    if is_random or any(get_links(data).fed_inputs for data in data_sets):
        return
    if not all(wire.is_identical(inputs, get_named_inputs(data)[1]) for data in data_sets[1:]):
        return
    sizes = list(map(_count_elements, inputs))
    for function in (_vary_values, _toggle_constant):
        for varied_size in sorted(set(sizes), reverse=True):
            varied = [
                _map_tensors(function, value) if size == varied_size else value
                for value, size in zip(inputs, sizes, strict=True)
            ]
            if wire.is_identical(inputs, varied):
                continue
            if names:
                overrides = dict(zip(names, varied, strict=True))
                yield DataSet(first.inputs, None, {}, overrides, call=first.call)
            else:
                yield DataSet(varied, None, {}, call=first.call)


def _count_elements(value: Any) -> int:
    """Return the number of elements in the tensor or the sequence `value`."""
    if isinstance(value, list):
        return sum(map(_count_elements, value))
    return value.size if isinstance(value, np.ndarray) else 0


def _map_tensors(function: Callable[[Array], Array], value: Any) -> Any:
    """Return `value` with `function` applied to each of its non-empty tensors."""
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    is_tensor = isinstance(value, np.ndarray) and value.size
    return np.asarray(function(value), value.dtype) if is_tensor else value


def _vary_values(x: Array) -> Array:
    """Return other values for `x`, within its range unless it is constant.

    A permutation alone would leave a mean, a bag of words or an image's class unchanged. No index,
    size or count grows, since a runtime may not check its bounds, and no constant becomes 0.
    """
    rotated, is_integer = np.roll(x, 1), x.dtype.kind in "iu"
    if wire.is_identical(x, rotated):
        if is_integer:
            return np.where(x > 1, x - x // 2, x)
        return x / 2 + 0.125 if x.dtype.kind == "f" else x
    if is_integer and x.itemsize > 1:
        return np.where(np.abs(rotated) <= np.abs(x), rotated, x)
    if (is_integer or x.dtype.kind == "f") and np.isfinite(x).all():
        values = rotated.astype(np.promote_types(x.dtype, np.float32))
        return np.asarray(values.max() - (values / 2 - values.min() / 2))
    return rotated


def _toggle_constant(x: Array) -> Array:
    """Return `x` with every other element toggled, if it is an integer or boolean 0 or 1.

    This is tried last, since a step or a divisor of 0 may hang or crash a correct backend.
    """
    if x.dtype.kind not in "biu" or (x.any() and not (x == 1).all()):
        return x
    toggled = x.copy()
    toggled.flat[::2] = not x.any()
    return toggled
