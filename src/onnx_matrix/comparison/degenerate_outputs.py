"""Detect degenerate expected outputs, with which a comparison could not reveal a bug."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_matrix.cases.case import MAX_SMALL_MODEL_NODES, Case, OutputRule
from onnx_matrix.cases.content import Array, CaseData, Outputs
from onnx_matrix.comparison.tolerance import is_inexact, widen_tensor

# A probability this near 0 or 1 hardly depends on its logit.
_SATURATION_MARGIN = 1e-3
_DERIVED_SATURATION_MARGIN = 1e-5  # The same for a tolerance that follows from simulated rounding.
_MIN_RELATIVE_RANGE = 1e-5  # Floats within a smaller range count as constant.


def find_degenerate_outputs(
    case: Case, output_names: list[str], outputs: Outputs, is_simulated: bool = False
) -> list[str]:
    """Return the names of the outputs that are empty, constant or saturated in every data set.

    A constant label counts only if no other output varies, since its scores are more informative.
    `is_simulated` is true if the outputs are exact, and so have a simulated noise.
    """
    degenerate_names, constant_label_names = list[str](), list[str]()
    has_varying_output = False
    for name, values in zip(output_names, zip(*outputs, strict=True), strict=True):
        rule = case.outputs.get(name, OutputRule())
        if rule.overrides.ignore or rule.is_constant:
            continue
        tensors = list_nonempty_tensors(list(values))
        is_derived = is_simulated and case.has_derived_tolerance and not case.precision
        is_derived = is_derived and rule.overrides == OutputRule().overrides
        margin = _DERIVED_SATURATION_MARGIN if is_derived else _SATURATION_MARGIN
        if tensors and _has_variation(tensors, rule, margin):
            has_varying_output = True
        else:
            is_label = tensors and not is_inexact(tensors[0])
            (constant_label_names if is_label else degenerate_names).append(name)
    return degenerate_names or ([] if has_varying_output else constant_label_names)


def has_only_constant_outputs(case: Case, content: CaseData) -> bool:
    """Return whether `case` is a complete model that a constant for each output would satisfy.

    An operator's case may expect one repeated value on purpose, as that of ConstantOfShape does.
    """
    is_user_model = case.requires_verification and case.has_derived_tolerance
    if case.metadata.subject or not (is_user_model or case.metadata.nodes > MAX_SMALL_MODEL_NODES):
        return False
    has_repeated_value = False
    for index, name in enumerate(content.output_names):
        rule = case.outputs.get(name, OutputRule())
        tensors = list_nonempty_tensors(
            [data_set.outputs[index] for data_set in content.data_sets if data_set.outputs]
        )
        if tensors and not rule.overrides.ignore and not rule.is_constant:
            if _has_distinct_elements(tensors):
                return False
            has_repeated_value |= any(tensor.size > 1 for tensor in tensors)
    return has_repeated_value


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the items of the sequences and maps in `value`, at any depth, or `value` itself."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(item)
    else:
        yield value


def list_nonempty_tensors(value: Any) -> list[Array]:
    """Return the tensors in `value`, at any depth, that have at least one element."""
    return [item for item in iterate_leaves(value) if isinstance(item, np.ndarray) and item.size]


def _has_distinct_elements(tensors: list[Array]) -> bool:
    """Return whether any element of `tensors` differs from the first element of the first."""
    return any((tensor != tensors[0].flat[0]).any() for tensor in tensors)


def _has_variation(tensors: list[Array], rule: OutputRule, margin: float) -> bool:
    """Return whether `tensors` are neither constant nor all within `margin` of saturation.

    A single element counts as varying unless it is 0, which unwritten memory holds too.
    """
    if not is_inexact(tensors[0]):
        is_single = len(tensors) == tensors[0].size == 1
        return bool(tensors[0].flat[0]) if is_single else _has_distinct_elements(tensors)
    low, high, count, is_saturated = math.inf, -math.inf, 0, rule.saturates
    for tensor in tensors:
        values = widen_tensor(tensor).real
        values = values[np.isfinite(values)]
        low, high = values.min(initial=low), values.max(initial=high)
        count += values.size
        is_saturated = is_saturated and bool(
            (np.minimum(np.abs(values), np.abs(np.abs(values) - 1)) < margin).all()
        )
    is_varying = (
        high != 0 if count == 1 else high - low > _MIN_RELATIVE_RANGE * max(abs(low), abs(high))
    )
    return bool(count and is_varying and not is_saturated)
