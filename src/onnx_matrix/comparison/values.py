"""Compare one output with the expected one: a tensor, a sequence, a map or no value."""

import dataclasses
import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.content import Array
from onnx_matrix.comparison.degenerate_outputs import iterate_leaves
from onnx_matrix.comparison.draws import compare_draw
from onnx_matrix.comparison.tensors import (
    EXACT_MATCH,
    SIGNATURE_LENGTH,
    ComparedTensors,
    ComparisonOptions,
    ComparisonResult,
    align_tensors,
    compare_values,
    compute_answer_digest,
    describe_value,
    round_error,
)
from onnx_matrix.comparison.tolerance import widen_tensor
from onnx_matrix.protocol.wire import get_type_name
from onnx_matrix.records.result import UNBOUNDED, Difference, MismatchKind, UnverifiedReason

_SCALAR_DTYPES = {float: np.float32, int: np.int64, bool: np.bool_, str: object}
_REASON_RANKS = {None: 0, UnverifiedReason.BELOW_NOISE_FLOOR: 1, UnverifiedReason.NOISE: 3}
_SCALAR_KINDS = {float: "f", int: "i", bool: "b", str: "O"}


def merge_comparisons(comparisons: list[ComparisonResult]) -> ComparisonResult:
    """Return the worst of `comparisons`, with all differences, worst first, and the maximum errors.

    An empty list gives an exact match.
    """
    if len(comparisons) < 2:
        return comparisons[0] if comparisons else EXACT_MATCH
    ranked = sorted(comparisons, key=_get_severity, reverse=True)
    ulps = [item.ulps for item in ranked if item.ulps is not None]
    return ranked[0]._replace(
        differences=tuple(difference for item in ranked for difference in item.differences),
        tensors=tuple(tensors for item in ranked for tensors in item.tensors),
        abs_error=max(
            (item.abs_error for item in ranked if item.abs_error is not None), default=None
        ),
        l2_error=max((item.l2_error for item in ranked if item.l2_error is not None), default=None),
        ulps=max(ulps) if len(ulps) == len(ranked) else None,
    )


def _get_severity(comparison: ComparisonResult) -> tuple[bool, int, float]:
    """Return a sort key. A reason that a later step may drop must not hide another one."""
    reason = comparison.unverified_reason
    rank = 0 if comparison.differences else _REASON_RANKS.get(reason, 2)
    return bool(comparison.differences), rank, comparison.tolerance_ratio


def label_differences(comparison: ComparisonResult, **fields: Any) -> ComparisonResult:
    """Return `comparison` with `fields` set in each of its differences and its tensors."""
    if not comparison.differences:
        return comparison
    return comparison._replace(
        differences=tuple(replace(item, **fields) for item in comparison.differences),
        tensors=tuple(dataclasses.replace(item, **fields) for item in comparison.tensors),
    )


def convert_map_values(value: Any) -> Any:
    """Return `value` with the Python scalars in its maps as tensors, as expected outputs have."""
    if isinstance(value, dict):
        return {
            key: np.array(item, _SCALAR_DTYPES[type(item)])
            if type(item) in _SCALAR_DTYPES
            else convert_map_values(item)
            for key, item in value.items()
        }
    return list(map(convert_map_values, value)) if isinstance(value, list) else value


def compare_output(actual: Any, expected: Any, options: ComparisonOptions) -> ComparisonResult:
    """Compare `actual` with `expected` recursively. The result has at most one difference.

    If the structure, type or shape is wrong, the values that correspond are still compared.
    """
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        return _compare_tensors(actual, expected, options)
    if expected is None and actual is None:
        return EXACT_MATCH
    comparisons, expected_form = list[ComparisonResult](), describe_value(expected)
    keys: Iterable[Any]
    if isinstance(expected, list) and isinstance(actual, list):
        keys = range(min(len(actual), len(expected)))
        if len(actual) != len(expected):
            comparisons.append(make_form_mismatch(describe_value(actual), expected_form))
    elif isinstance(expected, dict) and isinstance(actual, dict):
        actual = {key: _cast_scalar(item, expected.get(key)) for key, item in actual.items()}
        keys = [key for key in expected if key in actual]
        if unmatched_keys := actual.keys() ^ expected.keys():
            key = min(unmatched_keys, key=repr)
            actual_form = f"a map {'with' if key in actual else 'without'} the key {key!r}"
            comparisons.append(make_form_mismatch(actual_form, expected_form))
    else:
        return _compare_flattened(actual, expected, options)
    for key in keys:
        rule = options.rule[key] if isinstance(options.rule, list | dict) else options.rule
        item_options = options._replace(rule=rule, ties=None)
        comparison = compare_output(actual[key], expected[key], item_options)
        inner_part = comparison.differences[0].part if comparison.differences else ""
        comparisons.append(label_differences(comparison, part=f"[{key!r}]{inner_part}"))
    return _merge_parts(comparisons)


def _compare_flattened(actual: Any, expected: Any, options: ComparisonOptions) -> ComparisonResult:
    """Compare the elements of two different structures, such as a list and a tensor, in order."""
    actual_values, expected_values = _flatten_value(actual), _flatten_value(expected)
    size = expected_values.size if actual_values.size == expected_values.size else None
    form_mismatch = make_form_mismatch(describe_value(actual), describe_value(expected), size)
    if options.allowed.get("random"):
        return form_mismatch
    overlap = align_tensors(actual_values, expected_values)
    comparison = _merge_parts([form_mismatch, compare_values(*overlap, options)])
    return comparison._replace(tensors=(ComparedTensors(actual_values, expected_values, options),))


def _flatten_value(value: Any) -> Array:
    """Return the elements of all tensors and scalars in `value` as one vector of a common type."""
    parts = [
        np.asarray(item, object if isinstance(item, str) else None).reshape(-1)
        for item in iterate_leaves(value)
        if isinstance(item, np.ndarray) or type(item) in _SCALAR_DTYPES
    ]
    if len({part.dtype for part in parts}) > 1:
        has_strings = any(part.dtype == object for part in parts)
        parts = [part.astype(object) if has_strings else widen_tensor(part) for part in parts]
    return np.concatenate(parts) if parts else np.empty(0)


def _compare_tensors(
    actual: Array, expected: Array, options: ComparisonOptions
) -> ComparisonResult:
    """Compare two tensors in type, shape and values."""
    allows_any_size, has_same_size = options.allowed.get("any_size"), actual.size == expected.size
    kinds = []
    if get_type_name(actual.dtype) != get_type_name(expected.dtype):
        kinds.append(MismatchKind.TYPE)
    if actual.shape != expected.shape and not (allows_any_size and actual.ndim == expected.ndim):
        kinds.append(MismatchKind.SHAPE)
    reshaped = actual.reshape(expected.shape) if has_same_size else actual
    if not options.allowed.get("random"):
        comparison = compare_values(*align_tensors(actual, expected), options)
        if kinds or comparison.differences:
            comparison = comparison._replace(tensors=(ComparedTensors(actual, expected, options),))
    elif (has_same_size or allows_any_size) and object not in (actual.dtype, expected.dtype):
        comparison = compare_draw(reshaped, expected, options)
    else:
        comparison = ComparisonResult(unverified_reason=UnverifiedReason.RANDOM)
    if not kinds:
        return comparison
    size = expected.size if has_same_size else None
    form_mismatch = make_form_mismatch(
        describe_value(actual), describe_value(expected), size, tuple(kinds)
    )
    return _merge_parts([form_mismatch, comparison])


def make_form_mismatch(
    actual_form: str,
    expected_form: str,
    size: int | None = None,
    kinds: tuple[MismatchKind, ...] = (MismatchKind.STRUCTURE,),
) -> ComparisonResult:
    """Return a mismatch in structure, type or shape between two values, given their descriptions.

    `size` is the number of elements of each, or None if only some elements can be compared.
    """
    difference = Difference(
        output="",
        wrong=kinds,
        got=actual_form,
        want=expected_form,
        size=size or 0,
        is_partial=size is None,
    )
    digest = compute_answer_digest(f"{actual_form} {expected_form}")
    return ComparisonResult((difference,), tolerance_ratio=UNBOUNDED, answer_digest=digest)


def _merge_parts(comparisons: list[ComparisonResult]) -> ComparisonResult:
    """Merge the `comparisons` of one output's form and parts, and combine their differences."""
    comparison = merge_comparisons(comparisons)
    differences = comparison.differences
    if len(differences) < 2:
        return comparison
    form = next((item for item in differences if item.got), differences[0])
    sums = [0.0] * SIGNATURE_LENGTH
    for item in differences:
        offset = zlib.crc32(item.part.encode(errors="replace"))
        for index, term in enumerate(item.signature, offset):
            sums[index % SIGNATURE_LENGTH] += term
    has_signature = any(item.signature for item in differences)
    combined = replace(
        max(differences, key=lambda item: item.excess),
        wrong=tuple(
            kind for kind in MismatchKind if any(kind in item.wrong for item in differences)
        ),
        part=form.part,
        got=form.got,
        is_partial=any(item.is_partial for item in differences),
        want=form.want,
        count=sum(item.count for item in differences),
        near_count=sum(item.near_count for item in differences),
        size=sum(item.size for item in differences if MismatchKind.VALUES in item.wrong)
        or form.size,
        **{
            field: max(getattr(item, field) for item in differences)
            for field in ("abs_error", "l2_error", "ulps")
        },
        signature=tuple(round(total, 3) for total in sums) if has_signature else (),
        blur=round_error(math.hypot(*(item.blur for item in differences)), 2),
    )
    return comparison._replace(differences=(combined,))


def _cast_scalar(value: Any, expected: Any) -> Any:
    """Return `value` as a tensor if it is a Python scalar of the kind of `expected`, or unchanged.

    Runtimes return a map's values as Python scalars, which have a kind but no width.
    """
    if isinstance(expected, np.ndarray) and _SCALAR_KINDS.get(type(value)) == expected.dtype.kind:
        tensor = np.array(value)
        return tensor.astype(expected.dtype) if expected.dtype.kind in "fO" else tensor
    return value
