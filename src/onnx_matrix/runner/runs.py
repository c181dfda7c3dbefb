"""Recorded runs: writing the scheduler's results to the backend's record and JUnit file."""

import dataclasses
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from onnx_matrix import __version__
from onnx_matrix.cases.suite import SelectedCases
from onnx_matrix.expectations.verdict import Expectations, apply_expectation
from onnx_matrix.records.coverage import COVERAGE_FILE
from onnx_matrix.records.history import archive_record, merge_previous_results
from onnx_matrix.records.record import (
    FORMAT,
    RESULTS_FILE,
    Header,
    Record,
    compute_cases_digest,
    encode_record,
    read_header,
    read_record,
)
from onnx_matrix.records.result import Result
from onnx_matrix.records.writer import RecordWriter
from onnx_matrix.reports.formats import junit
from onnx_matrix.reports.generated_files import GeneratedFiles
from onnx_matrix.reports.progress import track_progress
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.provenance import Provenance, make_build
from onnx_matrix.runner.scheduler import Scheduler, choose_runner_count, get_schedule_key
from onnx_matrix.system.errors import MatrixError, UsageError
from onnx_matrix.system.files import format_path, hold_lock, write_atomically
from onnx_matrix.system.text import escape_surrogates


def run_and_record(
    plan: Plan, selected: SelectedCases, is_reusable: Callable[[Result], bool] | None = None
) -> Record:
    """Run and record the plan's shard of `selected`, and return the record of only this run.

    The record on disk may also have earlier results. `is_reusable` turns the cache of results on,
    as for `run_with_cache`.
    """
    cases = sorted(plan.shard.select_cases(selected.cases), key=get_schedule_key)
    with ExitStack() as stack, RecordedRun(plan, make_header(plan, selected)) as run:
        # The scheduler is closed last, so that its workers exit while the record is written.
        if is_reusable is None:
            scheduler = stack.enter_context(Scheduler.from_cases(plan, cases))
            results = scheduler.run_cases(cases)
        else:
            from onnx_matrix.runner.result_cache import run_with_cache  # Few commands need it.

            worker_count = choose_runner_count(plan, cases)
            scheduler = stack.enter_context(Scheduler(plan, worker_count))
            shard = SelectedCases(cases, selected.corpus_ids)
            results = run_with_cache(plan, scheduler, worker_count, shard, is_reusable)
        with track_progress(plan.subject.name, len(cases)) as advance, closing(results):
            for result in results:
                run.add_result(result, scheduler.provenance)
                advance(result)
        scheduler.request_shutdown()
    assert run.record
    return run.record


def make_header(plan: Plan, selected: SelectedCases) -> Header:
    """Return the header of a run of `selected` that starts now, without its provenance."""
    build = make_build(plan.subject)
    return Header(
        format=FORMAT,
        backend=build.backend,
        adapter=build.adapter,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        onnx_matrix=__version__,
        device=build.device,
        options=build.options,
        digests=build.digests,
        corpus=selected.corpus_ids,
        selection=plan.selection,
        shard=plan.shard,
        cases=len(selected.cases),
        cases_digest=compute_cases_digest(case.id for case in selected.cases),
        command=plan.command,
        baseline=plan.baseline,
    )


class RecordedRun:
    """The record of a run in progress, and the lock on its directory.

    The record is marked as finished only if the run ends without an error.
    """

    def __init__(self, plan: Plan, header: Header) -> None:
        check_destination(plan)
        self._plan, self._header, self._stack = plan, header, ExitStack()
        self.record: Record | None = None

    def start_recording(self, elapsed_seconds: float = 0) -> None:
        """Lock the record directory, delete the outdated JUnit files, and create the writer.

        `elapsed_seconds` is the time that the run has already taken.
        """
        directory = self._plan.record_directory
        with ExitStack() as stack:
            stack.enter_context(_lock_directory(directory))
            for junit_directory in (directory.parent, directory):
                (junit_directory / "junit.xml").unlink(missing_ok=True)
            self._writer = RecordWriter(directory, self._header, elapsed_seconds)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        self.start_recording()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if error is None:
            self.finish_recording()
        else:
            with suppress(OSError, MatrixError):  # The first error is the one to report.
                self.finish_recording(
                    str(error)
                    if isinstance(error, MatrixError | OSError)
                    else "the run was interrupted"
                )

    @property
    def recorded_case_ids(self) -> Collection[str]:
        """The ids of the cases whose results have been added."""
        return self._writer.results.keys()

    def narrow_selection(self, case_count: int) -> None:
        """Record that pytest's options, such as -k, have left only `case_count` cases."""
        selection = replace(self._plan.selection, narrowed_by_pytest=True)
        self._header = replace(self._header, selection=selection, cases=case_count, cases_digest="")

    def add_result(self, result: Result, provenance: Provenance) -> None:
        """Append `result` to the record. The first call writes the header, with `provenance`."""
        if not self.recorded_case_ids:
            self._writer.write_header(
                replace(self._header, environment=provenance.environment, oracle=provenance.oracle)
            )
        self._writer.add_result(result)

    def finish_recording(self, incomplete_reason: str = "") -> None:
        """Finish the record, write the JUnit files, and release the lock.

        With `incomplete_reason`, the record is incomplete, and earlier results are not merged in.
        """
        with self._stack:
            reason = escape_surrogates(self._plan.subject.secrets.redact(incomplete_reason))
            self.record = record = self._writer.finish(reason)
            if record and not reason:
                record = _merge_and_write_record(self._plan, record, is_on_disk=True)
            directory = self._plan.record_directory
            if record is self.record and (directory / COVERAGE_FILE).exists():
                GeneratedFiles(directory).write({COVERAGE_FILE: b""})  # Its record is replaced.
            _write_junit(directory, record)


def store_record(plan: Plan, record: Record) -> None:
    """Make `record`, from another directory, the backend's current one, as a run would."""
    path = plan.record_directory / RESULTS_FILE
    if record.path and record.path.resolve() == path.resolve():
        return
    with _lock_directory(plan.record_directory):
        (plan.record_directory / "junit.xml").unlink(missing_ok=True)
        archive_record(plan.record_directory)
        _merge_and_write_record(plan, record, is_on_disk=False)


def update_stored_results(plan: Plan, partial_record: Record, case_ids: Collection[str]) -> None:
    """Overwrite the stored results of `case_ids` with those in `partial_record`.

    Do nothing if the stored record is incomplete or from another run.
    """
    new_results = {
        result.case: result for result in partial_record.results if result.case in case_ids
    }
    with _lock_directory(plan.record_directory):
        record = read_record(path := plan.record_directory / RESULTS_FILE)
        if record.header.started == partial_record.header.started and not record.incomplete:
            results = [new_results.get(result.case, result) for result in record.results]
            write_atomically(path, encode_record(dataclasses.replace(record, results=results)))


def reapply_expectations(
    directory: Path, expectations: Expectations, case_ids: Collection[str]
) -> None:
    """Apply `expectations` to the results of `case_ids` in the record in `directory`."""
    with _lock_directory(directory):
        record = read_record(path := directory / RESULTS_FILE)
        results = [
            apply_expectation(result, expectations.find_entry(result.partial_case))
            if result.case in case_ids
            else result
            for result in record.results
        ]
        if results != record.results and not record.incomplete:
            record = dataclasses.replace(record, results=results)
            write_atomically(path, encode_record(record))
            _write_junit(directory, record)


def check_destination(plan: Plan) -> None:
    """Raise UsageError if writing the record of `plan` would overwrite an unrelated file."""
    directory = plan.record_directory
    if any(path.is_file() for path in (directory, *directory.parents)):
        raise UsageError(
            f"{format_path(directory)} cannot be a directory: it or a parent is a file"
        )
    for junit_directory in (directory.parent, directory):
        GeneratedFiles(junit_directory).prepare_overwrite(["junit.xml"])
    if (directory / RESULTS_FILE).exists() and (directory / RESULTS_FILE).stat().st_size:
        try:
            read_header(directory / RESULTS_FILE)
        except UsageError as error:
            raise UsageError(f"{error}. Move it, or name another directory with --out.") from error


def _lock_directory(directory: Path) -> AbstractContextManager[None]:
    """Return a context manager that locks the record `directory` against other processes."""
    return hold_lock(directory.with_name(f".{directory.name}.lock"), format_path(directory))


def _merge_and_write_record(plan: Plan, record: Record, is_on_disk: bool) -> Record:
    """Merge earlier results into `record`, write it, and return it.

    The write is skipped if `record` is unchanged and `is_on_disk`.
    """
    merged = merge_previous_results(plan.record_directory, record)
    if merged is not record:
        merged = apply_current_expectations(plan, merged)
    if merged is not record or not is_on_disk:
        write_atomically(plan.record_directory / RESULTS_FILE, encode_record(merged))
    return merged


def apply_current_expectations(plan: Plan, record: Record) -> Record:
    """Return `record` with verdicts from the expectations of `plan`, which may be newer."""
    by_run = [plan.resolve_expectations(run.run_context) for run in record.header.runs]
    results = [
        apply_expectation(result, by_run[result.run].find_entry(result.partial_case))
        for result in record.results
    ]
    return dataclasses.replace(record, results=results)


def _write_junit(directory: Path, record: Record | None) -> None:
    """Write any `record` as JUnit in `directory`, and merge all backends' files in its parent."""
    output_directory = directory.parent
    with hold_lock(output_directory / ".junit.lock", format_path(output_directory)):
        if record:
            write_atomically(directory / "junit.xml", junit.render_junit([record]))
        if documents := [
            _load_junit(path) for path in sorted(output_directory.glob(f"*/{RESULTS_FILE}"))
        ]:
            GeneratedFiles(output_directory).prepare_overwrite(["junit.xml"])
            write_atomically(output_directory / "junit.xml", junit.merge_junit(documents))


def _load_junit(path: Path) -> bytes:
    """Return the JUnit XML for the record at `path`, rendered again if its file is outdated.

    An unreadable record is rendered as an incomplete one.
    """
    junit_path = path.with_name("junit.xml")
    try:
        # A run deletes its JUnit file first and writes it last, so an existing one is current.
        is_current = junit_path.exists() and junit_path.stat().st_mtime >= path.stat().st_mtime
        if is_current and GeneratedFiles(path.parent).is_replaceable(junit_path.name):
            return junit_path.read_bytes()
        return junit.render_junit([read_record(path)])
    except (UsageError, FileNotFoundError) as error:
        return junit.render_junit(
            [Record(Header(format=FORMAT, backend=path.parent.name), [], str(error))]
        )
