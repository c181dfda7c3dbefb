"""Reusing the cached results of a published release, for `qualify` and `bisect`."""

import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from onnx_matrix.cases.case import Case, Cost
from onnx_matrix.cases.suite import SelectedCases
from onnx_matrix.expectations.verdict import apply_expectation
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.result_key import compute_case_key, compute_run_key, is_cacheable_case
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system import cache
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.files import write_atomically
from onnx_matrix.system.text import format_count

logger = logging.getLogger(__name__)

_SECTION, _RESULTS_FILE = "results", "results.bin"
_MAX_ENTRY_COUNT, _MAX_RESULTS_PER_ENTRY = 64, 20_000
# A crash may come from a lack of memory, and a timeout from the machine's load.
_COMPUTED_OUTCOMES = {Outcome.PASS, Outcome.MISMATCH, Outcome.UNVERIFIED}
_REJECTED_OUTCOMES = {Outcome.UNSUPPORTED, Outcome.ERROR}
_RESOURCE_ERROR = re.compile(r"(?i)memory|alloc|resource|no space|too many open|timed? ?out|errno")

type CachedResults = dict[bytes, Result]  # By case key, oldest first.


def run_with_cache(
    plan: Plan,
    scheduler: Scheduler,
    worker_count: int,
    selected: SelectedCases,
    is_reusable: Callable[[Result], bool],
) -> Generator[Result]:
    """Yield a result for each of `selected`, from the cache or from `scheduler`, and cache them.

    `plan` must satisfy `is_cacheable_plan`, and `worker_count` workers share the machine. A cached
    result is taken only if `is_reusable` accepts it. One cached pass runs again as a control. If
    any case that runs contradicts its cached outcome, the entry is discarded and every case runs.
    """
    environment = scheduler.provenance.environment
    expectations = plan.resolve_expectations(environment.get_run_context(plan.selection))
    entry = cache.get_cache_directory() / _SECTION
    entry /= compute_run_key(plan, environment, worker_count)
    cached, now = read_entry(entry), datetime.now(UTC).isoformat(timespec="seconds")
    logger.info("Found %d cached results of %s in %s", len(cached), plan.subject.name, entry)
    keys = {
        case.id: compute_case_key(
            case, selected.corpus_ids[case.suite], expectations.tolerances.get(case.id)
        )
        for case in selected.cases
        if is_cacheable_case(plan, case)
    }
    reused: dict[str, Result] = {}
    for case in selected.cases:
        if (stored := cached.get(keys.get(case.id, b""))) and is_reusable(stored):
            result = apply_expectation(stored, expectations.find_entry(case))
            # A result that was expected when it ran has not been retried in a fresh worker.
            if stored.surprise or not result.surprise:
                reused[case.id] = result
    if control := _select_control_case(selected.cases, reused):
        del reused[control.id]
    else:
        reused.clear()
    computed: CachedResults = {}

    def run_and_cache(cases: list[Case]) -> Generator[Result]:
        """Yield the results of `cases`, and move their keys from `cached` to `computed`."""
        with closing(scheduler.run_cases(cases)) as results:
            for result in results:
                old = cached.pop(keys.get(result.case, b""), None)
                if old and old.raw_outcome is not result.raw_outcome:
                    logger.info("Discarding %s: %s is now %s", entry, result.case, result.outcome)
                    cached.clear()
                    reused.clear()
                    write_entry(entry, {})
                if result.case in keys and _is_cacheable_result(result):
                    computed[keys[result.case]] = replace(_strip_times(result), reused=now)
                yield result

    deferred_cases = [case for case in selected.cases if case.id in reused]
    yield from run_and_cache([case for case in selected.cases if case.id not in reused])
    if reused:
        yield from reused.values()
    elif deferred_cases:
        yield from run_and_cache(deferred_cases)
    if keys:
        write_entry(entry, cached | computed)


def format_reuse_summary(results: Iterable[Result]) -> str:
    """Return how many of `results` were reused and from when, or "" if none was."""
    if not (timestamps := [result.reused for result in results if result.reused]):
        return ""
    count = format_count(len(timestamps), "result")
    return f"{count} reused from the cache, the oldest from {min(timestamps)}"


def read_entry(entry: Path) -> CachedResults:
    """Return the results in `entry`, or none if it is missing, corrupt or for another key."""
    with suppress(OSError, msgspec.DecodeError):
        content = (entry / _RESULTS_FILE).read_bytes()
        checksum, payload = content[:32], content[32:]
        if checksum == _compute_checksum(entry, payload):
            return msgspec.msgpack.decode(payload, type=dict[bytes, Result])
    return {}


def write_entry(entry: Path, results: CachedResults) -> None:
    """Replace the content of `entry` with the newest `results`, and evict the oldest entries.

    A cache that cannot be written is not an error.
    """
    newest = itertools.islice(results.items(), max(0, len(results) - _MAX_RESULTS_PER_ENTRY), None)
    payload = msgspec.msgpack.encode(dict(newest))
    try:
        path = cache.claim_entry(entry) / _RESULTS_FILE
        write_atomically(path, _compute_checksum(entry, payload) + payload)
        cache.evict_oldest_entries(_SECTION, _MAX_ENTRY_COUNT)
    except (OSError, RunError) as error:
        logger.info("Could not cache results in %s: %s", entry, error)


def _compute_checksum(entry: Path, payload: bytes) -> bytes:
    """Return the SHA-256 digest of `payload` and of the key of `entry`."""
    return hashlib.sha256(entry.name.encode() + payload).digest()


def _select_control_case(cases: list[Case], results: dict[str, Result]) -> Case | None:
    """Return one of `cases` that passes in `results`, a small one if possible, or None."""
    passing = (
        case
        for case in cases
        if case.id in results and results[case.id].raw_outcome is Outcome.PASS
    )
    return min(passing, key=lambda case: case.cost is not Cost.SMALL, default=None)


def _is_cacheable_result(result: Result) -> bool:
    """Return whether `result` depends only on what its keys cover."""
    if result.outcome in _REJECTED_OUTCOMES:
        return not _RESOURCE_ERROR.search(result.message)
    return result.outcome in _COMPUTED_OUTCOMES and result.runs == 1


def _strip_times(result: Result) -> Result:
    """Return `result` without any measured time."""
    measures = result.measures and replace(result.measures, prepare_seconds=0, run_seconds=0)
    return replace(result, seconds=0, measures=measures, timing=None)
