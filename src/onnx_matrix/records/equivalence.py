"""Decides whether two mismatches of one case are the same failure."""

import itertools

from onnx_matrix.records.pins import is_variable, matches_pin
from onnx_matrix.records.result import UNBOUNDED, Difference, MismatchKind, Result
from onnx_matrix.records.rounding import is_same_noise, is_within_rounding

ERROR_GROWTH = 1.25  # The factor by which an error may grow and still be the same failure.
# The run-to-run variation of a race. ONNX Runtime's race in ScatterND has an error of 0.45 to 0.94,
# in 4 to 16 values, and in 8% to 67% of the calls.
RACE_ERROR_GROWTH, RACE_COUNT_GROWTH, _RACE_RATE_GROWTH = 3, 10, 0.75


def is_same_or_improved(before: Result, after: Result) -> bool | None:
    """Return whether the mismatch `after` equals `before` up to rounding, or has improved.

    Return None if the records cannot tell: those of release 0.2.0 have no `differences`, and a
    race that looks worse may be the same race with different timing.
    """
    if not (before.differences and after.differences):
        if after.excess > 2 * before.excess + 1:
            return False
        return (before.answer == after.answer and not after.relaxed) or None
    agrees = after.measures.agrees if after.measures else None
    old_differences = {(item.data_set, item.output): item for item in before.differences}
    is_race = before.is_race and after.is_race
    is_inconclusive = is_race and _has_higher_failure_rate(before, after)
    # A signature cannot distinguish values whose error is NaN or infinite, but a pin can.
    has_different_pin = _has_different_pin(before, after)
    for new in (item for item in after.differences if not is_within_rounding(item)):
        old = old_differences.get((new.data_set, new.output))
        if not old or _has_new_type_or_shape(old, new):
            return False
        # A direct comparison of the two backends' outputs is more reliable than their signatures.
        is_same = _is_same_error(old, new) if agrees is None else agrees
        if has_different_pin and not agrees and _has_unmeasurable_error(old, new):
            return False
        if MismatchKind.VALUES in new.wrong and not (is_same or _is_improvement(old, new)):
            if not is_race:
                return False
            # The values of a race vary, so only the magnitude of its error can be compared.
            is_inconclusive |= _exceeds_race_variation(old, new)
    return None if is_inconclusive else True


def _has_different_pin(before: Result, after: Result) -> bool:
    """Return whether neither pin is variable, and the two do not match."""
    pins = before.pin, after.pin
    return not any(map(is_variable, pins)) and not matches_pin(*pins)


def _has_unmeasurable_error(old: Difference, new: Difference) -> bool:
    """Return whether `new` is partial or unbounded, and has no fewer wrong values than `old`."""
    return (new.is_partial or new.excess >= UNBOUNDED) and new.count >= old.count


def _has_higher_failure_rate(before: Result, after: Result) -> bool:
    """Return whether a race's fraction of wrong runs grew by more than _RACE_RATE_GROWTH."""
    old_rate, new_rate = (result.wrong_runs / result.runs for result in (before, after))
    return 0 < old_rate < new_rate - _RACE_RATE_GROWTH


def _exceeds_race_variation(old: Difference, new: Difference) -> bool:
    """Return whether the error or the count of `new` grew by more than a race varies."""
    return (
        new.l2_error > RACE_ERROR_GROWTH * old.l2_error + new.l2_limit
        or new.excess > RACE_ERROR_GROWTH * old.excess
        or new.count > RACE_COUNT_GROWTH * old.count
    )


def _has_new_type_or_shape(old: Difference, new: Difference) -> bool:
    """Return whether `new` has a wrong type or shape unlike `old`, and is no partial fix."""
    return not (new.has_only_wrong_values or new.got == old.got or set(new.wrong) < set(old.wrong))


def _is_same_error(old: Difference, new: Difference) -> bool:
    """Return whether both are similar noise, or have similar magnitudes and signatures."""
    if MismatchKind.VALUES not in old.wrong:
        return False
    if is_same_noise(old, new):
        return True
    pairs = itertools.zip_longest(old.signature, new.signature, fillvalue=0)
    return (
        new.l2_error <= ERROR_GROWTH * old.l2_error + new.l2_limit
        and new.excess <= ERROR_GROWTH * old.excess + 2
        and all(
            abs(old_value - new_value) <= max(old.blur, new.blur) for old_value, new_value in pairs
        )
    )


def _is_improvement(old: Difference, new: Difference) -> bool:
    """Return whether `new` is a partial fix of `old`, or has a smaller L2 error of at most 10%.

    A smaller error alone is not enough, since an output of zeros may be nearer than a large error.
    """
    if MismatchKind.VALUES not in old.wrong or new.count > old.count or new.excess > old.excess:
        return False
    pairs = list(itertools.zip_longest(old.signature, new.signature, fillvalue=0))
    if any(new_value and not old_value for old_value, new_value in pairs):
        return False  # A value that was correct has become wrong.
    is_partial_fix = new.count < old.count and all(
        not new_value or abs(old_value - new_value) <= new.blur for old_value, new_value in pairs
    )
    is_close = new.excess < UNBOUNDED and new.l2_error <= min(0.1, old.l2_error / ERROR_GROWTH)
    return is_partial_fix or is_close
