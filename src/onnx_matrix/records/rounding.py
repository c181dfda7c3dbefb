"""Defines every predicate and threshold by which an error is attributed to rounding.

The classifier, `compare`, `reduce` and the release gate call these functions. They read recorded
fields alone, so they apply to stored records too.
"""

from collections.abc import Iterable

from onnx_matrix.records.result import UNBOUNDED, Difference, Outcome, Result, UnverifiedReason

# A miss of at most this many ULPs, and this many times the tolerance, is rounding.
ROUNDING_FACTOR = 4
# An error above this fraction of the neighbouring values is no rounding, however coarse the type.
MAX_ROUNDING_FRACTION = 0.02
_NEARLY_RIGHT_L2_ERROR, _NEGLIGIBLE_ABS_ERROR = 0.01, 1e-6
# Rounding alone may add this fraction of the tolerance to an error.
_TOLERANCE_DRIFT = 0.25
# Up to this many ULPs an error is noise, which may move, and grow by this factor, in each release.
_NOISE_ULPS, _NOISE_GROWTH = 256, 4
# Cancellation can expose this many ULPs of the largest intermediate value in a small output.
_INTERMEDIATE_ULPS = 16
_INCONCLUSIVE_REASONS = (UnverifiedReason.NOISE, UnverifiedReason.TIES, UnverifiedReason.UNDEFINED)


def is_within_rounding(difference: Difference) -> bool:
    """Return whether only values differ, and by at most ROUNDING_FACTOR ULPs and tolerances."""
    return (
        difference.has_only_wrong_values
        and max(difference.excess, difference.ulps) <= ROUNDING_FACTOR
    )


def are_within_rounding(differences: Iterable[Difference]) -> bool:
    """Return whether each of `differences` is within rounding, which holds if there are none."""
    return all(map(is_within_rounding, differences))


def is_rounding_miss(result: Result) -> bool:
    """Return whether `result` misses its tolerance by rounding, or by a small allowed error."""
    if result.raw_outcome not in (Outcome.MISMATCH, Outcome.UNVERIFIED) or not result.differences:
        return False
    is_allowed = result.doubt is UnverifiedReason.ALLOWANCE and all(
        item.l2_error <= _NEARLY_RIGHT_L2_ERROR or item.abs_error <= _NEGLIGIBLE_ABS_ERROR
        for item in result.differences
    )
    return is_allowed or are_within_rounding(result.differences)


def is_unexpected_by_rounding(result: Result) -> bool:
    """Return whether rounding alone made `result` unexpected.

    An allowance does not cover a case whose expectation is `pass`.
    """
    return is_rounding_miss(result) and (
        Outcome.PASS not in result.expected or are_within_rounding(result.differences)
    )


def is_approximately_correct(result: Result) -> bool:
    """Return whether `result` mismatches by at most 1%, so that users may rely on its values."""
    return bool(result.differences) and all(
        is_within_rounding(item)
        or (
            item.excess < UNBOUNDED
            and item.l2_error <= _NEARLY_RIGHT_L2_ERROR
            and not item.is_partial
        )
        for item in result.differences
    )


def is_correct_up_to_rounding(result: Result) -> bool:
    """Return whether `result` counts as correct for the release gate.

    That includes a model that is nearly right, if it agrees with the baseline.
    """
    agrees = bool(result.measures and result.measures.agrees)
    is_near = is_approximately_correct(result) or result.doubt in _INCONCLUSIVE_REASONS
    is_right = result.raw_outcome is Outcome.PASS or result.has_wrong_stored_outputs
    return is_right or is_rounding_miss(result) or (agrees and is_near)


def has_crossed_by_rounding(before: Result, after: Result) -> bool:
    """Return whether rounding alone takes a case past its tolerance from `before` to `after`."""
    if before.outcome is not Outcome.PASS:
        return is_rounding_miss(after)
    is_miss = after.raw_outcome is Outcome.MISMATCH or after.doubt is UnverifiedReason.ALLOWANCE
    return bool(is_miss and after.differences) and all(
        is_within_rounding(item)
        or (item.has_only_wrong_values and item.excess <= before.excess + _TOLERANCE_DRIFT)
        for item in after.differences
    )


def is_same_noise(before: Difference, after: Difference) -> bool:
    """Return whether both errors of one output are small enough to be noise of a similar size."""
    return (
        max(before.ulps, after.ulps) <= _NOISE_ULPS
        and after.abs_error <= _NOISE_GROWTH * before.abs_error
    )


def is_intermediate_rounding(result: Result, largest_ulp: float) -> bool:
    """Return whether the rounding of intermediate values explains each difference of `result`.

    `largest_ulp` is one unit in the last place of the largest value that the graph computes.
    """
    return bool(result.differences) and all(
        item.has_only_wrong_floats and item.abs_error <= _INTERMEDIATE_ULPS * largest_ulp
        for item in result.differences
    )
