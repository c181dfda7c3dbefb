"""Checks that a record is valid evidence: that it has the selected cases, on the current build."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import FILES_SOURCE
from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.suite import SelectedCases
from onnx_matrix.expectations.file import ToleranceEntry
from onnx_matrix.records.changes import ChangeKind, classify_change
from onnx_matrix.records.record import Build, Header, Record
from onnx_matrix.records.result import REFERENCE_NAME, Outcome, Result, UnverifiedReason
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.provenance import get_current_build
from onnx_matrix.system.environments import find_unmet_requirements
from onnx_matrix.system.text import format_truncated_list
from onnx_matrix.system.versions import matches_specifier

_HARMLESS_CHANGES = (None, ChangeKind.FIX, ChangeKind.ROUNDING, ChangeKind.OTHER)


def find_record_gaps(plan: Plan, selected: SelectedCases, record: Record) -> Iterator[str]:
    """Yield each reason why `record` is not a complete run of `selected` on the planned release."""
    name = plan.subject.name
    if record.incomplete:
        yield f"the record of {name} is incomplete: {record.incomplete}"
        return
    recorded_ids = {result.case for result in record.results}
    if missing_ids := [case.id for case in selected.cases if case.id not in recorded_ids]:
        yield f"{name} did not run {format_truncated_list(missing_ids, 3)}"
    for result in record.results:
        expected_id = selected.corpus_ids.get(result.suite)
        actual_id = record.get_corpus_source(result)
        if expected_id and actual_id and actual_id != expected_id:
            yield f"{name} ran the {result.suite} cases of {actual_id}, not of {expected_id}"
        if result.has_oracle_override:
            yield f"{name} was compared with {result.against}, and not the expected values"
    for run in _list_run_headers(record):
        yield from _find_version_mismatches(
            plan.subject, run.environment.version, run.environment.packages
        )


def find_staleness_gaps(
    plan: Plan, record: Record, fingerprints: Mapping[str, str]
) -> Iterator[str]:
    """Yield each reason why the stored `record` may be stale: another build, model or rule.

    `fingerprints` holds the current fingerprint of each of the user's models, by case id.
    """
    name, runs = plan.subject.name, _list_run_headers(record)
    for backend in plan.backends:
        if backend.command and not backend.version_command and not backend.npm:
            yield (
                f"{backend.name} is a program, and may have changed since it ran. "
                "Give it a version_command that identifies its build, and run it again."
            )
    if any(
        run.build.find_differences(runs[0].build)
        or run.environment.packages != runs[0].environment.packages
        for run in runs
    ):
        yield f"the record of {name} is a mixture of builds. Run the whole selection again."
    elif runs and (fields := _find_build_changes(plan.subject, runs[0].build)):
        yield f"{name} has changed since its record was made, in its {' and '.join(fields)}"
    # Its inputs and its expected outputs were the original's, which no fingerprint covers.
    if any("--original" in run.command for run in runs):
        yield f"{name} ran with --original, which may have changed since. Run it without."
    changed_ids = [
        result.case
        for result in record.results
        if result.fingerprint
        and fingerprints.get(result.case, result.fingerprint) != result.fingerprint
    ]
    if changed_ids:
        yield (
            f"the model or data of {format_truncated_list(changed_ids, 3)} has changed since "
            f"{name} ran it"
        )
    tolerances = [plan.resolve_expectations(x.run_context).tolerances for x in record.header.runs]
    if ids := [x.case for x in record.results if _has_stale_tolerance(x, tolerances[x.run])]:
        cases = format_truncated_list(ids, 3)
        yield f"{name} ran {cases} with a [[tolerance]] that was removed or may have been wider"
    # `agrees` depends on the oracle too, even where stored outputs decided the outcome.
    oracle_result_by_run = {
        result.run: result
        for result in record.results
        if result.against not in ("", REFERENCE_NAME)
        or (result.measures and result.measures.drift is not None)
    }
    for result in oracle_result_by_run.values():
        recorded_build, oracle = record.get_run_header(result).oracle, plan.oracle.backend
        recorded_name = recorded_build.backend if recorded_build else result.against
        if not oracle or recorded_name != oracle.name:
            expected_name = oracle.name if oracle else "the stored outputs"
            yield f"{name} was compared with {recorded_name}, and not {expected_name}"
        elif (
            not recorded_build
            or _find_build_changes(oracle, recorded_build)
            or any(_find_version_mismatches(oracle, recorded_build.version, {}))
        ):
            yield f"{name} was compared with a build of {recorded_name} that has since changed"


def make_reuse_filter(candidate_results: Sequence[Result]) -> Callable[[Result], bool]:
    """Return a function that says whether a baseline's cached result may replace a run.

    It may if that case, in `candidate_results`, matches the stored outputs, even ones that are too
    degenerate for a pass. A stale result can then neither hide a regression nor invent one.
    """
    matches = {
        result.case: result
        for result in candidate_results
        if not (result.against or result.needs_proof or result.differences)
        and (result.raw_outcome is Outcome.PASS or result.doubt is UnverifiedReason.NO_SIGNAL)
    }

    def is_reusable(cached: Result) -> bool:
        """Return whether the candidate matches on the case of `cached`, and nothing blocks."""
        match = matches.get(cached.case)
        return match is not None and classify_change(cached, match) in _HARMLESS_CHANGES

    return is_reusable


def find_reuse_gaps(records: Sequence[Record], is_pair: bool) -> Iterator[str]:
    """Yield a reason for each of `records` with cached results that could decide the verdict.

    If `is_pair`, they are a baseline's and a candidate's. A stored record may have been the
    baseline of another candidate.
    """
    for index, record in enumerate(records):
        reused = [result for result in record.results if result.reused]
        if reused and is_pair and index == 0:
            compared_ids = {result.case for result in records[1].results}
            is_reusable = make_reuse_filter(records[1].results)
            reused = [
                item for item in reused if item.case in compared_ids and not is_reusable(item)
            ]
        if reused:
            case_ids = format_truncated_list([result.case for result in reused], 3)
            yield f"{record.header.backend} has only cached results for {case_ids}. Run it again."


def compute_current_fingerprints(selected: SelectedCases) -> dict[str, str]:
    """Return the fingerprint of each case that is read from the user's files, by case id.

    A case that cannot be opened has an empty fingerprint.
    """
    fingerprints = {}
    for case in selected.cases:
        if selected.corpus_ids[case.suite] == FILES_SOURCE:
            try:
                with open_case(case) as (opened_case, _):
                    fingerprints[case.id] = opened_case.fingerprint
            except BrokenCaseError:
                fingerprints[case.id] = ""
    return fingerprints


def _list_run_headers(record: Record) -> list[Header]:
    """Return the header of each run that has a result in `record`."""
    run_indices = sorted({result.run for result in record.results})
    return [record.header.runs[index] for index in run_indices]


def _has_stale_tolerance(result: Result, tolerances: Mapping[str, ToleranceEntry]) -> bool:
    """Return whether `result` was relaxed, and not by limits within those in `tolerances`."""
    entry, limits = tolerances.get(result.case), result.relaxed_limits
    is_within_entry = entry and limits and all(map(operator.le, limits, entry.limits, strict=True))
    return bool(result.relaxed) and not is_within_entry


def _find_build_changes(backend: Backend, recorded_build: Build) -> list[str]:
    """Return the fields in which the current build of `backend` differs from `recorded_build`.

    An unknown current version counts as unchanged.
    """
    build = get_current_build(backend)
    return recorded_build.find_differences(
        replace(build, version=build.version or recorded_build.version)
    )


def _find_version_mismatches(
    backend: Backend, version: str, packages: Mapping[str, str]
) -> Iterator[str]:
    """Yield each way in which `version` or `packages` violates the requirements of `backend`.

    A backend that runs on the user's interpreter has no requirements to check.
    """
    if backend.interpreter:
        return
    if backend.pinned_version and not matches_specifier(version, backend.pinned_version):
        yield f"the record of {backend.name} is of {version}, not of {backend.pinned_version}"
    else:
        for description in find_unmet_requirements(backend.requirements, packages):
            yield f"{backend.name} ran with {description}"
