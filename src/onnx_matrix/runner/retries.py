"""Retrying an unexpected result in a fresh worker, since an earlier case may have corrupted one."""

import time
from collections.abc import Callable, Hashable

from onnx_matrix.records.causes import compute_cause
from onnx_matrix.records.result import (
    FATAL_OUTCOMES,
    NON_FAILING_OUTCOMES,
    Outcome,
    Result,
    UnverifiedReason,
)
from onnx_matrix.runner.classifier import classify_attempts

# What each case runner may spend on retries that only confirm the first attempt.
_BUDGET_ATTEMPTS, _BUDGET_SECONDS = 10, 30.0
# Before a mismatch is attributed to an earlier case, so many runs, or seconds, look for a race.
_RACE_RUN_COUNT, _RACE_SECONDS = 200, 3


class RetryPolicy:
    """Decides which of one case runner's unexpected results are retried."""

    def __init__(self) -> None:
        self._attempts_left, self._seconds_left = _BUDGET_ATTEMPTS, _BUDGET_SECONDS
        self._confirmed: set[Hashable] = set()  # The kinds of failure that fresh workers have had.
        # While this is set, each failure is retried. It holds for one batch: a retry ends a worker.
        self.has_seen_corruption = False
        self.is_rationed = True

    def start_batch(self, has_fork_servers: bool) -> None:
        """Begin a batch. With `has_fork_servers`, retries are cheap, and none is left out."""
        self.has_seen_corruption, self.is_rationed = False, not has_fork_servers

    def retry_case(
        self, first: Result, previous_case: str, run_fresh: Callable[[int], Result]
    ) -> Result:
        """Return the result of `first` and a retry by `run_fresh(run_count)` in a fresh worker."""
        started = time.monotonic()
        second = run_fresh(1)
        if (first.outcome, second.outcome) == (Outcome.MISMATCH, Outcome.PASS):
            max_run_count = int(_RACE_SECONDS * first.runs / max(first.seconds, 1e-6))
            second = run_fresh(min(_RACE_RUN_COUNT, max_run_count)) if max_run_count > 1 else second
        if second.is_race or (first.outcome, second.doubt) == (
            Outcome.MISMATCH,
            UnverifiedReason.RANDOM,
        ):
            return second
        self._confirmed.add(_get_failure_kind(second))
        if second.outcome is first.outcome:
            self._attempts_left -= 1
            self._seconds_left -= time.monotonic() - started
        elif previous_case and second.outcome in NON_FAILING_OUTCOMES:
            self.has_seen_corruption = True
        return classify_attempts(first, second, previous_case)

    def find_reason(self, result: Result, previous_case: str) -> str:
        """Return why `result`, which came after `previous_case`, needs a retry, or "" if not."""
        if result.is_race or result.outcome is Outcome.INVALID:
            return ""  # No other attempt can undo runs that differed, or fix a broken case.
        if not self.is_rationed:
            return "it is unexpected"
        is_new = _get_failure_kind(result) not in self._confirmed
        has_budget = self._attempts_left > 0 and self._seconds_left > 0
        if result.outcome is Outcome.UNSUPPORTED and not self.has_seen_corruption:
            # A backend may refuse thousands of cases. `RefusalChecker` confirms the others.
            return "it is the first refusal of its kind" * (is_new and has_budget)
        # An earlier case may have corrupted the worker, so the budget does not limit these.
        if (
            previous_case
            and result.outcome not in NON_FAILING_OUTCOMES
            and (
                is_new
                or self.has_seen_corruption
                or result.outcome in FATAL_OUTCOMES
                # If a pinned failure has changed, `expect update` must learn whether it varies.
                or result.outcome in result.expected
            )
        ):
            return f"its worker had run {previous_case}"
        return "it is unexpected" * has_budget


def _get_failure_kind(result: Result) -> Hashable:
    """Return a key of the failures that one retry confirms together. Each whole model has one."""
    subject = result.facts.subject
    # A message tells one cause from another, but a mismatch has only its operator to do so.
    has_message = result.outcome is Outcome.UNSUPPORTED or (subject and not result.differences)
    return result.outcome, "" if has_message else subject or result.case, compute_cause(result)
