"""The release gate's verdict, and its forms as text and as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import to_builtins

from onnx_matrix.records.changes import Change
from onnx_matrix.records.record import Record
from onnx_matrix.reports.comparison import Section, serialize_changes, serialize_record_summary
from onnx_matrix.reports.input_coverage import get_coverage
from onnx_matrix.reports.model_summary import ModelSummary
from onnx_matrix.system.errors import ExitStatus
from onnx_matrix.system.text import format_count


class GateFinding(NamedTuple):
    """One sentence of a verdict, and the cases that it applies to."""

    text: str
    cases: Sequence[Change] = ()
    is_detailed: bool = True  # Whether reports list every case, or only a few.
    is_waiver: bool = False
    is_summarized: bool = False  # Whether the summary of the models says it too.


@dataclass
class Verdict:
    """The findings of the release gate, from which the exit status follows."""

    gaps: list[GateFinding] = field(default_factory=list)  # Missing evidence.
    blockers: list[GateFinding] = field(default_factory=list)
    notes: list[GateFinding] = field(default_factory=list)
    # Both counters have the keys "case" and "model".
    compared_counts: Counter[str] = field(default_factory=Counter)
    uncompared_counts: Counter[str] = field(default_factory=Counter)
    uncompared_ids: set[str] = field(default_factory=set)
    models: ModelSummary = field(default_factory=lambda: ModelSummary([], []))
    # Set by a correct result or a waiver, and never by the absence of blockers and gaps.
    has_evidence: bool = False

    @property
    def status(self) -> ExitStatus:
        """OK with evidence and no blocker or gap, FAILED with only blockers, else UNFINISHED."""
        if self.blockers and not self.gaps:
            return ExitStatus.FAILED
        return ExitStatus.OK if self.has_evidence and not self.gaps else ExitStatus.UNFINISHED

    @property
    def label(self) -> str:
        return "QUALIFIED" if self.status is ExitStatus.OK else "NOT QUALIFIED"

    def _format_counts(self) -> str:
        """Return a phrase with the numbers of cases and models that were and were not compared."""
        if self.compared_counts["model"] and not (
            self.compared_counts["case"] or self.uncompared_counts.total()
        ):
            return f"{format_count(self.compared_counts['model'], 'model')} compared"
        compared, uncompared = (
            f"{format_count(counts['case'], 'case')} and {format_count(counts['model'], 'model')}"
            for counts in (self.compared_counts, self.uncompared_counts)
        )
        return f"{compared} compared; {uncompared} not compared"

    def format_headline(self, title: str) -> str:
        """Return one line with the label, `title` and the counts."""
        return f"{self.label}: {title} ({self._format_counts()})"

    def make_sections(self) -> list[Section]:
        """Return a report section for each finding that `models` lacks: notes, blockers, gaps."""
        findings_by_kind = {"Note": self.notes, "Blocks": self.blockers, "Cannot tell": self.gaps}
        return [
            (f"{kind}: {finding.text}", finding.cases, finding.is_detailed)
            for kind, findings in findings_by_kind.items()
            for finding in findings
            if not finding.is_summarized
        ]

    def serialize_for_html(self, title: str) -> dict[str, Any]:
        """Return the JSON object from which the HTML report renders the verdict."""
        findings_by_kind = {
            "Blocks": self.blockers,
            "Cannot tell": self.gaps,
            "Waived": [note for note in self.notes if note.is_waiver],
            "Notes": [note for note in self.notes if not note.is_waiver],
        }
        parts = [
            {"kind": kind, "text": finding.text, "cases": [change.case for change in finding.cases]}
            for kind, findings in findings_by_kind.items()
            for finding in findings
        ]
        if case_ids := sorted(self.uncompared_ids):
            text = f"{format_count(len(case_ids), 'case')} with no answer that could be judged"
            parts.append({"kind": "Not compared", "text": text, "cases": case_ids})
        return {"word": self.label, "title": title, "counts": self._format_counts(), "parts": parts}

    def serialize(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return the JSON object of `qualification.json`, with a summary of each of `records`."""
        return {
            "format": 1,
            "verdict": self.label,
            "compared": _serialize_counts(self.compared_counts),
            "not_compared": _serialize_counts(self.uncompared_counts),
            "gaps": _serialize_findings(self.gaps),
            "blockers": _serialize_findings(self.blockers),
            "notes": _serialize_findings(self.notes),
            "coverage": [
                {"backend": record.header.backend, "case": result.case, **to_builtins(coverage)}
                for record in records
                for result in record.results
                if (coverage := get_coverage(result))
            ],
            "records": [serialize_record_summary(record) for record in records],
        }


def _serialize_findings(findings: list[GateFinding]) -> list[dict[str, Any]]:
    """Return a JSON object with the text and the cases of each of `findings`."""
    return [
        {"text": finding.text, "cases": serialize_changes(finding.cases)} for finding in findings
    ]


def _serialize_counts(counts: Counter[str]) -> dict[str, int]:
    """Return a JSON object with the numbers of cases and models in `counts`."""
    return {"cases": counts["case"], "models": counts["model"]}
