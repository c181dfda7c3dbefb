"""`onnx-matrix measure`: measure the time and memory of models on backends."""

from argparse import Namespace

from msgspec.structs import replace

from onnx_matrix.cli.json_output import CommandOutput, add_json_output, serialize_record
from onnx_matrix.config.project import find_project
from onnx_matrix.performance.timed_runs import add_timings
from onnx_matrix.performance.timing import PerformanceLimits, should_be_timed
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.result import Outcome
from onnx_matrix.reports import console, timings
from onnx_matrix.runner.plan import OracleSettings, make_plans, parse_options
from onnx_matrix.runner.runs import check_destination, run_and_record
from onnx_matrix.system.errors import ExitStatus, UsageError
from onnx_matrix.system.text import escape_control_characters, format_count

_MAX_CASES = 500


@add_json_output
def main(options: Namespace) -> CommandOutput:
    """Run the selected cases on each backend, then time them and print a table.

    Return FAILED if a case could not be timed.
    """
    project, plan_options = find_project(), parse_options(options)
    selection = plan_options["selection"]
    if not (selection.cases or selection.suites or selection.is_filtered):
        if not project.case_locations:
            raise UsageError("select the cases to measure, as in: --cases models/")
        plan_options["selection"] = replace(selection, cases=tuple(project.case_locations))
    first_plan, *other_plans = make_plans(project, options.backends, **plan_options)
    # The first backend is the oracle for cases that have no other expected outputs.
    oracle = OracleSettings(first_plan.subject, replaces_stored=False)
    plans = [
        first_plan,
        *(plan if plan.oracle.backend else replace(plan, oracle=oracle) for plan in other_plans),
    ]
    selected = first_plan.select_cases()
    if len(selected.cases) > _MAX_CASES:
        raise UsageError(
            f"measure takes up to {_MAX_CASES} cases, and {len(selected.cases):,} are selected"
        )
    for plan in plans:
        check_destination(plan)
    records = [
        run_and_record(replace(plan, selection=first_plan.selection), selected) for plan in plans
    ]
    timed_runs = add_timings(plans, records, selected.cases, options.threads, PerformanceLimits())
    rows = [
        timings.make_timing_row(case, "the original", timing)
        for case, timing in timed_runs.original_timings.items()
    ]
    if rows := sorted(
        [*rows, *timings.make_timing_rows(timed_runs.records)], key=lambda cells: str(cells[0])
    ):
        print("", console.format_table([timings.HEADINGS, *rows]), sep="\n")
    if rows := timings.make_token_rows(timed_runs.records):
        print("", console.format_table([timings.TOKEN_HEADINGS, *rows]), sep="\n")
    results = [(record.header.backend, result) for record in records for result in record.results]
    failures = [
        *(
            (result.case, name, f"not timed: {result.outcome}: {summarize_message(result.message)}")
            for name, result in results
            if not should_be_timed(result)
        ),
        *(
            (case, name, f"failed while it was timed: {summarize_message(message)}")
            for case, name, message in timed_runs.failures
        ),
    ]
    messages = [f"{name}  {case}  {message}" for case, name, message in failures]
    status = ExitStatus.FAILED if messages else ExitStatus.OK
    if unverified_count := sum(
        result.outcome is Outcome.UNVERIFIED and should_be_timed(result) for _, result in results
    ):
        messages.append(
            f"{format_count(unverified_count, 'result')} could not be compared. "
            "Store outputs, or add --against."
        )
    print(escape_control_characters("\n".join(messages)))
    return CommandOutput(
        status,
        lambda: {
            "records": list(map(serialize_record, timed_runs.records)),
            "original_timings": timed_runs.original_timings,
            "failures": [
                {"backend": name, "case": case, "message": message}
                for case, name, message in failures
            ],
        },
    )
