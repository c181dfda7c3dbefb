"""Writes the output directory of a qualification: its reports and its verdict."""

import contextlib
import json
from pathlib import Path

from onnx_matrix.config.project import find_project_root
from onnx_matrix.records.loading import QUALIFICATION_FILE
from onnx_matrix.records.record import Record
from onnx_matrix.release.verdict import Verdict
from onnx_matrix.reports import comparison, markdown
from onnx_matrix.reports.attachments import Attachments, read_all_coverage
from onnx_matrix.reports.formats import load_report_renderers, render_reports
from onnx_matrix.reports.generated_files import GeneratedFiles
from onnx_matrix.system.files import format_path, hold_lock

MARKDOWN_FILE = "qualification.md"


def get_default_directory() -> Path:
    """Return the output directory that `qualify` uses without `--out`."""
    return find_project_root() / "reports" / "qualification"


def lock_directory(output_directory: Path) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that keeps other qualifications out of `output_directory`."""
    return hold_lock(output_directory / ".qualify.lock", format_path(output_directory))


def invalidate_verdict(output_directory: Path) -> None:
    """Remove the reports in `output_directory`, and set its JSON verdict to NOT QUALIFIED.

    A run that fails after this cannot leave an older verdict. The caller must hold the lock.
    """
    generated_files = GeneratedFiles(output_directory)
    contents = dict.fromkeys([MARKDOWN_FILE, *load_report_renderers()], "")
    generated_files.back_up_untracked([QUALIFICATION_FILE])
    if generated_files.is_replaceable(QUALIFICATION_FILE):
        contents[QUALIFICATION_FILE] = json.dumps({"format": 1, "verdict": "NOT QUALIFIED"})
    generated_files.write(contents)


def invalidate_existing_verdict(output_directory: Path) -> None:
    """Lock `output_directory` and invalidate its verdict, if it has one."""
    if any((output_directory / name).is_file() for name in (QUALIFICATION_FILE, MARKDOWN_FILE)):
        with lock_directory(output_directory):
            invalidate_verdict(output_directory)


def write_verdict(
    output_directory: Path, title: str, verdict: Verdict, records: list[Record]
) -> None:
    """Write the reports of `records` and then `verdict`, which also goes to CI's step summary."""
    page = comparison.format_sections_as_markdown(
        verdict.format_headline(title), verdict.make_sections()
    )
    page += verdict.models.format_as_markdown()
    # Findings of earlier fuzzing runs stay in the directory, but are not attached to this verdict.
    coverage = read_all_coverage(record.path.parent for record in records if record.path)
    attachments = Attachments(verdict=verdict.serialize_for_html(title), coverage=coverage)
    # The verdict is written last, so that it never exists without its evidence.
    GeneratedFiles(output_directory).write(
        {
            **render_reports(records, attachments),
            MARKDOWN_FILE: page,
            QUALIFICATION_FILE: comparison.format_json(verdict.serialize(records)),
        }
    )
    markdown.append_to_step_summary(page)
