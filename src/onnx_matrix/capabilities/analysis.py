"""Turns a record into what `support` shows."""

from collections.abc import Iterable

from onnx_matrix.capabilities.attribution import attribute_rejections
from onnx_matrix.capabilities.document import BlockedModel, InvalidCase, Support
from onnx_matrix.capabilities.features import (
    VERSION_KINDS,
    get_usages,
    has_outputs,
    list_cpu_operators,
)
from onnx_matrix.capabilities.ranking import rank_gaps
from onnx_matrix.capabilities.table import classify_evidence, make_entries
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Outcome, Result


def analyze_support(record: Record) -> Support:
    """Return what `record` shows that its build of the backend supports and lacks."""
    header = record.header
    is_same_build = [not run.build.find_differences(header.build) for run in header.runs]
    current = [result for result in record.results if is_same_build[result.run]]
    attempted = [result for result in current if result.outcome is not Outcome.SKIPPED]
    results = [result for result in attempted if not _is_unusable(result)]
    attribution = attribute_rejections(results)
    gaps, entries = rank_gaps(results, attribution), make_entries(current, attribution.needs)
    ranks = {feature: rank for rank, feature in enumerate(gaps)}
    passed_operators = {
        op
        for result in results
        if classify_evidence(result) is Outcome.PASS
        for op in get_usages(result.facts).keys() - list_cpu_operators(result)
    }
    model_count = sum(result.needs_proof for result in results)
    return Support(
        backend=header.backend,
        version=header.environment.version,
        device=header.environment.device_name or header.device,
        started=header.started,
        corpus={x.suite: record.get_corpus_source(x) or "" for x in results if not x.needs_proof},
        incomplete=record.incomplete,
        case_count=len(results) - model_count,
        model_count=model_count,
        skipped_count=len(current) - len(attempted),
        stale_count=len(record.results) - len(current),
        entries=tuple(entries),
        indirect_operators=tuple(sorted(passed_operators - {entry.operator for entry in entries})),
        gaps=tuple(gap for gap in gaps.values() if gap.kind not in VERSION_KINDS),
        version_gaps=tuple(gaps[x] for x in sorted(gaps) if x.kind in VERSION_KINDS),
        blocked_models=tuple(
            BlockedModel(
                result.case, tuple(gaps[x].name for x in sorted(features, key=ranks.__getitem__))
            )
            for result in results
            if result.needs_proof and (features := attribution.needs.get(result.case))
        ),
        invalid_models=_list_invalid_cases(x for x in attempted if x.needs_proof),
        invalid_cases=_list_invalid_cases(x for x in attempted if not x.needs_proof),
    )


def _is_unusable(result: Result) -> bool:
    """Return whether the case is at fault, and the backend computed nothing for it."""
    return result.outcome is Outcome.INVALID and not has_outputs(result)


def _list_invalid_cases(results: Iterable[Result]) -> tuple[InvalidCase, ...]:
    """Return the unusable cases among `results`."""
    unusable = filter(_is_unusable, results)
    return tuple(InvalidCase(result.case, summarize_message(result.message)) for result in unusable)
