"""Decides which features each rejected case needs before the backend could run it.

A feature is a candidate only if no case that has it has run. Messages choose among the candidates
but are not required, since many backends give the same one for everything.
"""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from onnx_matrix.capabilities.document import Evidence, GapKind
from onnx_matrix.capabilities.features import (
    REJECTED_OUTCOMES,
    VERSION_KINDS,
    Feature,
    collect_accepted_features,
    find_unproven_features,
    get_direct_operator,
    has_outputs,
    list_types,
)
from onnx_matrix.records.causes import compute_display_key, describe_cause
from onnx_matrix.records.result import Outcome, Result

# A message that is given for this many operators says nothing of what one of them lacks.
_MIN_GENERIC_OPERATOR_COUNT = 3
_TYPE_ALIASES = {"float64": "double", "float16": "half"}
_NUMERIC_TYPE = re.compile(r"(bf|[fiu])[a-z]+(\d+)")  # Rust and MLIR write uint16 as u16.


class Attribution(NamedTuple):
    """The features that each rejected case needs, and the evidence that each is missing."""

    needs: dict[str, frozenset[Feature]]  # By case id.
    evidence: dict[Feature, Evidence]


class _Rejection(NamedTuple):
    """A case that was refused or raised an error."""

    result: Result
    unproven: set[Feature]
    named: set[Feature]  # Those of `unproven` that its message names.
    candidates: set[Feature]  # Those of `unproven` that its message does not rule out.
    restriction: Feature  # What it needs if no feature explains it.

    def is_explained_by(self, missing: Container[Feature]) -> bool:
        """Return whether a candidate, or a feature of the whole model, is among `missing`."""
        return any(x in missing and (x in self.candidates or not x.operator) for x in self.unproven)


def attribute_rejections(results: Sequence[Result]) -> Attribution:
    """Return what each of the `results` that was refused or raised an error needs."""
    accepted = collect_accepted_features(results)
    rejections = [
        _make_rejection(result, accepted)
        for result in results
        if result.outcome in REJECTED_OUTCOMES
    ]
    _drop_weak_candidates(rejections, accepted)
    _drop_uncontrolled_candidates(rejections, results)
    generic_keys = _find_generic_keys(rejections)
    # The message of a case with no candidate has another cause than the candidates of other cases.
    restrictions = {
        item.restriction
        for item in rejections
        if not item.candidates
        and item.restriction.operator
        and item.restriction.value not in generic_keys
    }
    evidence = {feature: Evidence.MESSAGE for item in rejections for feature in item.named}
    unexplained = [item for item in rejections if item.restriction not in restrictions]
    for item in sorted(unexplained, key=lambda item: len(item.unproven)):
        if len(item.candidates) == 1 and not item.is_explained_by(evidence):
            (feature,) = item.candidates
            if feature.kind is GapKind.OPERATOR or get_direct_operator(item.result.facts):
                # A specific message that does not name the feature may state another cause.
                is_general = feature.kind is GapKind.OPERATOR or not feature.operator
                is_isolated = is_general or item.restriction.value in generic_keys
                evidence.setdefault(
                    feature, Evidence.ISOLATED if is_isolated else Evidence.INFERRED
                )
    unexplained = [item for item in unexplained if not item.is_explained_by(evidence)]
    evidence |= dict.fromkeys(_infer_features(unexplained), Evidence.INFERRED)

    needs, missing = {}, set(evidence)
    for item in rejections:
        features = item.unproven & missing
        is_restricted = item.restriction in restrictions and not item.named
        if is_restricted or not item.is_explained_by(missing):
            features.add(item.restriction)
            evidence[item.restriction] = Evidence.MESSAGE
        for feature in item.unproven:
            if feature.kind is GapKind.OPERATOR:
                features.add(feature)
                evidence.setdefault(feature, Evidence.UNTESTED)
        needs[item.result.case] = frozenset(features)
    return Attribution(needs, evidence)


def _make_rejection(result: Result, accepted: set[Feature]) -> _Rejection:
    """Return `result` with its features that are not in `accepted`, and what its message says."""
    unproven, excerpt = find_unproven_features(result.facts, accepted), describe_cause([result])
    # A quoted name of a node, such as '/block/Relu', may be that of any neighbour.
    words = set(re.findall(r"\w+", re.sub(r"""(['"])[^'" ]*/[^'" ]*\1""", "", excerpt)))
    operators = {op for op in result.facts.ops if op.rpartition(".")[2] in words}
    candidates = {x for x in unproven if not operators or x.operator in ("", *operators)}
    named = {feature for feature in candidates if _is_named(feature, excerpt, words)}
    if operators:  # "Scan is not supported at opset 8" says nothing of other operators.
        named = {feature for feature in named if feature.kind is not GapKind.OPSET}
    elif not get_direct_operator(result.facts):  # A type may be that of any node.
        named = {x for x in named if not (x.kind is GapKind.TYPE and x.operator)}
    if result.outcome is Outcome.ERROR and not get_direct_operator(result.facts):
        # An error in a larger graph is more often a fault than an untested type or attribute.
        candidates = {x for x in candidates if x.kind is GapKind.OPERATOR or not x.operator} | named
    operator = min(operators) if len(operators) == 1 else get_direct_operator(result.facts)
    restriction = Feature(GapKind.OTHER, operator, 0, compute_display_key(result))
    return _Rejection(result, unproven, named, candidates, restriction)


def _drop_weak_candidates(rejections: Sequence[_Rejection], accepted: set[Feature]) -> None:
    """Remove the candidates of whole models, such as an opset, that may be a coincidence.

    One stays if a message names it, if several operators that run elsewhere are rejected with it,
    or if a case has no other. An opset between two that run stays only in the first two ways.
    """
    subjects = defaultdict(set)
    for item in rejections:
        if all(feature.kind is not GapKind.OPERATOR for feature in item.unproven):
            for feature in item.candidates:
                subjects[feature].add(item.result.facts.subject)
    strong = {x for x, names in subjects.items() if len(names) >= _MIN_GENERIC_OPERATOR_COUNT}
    strong.update(*(item.named for item in rejections))
    versions = {kind: [x.version for x in accepted if x.kind is kind] for kind in VERSION_KINDS}
    for item in rejections:
        weak = {feature for feature in item.candidates - strong if not feature.operator}
        if weak == item.candidates:
            weak = {
                feature
                for feature in weak
                if (others := versions.get(feature.kind))
                and min(others) < feature.version < max(others)
            }
        item.candidates.difference_update(weak)


def _drop_uncontrolled_candidates(
    rejections: Sequence[_Rejection], results: Sequence[Result]
) -> None:
    """Remove the unnamed types, attributes and versions of each operator that never ran alone.

    A larger graph may have folded the operator, so its run says nothing of what else would run.
    """
    ran_alone = {get_direct_operator(result.facts) for result in results if has_outputs(result)}
    for item in rejections:
        if (op := get_direct_operator(item.result.facts)) and op not in ran_alone:
            own = {
                x for x in item.candidates if x.operator == op and x.kind is not GapKind.OPERATOR
            }
            item.candidates.difference_update(own - item.named)


def _is_named(feature: Feature, message: str, words: set[str]) -> bool:
    """Return whether `message`, which has `words`, names `feature`."""
    op_type = feature.operator.rpartition(".")[2]
    match feature.kind:
        case GapKind.OPERATOR:
            return op_type in words
        case GapKind.OPSET:
            return bool(re.search(rf"(?i)opset\D{{0,12}}{feature.version}\b", message))
        case GapKind.IR_VERSION:
            return bool(re.search(rf"(?i)\bir.version\D{{0,12}}{feature.version}\b", message))
        case GapKind.VERSION:
            pattern = rf"\b{re.escape(op_type)}(\(|-| version ){feature.version}\b"
            return bool(re.search(pattern, message))
        case GapKind.TYPE:
            lower_words = set(map(str.lower, words))
            return all(
                {name, _TYPE_ALIASES.get(name), _NUMERIC_TYPE.sub(r"\1\2", name)} & lower_words
                for name in list_types(feature.value)
            )
        case GapKind.ATTRIBUTE:
            name, _, value = feature.value.partition("=")
            return (value if value.isidentifier() else name) in words
    return False


def _find_generic_keys(rejections: Sequence[_Rejection]) -> set[str]:
    """Return the keys of the messages that are given for whole operators, types or opsets."""
    operators_by_key = defaultdict(set)
    for item in rejections:
        lacks_whole = any(x.kind is GapKind.OPERATOR or not x.operator for x in item.candidates)
        if lacks_whole and item.restriction.operator:
            operators_by_key[item.restriction.value].add(item.restriction.operator)
    return {key for key, ops in operators_by_key.items() if len(ops) >= _MIN_GENERIC_OPERATOR_COUNT}


def _infer_features(rejections: Sequence[_Rejection]) -> list[Feature]:
    """Return few features that together are candidates of all `rejections`, by greedy set cover.

    Features that occur in the same cases cannot be told apart, so all of them are returned.
    """
    indices_by_feature = defaultdict(set)
    for index, item in enumerate(rejections):
        for feature in item.candidates:
            indices_by_feature[feature].add(index)
    uncovered, inferred = dict(sorted(indices_by_feature.items())), []
    while uncovered:
        covered = max(uncovered.values(), key=len)
        inferred += [feature for feature, indices in uncovered.items() if indices == covered]
        uncovered = {
            feature: rest for feature, indices in uncovered.items() if (rest := indices - covered)
        }
    return inferred
