"""Compare an output that is a random draw, or is computed from one."""

from typing import Any

import msgspec
import numpy as np

from onnx_matrix.cases.content import AllowedValues, Array
from onnx_matrix.comparison.distributions import (
    Deviation,
    DeviationKind,
    compute_probability_limit,
    compute_quantiles,
    find_deviation,
    has_enough_entropy,
)
from onnx_matrix.comparison.tensors import (
    ComparisonOptions,
    ComparisonResult,
    compute_answer_digest,
    describe_value,
    format_element,
    make_mismatch,
    round_error,
    unravel_index,
)
from onnx_matrix.comparison.tolerance import Tolerance, compute_rms, widen_tensor
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import UnverifiedReason, WrongElement

_DEFAULT_TOLERANCE = Tolerance(1e-3, 1e-7)
# From this size, the chance that one draw is all finite and another not at all is below 1e-6.
_MIN_SIZE_FOR_FINITE_VALUE = 10


def compare_draw(actual: Array, expected: Array, options: ComparisonOptions) -> ComparisonResult:
    """Check that each value of `actual` is possible, and that together they match the distribution.

    `expected` is another draw. Only a sample that is large enough to show its distribution passes.
    """
    comparison = _compare_with_distribution(actual, expected, options)
    if comparison.differences and options.allowed.get("is_bernoulli"):
        complement: AllowedValues = {
            **options.allowed,
            "probability": np.asarray(1 - options.allowed["probability"]),
        }
        options = options._replace(allowed=complement)
        if not _compare_with_distribution(actual, expected, options).differences:
            return ComparisonResult(unverified_reason=UnverifiedReason.COMPLEMENT)
    return comparison


def _compare_with_distribution(
    actual: Array, expected: Array, options: ComparisonOptions
) -> ComparisonResult:
    """Test `actual` for impossible values, a wrong distribution and a repeat of another draw."""
    with np.errstate(all="ignore"):
        is_possible = _find_possible_values(actual, expected, options).ravel()
    if not is_possible.all():
        index = int(is_possible.argmin())
        count, text = int(np.count_nonzero(~is_possible)), format_element(actual, index)
        fraction, limit = count / actual.size, compute_probability_limit(actual.size)
        impossible = Deviation(DeviationKind.IMPOSSIBLE_VALUES, text, fraction, limit)
        return _make_mismatch(actual, impossible, unravel_index(index, actual), count)
    if not (quantiles := compute_quantiles(actual, options.allowed)):
        return ComparisonResult(unverified_reason=UnverifiedReason.RANDOM)
    if deviation := find_deviation(quantiles):
        return _make_mismatch(actual, deviation)
    for source, other_draw in options.allowed.get("other_draws", {}).items():
        if wire.is_identical(actual, other_draw) and has_enough_entropy(actual, options.allowed):
            repetition = Deviation(DeviationKind.REPETITION, f"they equal those of {source}", 1)
            return _make_mismatch(actual, repetition)
    return ComparisonResult(
        unverified_reason=None if quantiles.is_conclusive else UnverifiedReason.RANDOM
    )


def _find_possible_values(actual: Array, expected: Array, options: ComparisonOptions) -> Array:
    """Return a mask of the elements of `actual` that a correct draw could produce."""
    allowed, values = options.allowed, widen_tensor(actual).real
    if allowed.get("is_derived"):
        return _find_possible_derived_values(values, widen_tensor(expected).real, options)
    is_possible: Any = np.ones(actual.shape, bool)
    if "choices" in allowed:
        rule = options.rule
        assert isinstance(rule, Tolerance)
        choices = (
            np.broadcast_to(choice, actual.shape).astype(actual.dtype)
            for choice in allowed["choices"]
        )
        is_possible = np.any(
            [rule.measure_errors(actual, choice).elements <= 1 for choice in choices], 0
        )
        is_possible = is_possible.reshape(actual.shape)
    elif "low" in allowed:
        low, high = widen_tensor(np.array([allowed["low"], allowed["high"]]).astype(actual.dtype))
        is_possible = (values >= low) & (values <= high)
    if "probability" in allowed:
        is_possible &= allowed["probability"] != (values == 0)
    return np.asarray(is_possible)


def _find_possible_derived_values(
    actual: Array, expected: Array, options: ComparisonOptions
) -> Array:
    """Return a mask of the possible elements of `actual`, an output computed from a draw.

    A condition is applied only if `expected`, which is from another draw, meets it too.
    """
    allowed, is_possible = options.allowed, np.ones(actual.shape, bool)
    if np.isfinite(expected).all():
        is_possible &= ~np.isnan(actual) if allowed.get("excludes_nan") else True
        if allowed.get("excludes_nan") or actual.size >= _MIN_SIZE_FOR_FINITE_VALUE:
            is_possible &= np.isfinite(actual).any()
    if "low" in allowed and np.shape(allowed["low"]) == actual.shape == expected.shape:
        assert isinstance(options.rule, Tolerance)
        rtol, atol = np.maximum(options.rule, _DEFAULT_TOLERANCE)
        magnitude = np.maximum(np.abs(allowed["low"]), np.abs(allowed["high"]))
        rounding = atol + rtol * (magnitude + (compute_rms(magnitude) if magnitude.size else 0))
        low, high = allowed["low"] - rounding, allowed["high"] + rounding
        if ((low <= expected) & (expected <= high)).all():
            is_possible &= (low <= actual) & (actual <= high)
    return is_possible


def _make_mismatch(
    actual: Array, deviation: Deviation, index: tuple[int, ...] = (), impossible_count: int = 0
) -> ComparisonResult:
    """Return the mismatch for `deviation`. `index` is that of the first impossible value."""
    mismatch = make_mismatch(
        ComparisonResult(),
        want=describe_value(actual),
        count=impossible_count,
        size=actual.size,
        worst=WrongElement(index, deviation.description),
        l2_error=round_error(deviation.magnitude),
        l2_limit=round_error(deviation.sampling_error),
        signature=(float(deviation.kind),),
    )
    fields = msgspec.to_builtins(mismatch.differences[0])  # Its repr has no class names.
    return mismatch._replace(answer_digest=compute_answer_digest(repr(fields)))
