"""`onnx-matrix qualify`: decide whether a release may ship."""

from argparse import Namespace

from onnx_matrix.cases.case import FUZZ_SUITE
from onnx_matrix.cli.json_output import CommandOutput, add_json_output
from onnx_matrix.config.project import find_project
from onnx_matrix.performance.timing import PerformanceLimits
from onnx_matrix.release.qualify import qualify_release
from onnx_matrix.reports import console
from onnx_matrix.reports.commands import format_next_steps
from onnx_matrix.reports.comparison import format_sections_as_text
from onnx_matrix.runner.plan import parse_options
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_control_characters


@add_json_output
def main(options: Namespace) -> CommandOutput:
    """Run the qualification, print its verdict, and return the verdict's exit status."""
    has_criterion = options.original or options.metric
    standalone_backends = (
        [options.candidate] if has_criterion and options.candidate and not options.baseline else []
    )
    if bool(options.baseline) != bool(options.candidate) and not standalone_backends:
        raise UsageError("--baseline and --candidate must be used together")
    if options.against and options.baseline:
        raise UsageError("the baseline gives the expected outputs, so --against is not needed")
    if options.fuzz and not options.baseline:
        raise UsageError("--fuzz needs a --baseline and a --candidate")
    backend_pair = (options.baseline, options.candidate) if options.baseline else None
    qualification = qualify_release(
        find_project(),
        backend_pair,
        options.records,
        options.fuzz,
        PerformanceLimits(options.max_slowdown, options.max_memory_growth),
        options.threads,
        standalone_backends,
        **parse_options(options),
    )
    verdict = qualification.verdict
    if verdict.models.lines:
        print("", verdict.models.format_as_text(), sep="\n")
    if any(not x.needs_proof for record in qualification.records for x in record.results):
        rows = [
            row[:-1] if backend_pair else row
            for row in console.make_outcome_rows(qualification.records)
        ]
        print("", console.format_table(rows), sep="\n")
    if sections := verdict.make_sections():
        print(format_sections_as_text(sections))
    if qualification.comparison and verdict.blockers:
        blocking_changes = [
            change
            for finding in verdict.blockers
            for change in finding.cases
            if change.latest.suite != FUZZ_SUITE
        ]
        print(
            "",
            *(
                format_next_steps(qualification.comparison, blocking_changes)
                if blocking_changes
                else ()
            ),
            sep="\n",
        )
    print(
        escape_control_characters(
            f"\nEvidence: {format_path(qualification.output_directory)}\n"
            f"{verdict.format_headline(qualification.title)}"
        )
    )
    return CommandOutput(verdict.status, lambda: verdict.serialize(qualification.records))
