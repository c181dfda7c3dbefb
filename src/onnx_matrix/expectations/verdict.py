"""Decides whether a result matches its entry in the backend's expectation file."""

from collections.abc import Callable

import msgspec

from onnx_matrix.cases.case import Case
from onnx_matrix.expectations.file import (
    Condition,
    ExpectationFile,
    ExpectEntry,
    PinnedFailure,
    ToleranceEntry,
)
from onnx_matrix.records.crashes import is_same_crash, list_crash_signatures
from onnx_matrix.records.pins import is_variable, matches_pin
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import (
    FAULT_OUTCOMES,
    NON_FAILING_OUTCOMES,
    MismatchKind,
    Outcome,
    Result,
    UnverifiedReason,
)
from onnx_matrix.records.rounding import ROUNDING_FACTOR, is_rounding_miss

_XFAIL_OUTCOMES = tuple(item for item in Outcome if item in {*FAULT_OUTCOMES, Outcome.UNSUPPORTED})


class Expectations:
    """The entries of an expectation file that apply in one run context.

    Precedence goes to an entry with a `when`, then to one that names the case, then to the first.
    """

    def __init__(
        self, file: ExpectationFile, context: RunContext, xfail: Callable[[Case], str] | None = None
    ) -> None:
        """`xfail` returns the reason why any failure of a case is expected, or an empty string."""
        self._xfail = xfail
        entries = [entry for entry in file.expect if entry.when.matches(context)]
        self.is_empty = not entries and not xfail
        self._tiers = [
            (
                {case: entry for entry in reversed(tier) for case in entry.cases},
                [entry for entry in tier if entry.has_selectors],
            )
            for tier in (
                [entry for entry in entries if entry.when != Condition()],
                [entry for entry in entries if entry.when == Condition()],
            )
        ]
        self.tolerances: dict[str, ToleranceEntry] = {
            case: entry
            for entry in reversed(file.tolerance)
            if entry.when.matches(context)
            for case in entry.cases
        }

    def find_entry(self, case: Case) -> ExpectEntry | None:
        """Return the entry for `case` with the highest precedence, or None if none applies.

        `xfail` takes precedence only over the selectors of entries without a `when`.
        """
        for tier in self._tiers:
            entries_by_case, selector_entries = tier
            if case.id in entries_by_case:
                return entries_by_case[case.id]
            if tier is self._tiers[-1] and self._xfail and (reason := self._xfail(case)):
                return ExpectEntry(
                    outcome=_XFAIL_OUTCOMES,
                    reason=reason,
                    cases=(case.id,),
                    wrong=tuple(MismatchKind),
                )
            for entry in selector_entries:
                if entry.matches_selectors(case.metadata):
                    return entry
        return None


def is_unexpected_result(result: Result, entry: ExpectEntry | None) -> bool:
    """Return whether `result` contradicts `entry` or, if `entry` is None, is a failure."""
    if result.outcome is Outcome.SKIPPED:
        return False
    if entry is None:
        return result.outcome not in NON_FAILING_OUTCOMES
    if result.doubt is UnverifiedReason.ALLOWANCE and Outcome.MISMATCH in entry.outcomes:
        # An allowance exempts a mismatch that `entry` expects, so check only its size and its pin.
        exceeds_bound = entry.within is not None and result.excess > entry.within
        return exceeds_bound or _violates_pin(result, entry)
    return (
        not result.attempt_outcomes <= set(entry.outcomes)
        or _exceeds_entry_bounds(result, entry)
        or _violates_pin(result, entry)
        or _matches_pinned_crash(result, entry) is False
    )


def _matches_pinned_crash(result: Result, entry: ExpectEntry) -> bool | None:
    """Return whether `entry` pins the crash in `result`, if any, or None if it cannot tell."""
    if not (actual := list_crash_signatures(result)):
        return True
    expected = entry.find_crashes(result.case)
    return is_same_crash(expected, actual) if expected else None


def has_unpinned_crash(result: Result, entry: ExpectEntry) -> bool:
    """Return whether `result` has a crash that `entry` neither identifies nor contradicts."""
    return _matches_pinned_crash(result, entry) is None


def _violates_pin(result: Result, entry: ExpectEntry) -> bool:
    """Return whether `entry` pins the failure of this case, and `result` has a different one."""
    if not result.pin or result.outcome is Outcome.PASS:
        return False
    if Outcome.PASS in entry.outcomes and is_rounding_miss(result):
        return False
    pins = entry.find_pins(result.case)
    return bool(pins) and not any(_matches_pinned_failure(failure, result) for failure in pins)


def is_unpinned(result: Result, entry: ExpectEntry) -> bool:
    """Return whether `entry` accepts the failure in `result` without identifying it."""
    return has_unpinned_crash(result, entry) or has_unpinned_answer(result, entry)


def has_unpinned_answer(result: Result, entry: ExpectEntry) -> bool:
    """Return whether `result` has a wrong answer or an error that `entry` does not identify."""
    if result.outcome is not Outcome.ERROR:
        is_bounded = entry.within is not None and entry.within <= ROUNDING_FACTOR
        if is_bounded or Outcome.MISMATCH not in result.attempt_outcomes:
            return False
    value_count = sum(item.size for item in result.differences)

    def has_bounds(failure: PinnedFailure) -> bool:
        """Return whether `failure` limits the L2 error, and allows only some values to be wrong."""
        limit = failure.max_wrong_values
        return limit is not None and limit < value_count and failure.max_l2_error is not None

    return not result.pin or not any(
        not is_variable(failure.pin) or has_bounds(failure)
        for failure in entry.find_pins(result.case)
        if _matches_pinned_failure(failure, result)
    )


def _matches_pinned_failure(failure: PinnedFailure, result: Result) -> bool:
    """Return whether `result` has the pin of `failure`, and is within its bounds."""
    # A value near its tolerance may have been correct on the processor that produced the pin.
    wrong_count = sum(item.count - item.near_count for item in result.differences)
    return (
        (failure.max_wrong_values is None or wrong_count <= failure.max_wrong_values)
        and (failure.max_l2_error is None or result.max_l2_error <= failure.max_l2_error)
        and matches_pin(failure.pin, result.pin)
    )


def _exceeds_entry_bounds(result: Result, entry: ExpectEntry) -> bool:
    """Return whether `result` has a kind of mismatch or an error that `entry` does not accept."""
    differences = result.differences if Outcome.MISMATCH in result.attempt_outcomes else ()
    if entry.wrong:
        has_other_kind = any(kind not in entry.wrong for item in differences for kind in item.wrong)
    else:
        # A reason for a wrong type or shape does not explain wrong values in the same output.
        has_other_kind = any(
            MismatchKind.VALUES in item.wrong and len(item.wrong) > 1 and not item.is_partial
            for item in differences
        )
    tolerance_ratio = (
        max(item.excess for item in differences)
        if entry.wrong and differences and not result.relaxed
        else result.excess
    )
    return (
        has_other_kind
        or (entry.within is not None and tolerance_ratio > entry.within)
        or (
            entry.l2_error is not None
            and any(item.l2_error > entry.l2_error for item in differences)
        )
    )


def apply_expectation(result: Result, entry: ExpectEntry | None) -> Result:
    """Return `result` with `surprise` and the other fields that depend on `entry`."""
    entry = None if result.outcome is Outcome.SKIPPED else entry
    is_unexpected = is_unexpected_result(result, entry)
    return msgspec.structs.replace(
        result,
        surprise=is_unexpected,
        unpinned=bool(entry and not is_unexpected and is_unpinned(result, entry)),
        expected=entry.outcomes if entry else (),
        reason=entry.reason if entry else "",
        untriaged=bool(entry and entry.untriaged),
    )
