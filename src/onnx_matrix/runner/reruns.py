"""`--failed`: the plan that repeats a record's unexpected results as they were first run."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from onnx_matrix.cases.case import MODELS_SUITE
from onnx_matrix.cases.selection import Selection, Shard, matches_any_pattern
from onnx_matrix.config.metrics import parse_metric
from onnx_matrix.config.project import Project
from onnx_matrix.records.record import RESULTS_FILE, Header, Record, read_record
from onnx_matrix.records.result import Result
from onnx_matrix.runner.plan import Plan, PlanOptions, make_plan, make_plans
from onnx_matrix.runner.runs import apply_current_expectations
from onnx_matrix.system.errors import RunError, UsageError
from onnx_matrix.system.files import format_path

NOTHING_TO_RERUN_MESSAGE = "{} has nothing unexpected to run again."


def make_rerun_plans(
    project: Project, names: Sequence[str], options: PlanOptions
) -> dict[str, Plan | None]:
    """Return the plan of each backend by name, or None if its record has nothing unexpected."""
    # `--original` needs the cases, which only the record names.
    initial_options = options | {"original": "", "against": ""} if options["original"] else options
    initial_options = initial_options | {"metrics": (), "max_accuracy_loss": None}
    plans: dict[str, Plan | None] = {}
    for plan in make_plans(project, names, **initial_options):
        record = _read_complete_record(plan)
        failures = _select_failures(record, options["selection"])
        # One of several backends may be the oracle of the others, and then has no oracle itself.
        against = options["against"] if plan.oracle.backend or options["original"] else ""
        plans[plan.subject.name] = (
            _make_rerun_plan(project, plan, record, failures, options | {"against": against})
            if failures
            else None
        )
    return plans


def _read_complete_record(plan: Plan) -> Record:
    """Return the stored record of `plan`, with the current expectations applied.

    Raise UsageError if it is missing or of another shard, and RunError if it is incomplete.
    """
    if not (path := plan.record_directory / RESULTS_FILE).exists():
        raise UsageError(f"--failed needs a record, and there is no {format_path(path)}")
    record = apply_current_expectations(plan, read_record(path))
    if record.incomplete:
        raise RunError(
            f"{format_path(path)} is incomplete: {record.incomplete}. Repeat that run "
            f"without --failed."
        )
    if plan.shard.count > 1 and plan.shard != record.header.shard:
        raise UsageError(f"{format_path(path)} is not a record of that shard. Leave out --shard.")
    return record


def _select_failures(record: Record, requested: Selection) -> list[Result]:
    """Return the unexpected results that `--suite`, `--cases` and `--include` select."""
    suites = {name.strip().casefold() for name in requested.suites}
    recorded_paths = {path for run in record.header.runs for path in run.selection.cases}
    if unknown := [path for path in requested.cases if path not in recorded_paths]:
        raise UsageError(
            f"--failed: the record of {record.header.backend} has no run of --cases {unknown[0]}. "
            "Leave out --cases or --failed."
        )
    if unknown := sorted(suites - {"all"} - {result.suite.casefold() for result in record.results}):
        raise UsageError(
            f"--failed: the record of {record.header.backend} has no run of --suite {unknown[0]}. "
            "Leave out --suite or --failed."
        )

    def is_from_requested_source(result: Result) -> bool:
        """Return whether `result` is from a requested suite or path, or none is requested."""
        if result.suite == MODELS_SUITE and requested.cases:
            return not set(requested.cases).isdisjoint(
                record.get_run_header(result).selection.cases
            )
        return not (suites or requested.cases) or not suites.isdisjoint(
            {"all", result.suite.casefold()}
        )

    return [
        result
        for result in filter(is_from_requested_source, record.surprises)
        if not requested.include
        or matches_any_pattern(requested.include, result.partial_case, "CPU", "CUDA")
    ]


def _make_rerun_plan(
    project: Project, plan: Plan, record: Record, failures: list[Result], options: PlanOptions
) -> Plan:
    """Return the plan that reruns `failures`. What `options` lacks comes from their runs."""
    requested = options["selection"]
    runs = [record.get_run_header(result) for result in failures]
    model_runs = [
        record.get_run_header(result) for result in failures if result.suite == MODELS_SUITE
    ]
    suite_runs = [
        record.get_run_header(result) for result in failures if result.suite != MODELS_SUITE
    ]
    _check_runs_agree(record, failures)
    recorded = model_runs[0].selection if model_runs else Selection()
    selection = replace(
        requested,
        suites=tuple(
            dict.fromkeys(result.suite for result in failures if result.suite != MODELS_SUITE)
        ),
        cases=requested.cases
        or tuple(dict.fromkeys(path for run in model_runs for path in run.selection.cases)),
        include=(_make_include_pattern(failures),),
        onnx=requested.onnx or (suite_runs[0].selection.onnx if suite_runs else ""),
        keep_downloads=requested.keep_downloads or recorded.keep_downloads,
    )
    if model_runs:
        has_new_inputs = bool(requested.inputs)
        selection = replace(
            selection,
            shapes=({} if has_new_inputs else recorded.shapes) | requested.shapes,
            ranges=({} if has_new_inputs else recorded.ranges) | requested.ranges,
            inputs=requested.inputs or recorded.inputs,
        )
    else:
        selection = replace(selection, cases=(), shapes={}, ranges={}, inputs="")
    timeouts = [float(text) for run in runs if (text := _get_argument(run, "--timeout"))]
    max_losses = [
        options.get("max_accuracy_loss"),
        *map(float, _list_arguments(runs[0], "--max-accuracy-loss")),
    ]
    rerun_options: PlanOptions = {
        "selection": selection,
        "against": options["against"] or _get_argument(runs[0], "--against"),
        "original": options["original"] or _get_argument(runs[0], "--original"),
        "metrics": options.get("metrics")
        or tuple(map(parse_metric, _list_arguments(runs[0], "--metric"))),
        "max_accuracy_loss": next((x for x in max_losses if x is not None), None),
        "timeout": options["timeout"] or max(timeouts, default=None),
        "shard": Shard(),  # The results are merged into the record, which keeps its shard.
    }
    baseline = model_runs[0].baseline if model_runs else ""
    return make_plan(project, plan.command[0], baseline=baseline, **options | rerun_options)


def _check_runs_agree(record: Record, failures: list[Result]) -> None:
    """Raise UsageError if `failures` need different oracles, inputs or corpora.

    A plan has only one of each. The message lists an `--include` for each compatible group.
    """
    by_origin = defaultdict(list)
    for result in failures:
        by_origin[result.run, result.suite == MODELS_SUITE].append(result)
    groups: list[list[Result]] = []
    for results in by_origin.values():
        for group in groups:
            if all(_can_share_plan(record, results[0], other) for other in group):
                group += results
                break
        else:
            groups.append(results)
    if len(groups) > 1:
        choices = "".join(
            f"\n  --include {shlex.quote(_make_include_pattern(group))}" for group in groups
        )
        raise UsageError(
            f"--failed: the unexpected results of {record.header.backend} are from runs with "
            f"different options. Run it once with each of these, and no other --include:{choices}"
        )


def _can_share_plan(record: Record, *results: Result) -> bool:
    """Return whether the runs of the two `results` had the same oracle, inputs and corpus."""
    first, second = map(record.get_run_header, results)
    if any(
        _list_arguments(first, flag) != _list_arguments(second, flag)
        for flag in ("--against", "--original", "--metric", "--max-accuracy-loss")
    ):
        return False
    match [result.suite == MODELS_SUITE for result in results]:
        case [True, True]:
            return first.baseline == second.baseline and all(
                getattr(first.selection, name) == getattr(second.selection, name)
                for name in ("shapes", "ranges", "inputs")
            )
        case [False, False]:
            return first.selection.release == second.selection.release
    return True


def _get_argument(run: Header, flag: str) -> str:
    """Return the value of `flag` in the recorded command of `run`, or ""."""
    return "".join(_list_arguments(run, flag)[-1:])


def _list_arguments(run: Header, flag: str) -> list[str]:
    """Return each value of `flag` in the recorded command of `run`."""
    pairs = zip(run.command[1::2], run.command[2::2], strict=False)
    return [value for name, value in pairs if name == flag]


def _make_include_pattern(results: list[Result]) -> str:
    """Return the regular expression that matches exactly the case ids of `results`."""
    return f"^({'|'.join(re.escape(result.case) for result in results)})$"
