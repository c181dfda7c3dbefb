"""A backend's directory of records: the current record, and the earlier ones in `history/`.

A run that omits cases carries their last results over into its record, so that a partial run is not
mistaken for a wider run and does not evict one.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from onnx_matrix.cases.case import FILES_SOURCE
from onnx_matrix.cases.selection import Shard
from onnx_matrix.records.loading import check_completeness
from onnx_matrix.records.record import (
    HISTORY_DIRECTORY,
    RESULTS_FILE,
    Header,
    Record,
    compute_cases_digest,
    list_archived_records,
    read_footer,
    read_header,
    read_record,
)
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.system.errors import UsageError

# A record is deleted once this many later runs have each run at least as many cases.
_RETENTION_COUNT = 10


def archive_record(directory: Path) -> None:
    """Move the current record of `directory`, if any, to its history, and prune the history."""
    if not (path := directory / RESULTS_FILE).exists():
        return
    (directory / HISTORY_DIRECTORY).mkdir(exist_ok=True)
    sequence_numbers = [
        int(old_path.stem)
        for old_path in list_archived_records(directory)
        if old_path.stem.isdecimal()
    ]
    path.rename(directory / HISTORY_DIRECTORY / f"{max(sequence_numbers, default=0) + 1:06}.jsonl")
    later_counts: list[int] = []
    for old_path in reversed(list_archived_records(directory)):
        with suppress(UsageError):  # An unreadable file is never deleted.
            result_count = read_footer(old_path).results - read_header(old_path).carried
            if (
                old_path.stem.isdecimal()
                and sum(count >= result_count for count in later_counts) >= _RETENTION_COUNT
            ):
                old_path.unlink()
            later_counts.append(result_count)


def merge_previous_results(directory: Path, record: Record) -> Record:
    """Return the finished `record` plus the results in the history that it does not replace.

    `directory` is the backend's. The returned record is incomplete if an earlier, wider run did not
    finish and its cases still lack results.
    """
    if record.header.shard.count > 1:
        return record  # It is merged with the other shards, so it must have only its part.
    runs, results = list(record.header.runs), {result.case: result for result in record.results}
    run_ids, seen_ids, expected_count = set(results), set(), 0
    shard_header: Header | None = None
    for previous in _read_previous_records(directory, record.header):
        previous_ids = {result.case for result in previous.results}
        if previous.header.shard.count > 1:
            if not run_ids <= previous_ids:
                continue
            shard_header = previous.header
        run_indices: dict[int, int] = {}
        for result in (result for result in previous.results if result.case not in seen_ids):
            run = previous.get_run_header(result)
            if not _covers_suite(record.header, run, result.suite) and _should_keep_result(
                result, run, results.get(result.case), record.header
            ):
                if result.run not in run_indices:
                    run_indices[result.run] = len(runs)
                    runs.append(_strip_carried_runs(run))
                results[result.case] = replace(result, run=run_indices[result.run])
        seen_ids |= previous_ids
        if not previous.incomplete:
            break
        expected_count = max(
            expected_count, previous.header.cases if previous_ids and not shard_header else 0
        )
    is_incomplete = len(results) < expected_count
    if len(runs) == len(record.header.runs) and not is_incomplete and not shard_header:
        return record
    suites = {result.suite for result in record.results}
    is_subset = any(run.cases > len(run_ids) and suites & run.corpus.keys() for run in runs[1:])
    header = replace(
        record.header,
        earlier=tuple(runs[1:]),
        carried=sum(bool(result.run) for result in results.values()),
        is_rerun=run_ids <= seen_ids and is_subset,
        cases=shard_header.cases if shard_header else max(expected_count, len(results)),
        cases_digest=shard_header.cases_digest if shard_header else compute_cases_digest(results),
        shard=shard_header.shard if shard_header else Shard(),
    )
    incomplete_reason = (
        f"an earlier run of {expected_count:,} cases did not finish. Repeat it"
        if is_incomplete
        else ""
    )
    return Record(
        header,
        [results[case] for case in sorted(results)],
        incomplete_reason,
        record.seconds,
        record.path,
    )


def find_previous_record(record: Record) -> Record | None:
    """Return the earlier record to compare `record` with, or None if there is none.

    That is the latest complete record that shares a case with `record`. If `record` is a rerun, the
    search starts before the run that it repeats, and falls back to that run.
    """
    paths = list_archived_records(record.path.parent)[::-1] if record.path else []
    complete_records = (
        candidate
        for candidate in map(check_completeness, map(read_record, paths))
        if not candidate.incomplete
    )
    base_record: Record | None = record
    while base_record and base_record.header.is_rerun:
        base_record = next(complete_records, None)
    run_ids = {result.case for result in (base_record or record).results if not result.run}
    previous = next(
        (
            candidate
            for candidate in complete_records
            if any(result.case in run_ids for result in candidate.results)
        ),
        None,
    )
    if base_record is record or not base_record or not previous:
        return previous or (None if base_record is record else base_record)
    # A case that passed in the repeated run and fails in the rerun is a regression too.
    outcomes = {result.case: result.outcome for result in record.results}
    results = {result.case: result for result in previous.results}
    for result in base_record.results:
        if (
            result.outcome is Outcome.PASS
            and outcomes.get(result.case, Outcome.PASS) is not Outcome.PASS
        ):
            results[result.case] = replace(result, run=result.run + len(previous.header.runs))
    header = replace(
        previous.header,
        earlier=(*previous.header.earlier, *map(_strip_carried_runs, base_record.header.runs)),
    )
    return dataclasses.replace(previous, header=header, results=list(results.values()))


def _read_previous_records(directory: Path, new_run: Header) -> Iterator[Record]:
    """Yield the archived records, latest first, that have results which `new_run` may not replace.

    Stop at a finished, unsharded record that `new_run` replaces entirely. Skip unreadable records.
    """
    for path in reversed(list_archived_records(directory)):
        with suppress(UsageError):
            header = read_header(path)
            if all(
                _covers_suite(new_run, run, suite) for run in header.runs for suite in run.corpus
            ):
                if read_footer(path).finished and header.shard.count == 1:
                    return
            else:
                yield read_record(path)


def _should_keep_result(old: Result, old_run: Header, new: Result | None, new_run: Header) -> bool:
    """Return whether the result `old` is carried over, given the `new` result of its case, if any.

    A pass does not disprove that a case is flaky, unless the build or the case has changed.
    """
    if not new:
        return True
    is_unchanged = old.fingerprint == new.fingerprint and not old_run.build.find_differences(
        new_run.build
    )
    return is_unchanged and old.outcome is Outcome.FLAKY and new.outcome is Outcome.PASS


def _covers_suite(new_run: Header, old_run: Header, suite: str) -> bool:
    """Return whether `new_run` selected every remaining case of `old_run` in `suite`."""
    if new_run.selection.is_filtered or suite not in new_run.corpus:
        return False
    return new_run.corpus[suite] != FILES_SOURCE or set(old_run.selection.cases) <= set(
        new_run.selection.cases
    )


def _strip_carried_runs(run: Header) -> Header:
    """Return the header `run` without the runs and the results that were carried into it."""
    return replace(run, earlier=(), carried=0, cases=run.cases - run.carried, cases_digest="")
