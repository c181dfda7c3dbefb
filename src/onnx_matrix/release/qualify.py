"""Runs or loads the records that the release gate needs, and passes them to the gate."""

import dataclasses
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

from msgspec.structs import replace

from onnx_matrix.backends.user_code import is_source_reference
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import (
    SelectedCases,
    resolve_operator_names,
    select_cases,
)
from onnx_matrix.config.project import Project, Settings
from onnx_matrix.coverage.summary import report_coverage
from onnx_matrix.fuzzing.campaign import run_campaign
from onnx_matrix.performance.timed_runs import add_timings
from onnx_matrix.performance.timing import PerformanceLimits
from onnx_matrix.records.changes import RecordComparison, compare_records
from onnx_matrix.records.findings import Finding
from onnx_matrix.records.loading import QUALIFICATION_FILE, check_completeness, load_records
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.release import directory
from onnx_matrix.release.evidence import (
    compute_current_fingerprints,
    find_record_gaps,
    find_reuse_gaps,
    find_staleness_gaps,
    make_reuse_filter,
)
from onnx_matrix.release.gate import Gate
from onnx_matrix.release.performance import check_performance
from onnx_matrix.release.plans import (
    add_required_cases,
    make_qualification_plans,
    validate_pass_rate_names,
)
from onnx_matrix.release.scores import check_stored_accuracy, check_unscored_models
from onnx_matrix.release.verdict import GateFinding, Verdict
from onnx_matrix.reports.formats import load_report_renderers
from onnx_matrix.reports.generated_files import GeneratedFiles
from onnx_matrix.reports.model_summary import summarize_models
from onnx_matrix.reports.progress import track_timed_progress
from onnx_matrix.runner.plan import Plan, PlanOptions, has_owner_limits
from onnx_matrix.runner.result_cache import format_reuse_summary
from onnx_matrix.runner.result_key import is_cacheable_plan
from onnx_matrix.runner.runs import (
    apply_current_expectations,
    check_destination,
    run_and_record,
    store_record,
)
from onnx_matrix.system.errors import RunError, UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import format_count


class Qualification(NamedTuple):
    """The result of `qualify_release`."""

    title: str
    verdict: Verdict
    records: list[Record]
    output_directory: Path
    # None without a baseline, or if a gap prevented the comparison.
    comparison: RecordComparison | None


def qualify_release(
    project: Project,
    pair: tuple[str, str] | None,
    record_paths: Sequence[Path],
    fuzz_seconds: float | None,
    requested_limits: PerformanceLimits,
    threads: int,
    backends: Sequence[str],
    **options: Unpack[PlanOptions],
) -> Qualification:
    """Apply the release gate, and write its verdict and reports to the output directory.

    `pair` names a baseline and a candidate. Without it, each of `backends`, or else of the
    project's required backends, is checked against its expectations. With `record_paths`, those
    records are loaded instead of running the cases. `requested_limits` override the project's
    limits on time and memory. Raise UsageError if the arguments conflict.
    """
    policy, selection = project.settings, options.get("selection", Selection())
    has_original = bool(options.get("original"))
    has_timed_side = pair or (has_original and not is_source_reference(options["original"]))
    if any(requested_limits) and not has_timed_side:
        raise UsageError("a limit on time or memory needs a --baseline, or an --original in ONNX")
    if has_original and record_paths:
        raise UsageError("--original runs the models, and so does not go with --records")
    if has_owner_limits(options) and record_paths:
        raise UsageError("--metric and --max-accuracy-loss run the models, unlike --records")
    limits = PerformanceLimits(
        requested_limits.slowdown or policy.max_slowdown,
        requested_limits.memory_growth or policy.max_memory_growth,
    )
    has_limits, limits = any(limits), limits if has_timed_side else PerformanceLimits()
    is_default_selection = not selection.suites and not selection.cases and not has_original
    options["selection"] = selection = add_required_cases(
        project, selection, has_original, takes_all_suites=bool(pair) and not record_paths
    )
    options["out"] = output_directory = options.get("out") or directory.get_default_directory()
    plans = make_qualification_plans(project, pair, backends, options, bool(record_paths))
    validate_pass_rate_names(project, plans)
    selections, verdict = [plan.select_cases() for plan in plans], Verdict()
    selected = selections[-1]
    models = [case for case in selected.cases if case.requires_verification]
    if any(requested_limits) and not models:
        raise UsageError("a limit on time or memory is for your models. Name some with --cases.")
    if has_limits and not (models and has_timed_side):
        missing = "a baseline" if models else "your models"
        text = f"the project's limits on time and memory were not checked: they need {missing}"
        verdict.notes.append(GateFinding(text))
    if has_original:
        policy = replace(policy, required_suites=(), required_ops=())
    required_ops = _resolve_requirements(policy, selected, plans[-1].selection.onnx, verdict)
    gate = Gate(policy, required_ops, verdict)
    with directory.lock_directory(output_directory):
        stored_records = (
            load_records(record_paths, number_duplicates=False) if record_paths else None
        )
        directory.invalidate_verdict(output_directory)
        GeneratedFiles(output_directory).prepare_overwrite(
            [
                QUALIFICATION_FILE,
                directory.MARKDOWN_FILE,
                *(
                    name
                    for name in load_report_renderers()
                    if name != "models.md" or selection.cases
                ),
            ]
        )
        for plan in plans:
            check_destination(plan)
        full_records = (
            []
            if verdict.gaps
            else _collect_records(plans, selections, stored_records, bool(pair), verdict)
        )
        ids_by_backend = {
            plan.subject.name: _get_case_ids(plan_cases)
            for plan, plan_cases in zip(plans, selections, strict=True)
        }
        records = [
            _filter_record(record, ids_by_backend[record.header.backend]) for record in full_records
        ]
        checks_unselected = is_default_selection and not selection.is_filtered
        if len(records) == len(plans):
            _check_reuse(full_records if checks_unselected else records, bool(pair), verdict)
        timing_failures: list[tuple[str, str, str]] = []
        if models and not (record_paths or verdict.gaps):
            records, timing_failures = _benchmark_models(
                plans, records, models, bool(pair), threads, limits
            )
        comparison = compare_records(*records) if pair and not verdict.gaps else None
        if comparison:
            gate.check_pair(comparison)
        if comparison and record_paths:
            check_stored_accuracy(gate.writer, comparison)
        if comparison and fuzz_seconds:
            _fuzz_candidate(project, gate, plans, comparison.after, fuzz_seconds)
        for record in [] if pair else records:
            gate.check_required_backend(record)
        for record in records[1:] if pair else records:
            if has_original:
                gate.check_against_original(record)
            metric_names = {backend.name for _, backend in plans[-1].metrics}
            needs_accuracy = plans[-1].max_accuracy_loss is not None
            check_unscored_models(gate.writer, record, metric_names, needs_accuracy)
            baseline = records[0] if pair else None
            check_performance(
                gate.writer, record, baseline, limits, timing_failures, bool(record_paths)
            )
        if checks_unselected and len(full_records) == len(plans):
            _check_unselected_results(gate, full_records, ids_by_backend, bool(pair))
        if not record_paths and len(records) == len(plans):
            for index in [1] if pair else range(len(plans)):
                cases = selections[index].cases
                if text := report_coverage(plans[index], cases, records[index], is_brief=True):
                    verdict.notes.append(GateFinding(text))
        verdict.models = summarize_models(records, bool(pair))
        title = (" -> " if pair else ", ").join(plan.subject.name for plan in plans)
        directory.write_verdict(output_directory, title, verdict, records)
    return Qualification(title, verdict, records, output_directory, comparison)


def _benchmark_models(
    plans: list[Plan],
    records: list[Record],
    models: list[Case],
    is_pair: bool,
    threads: int,
    limits: PerformanceLimits,
) -> tuple[list[Record], list[tuple[str, str, str]]]:
    """Return `records` with the timings of `models`, and the failures that occurred in timing.

    A baseline and a candidate are timed together, and other backends one at a time.
    """
    groups = [slice(None)] if is_pair else [slice(index, index + 1) for index in range(len(plans))]
    benchmarks = [
        add_timings(plans[group], records[group], models, threads, limits if any(limits) else None)
        for group in groups
    ]
    return (
        [record for benchmark in benchmarks for record in benchmark.records],
        [failure for benchmark in benchmarks for failure in benchmark.failures],
    )


def _fuzz_candidate(
    project: Project, gate: Gate, plans: list[Plan], candidate: Record, seconds: float
) -> None:
    """Fuzz the candidate against the baseline for `seconds`, and pass the results to `gate`."""
    baseline_plan, candidate_plan = plans
    name = candidate_plan.subject.name
    fuzz_directory, seed = (
        Path(candidate_plan.output_directory, "fuzz", name),
        random.randrange(10**6),
    )
    with track_timed_progress(f"fuzzing {name}, seed {seed}", seconds) as advance:
        fuzz_result = run_campaign(
            project,
            candidate_plan,
            fuzz_directory,
            seconds,
            seed,
            worker_count=candidate_plan.worker_count,
            baseline=baseline_plan.subject,
            on_progress=lambda progress, _: advance(
                format_count(progress.statistics.compared_count, "graph")
            ),
        )
    if fuzz_result.is_interrupted:
        raise KeyboardInterrupt
    gate.check_fuzz_results(
        candidate,
        list(map(_get_finding_result, fuzz_result.findings.values())),
        fuzz_result.statistics.outcome_counts.get(Outcome.PASS, 0),
        fuzz_result.statistics.unexplained_count,
        f"seed {seed}, in {format_path(fuzz_directory)}",
    )


def _get_finding_result(finding: Finding) -> Result:
    """Return the result of `finding`, with its id, and its operators as the subject."""
    facts = replace(finding.result.facts, subject=", ".join(dict.fromkeys(finding.ops)))
    return replace(finding.result, case=finding.case, facts=facts)


def _resolve_requirements(
    policy: Settings, selected: SelectedCases, onnx_version: str, verdict: Verdict
) -> set[str]:
    """Return the operators that `policy` requires.

    Add a gap to `verdict` if `selected` lacks a required case, or any case of a required operator.
    """
    selected_ids = _get_case_ids(selected)
    if policy.required_suites:
        required = select_cases(Selection(suites=policy.required_suites, onnx=onnx_version)).cases
        if missing_count := sum(case.id not in selected_ids for case in required):
            verdict.gaps.append(
                GateFinding(f"the selection leaves out {missing_count:,} required cases")
            )
    if not policy.required_ops:
        return set()
    required_ops = resolve_operator_names(
        policy.required_ops, [*selected.cases, *select_cases(Selection()).cases]
    )
    if untested := required_ops - {case.metadata.subject for case in selected.cases}:
        verdict.gaps.append(GateFinding(f"no selected case tests {', '.join(sorted(untested))}"))
    return required_ops


def _collect_records(
    plans: list[Plan],
    selections: list[SelectedCases],
    stored_records: list[Record] | None,
    is_pair: bool,
    verdict: Verdict,
) -> list[Record]:
    """Return each plan's record, with the current expectations applied.

    The record is taken from `stored_records`, or from a new run if that is None. One that is not
    valid evidence is omitted, and adds gaps to `verdict`. If `is_pair` and the baseline's results
    can be cached, the candidate runs first, since its results decide which of those are reused.
    """
    records: dict[int, Record] = {}
    uses_cache = is_pair and stored_records is None and is_cacheable_plan(plans[0])
    fingerprints = {} if stored_records is None else compute_current_fingerprints(selections[-1])
    for index in (1, 0) if uses_cache else range(len(plans)):
        plan, selected, is_reusable = plans[index], selections[index], None
        if uses_cache and index == 0:
            is_reusable = make_reuse_filter(records[1].results if records else ())
        try:
            record = (
                check_completeness(run_and_record(plan, selected, is_reusable))
                if stored_records is None
                else _find_single_record(plan.subject.name, stored_records)
            )
            selected_record = _filter_record(record, _get_case_ids(selected))
            gaps = list(find_record_gaps(plan, selected, selected_record))
            if stored_records is not None and not gaps:
                gaps = list(find_staleness_gaps(plan, selected_record, fingerprints))
        except RunError as error:
            gaps = [plan.subject.secrets.redact(str(error))]
        verdict.gaps += map(GateFinding, dict.fromkeys(gaps))
        if not gaps:
            if stored_records is not None:
                store_record(plan, record)
            records[index] = apply_current_expectations(plan, record)
    return [records[index] for index in sorted(records)]


def _check_reuse(records: list[Record], is_pair: bool, verdict: Verdict) -> None:
    """Add to `verdict` a note for the cached results in `records`, and a gap if they matter."""
    verdict.gaps += map(GateFinding, find_reuse_gaps(records, is_pair))
    for record in records:
        if summary := format_reuse_summary(record.results):
            verdict.notes.append(GateFinding(f"{record.header.backend}: {summary}"))


def _find_single_record(backend_name: str, records: list[Record]) -> Record:
    """Return the record of `backend_name`. Raise RunError unless `records` has exactly one."""
    matches = [record for record in records if record.header.backend == backend_name]
    if len(matches) != 1:
        raise RunError(
            f"there {'are several records' if matches else 'is no record'} of {backend_name}"
        )
    return matches[0]


def _check_unselected_results(
    gate: Gate, records: list[Record], ids_by_backend: dict[str, set[str]], is_pair: bool
) -> None:
    """Check the results in `records` that are not in `ids_by_backend`, but of the same build.

    Stored records may have more cases than are required, and a failure in those still blocks.
    """
    unselected_records = []
    for record in records:
        selected_ids = ids_by_backend[record.header.backend]
        tested_build = next(
            record.get_run_header(result).build
            for result in record.results
            if result.case in selected_ids
        )
        is_same_build = [not run.build.find_differences(tested_build) for run in record.header.runs]
        results = [
            result
            for result in record.results
            if result.case not in selected_ids
            and is_same_build[result.run]
            and not result.has_oracle_override
        ]
        unselected_records.append(dataclasses.replace(record, results=results))
    gate.check_unselected_models(unselected_records[1:] if is_pair else unselected_records)
    if is_pair:
        gate.check_regressions(compare_records(*unselected_records))
    else:
        for record in unselected_records:
            gate.check_expectations(record)


def _get_case_ids(selected: SelectedCases) -> set[str]:
    return {case.id for case in selected.cases}


def _filter_record(record: Record, case_ids: set[str]) -> Record:
    """Return `record` with only the results of `case_ids`."""
    results = [result for result in record.results if result.case in case_ids]
    return dataclasses.replace(
        record, results=results, header=replace(record.header, cases=len(results))
    )
