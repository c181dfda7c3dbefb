"""The matrix of cases by backends, with coverage, disagreements, suspect cases and causes."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onnx_matrix.records.causes import compute_display_key, describe_cause
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import NON_FAILING_OUTCOMES, Outcome, Result
from onnx_matrix.reports.attachments import Attachments

Row = list[Result | None]  # A case's result on each backend.


class OperatorCoverage(NamedTuple):
    """The tested attributes of one operator version, and each backend's outcome counts on it."""

    attributes: set[str]
    outcomes: list[Counter[Outcome]]


class Cause(NamedTuple):
    """The cases that fail on one backend with the same outcome and cause."""

    backend: str
    outcome: Outcome
    text: str
    cases: list[str]


def get_first_result(row: Row) -> Result:
    """Return the first result in `row` that is not None."""
    return next(result for result in row if result)


def get_tested_operator(result: Result) -> str:
    """Return the operator that `result` tests, or "" for a model or an expanded function body."""
    return result.facts.subject if result.facts.subject in result.facts.ops else ""


class Matrix:
    """The results of `records`, with a row for each case and a column for each record."""

    def __init__(self, records: Sequence[Record], attachments: Attachments | None = None) -> None:
        self.records, self.attachments = records, attachments or Attachments()
        self.backends = [record.header.backend for record in records]
        rows: defaultdict[str, Row] = defaultdict(lambda: [None] * len(records))
        for column, record in enumerate(records):
            for result in record.results:
                rows[result.case][column] = result
        self.rows = dict(sorted(rows.items()))

    @property
    def sources(self) -> str:
        """The comma-separated onnx releases and suites that the cases come from."""
        names = {
            source if source.startswith("onnx ") else suite
            for record in self.records
            for run in record.header.runs
            for suite, source in run.corpus.items()
        }
        return ", ".join(sorted(names))

    @functools.cached_property
    def coverage(self) -> dict[tuple[str, int], OperatorCoverage]:
        """The coverage of each directly tested operator, by name and version."""
        coverage: defaultdict[tuple[str, int], OperatorCoverage] = defaultdict(
            lambda: OperatorCoverage(set(), [Counter() for _ in self.records])
        )
        for column, record in enumerate(self.records):
            for result in record.results:
                if (op := get_tested_operator(result)) and result.outcome is not Outcome.SKIPPED:
                    key = op, result.facts.ops[op]
                    coverage[key].attributes.update(result.facts.attributes.get(op, ()))
                    coverage[key].outcomes[column][result.outcome] += 1
        return dict(sorted(coverage.items()))

    @functools.cached_property
    def disagreements(self) -> set[str]:
        """The ids of the cases that pass on one backend and mismatch on another."""
        conflict = {Outcome.PASS, Outcome.MISMATCH}
        return {
            case
            for case, row in self.rows.items()
            if conflict <= {result.outcome for result in row if result}
        }

    @functools.cached_property
    def suspects(self) -> dict[str, list[str]]:
        """The cases on which independent backends give the same wrong answer, and those backends.

        Backends that share an adapter, such as two releases of one runtime, are not independent.
        """
        suspects = {}
        for case, row in self.rows.items():
            by_answer = defaultdict(list)
            for record, result in zip(self.records, row, strict=True):
                if result and result.outcome is Outcome.MISMATCH and result.answer:
                    by_answer[result.answer].append(record.header)
            for headers in by_answer.values():
                if len({header.adapter for header in headers}) > 1:
                    suspects[case] = [header.backend for header in headers]
        return suspects

    @functools.cached_property
    def causes(self) -> list[Cause]:
        """The causes of each backend's failures, the most frequent first."""
        causes = []
        for record in self.records:
            groups = defaultdict(list)
            for result in record.results:
                if result.outcome not in NON_FAILING_OUTCOMES:
                    # One entry of an expectation file may cover many different refusals.
                    is_refusal = result.outcome is Outcome.UNSUPPORTED and result.message
                    reason = "" if result.surprise or is_refusal else result.reason
                    groups[result.outcome, reason, reason or compute_display_key(result)].append(
                        result
                    )
            for (outcome, reason, _), results in groups.items():
                cases = [result.case for result in results]
                text = reason or describe_cause(results)
                causes.append(Cause(record.header.backend, outcome, text, cases))
        return sorted(causes, key=lambda cause: -len(cause.cases))
