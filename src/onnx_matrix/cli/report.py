"""`onnx-matrix report`: merge records into report files."""

from argparse import Namespace

from onnx_matrix.cli.json_output import CommandOutput, add_json_output, serialize_record
from onnx_matrix.config.project import find_project
from onnx_matrix.records.loading import has_records, load_records
from onnx_matrix.reports import console, markdown, messages
from onnx_matrix.reports.attachments import read_attachments
from onnx_matrix.reports.formats import render_reports
from onnx_matrix.reports.generated_files import GeneratedFiles
from onnx_matrix.system.errors import ExitStatus
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_control_characters


@add_json_output
def main(options: Namespace) -> CommandOutput:
    """Write the report files for the records in `options.directories`, and print a summary.

    Return UNFINISHED if a record is incomplete, or else FAILED if a result is unexpected.
    """
    output_directory = options.out or find_project().reports_directory
    locations = options.directories or [output_directory]
    # A directory with only the output of `fuzz` or `layers` needs no record.
    records = load_records(
        [
            location
            for location in locations
            if has_records(location) or not any(read_attachments([location]))
        ]
    )
    contents = render_reports(records, read_attachments(locations))
    GeneratedFiles(output_directory).write(contents)
    if records:
        markdown.append_to_step_summary(
            (output_directory / "summary.md").read_text(encoding="utf-8")
        )
        print(console.format_table(console.make_outcome_rows(records)), end="\n\n")
    for note in filter(None, map(messages.format_carried_results, records)):
        print(escape_control_characters(note))
    incomplete_records = [record for record in records if record.incomplete]
    for record in incomplete_records:
        print(
            escape_control_characters(f"{record.header.backend} is incomplete: {record.incomplete}")
        )
    print(f"Report: {format_path(output_directory / 'index.html')}")
    status = ExitStatus.FAILED if any(record.surprises for record in records) else ExitStatus.OK
    return CommandOutput(
        ExitStatus.UNFINISHED if incomplete_records else status,
        lambda: {
            "records": list(map(serialize_record, records)),
            "files": [format_path(output_directory / name) for name in contents if contents[name]],
        },
    )
