"""Adds blockers, gaps and notes to a verdict, after the project's waivers."""

from collections import defaultdict
from collections.abc import Sequence

from onnx_matrix.config.project import Settings, Waiver
from onnx_matrix.records.changes import Change
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Result
from onnx_matrix.release.verdict import GateFinding, Verdict
from onnx_matrix.system.text import format_count


class FindingWriter:
    """Adds findings to `verdict`, except for the cases that `policy` waives."""

    def __init__(self, policy: Settings, verdict: Verdict) -> None:
        self._policy, self.verdict = policy, verdict

    def collect_reported_ids(self) -> set[str]:
        """Return the ids of the cases that have a blocker or a gap."""
        return collect_case_ids([*self.verdict.blockers, *self.verdict.gaps])

    def add_blocker(self, record: Record, text: str, changes: list[Change]) -> None:
        """Add a blocker for those of `changes` that are not waived for `record`, if any."""
        append_finding(self.verdict.blockers, text, self.apply_waivers(record, changes))

    def block_remaining(self, record: Record, text: str, results: list[Result]) -> None:
        """Add a blocker for those of `results` whose case does not block already."""
        blocked_ids = collect_case_ids(self.verdict.blockers)
        remaining = [result for result in results if result.case not in blocked_ids]
        self.add_blocker(record, text, wrap_results(remaining))

    def add_gap(self, record: Record, text: str, changes: list[Change]) -> None:
        """Add a gap for those of `changes` that are not waived for `record`, if any."""
        append_finding(self.verdict.gaps, text, self.apply_waivers(record, changes))

    def add_note(self, text: str, changes: list[Change], is_detailed: bool = False) -> None:
        """Add a note for `changes`, if there are any."""
        append_finding(self.verdict.notes, text, changes, is_detailed)

    def apply_waivers(self, record: Record, changes: list[Change]) -> list[Change]:
        """Return the `changes` that are not waived, and add a note for each waiver's reason."""
        reasons = {
            case: waiver.reason
            for waiver in reversed(self.find_waivers(record))
            for case in waiver.cases
        }
        changes_by_reason = defaultdict(list)
        for change in changes:
            changes_by_reason[reasons.get(change.case, "")].append(change)
        for reason in filter(None, changes_by_reason):
            text = f"{format_count(len(changes_by_reason[reason]), 'case')} waived ({reason})"
            self.verdict.notes.append(GateFinding(text, changes_by_reason[reason], is_waiver=True))
        return changes_by_reason[""]

    def find_waivers(self, record: Record) -> list[Waiver]:
        """Return the policy's waivers for the backend and the version of `record`."""
        return self._policy.find_waivers(record.header.family, record.header.environment.version)


def append_finding(
    findings: list[GateFinding], text: str, changes: list[Change], is_detailed: bool = True
) -> None:
    """Append the finding "N cases `text`" to `findings`, unless `changes` is empty."""
    if changes:
        findings.append(
            GateFinding(f"{format_count(len(changes), 'case')} {text}", changes, is_detailed)
        )


def collect_case_ids(findings: Sequence[GateFinding]) -> set[str]:
    return {change.case for finding in findings for change in finding.cases}


def wrap_results(results: list[Result]) -> list[Change]:
    """Return each of `results` as a `Change` with no baseline result."""
    return [Change(result.case, None, result) for result in results]
