"""Ranks what a backend lacks by the models and the cases that each would unlock."""

from collections import defaultdict
from collections.abc import Sequence

from onnx_matrix.capabilities.attribution import Attribution
from onnx_matrix.capabilities.document import Evidence, Gap, GapKind
from onnx_matrix.capabilities.features import Feature, get_direct_operator
from onnx_matrix.records.causes import compute_display_key, describe_cause
from onnx_matrix.records.result import Result


def rank_gaps(results: Sequence[Result], attribution: Attribution) -> dict[Feature, Gap]:
    """Return a gap for each missing feature, those that unlock the most models and cases first."""
    blocked = defaultdict(list)
    for result in results:
        for feature in attribution.needs.get(result.case, ()):
            blocked[feature].append(result)
    gaps = {feature: _make_gap(feature, items, attribution) for feature, items in blocked.items()}
    return dict(sorted(gaps.items(), key=lambda item: (_get_rank_key(item[1]), item[0])))


def _get_rank_key(gap: Gap) -> list[int]:
    """Return a key that sorts by what a gap unlocks alone, and then by all that needs it."""
    is_known = gap.evidence is not Evidence.UNTESTED
    counts = (len(gap.unlocked_models), len(gap.unlocked_cases), is_known)
    return [-count for count in (*counts, gap.blocked_model_count, gap.blocked_case_count)]


def _make_gap(feature: Feature, blocked: list[Result], attribution: Attribution) -> Gap:
    """Return the gap of `feature`, which the `blocked` results need."""
    unlocked = [result for result in blocked if len(attribution.needs[result.case]) == 1]
    by_message = defaultdict(list)
    for result in unlocked or blocked:
        by_message[compute_display_key(result)].append(result)
    most_frequent = max(by_message.values(), key=len)
    example = min(
        most_frequent,
        key=lambda result: (not get_direct_operator(result.facts), result.facts.nodes, result.case),
    )
    message, model_count = describe_cause([example]), sum(item.needs_proof for item in blocked)
    is_other = feature.kind is GapKind.OTHER
    return Gap(
        name=": ".join(filter(None, [feature.operator, message or "no message"]))
        if is_other
        else str(feature),
        kind=feature.kind,
        operator=feature.operator,
        evidence=attribution.evidence[feature],
        message=message,
        example=example.case,
        outcome=example.outcome,
        unlocked_cases=tuple(result.case for result in unlocked if not result.needs_proof),
        unlocked_models=tuple(result.case for result in unlocked if result.needs_proof),
        blocked_case_count=len(blocked) - model_count,
        blocked_model_count=model_count,
    )
