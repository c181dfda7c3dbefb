"""The data that the page's scripts read when it opens."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.record import Record, read_trend
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reports import commands, markdown, messages
from onnx_matrix.reports.formats import coverage
from onnx_matrix.reports.formats.page import models
from onnx_matrix.reports.formats.page.evidence import EvidenceStore, store_results
from onnx_matrix.reports.formats.page.findings import serialize_finding
from onnx_matrix.reports.formats.page.support import serialize_support
from onnx_matrix.reports.matrix import Cause, Matrix, get_first_result, get_tested_operator

_OUTCOME_INDICES = {outcome: index for index, outcome in enumerate(Outcome)}


def build_page_data(matrix: Matrix, store: EvidenceStore) -> dict[str, Any]:
    """Return the data of `matrix`, whose evidence goes into `store`.

    Repeated strings are indices into `texts`.
    """
    texts, attachments = {"": 0}, matrix.attachments
    findings = [serialize_finding(store, *pair) for pair in attachments.findings]
    layers = [
        msgspec.to_builtins(replace(comparison, graph=None))
        | {"conclusion": comparison.conclusion, "graph": store.add_graph(comparison.graph)}
        for comparison in attachments.layers
    ]
    evidence_indices = store_results(store, matrix.records)

    def intern_text(text: str) -> int:
        """Return the index of `text` in `texts`, adding it if it is new."""
        return texts.setdefault(text, len(texts))

    def encode_cell(column: int, result: Result | None) -> Any:
        """Return [outcome, is unexpected, outcome text, notes, tolerance ratio, evidence].

        Most cells are a plain pass, so a result with no details is encoded as its outcome alone.
        """
        if result is None:
            return None
        notes = messages.format_result_notes(result)
        if not (notes or result.surprise or result.excess or result.graph):
            return _OUTCOME_INDICES[result.outcome]
        return [
            _OUTCOME_INDICES[result.outcome],
            int(result.surprise),
            intern_text(messages.format_outcome(result)),
            intern_text("\n".join(notes)),
            result.excess,
            evidence_indices.get((column, result.case)),
        ]

    command_indices: dict[tuple[str, int, str], int] = {}

    def intern_command(record: Record, result: Result) -> int:
        """Return the index in `texts` of the command that reruns `result`.

        It has no `--include`, unless it must select another case too.
        """
        run = record.get_run_header(result)
        if result.after:
            return intern_text(commands.format_case_command(run, result))
        if result.against or result.notes or result.measures:  # It may need the baseline.
            return intern_text(commands.format_base_command(run, result))
        if (key := (record.header.backend, result.run, result.suite)) not in command_indices:
            command_indices[key] = intern_text(commands.format_base_command(run, result))
        return command_indices[key]

    case_indices = {case: index for index, case in enumerate(matrix.rows)}
    cases = []
    for case, row in matrix.rows.items():
        first = get_first_result(row)
        group = get_tested_operator(first) or (
            "(expanded functions)" if first.facts.subject else "(models)"
        )
        cases.append(
            {
                "id": case,
                "suite": intern_text(first.suite),
                "group": intern_text(group),
                "ops": intern_text(
                    " ".join(dict.fromkeys([first.facts.subject, *first.facts.ops])).strip()
                ),
                "cells": [encode_cell(*pair) for pair in enumerate(row)],
                "commands": [
                    result and intern_command(record, result)
                    for record, result in zip(matrix.records, row, strict=True)
                ],
            }
        )
    causes = [*matrix.causes, *(x for r in matrix.records for x in _iterate_uncompared_causes(r))]
    return {
        "outcomes": list(Outcome),
        "backends": [_serialize_backend(record) for record in matrix.records],
        "cases": cases,
        "disagreements": [case_indices[case] for case in sorted(matrix.disagreements)],
        "suspects": {case_indices[case]: backends for case, backends in matrix.suspects.items()},
        "causes": [
            {**cause._asdict(), "cases": [case_indices[case] for case in cause.cases]}
            for cause in sorted(causes, key=lambda cause: -len(cause.cases))
        ],
        "models": models.serialize_tables(matrix),
        "divergences": models.serialize_divergences(matrix),
        "verdict": attachments.verdict,
        "findings": findings,
        "layers": layers,
        "coverage": [
            {
                "title": title,
                "traced_count": item.traced_count,
                "untraced_count": item.untraced_count,
                "kinds": [kind._asdict() for kind in item.iterate_kinds()],
            }
            for title, item in attachments.coverage.items()
        ],
        "support": [serialize_support(x, case_indices, intern_text) for x in matrix.records],
        "operator_coverage": coverage.format_coverage_summary(matrix),
        "sources": matrix.sources,
        "links": markdown.get_github_links(),
        "texts": list(texts),
    }


def _serialize_backend(record: Record) -> dict[str, Any]:
    """Return the page's data for the backend of `record`: its header, counts and trend."""
    header = record.header
    return {
        "name": header.backend,
        "header": header,
        "carried": messages.format_carried_results(record),
        "counts": {outcome.value: count for outcome, count in record.counts.items()},
        "surprises": len(record.surprises),
        "incomplete": record.incomplete,
        "seconds": record.seconds,
        "trend": read_trend(record),
    }


def _iterate_uncompared_causes(record: Record) -> Iterator[Cause]:
    """Yield why cases of `record` are `unverified` or `skipped`, which `Matrix.causes` omits."""
    groups = defaultdict(list)
    for result in record.results:
        if result.outcome in (Outcome.UNVERIFIED, Outcome.SKIPPED):
            groups[result.outcome, result.doubt or result.message].append(result)
    for (outcome, _), results in groups.items():
        texts = list(dict.fromkeys(summarize_message(result.message) for result in results))
        text = texts[0] if len(texts) == 1 else f"{results[0].doubt}, such as: {texts[0]}"
        yield Cause(record.header.backend, outcome, text, [result.case for result in results])
