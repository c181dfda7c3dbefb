"""`onnx-matrix run`: run cases on backends and record the results."""

from argparse import Namespace

from onnx_matrix.cli.json_output import CommandOutput, add_json_output, serialize_record
from onnx_matrix.config.project import find_project
from onnx_matrix.runner.conclusion import compute_conclusion, find_inconclusive_reason
from onnx_matrix.runner.plan import make_plans, parse_options
from onnx_matrix.runner.runs import check_destination, run_and_record
from onnx_matrix.system.errors import ExitStatus, RunError, report_error
from onnx_matrix.system.secrets import Secrets


@add_json_output
def main(options: Namespace) -> CommandOutput:
    """Run the selected cases on each backend, print a summary, and return the highest status.

    A RunError in one backend's run is reported, and does not stop the other backends.
    """
    project = find_project()
    if options.failed:
        # This and the later imports are deferred, so that the workers start sooner.
        from onnx_matrix.runner.reruns import NOTHING_TO_RERUN_MESSAGE, make_rerun_plans

        rerun_plans = make_rerun_plans(project, options.backends, parse_options(options))
        for name in (name for name, plan in rerun_plans.items() if not plan):
            print(NOTHING_TO_RERUN_MESSAGE.format(name))
        plans = list(filter(None, rerun_plans.values()))
    else:
        plans = make_plans(project, options.backends, **parse_options(options))
    selections = [plan.select_cases() for plan in plans]
    for plan in plans:
        check_destination(plan)
    status, finished_runs, errors = ExitStatus.OK, [], []
    for plan, selected in zip(plans, selections, strict=True):
        try:
            record = run_and_record(plan, selected)
            if plan.oracle.original:
                from onnx_matrix.performance.timed_runs import add_timings

                (record,) = add_timings([plan], [record], selected.cases, 1, None).records
            finished_runs.append((plan, record))
        except RunError as error:
            status = report_error(error)
            errors.append({"backend": plan.subject.name, "message": Secrets().redact(str(error))})
    if finished_runs:
        from onnx_matrix.reports import console

        print(console.format_run_summary([record for _, record in finished_runs]))
    for plan, record in finished_runs if options.coverage else ():
        from onnx_matrix.coverage.summary import report_coverage

        print("", report_coverage(plan, selections[plans.index(plan)].cases, record), sep="\n")
    for plan, record in finished_runs:
        run_status, lines = compute_conclusion(project, plan, record)
        status = max(status, run_status)
        print("".join(f"\n{line}\n" for line in lines), end="")
    return CommandOutput(
        status,
        lambda: {
            "records": [
                {
                    **serialize_record(record),
                    "inconclusive": find_inconclusive_reason(project, plan, record),
                }
                for plan, record in finished_runs
            ],
            "errors": errors,
        },
    )
