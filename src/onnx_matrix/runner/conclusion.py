"""The exit status of a finished run, and the closing messages for the user."""

import shlex
from pathlib import Path

from onnx_matrix.config.project import Project
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Outcome, UnverifiedReason
from onnx_matrix.runner.plan import Plan
from onnx_matrix.system.errors import ExitStatus
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_control_characters, format_truncated_list


def compute_conclusion(
    project: Project, plan: Plan, record: Record
) -> tuple[ExitStatus, list[str]]:
    """Return the exit status for `record`, and the lines to print after its summary."""
    status, lines = ExitStatus.OK, []
    if record.surprises:
        status, lines = ExitStatus.FAILED, _format_update_hint(project, plan, record)
    if reason := find_inconclusive_reason(project, plan, record):
        status, lines = ExitStatus.UNFINISHED, [*lines, f"Cannot tell: {reason}"]
    return status, [escape_control_characters(line) for line in lines]


def _format_update_hint(project: Project, plan: Plan, record: Record) -> list[str]:
    """Return the line that suggests `expect update`, or none if `record` cannot be adopted."""
    header = record.header
    if any(result.has_oracle_override for result in record.results):
        return []
    out_arguments = (
        ["--out", format_path(Path(plan.output_directory))]
        if Path(plan.output_directory) != project.reports_directory
        else []
    )
    command = shlex.join(["onnx-matrix", "expect", "update", header.backend, *out_arguments])
    if plan.resolve_expectations(header.run_context).is_empty:
        release = f"{header.backend} {header.environment.version}".strip()
        return [f"{release} has no expectations yet. To adopt these outcomes: {command}"]
    return [f"To expect these outcomes of {header.backend} from now on: {command}"]


def find_inconclusive_reason(project: Project, plan: Plan, record: Record) -> str:
    """Return why `record` is inconclusive, or "": all cases were skipped, or the oracle failed."""
    header = record.header
    waivers = project.settings.find_waivers(header.family, header.environment.version)
    waived_ids = {case for waiver in waivers for case in waiver.cases}
    results = [result for result in record.results if result.case not in waived_ids]
    if results and record.counts[Outcome.SKIPPED] == len(record.results) and plan.shard.count == 1:
        return f"{header.backend} skipped every case"
    # Every backend refuses part of a suite, so a refusal alone is not a failure of the oracle.
    has_compared = any(result.against for result in record.results)
    unverified = [
        result
        for result in results
        if not result.expected
        and (
            result.doubt is UnverifiedReason.ORACLE_FAILED
            or (
                result.doubt is UnverifiedReason.ORACLE_REFUSED
                and (result.needs_proof or not has_compared)
            )
        )
    ]
    if not unverified:
        return ""
    cases = format_truncated_list([result.case for result in unverified], 3)
    return f"{header.backend} was not compared on {cases}, since {unverified[0].message}"
