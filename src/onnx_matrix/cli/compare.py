"""`onnx-matrix compare`: show the changes between two records."""

from argparse import Namespace

from onnx_matrix.cli.record_lookup import load_named_record
from onnx_matrix.records import history
from onnx_matrix.records.changes import ChangeKind, compare_records
from onnx_matrix.reports import comparison as comparison_report
from onnx_matrix.reports.commands import format_next_steps
from onnx_matrix.system.errors import ExitStatus, RunError, UsageError
from onnx_matrix.system.text import escape_control_characters


def main(options: Namespace) -> ExitStatus:
    """Print the changes between two records. Return FAILED if there is a regression.

    Raise RunError if a record is incomplete or the comparison is inconclusive.
    """
    first = load_named_record(options.first, options.out)
    if options.second:
        before, after = first, load_named_record(options.second, options.out)
    elif previous := history.find_previous_record(first):
        before, after = previous, first
    else:
        raise UsageError(
            f"{first.header.backend} has no earlier finished record that shares a case with its "
            "last run"
        )
    for record in (before, after):
        if record.incomplete:
            raise RunError(
                f"the record of {record.header.backend} is incomplete: {record.incomplete}"
            )
    if before.header.shard != after.header.shard:
        raise RunError(
            "the records are of different shards. Name the directories that contain all of them."
        )
    comparison = compare_records(before, after)
    if len(comparison.changes[ChangeKind.ADDED]) == len(after.results):
        raise UsageError("the two records have no case in common")
    labels = [comparison_report.format_backend_label(record) for record in (before, after)]
    if labels[0] == labels[1]:
        labels = [f"{labels[0]} of {record.header.started}" for record in (before, after)]
    title, sections = " -> ".join(labels), comparison_report.make_comparison_sections(comparison)
    regressions = [
        change for kind in comparison_report.REGRESSION_KINDS for change in comparison.changes[kind]
    ]
    if options.json:
        print(comparison_report.format_json(comparison_report.serialize_comparison(comparison)))
    elif options.markdown:
        print(comparison_report.format_sections_as_markdown(title, sections), end="")
    else:
        print(
            escape_control_characters(title),
            comparison_report.format_sections_as_text(sections),
            *format_next_steps(comparison, regressions),
            sep="\n",
        )
    if comparison.has_no_compared_cases:
        raise RunError(
            "cannot tell: no case was compared on both sides, on the same model and data"
        )
    if regressions:
        return ExitStatus.FAILED
    if comparison.changes[ChangeKind.UNCLEAR]:
        raise RunError(f"cannot tell: there are {ChangeKind.UNCLEAR}")
    return ExitStatus.OK
