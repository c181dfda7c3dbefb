"""Compare the outputs of a lossy copy of a model, in a narrower type or quantized, with others."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import Array, CaseData, Outputs
from onnx_matrix.comparison.degenerate_outputs import list_nonempty_tensors
from onnx_matrix.comparison.outputs import normalize_output
from onnx_matrix.comparison.tensors import (
    ComparisonResult,
    describe_value,
    make_mismatch,
    round_error,
)
from onnx_matrix.comparison.tolerance import (
    is_inexact,
    measure_strict_distance,
    widen_tensor,
)
from onnx_matrix.records.result import UNBOUNDED, OutputError, UnverifiedReason

# The fraction of the labels, of the top classes and of an output's variance that must be retained
# for a pass, and that below which it is a mismatch.
_PASS_RETENTION, _MISMATCH_RETENTION = 0.9, 0.75
_MIN_SAMPLE_SIZE = 12  # Fewer rows or values give no usable estimate of such a fraction.
_MAX_CAST_L2_ERROR = 0.03  # Rounding to bfloat16 stays below it.


class Finding(NamedTuple):
    """A comparison, and the sentence that says what is at fault if it is no match."""

    comparison: ComparisonResult
    cause: str = ""


def stack_output(outputs: Outputs, name: str, case: Case, content: CaseData) -> Array:
    """Return the rows of the output `name` in all data sets as one tensor, without padding.

    `content` has the expected outputs, which give the keys of any maps.
    """
    index, rule = content.output_names.index(name), case.outputs[name]
    tensors = list_nonempty_tensors(
        [
            normalize_output(values[index], data.outputs[index], rule, data)
            for values, data in zip(outputs, content.data_sets, strict=True)
            if data.outputs
        ]
    )
    if len(tensors) == 1:
        return tensors[0]
    widths = {tensor.shape[-1] if tensor.ndim > 1 else 1 for tensor in tensors}
    width = widths.pop() if len(widths) == 1 else 1
    return np.concatenate([x.reshape(-1, width) for x in tensors] or [np.zeros((0, 1))])


def check_retention(
    name: str, actual: Array, expected: Array, is_scores: bool, noun: str
) -> Finding:
    """Return a mismatch, or an unverified result, if `actual` has lost much of `expected`.

    `noun` is what the cause calls the model that gave `actual`.
    """
    finding, l2_error = Finding(ComparisonResult()), 1.0
    if actual.shape != expected.shape or not expected.size:
        return finding
    cause = f"the {noun}'s arithmetic is too coarse for its output {name}"
    if expected.dtype.name in ("int32", "int64", "bool", "object"):
        matches: Array | None = actual == expected
    else:
        distance = measure_strict_distance(actual, expected)
        l2_error, values = round_error(distance.l2_error), widen_tensor(expected).real
        if l2_error >= UNBOUNDED:
            cause = f"the {noun}'s types cannot hold its values: {name} is finite in one model only"
            return blame_copy(cause, name, expected, l2_error)
        if l2_error**2 > 1 - _MISMATCH_RETENTION and expected.size > 1:
            return blame_copy(f"{cause}, off by a relative {l2_error:g}", name, expected, l2_error)
        values = values[np.isfinite(values)]
        signal = values.std() if values.size >= _MIN_SAMPLE_SIZE else distance.expected_rms
        if (l2_error * distance.expected_rms) ** 2 > (1 - _PASS_RETENTION) * signal**2 > 0:
            finding = Finding(ComparisonResult(unverified_reason=UnverifiedReason.NOISE), cause)
        matches = _match_top_classes(actual, expected) if is_scores else None
    if matches is None or matches.mean() >= _PASS_RETENTION:
        return finding
    cause += f", where {matches.sum():,} of {matches.size:,} rows keep the original's top class"
    # A copy that retains exactly the limit falls this far below it in one sample of a hundred.
    margin = 2.33 * math.sqrt(_MISMATCH_RETENTION * (1 - _MISMATCH_RETENTION) / matches.size)
    if matches.mean() < _MISMATCH_RETENTION - margin and matches.size >= _MIN_SAMPLE_SIZE:
        return blame_copy(cause, name, expected, l2_error)
    return Finding(ComparisonResult(unverified_reason=UnverifiedReason.TIES), cause)


def blame_copy(cause: str, name: str, tensor: Array, l2_error: float) -> Finding:
    """Return a mismatch of the output `name`, which is like `tensor`, that `cause` describes."""
    fields = {"want": describe_value(tensor), "size": tensor.size, "l2_error": l2_error}
    return Finding(make_mismatch(ComparisonResult(), name, **fields), cause)


def measure_output_errors(
    outputs: Outputs, exact: Outputs | None, case: Case, content: CaseData
) -> Iterator[OutputError]:
    """Yield the worst error of each numeric output in `outputs` that has the expected shape.

    `exact` is the copy's exact answer, which divides that error into two parts.
    """
    expected = [data.outputs or [] for data in content.data_sets]
    for index, name in enumerate(content.output_names):
        if not (pairs := _pair_tensors(outputs, expected, index)):
            continue
        distances = [measure_strict_distance(*pair) for pair in pairs]
        matches = [
            item
            for pair in (pairs if case.outputs[name].is_scores else ())
            if (item := _match_top_classes(*pair)) is not None
        ]
        parts = (
            [measure_strict_distance(*pair).l2_error for pair in _pair_tensors(*sides, index)]
            for sides in ([(outputs, exact), (exact, expected)] if exact else ())
        )
        yield OutputError(
            name,
            round_error(max(item.l2_error for item in distances)),
            round_error(max(item.abs_error for item in distances)),
            sum(item.size for item in matches),
            sum(int(item.sum()) for item in matches),
            *(round_error(max(errors)) if errors else None for errors in parts),
        )


def is_lost_in_cast(value: Array, cast: Array) -> bool:
    """Return whether `cast`, which is `value` in another type, differs by more than rounding."""
    if is_inexact(value):
        return measure_strict_distance(cast, value).l2_error > _MAX_CAST_L2_ERROR
    return bool((cast != value).any())


def _pair_tensors(outputs: Outputs, expected: Outputs, index: int) -> list[tuple[Array, Array]]:
    """Return the output at `index` of both sides, where they are numeric tensors of one shape."""
    return [
        (first, second)
        for rows in zip(outputs, expected, strict=True)
        if index < min(map(len, rows))
        for first, second in [(rows[0][index], rows[1][index])]
        if isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
        if first.shape == second.shape and object not in (first.dtype, second.dtype)
    ]


def _match_top_classes(actual: Array, expected: Array) -> Array | None:
    """Return whether each row has the expected top class, or None if these are no class scores."""
    if not is_inexact(expected) or expected.ndim < 2 or expected.shape[-1] < 2:
        return None
    return np.asarray(
        widen_tensor(actual).real.argmax(-1) == widen_tensor(expected).real.argmax(-1)
    )
