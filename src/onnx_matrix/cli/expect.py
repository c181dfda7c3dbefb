"""`onnx-matrix expect`: update expectation files from records or findings, or check them."""

from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from onnx_matrix.backends.catalog import find_backend, list_backend_names, resolve_record_name
from onnx_matrix.cases.case import FUZZ_SUITE, MODELS_SUITE
from onnx_matrix.cases.selection import PINNED_ONNX, Selection
from onnx_matrix.cases.suite import load_all_suites, select_cases
from onnx_matrix.config.project import Project, find_project
from onnx_matrix.expectations import check
from onnx_matrix.expectations.file import (
    Condition,
    ExpectationFile,
    find_expectations_path,
    get_project_expectations_path,
    load_effective_expectations,
    load_expectations,
    load_inherited_expectations,
)
from onnx_matrix.expectations.findings import (
    check_example,
    get_example_directory,
    is_known_finding,
    list_examples,
    save_example,
)
from onnx_matrix.expectations.update import PinKeys, update_expectations
from onnx_matrix.expectations.verdict import Expectations
from onnx_matrix.records.findings import FINDING_FILE, choose_finding_name, read_findings
from onnx_matrix.records.record import RESULTS_FILE, Header, Record, RunContext, read_record
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.runner.runs import reapply_expectations
from onnx_matrix.system.cache import get_cache_directory
from onnx_matrix.system.errors import ExitStatus, RunError, UsageError
from onnx_matrix.system.files import format_path, hold_lock, read_text, write_atomically
from onnx_matrix.system.text import escape_control_characters, format_count, format_truncated_list
from onnx_matrix.system.versions import BackendName


def main(options: Namespace) -> ExitStatus:
    """Check or update the expectation files of the named backends, by default all."""
    project = find_project()
    output_directory: Path = options.out or project.reports_directory
    recorded_names = [
        path.parent.name for path in sorted(output_directory.glob(f"*/{RESULTS_FILE}"))
    ]
    names = [resolve_record_name(project, name, recorded_names) for name in options.backends]
    if options.action == "check":
        file_stems = [path.stem for path in sorted((project.root / "expectations").glob("*.toml"))]
        if not names and not file_stems:
            raise UsageError(
                f"{format_path(project.root / 'expectations')} has no expectation file"
            )
        return max(
            _check_expectations(project, name, output_directory / name / RESULTS_FILE)
            for name in names or file_stems
        )
    if options.findings:
        _adopt_findings(project, names, options.findings)
        return ExitStatus.OK
    if not names and not recorded_names:
        raise UsageError(
            f"{format_path(output_directory)} has no record. Make one with: onnx-matrix run BACKEND"
        )
    for name in names or recorded_names:
        _adopt_record(project, name, output_directory / name / RESULTS_FILE)
    return ExitStatus.OK


def _adopt_record(project: Project, name: str, path: Path) -> None:
    """Update the expectation file of the backend `name` from the record at `path`.

    Raise UsageError if the record is missing or was made with --against, and RunError if it is
    incomplete.
    """
    if not path.exists():
        raise UsageError(f"there is no {format_path(path)}. Make it with: onnx-matrix run {name}")
    record = read_record(path)
    if record.incomplete:
        raise RunError(f"{format_path(path)} is incomplete: {record.incomplete}. Run {name} again.")
    if any(result.has_oracle_override and not result.run for result in record.results):
        raise UsageError(
            f"{format_path(path)} was made with --against. Run {name} again without it."
        )
    header, results = record.header, []
    for result in _select_current_results(record):
        if result.after and Outcome.UNSUPPORTED in result.attempts:
            reason = f"it is refused only after {result.after}, which corrupts the backend's state"
        elif result.suite == FUZZ_SUITE and result.outcome is Outcome.INVALID:
            reason = result.message  # An entry for this outcome would disable the regression test.
        else:
            results.append(result)
            continue
        print(escape_control_characters(f"{name}: left out {result.case}: {reason}"))
    _adopt_results(project, name, results, header.run_context, _is_full_run(header))
    expectations = Expectations(load_effective_expectations(project, name), header.run_context)
    reapply_expectations(path.parent, expectations, {result.case for result in results})


def _adopt_findings(project: Project, names: list[str], findings_directory: Path) -> None:
    """Add the new findings in or at `findings_directory` to a backend's expectation file.

    Each finding's case is saved as its example. Raise UsageError unless `names` has exactly one
    backend and there is a finding.
    """
    if len(names) != 1:
        raise UsageError(
            "--findings takes one backend, as in: expect update ort-cpu --findings DIR"
        )
    (name,), skipped_names = names, set[str]()
    if (findings_directory / FINDING_FILE).is_file():
        selected = findings_directory.resolve()
        findings_directory = selected.parent
        skipped_names = {path.name for path in findings_directory.iterdir() if path != selected}
    if not (findings := read_findings(findings_directory, name, skipped_names)):
        raise UsageError(
            f"{format_path(findings_directory)} has no finding. Name the directory that fuzz "
            "printed, or one finding in it."
        )
    for finding in findings:
        if finding.cause and not finding.is_lossy:
            check_example(findings_directory / finding.name, finding)
    if outdated_names := [finding.name for finding in findings if not finding.cause]:
        reason = "a finding of 0.5.0 or earlier has no cause to pin. Search again"
        print(
            escape_control_characters(
                f"{name}: left out {format_truncated_list(outdated_names, 3)}: {reason}"
            )
        )
    for run_context in dict.fromkeys(finding.circumstances for finding in findings):
        file = load_effective_expectations(project, name)
        ids_by_example = {example: case for case, example in list_examples(file).items()}
        used_names = {case.removeprefix(f"{FUZZ_SUITE}/") for case in ids_by_example.values()}
        results, pin_keys = [], {}
        for finding in findings:
            is_new = finding.cause and not finding.is_lossy and not is_known_finding(finding, file)
            if finding.circumstances == run_context and is_new:
                expectations_directory = get_project_expectations_path(project, name).parent
                save_example(
                    findings_directory / finding.name,
                    get_example_directory(expectations_directory, finding.example),
                )
                used_names.add(new_name := choose_finding_name(finding, used_names.__contains__))
                # A fixed finding that fails again keeps its id.
                case = ids_by_example.get(finding.example, replace(finding, name=new_name).case)
                # The entry's reason names the operators, which the stored result does not have.
                metadata = replace(finding.result.facts, ops=dict.fromkeys(finding.ops, 0))
                results.append(replace(finding.result, case=case, facts=metadata))
                pin_keys[case] = {"signature": finding.cause, "example": finding.example}
        _adopt_results(project, name, results, run_context, is_full_run=False, pin_keys=pin_keys)


def _adopt_results(
    project: Project,
    name: str,
    results: list[Result],
    run_context: RunContext,
    is_full_run: bool,
    pin_keys: PinKeys | None = None,
) -> None:
    """Update the backend `name`'s expectation file from `results`, and print a summary.

    Refusals are generalised only if `is_full_run`. `pin_keys` has additional pin keys, by case id.
    """
    target_path = get_project_expectations_path(project, name)
    with hold_lock(get_cache_directory() / "onnx-matrix-expectations.lock", "an expectation file"):
        source_path = find_expectations_path(project, name)
        target_path = (
            source_path if source_path and source_path.parent == target_path.parent else target_path
        )
        inherited = load_inherited_expectations(project, load_expectations(source_path))
        change = update_expectations(
            read_text(source_path) if source_path else "",
            results,
            run_context,
            _make_condition(project, name, run_context),
            is_full_run,
            inherited,
            pin_keys or {},
        )
        if not (change.added or change.removed or change.pinned):
            print(f"{name}: nothing to change")
            return
        write_atomically(target_path, change.text)
    untriaged_count = sum(entry.untriaged for entry in load_expectations(target_path).expect)
    print(
        f"{format_path(target_path)}: {format_count(len(change.added), 'case')} added, "
        f"{len(change.removed):,} removed"
        + (f", {len(change.pinned):,} pinned" if change.pinned else "")
        + (f"; {untriaged_count} marked untriaged, for you to explain" if untriaged_count else "")
    )


def _select_current_results(record: Record) -> list[Result]:
    """Return the results of `record` from runs with the latest run's build and run context.

    Overruled results are omitted.
    """
    latest_header = record.header
    is_run_current = [
        not run.build.find_differences(latest_header.build)
        and run.run_context == latest_header.run_context
        for run in latest_header.runs
    ]
    return [
        result
        for result in record.results
        if is_run_current[result.run] and not result.has_oracle_override
    ]


def _is_full_run(header: Header) -> bool:
    """Return whether the run was unfiltered, unsharded, and included every default suite.

    Only such a run has enough cases to generalise a refusal from.
    """
    default_suites = {name for name, suite in load_all_suites().items() if suite.is_default}
    return (
        not header.selection.is_filtered
        and header.shard.count == 1
        and default_suites <= header.corpus.keys()
    )


def _make_condition(project: Project, backend: str, run_context: RunContext) -> Condition:
    """Return a condition on the versions in `run_context` that differ from `backend`'s pins.

    It keeps results of another release or corpus from overwriting the pinned release's entries.
    """
    name = BackendName.parse(backend).family
    definition = find_backend(project, name) if name in list_backend_names(project) else None
    pinned_version, default_onnx = (
        (definition.pinned_version, definition.onnx) if definition else ("", "")
    )
    version = run_context.version.partition("+")[0]
    return Condition(
        version=f"=={version}" if version and pinned_version not in ("", version) else "",
        onnx=f"=={run_context.onnx}" if run_context.onnx != (default_onnx or PINNED_ONNX) else "",
    )


def _list_relevant_suites(file: ExpectationFile) -> tuple[str, ...]:
    """Return the default suites and those that `file` names. Building all suites would be slow."""
    entries = (*file.expect, *file.tolerance)
    named_suites = {case.partition("/")[0].casefold() for entry in entries for case in entry.cases}
    return tuple(
        name
        for name, suite in load_all_suites().items()
        if suite.is_default or name in named_suites - {MODELS_SUITE}
    )


def _check_expectations(project: Project, name: str, record_path: Path) -> ExitStatus:
    """Print the problems of the backend `name`'s expectation file. Return FAILED if it has any.

    They are misspelt names, duplicate cases and, if `record_path` exists, stale entries.
    """
    if not (path := find_expectations_path(project, name)):
        raise UsageError(f"there is no {format_path(get_project_expectations_path(project, name))}")
    file = load_expectations(path)
    record = read_record(record_path) if record_path.exists() else None
    results = _select_current_results(record) if record else []
    onnx_version = find_backend(project, name).onnx if name in list_backend_names(project) else ""
    cases = select_cases(Selection(suites=_list_relevant_suites(file), onnx=onnx_version)).cases
    problems = [
        *check.find_misspelt_names(file, cases, {result.case for result in results}),
        *check.find_duplicate_cases(file),
    ]
    if record:
        problems += check.find_stale_entries(
            load_effective_expectations(project, name), results, record.header.run_context
        )
    for problem in problems:
        print(escape_control_characters(f"{format_path(path)}: {problem}"))
    if not problems:
        untriaged_count = sum(entry.untriaged for entry in file.expect)
        record_note = (
            f"checked against {format_count(len(results), 'result')}"
            if record
            else "no record to check it against"
        )
        print(f"{format_path(path)}: OK ({record_note}; {untriaged_count} untriaged)")
    return ExitStatus.FAILED if problems else ExitStatus.OK
