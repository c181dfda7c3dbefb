"""Bisection of a backend's releases, to find those between which a case's outcome changes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from onnx_matrix.backends import machine
from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.releases import select_release
from onnx_matrix.cases.suite import SelectedCases
from onnx_matrix.performance.timing import (
    BenchmarkTarget,
    PerformanceLimits,
    measure_timings,
    should_be_timed,
)
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.crashes import is_same_crash, list_crash_signatures
from onnx_matrix.records.equivalence import is_same_or_improved
from onnx_matrix.records.result import Outcome, Result, Timing
from onnx_matrix.reports.timings import format_timing
from onnx_matrix.runner.plan import OracleSettings, Plan
from onnx_matrix.runner.result_cache import run_with_cache
from onnx_matrix.runner.result_key import is_cacheable_plan
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system import cgroups
from onnx_matrix.system.errors import RunError, UsageError
from onnx_matrix.system.text import print_notice


@dataclass
class ReleaseHistory:
    """The outcomes of cases on those of `releases`, oldest first, that were tested."""

    releases: list[str]
    outcomes: dict[str, dict[str, str]] = field(default_factory=dict)  # By release, then case id.
    messages: dict[str, dict[str, str]] = field(default_factory=dict)
    results: dict[str, dict[str, Result]] = field(default_factory=dict)
    unusable_releases: dict[str, str] = field(default_factory=dict)  # With the error message.
    environments: list[Path] = field(default_factory=list)
    is_exhaustive: bool = False  # Whether every release is tested.

    @property
    def tested_releases(self) -> list[str]:
        """The releases that have outcomes, oldest first."""
        return [release for release in self.releases if release in self.outcomes]

    def list_releases_between(self, older: str, newer: str) -> list[str]:
        """Return the releases strictly between `older` and `newer`."""
        return self.releases[self.releases.index(older) + 1 : self.releases.index(newer)]

    def group_releases_by_outcome(self, case_id: str) -> list[tuple[str, list[str]]]:
        """Return each successive outcome of `case_id`, with the tested releases that have it."""
        groups = itertools.groupby(
            self.tested_releases, key=lambda release: self.outcomes[release][case_id]
        )
        return [(outcome, list(releases)) for outcome, releases in groups]


def bisect_releases(
    backend: Backend,
    oracle: OracleSettings,
    selected: SelectedCases,
    builds: dict[str, str],
    is_exhaustive: bool,
    max_slowdown: float | None = None,
    thread_count: int = 1,
    select_releases: Callable[[ReleaseHistory], Iterator[str]] | None = None,
) -> ReleaseHistory:
    """Run `selected` on enough releases of `backend` to locate each change; all if `is_exhaustive`.

    `builds` maps each release or commit, oldest first, to what follows `@` in its backend's name.
    With `max_slowdown`, being that much slower than the first tested release is a change too.
    Without it, cached results are reused, except on either side of a change. `select_releases`
    replaces the choice of the releases to test after the endpoints.
    """
    cases = selected.cases
    history = ReleaseHistory(list(builds), is_exhaustive=is_exhaustive)
    machine.find_required_gpu(backend)
    worker_count = min(4, cgroups.get_processor_count()) if backend.device == "CPU" else 1
    failures: defaultdict[str, list[Result]] = defaultdict(list)  # By case id.
    usage_errors: dict[str, UsageError] = {}
    timeable_ids: dict[str, set[str]] = {}  # By release.

    def run_release(release: str, rerun_ids: Set[str] = frozenset()) -> list[Result] | None:
        """Return the results of `cases` on `release`, or None if it cannot be started.

        With `rerun_ids`, only those cases run, and no result is reused.
        """
        # The plan has no expectations, so no relaxed tolerance applies.
        plan = Plan(subject=select_release(backend, builds[release]), oracle=oracle)
        with ExitStack() as stack:
            try:
                scheduler = stack.enter_context(Scheduler(plan, 1, worker_count, in_process=False))
                _ = scheduler.provenance  # Waits for the worker to start.
            except (RunError, UsageError) as error:
                history.unusable_releases[release] = str(error)
                if isinstance(error, UsageError):  # Such as an option that this release lacks.
                    usage_errors[release] = error
                return None
            if max_slowdown or not is_cacheable_plan(plan):
                results = list(scheduler.run_cases(cases))
            else:
                subset = [case for case in cases if not rerun_ids or case.id in rerun_ids]
                selection = SelectedCases(subset, selected.corpus_ids)
                results = list(
                    run_with_cache(
                        plan, scheduler, worker_count, selection, lambda _: not rerun_ids
                    )
                )
        if rerun_ids:
            return results
        history.environments += machine.list_environments(plan.subject)
        print_notice(f"tried {plan.subject.name}")
        return results

    def record_slowdowns(release: str, limit: float) -> None:
        """Mark the outcomes that exceed `limit` times their time on the first tested release."""
        if release == (first := history.tested_releases[0]):
            return
        targets = [
            BenchmarkTarget(name, select_release(backend, builds[name]))
            for name in (first, release)
        ]
        common_ids = timeable_ids[first] & timeable_ids[release]
        jobs = [(case, [0, 1]) for case in cases if case.id in common_ids]
        limits = PerformanceLimits(limit)
        timings = measure_timings(targets, jobs, thread_count, limits) if jobs else {}
        for case_id in timeable_ids[release]:
            untimed = {0: f"{first} is {history.outcomes[first][case_id]}"}
            suffix, message = _describe_slowdown(timings.get(case_id, untimed), limit)
            history.outcomes[release][case_id] += suffix
            history.messages[release][case_id] = f"{release}: {message}"

    def record_outcomes(release: str) -> None:
        """Set the outcomes and the messages of `release` from its results."""
        results = history.results[release].values()
        history.messages[release] = {r.case: summarize_message(r.message) for r in results}
        history.outcomes[release] = {r.case: _label_outcome(r, failures[r.case]) for r in results}

    def confirm_changes() -> None:
        """Run the reused cases on both sides of each change again, until none is left."""
        stale_releases: set[str] = set()
        while pending := _select_reruns(history, stale_releases):
            reruns = list(pool.map(run_release, pending, pending.values()))
            for release, results in zip(pending, reruns, strict=True):
                if results is None:
                    del history.results[release], history.outcomes[release]
                    continue
                known = history.results[release]
                if any(known[r.case].outcome is not r.outcome for r in results):
                    stale_releases.add(release)
                known.update((r.case, r) for r in results)
            failures.clear()
            for release in history.results:
                record_outcomes(release)

    pool = ThreadPoolExecutor(worker_count)
    try:
        while batch := list(dict.fromkeys(_select_next_releases(history, select_releases))):
            batch_results = list(pool.map(run_release, batch))
            if usage_errors.keys() >= {history.releases[0], history.releases[-1]}:
                raise usage_errors[history.releases[-1]]
            for release, results in zip(batch, batch_results, strict=True):
                if results is None:
                    continue
                timeable_ids[release] = {r.case for r in results if should_be_timed(r)}
                history.results[release] = {r.case: r for r in results}
                record_outcomes(release)
                if max_slowdown:
                    record_slowdowns(release, max_slowdown)
            if not any(_select_next_releases(history, select_releases)):
                confirm_changes()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return history


def _describe_slowdown(timings: Mapping[int, Timing | str], limit: float) -> tuple[str, str]:
    """Return an outcome's suffix and its message, from the `timings` of targets 0 and 1.

    A string among them says why that target has no timing.
    """
    if not isinstance(timing := timings.get(1), Timing) or not timing.slowdown:
        reason = next(item for item in timings.values() if isinstance(item, str))
        return ", not timed", f"no ratio to the first release: {summarize_message(reason)}"
    if timing.slowdown.high <= limit:
        return "", format_timing(timing)
    return ", slower" if timing.slowdown.low > limit else ", perhaps slower", format_timing(timing)


def _select_next_releases(
    history: ReleaseHistory,
    select_releases: Callable[[ReleaseHistory], Iterator[str]] | None = None,
) -> Iterator[str]:
    """Yield the releases to test next: the endpoints, then the midpoint of each range that changes.

    Set `history.is_exhaustive` if a case has the same outcome on both endpoints.
    """
    if not (usable := [x for x in history.releases if x not in history.unusable_releases]):
        return
    if endpoints := [x for x in (usable[0], usable[-1]) if x not in history.outcomes]:
        yield from endpoints
        return
    if select_releases:
        yield from select_releases(history)
        return
    first, last = history.outcomes[usable[0]], history.outcomes[usable[-1]]
    # Such a case may have had another outcome on any release in between.
    history.is_exhaustive |= any(first[case_id] == last[case_id] for case_id in first)
    for older, newer in itertools.pairwise(history.tested_releases):
        untested = [
            release for release in history.list_releases_between(older, newer) if release in usable
        ]
        if history.is_exhaustive:
            yield from untested
        elif untested and history.outcomes[older] != history.outcomes[newer]:
            yield untested[len(untested) // 2]


def _select_reruns(history: ReleaseHistory, stale_releases: Set[str]) -> dict[str, set[str]]:
    """Return the ids of the reused cases that must run again, by release.

    Those are the ones on either side of a change in `history`, and all of `stale_releases`.
    """
    changed_ids: defaultdict[str, set[str]] = defaultdict(set)
    for older, newer in itertools.pairwise(history.tested_releases):
        for case_id, _ in history.outcomes[older].items() - history.outcomes[newer].items():
            changed_ids[older].add(case_id)
            changed_ids[newer].add(case_id)
    reruns = {
        release: {
            case_id
            for case_id, result in results.items()
            if result.reused and (release in stale_releases or case_id in changed_ids[release])
        }
        for release, results in history.results.items()
    }
    return {release: case_ids for release, case_ids in reruns.items() if case_ids}


def _label_outcome(result: Result, failures: list[Result]) -> str:
    """Return the outcome of `result`, with a number from its case's second distinct failure on.

    `failures` holds the case's distinct mismatches and crashes so far. A new one is appended to it.
    """
    if not (noun := {Outcome.MISMATCH: "answer", Outcome.CRASH: "signature"}.get(result.outcome)):
        return result.outcome
    known = [failure for failure in failures if failure.outcome is result.outcome]
    equivalent_indices = (i for i, other in enumerate(known) if _is_same_failure(other, result))
    if (index := next(equivalent_indices, len(known))) == len(known):
        failures.append(result)
    return f"{result.outcome} ({noun} {index + 1})" if index else result.outcome


def _is_same_failure(first: Result, second: Result) -> bool:
    """Return whether two mismatches are equivalent, or two crashes may have one cause."""
    if first.outcome is Outcome.CRASH:
        old, new = map(list_crash_signatures, (first, second))
        return len(old) > 1 or is_same_crash(old, new) is not False
    return bool(is_same_or_improved(first, second) and is_same_or_improved(second, first))
