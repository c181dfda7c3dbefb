"""Compares two records by their raw outcomes, which no expectation file affects."""

from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from onnx_matrix.cases.case import FILES_SOURCE
from onnx_matrix.records.causes import compute_display_key, describe_cause
from onnx_matrix.records.crashes import is_same_crash, list_crash_signatures
from onnx_matrix.records.equivalence import is_same_or_improved
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import (
    FATAL_OUTCOMES,
    REFERENCE_NAME,
    UNBOUNDED,
    Outcome,
    Result,
    UnverifiedReason,
)
from onnx_matrix.records.rounding import (
    has_crossed_by_rounding,
    is_approximately_correct,
    is_rounding_miss,
)

# Worse than `unsupported` or `error`, since no error message tells the user of the failure.
_SEVERE_OUTCOMES = FATAL_OUTCOMES | {Outcome.MISMATCH}
# Any other outcome ranks 0, so a model that was `unverified` and now fails has regressed too.
_OUTCOME_RANKS = {Outcome.PASS: 2, Outcome.UNVERIFIED: 1}
_INCONCLUSIVE_REASONS = (
    UnverifiedReason.NOISE,
    UnverifiedReason.TIES,
    UnverifiedReason.BELOW_NOISE_FLOOR,
    UnverifiedReason.ALLOWANCE,
    UnverifiedReason.SEGMENTS_FAILED,
    UnverifiedReason.NOT_REPRODUCED,
)


class ChangeKind(StrEnum):
    """How a case's result has changed. The names are JSON keys, and the values are headings."""

    REGRESSION = "regressions"
    WORSE = "new wrong answers, crashes or hangs"
    FIX = "fixes"
    ROUNDING = "tolerances crossed by no more than rounding"
    UNCLEAR = "changes that may be faults, rounding or luck"
    OTHER = "other changes of outcome"
    CHANGED = "cases that differ between the corpora"
    ADDED = "cases added"
    REMOVED = "cases removed"


class Change(NamedTuple):
    """The results of one case in two records. A record that lacks the case has None."""

    case: str
    before: Result | None
    after: Result | None

    @property
    def latest(self) -> Result:
        """`after`, or `before` if the case was removed."""
        result = self.after or self.before
        assert result
        return result

    @property
    def transition(self) -> str:
        """The raw outcomes, as in "pass -> mismatch", with the signatures of two crashes.

        A baseline that only lacked the oracle that it is for the candidate has no outcome to show.
        """
        before, after = self.before, self.after
        if (
            after
            and after.against
            and before
            and before.doubt is UnverifiedReason.NO_EXPECTED_OUTPUT
        ):
            return after.raw_outcome
        if before and after and before.outcome is after.outcome is Outcome.CRASH:
            old, new = (", ".join(list_crash_signatures(result)) for result in (before, after))
            if old != new:
                return f"crash ({old}) -> crash ({new})"
        return " -> ".join(result.raw_outcome for result in (before, after) if result)


class ChangeGroup(NamedTuple):
    """The changes that have the same operator, transition and cause."""

    operator: str
    transition: str
    cause: str
    cases: list[str]


@dataclass(frozen=True)
class RecordComparison:
    """Two records, and their cases classified by the kind of change."""

    before: Record
    after: Record
    changes: dict[ChangeKind, list[Change]]
    unchanged: list[Change]

    @property
    def has_no_compared_cases(self) -> bool:
        """Whether each common case changed on disk, is unclear, or had no outputs compared."""
        inconclusive_kinds = (
            ChangeKind.ADDED,
            ChangeKind.REMOVED,
            ChangeKind.CHANGED,
            ChangeKind.UNCLEAR,
        )
        return not any(
            changes for kind, changes in self.changes.items() if kind not in inconclusive_kinds
        ) and all(
            change.latest.outcome in (Outcome.SKIPPED, Outcome.INVALID)
            or change.latest.is_uncompared
            for change in self.unchanged
        )


def compare_records(before: Record, after: Record) -> RecordComparison:
    """Return the classified change of each case that is in `before` or `after`."""
    old, new = ({result.case: result for result in record.results} for record in (before, after))
    changes: dict[ChangeKind, list[Change]] = {kind: [] for kind in ChangeKind}
    unchanged: list[Change] = []
    for case in sorted(old.keys() | new.keys()):
        change = Change(case, old.get(case), new.get(case))
        kind: ChangeKind | None
        if not change.before or not change.after:
            kind = ChangeKind.ADDED if change.after else ChangeKind.REMOVED
        else:
            # Equal sources mean equal cases, even though fingerprints depend on the processor.
            is_same_corpus = (
                before.get_corpus_source(change.before)
                == after.get_corpus_source(change.after)
                != FILES_SOURCE
            )
            fingerprints = {change.before.fingerprint, change.after.fingerprint} - {""}
            kind = (
                ChangeKind.CHANGED
                if len(fingerprints) > 1 and not is_same_corpus
                else classify_change(change.before, change.after)
            )
        (changes[kind] if kind else unchanged).append(change)
    return RecordComparison(before, after, changes, unchanged)


def group_changes(changes: list[Change]) -> list[ChangeGroup]:
    """Return `changes` grouped by operator, transition and cause, the largest groups first."""
    results_by_key: defaultdict[tuple[str, str, str], list[Result]] = defaultdict(list)
    labels = {change.case: _format_case_label(change) for change in changes}
    for change in changes:
        failure = _find_failure(change)
        operator = change.latest.facts.subject or "whole models"
        cause = compute_display_key(failure) if failure else ""
        results_by_key[operator, change.transition, cause].append(failure or change.latest)
    groups = (
        ChangeGroup(
            operator,
            transition,
            cause and _describe_failures(results),
            [labels[result.case] for result in results],
        )
        for (operator, transition, cause), results in results_by_key.items()
    )
    return sorted(groups, key=lambda group: (-len(group.cases), group.operator))


def _format_case_label(change: Change) -> str:
    """Return the case id of `change`, with each side's error or else its drift, if it has one."""
    before, after = (
        result.measures.l2_error
        if result and result.measures and result.against == REFERENCE_NAME
        else None
        for result in (change.before, change.after)
    )
    if before is not None and after is not None:
        return (
            f"{change.case} (relative L2 error from {REFERENCE_NAME}: {before:.2g} -> {after:.2g})"
        )
    drift = change.after and change.after.measures and change.after.measures.drift
    return (
        f"{change.case} (moved by a relative L2 of {drift:.2g})"
        if drift and drift < UNBOUNDED
        else change.case
    )


def classify_change(before: Result, after: Result) -> ChangeKind | None:
    """Return the kind of change from `before` to `after`, or None if they are equivalent."""
    old, new = before.raw_outcome, after.raw_outcome
    added_outcomes = (
        {new, *after.attempt_outcomes}
        - {old, *before.attempt_outcomes}
        - {Outcome.PASS, Outcome.FLAKY}
    )
    old_crashes, new_crashes = map(list_crash_signatures, (before, after))
    is_same = is_same_crash(old_crashes, new_crashes) if old_crashes and new_crashes else True
    # A baseline whose own attempts differ may have any other crash too.
    if is_same is False and len(old_crashes) == 1:
        return _classify_outcomes(before, after, added_outcomes | {Outcome.CRASH})
    kind = _classify_outcomes(before, after, added_outcomes)
    return kind if is_same or kind not in (None, ChangeKind.OTHER) else ChangeKind.UNCLEAR


def _classify_outcomes(
    before: Result, after: Result, added_outcomes: set[Outcome]
) -> ChangeKind | None:
    """Return the kind of change to `after`, whose failures `added_outcomes` are new."""
    old, new = before.raw_outcome, after.raw_outcome
    if Outcome.MISMATCH in {old, *before.attempt_outcomes} & {new, *after.attempt_outcomes}:
        match is_same_or_improved(before, after):
            case False:
                return ChangeKind.REGRESSION
            case None:
                return ChangeKind.UNCLEAR
        if (
            Outcome.PASS in before.attempt_outcomes - after.attempt_outcomes
            and old is Outcome.FLAKY
        ):
            return ChangeKind.REGRESSION
        if not added_outcomes:
            return None if old is new else ChangeKind.OTHER
    if old is not Outcome.MISMATCH and has_crossed_by_rounding(before, after):
        return None if old is new else ChangeKind.ROUNDING
    if (old is Outcome.PASS or is_rounding_miss(before)) and new is Outcome.UNVERIFIED:
        if after.doubt is UnverifiedReason.NO_SIGNAL and not after.against:
            return None  # This depends on the case alone, and older records have `pass` for it.
        is_lost_pass = old is Outcome.PASS and after.doubt is UnverifiedReason.ALLOWANCE
        if is_lost_pass or after.doubt not in _INCONCLUSIVE_REASONS:
            return ChangeKind.REGRESSION
        return None if after.measures and after.measures.agrees else ChangeKind.UNCLEAR
    was_compared = before.doubt in _INCONCLUSIVE_REASONS
    if was_compared and after.doubt is UnverifiedReason.NOT_COMPUTED:
        return ChangeKind.REGRESSION
    if new is Outcome.PASS:
        is_fix = old is not new and not _has_gained_oracle(before, after)
        return ChangeKind.FIX if is_fix else None
    # Users rely on outputs that are approximately correct, or correct in some runs.
    was_usable = is_approximately_correct(before) or (
        old is Outcome.FLAKY and Outcome.PASS in before.attempt_outcomes
    )
    if _OUTCOME_RANKS.get(new, 0) < _OUTCOME_RANKS.get(old, 0) or (was_usable and added_outcomes):
        return ChangeKind.REGRESSION
    if _SEVERE_OUTCOMES & added_outcomes:
        return ChangeKind.WORSE
    return None if old is new else ChangeKind.OTHER


def _has_gained_oracle(before: Result, after: Result) -> bool:
    """Return whether `after` passes with `against`, and `before` may only have lacked an oracle."""
    is_compared = after.outcome is Outcome.PASS and bool(after.against)
    return is_compared and before.outcome is Outcome.UNVERIFIED


def _find_failure(change: Change) -> Result | None:
    """Return the latest result of `change` that is not a pass, or None."""
    if change.before and change.after and _has_gained_oracle(change.before, change.after):
        return None
    results = filter(None, (change.after, change.before))
    return next((result for result in results if result.raw_outcome is not Outcome.PASS), None)


def _describe_failures(results: list[Result]) -> str:
    """Return one line that describes `results`, which have the same cause."""
    if results[0].raw_outcome is Outcome.MISMATCH:
        return results[0].message.replace("\n", "; ")
    return describe_cause(results)
