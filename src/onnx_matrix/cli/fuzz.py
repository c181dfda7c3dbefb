"""`onnx-matrix fuzz`: search for failures with generated graphs."""

import random
import shlex
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_matrix.cases.selection import make_selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.cli.json_output import CommandOutput, add_json_output
from onnx_matrix.config.project import find_project
from onnx_matrix.expectations.findings import is_known_finding
from onnx_matrix.fuzzing.campaign import (
    FuzzResult,
    FuzzStatistics,
    create_staging_directory,
    run_campaign,
)
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.findings import Finding
from onnx_matrix.records.merging import merge_findings
from onnx_matrix.records.result import Outcome
from onnx_matrix.reduction.release_section import format_bisect_command
from onnx_matrix.reports.coverage import format_coverage_table, write_coverage
from onnx_matrix.reports.progress import track_timed_progress
from onnx_matrix.runner.plan import Plan, make_plan
from onnx_matrix.system.errors import ExitStatus, UsageError, resolve_name
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_control_characters, format_count, print_notice

if TYPE_CHECKING:
    from onnx_matrix.fuzzing.seeds import Seed

_DEFAULT_BUDGET_SECONDS = 60


@add_json_output
def main(options: Namespace) -> CommandOutput:
    """Search for failing graphs, or merge earlier searches, and print the findings.

    Return FAILED for a new finding, and UNFINISHED if the search is interrupted or inconclusive.
    """
    project = find_project()
    plan = make_plan(
        project,
        options.backend,
        python=options.python,
        timeout=options.case_timeout,
        remotes=tuple(options.tx),
    )
    name = plan.subject.name
    output_directory: Path = options.out or project.reports_directory / "fuzz" / name
    if options.merge:
        is_search = options.budget or options.op or options.cases or options.blind
        if is_search or options.seed is not None:
            raise UsageError(
                "--merge does not search, so it takes no --budget, --seed, --op, --cases or --blind"
            )
        with create_staging_directory(output_directory, name) as temporary_directory:
            merged_findings = merge_findings(
                options.merge,
                output_directory,
                temporary_directory,
                name,
                partial(_classify_finding, plan),
            )
            return CommandOutput(
                _report_findings(plan, merged_findings, output_directory),
                partial(_serialize_findings, plan, merged_findings, output_directory),
            )
    ops = _resolve_operator_names(options.op)
    seed = random.randrange(10**6) if options.seed is None else options.seed
    seeds = _cut_seeds(options, seed, ops)
    start_time, budget = time.monotonic(), options.budget or _DEFAULT_BUDGET_SECONDS
    with track_timed_progress(f"{name}, seed {seed}", budget) as update_progress:

        def show_progress(fuzz_result: FuzzResult, finding: Finding | None) -> None:
            """Show the counts in `fuzz_result`, and print the name of `finding` if it is new."""
            graphs = format_count(fuzz_result.statistics.compared_count, "graph")
            update_progress(f"{graphs}, {format_count(len(fuzz_result.findings), 'finding')}")
            if finding and _classify_finding(plan, finding) == "new":
                print_notice(escape_control_characters(f"new: {finding.name}"))

        fuzz_result = run_campaign(
            project,
            plan,
            output_directory,
            budget,
            seed,
            ops,
            options.workers,
            on_progress=show_progress,
            seeds=seeds,
            is_blind=options.blind,
        )
    if (coverage := fuzz_result.statistics.coverage).traced_count:
        location = escape_control_characters(write_coverage(output_directory, name, coverage))
        print(format_coverage_table(name, coverage), location, "", sep="\n")
    findings = list(fuzz_result.findings.values())
    status = _report_findings(plan, findings, output_directory)
    statistics, seconds = fuzz_result.statistics, time.monotonic() - start_time
    lines = _format_statistics(statistics, f"{name}, seed {seed}", seconds)
    print(escape_control_characters("\n".join(lines)))
    if reason := _find_inconclusive_reason(name, fuzz_result, status):
        print(escape_control_characters(reason))
    search = {
        "seed": seed,
        "seconds": round(seconds, 2),
        "compared": statistics.compared_count,
        "counts": {outcome: statistics.outcome_counts.get(outcome, 0) for outcome in Outcome},
        "ops": sorted(statistics.ops),
        "unexplained": statistics.unexplained_count,
        "inconclusive": reason,
    }
    return CommandOutput(
        ExitStatus.UNFINISHED if reason else status,
        partial(_serialize_findings, plan, findings, output_directory, search),
    )


def _find_inconclusive_reason(name: str, fuzz_result: FuzzResult, status: ExitStatus) -> str:
    """Return why the search on the backend `name` is inconclusive, or "" if `status` stands."""
    statistics = fuzz_result.statistics
    if fuzz_result.is_interrupted:
        return "It was interrupted. What it had found is kept."
    if not statistics.compared_count:
        hint = "\nIf it implements few operators, list them in its `only_ops`, or pass --op."
        is_refused = Outcome.UNSUPPORTED in statistics.outcome_counts
        reason = f"Cannot tell: {name} computed no graph. {statistics.rejection_message}"
        return reason + hint if is_refused else reason
    if status is ExitStatus.OK and statistics.unexplained_count:
        return "Cannot tell whether those failures are new."
    return ""


def _serialize_findings(
    plan: Plan,
    findings: list[Finding],
    output_directory: Path,
    search: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the fields of the JSON document. `search` has the statistics, unless it is a merge."""
    return {
        "backend": plan.subject.name,
        "search": search,
        "findings": [
            {
                "name": finding.name,
                "category": _classify_finding(plan, finding),
                "directory": format_path(output_directory / finding.name),
                "ops": finding.ops,
                "outcome": finding.result.outcome,
                "message": finding.result.message,
                "expected_case": finding.expected_case,
            }
            for finding in sorted(findings, key=lambda finding: finding.name)
        ],
    }


def _cut_seeds(options: Namespace, seed: int, ops: list[str]) -> list[Seed]:
    """Return the seeds from the models of --cases, or none without that option."""
    unused = {"suite": [], "include": [], "exclude": [], "op": [], "onnx": ""}
    selection = make_selection(Namespace(**vars(options) | unused))
    if not selection.cases:
        if selection.shapes or selection.ranges or selection.inputs:
            raise UsageError("--shape, --range and --inputs are for the models of --cases")
        return []
    from onnx_matrix.fuzzing.cutting import cut_seeds  # Deferred: it imports numpy and onnx.

    return cut_seeds(select_cases(selection).cases, random.Random(seed), ops)


def _format_statistics(statistics: FuzzStatistics, title: str, seconds: float) -> Iterator[str]:
    """Yield summary lines for a search that took `seconds`. The first starts with `title`."""
    outcomes = ", ".join(
        f"{count:,} {outcome}" for outcome, count in sorted(statistics.outcome_counts.items())
    )
    mean_node_count = statistics.node_count / max(1, statistics.compared_count)
    yield (
        f"{title}: compared {format_count(statistics.compared_count, 'graph')} of "
        f"{mean_node_count:.1f} "
        f"nodes and {format_count(len(statistics.ops), 'operator')} in {seconds:.0f} s "
        f"({outcomes or 'none ran'})"
    )
    if count := statistics.unexplained_count:
        yield (
            f"{format_count(count, 'failure')} made no finding: unconfirmed, too late, or "
            f"not shrunk."
        )
    if count := statistics.invalid_count:
        yield (
            f"{format_count(count, 'failure')} made no finding: onnx's checker rejects the graph."
        )
    if count := statistics.internal_error_count:
        yield f"{format_count(count, 'graph')} triggered {statistics.internal_error}"


def _resolve_operator_names(names: list[str]) -> list[str]:
    """Return the operators `names` in canonical spelling. Raise UsageError for an unknown one."""
    if not names:
        return []
    # Deferred: only --op needs numpy and onnx in this process.
    from onnx_matrix.generation.graphs import OPERATOR_NAMES

    # A name may omit its domain, unless a standard operator has that name too.
    ops = {op.rpartition(".")[2]: op for op in OPERATOR_NAMES} | {op: op for op in OPERATOR_NAMES}
    return [ops[resolve_name("operator that fuzz can generate", name, ops)] for name in names]


def _classify_finding(plan: Plan, finding: Finding) -> str:
    """Return "lossy" if `finding` is lossy, "known" if `plan` expects it, and else "new"."""
    is_known = is_known_finding(finding, plan.expectations)
    return "lossy" if finding.is_lossy else "known" if is_known else "new"


def _report_findings(plan: Plan, findings: list[Finding], output_directory: Path) -> ExitStatus:
    """Print `findings` by category, and how to adopt the new ones. Return FAILED if any is new."""
    categories = {finding.name: _classify_finding(plan, finding) for finding in findings}
    for finding in sorted(findings, key=lambda item: (categories[item.name], item.name)):
        print(escape_control_characters(f"{categories[finding.name]:5}  {finding.name}"))
        if categories[finding.name] == "known" and finding.expected_case:
            print(escape_control_characters(f"       like {finding.expected_case}"))
        elif categories[finding.name] != "known":
            description = (
                finding.lossy if finding.is_lossy else summarize_message(finding.result.message)
            )
            print(
                escape_control_characters(
                    f"       {', '.join(finding.ops)}: {finding.result.outcome}: {description}"
                )
            )
    new_count = list(categories.values()).count("new")
    print(
        escape_control_characters(
            f"\n{format_count(len(findings), 'finding')}, {new_count} new, "
            f"in {format_path(output_directory)}"
        )
    )
    if new_count:
        command = [
            "onnx-matrix",
            "expect",
            "update",
            plan.command[0],
            "--findings",
            format_path(output_directory),
        ]
        print(escape_control_characters(f"To expect them from now on: {shlex.join(command)}"))
        if text := format_bisect_command(plan.subject, format_path(output_directory)):
            print(escape_control_characters(f"To add the release in which each began: {text}"))
    return ExitStatus.FAILED if new_count else ExitStatus.OK
