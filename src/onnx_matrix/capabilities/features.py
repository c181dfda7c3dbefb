"""The features of a case that a backend may lack: operators, versions, types and attributes."""

import re
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from onnx_matrix.capabilities.document import GapKind
from onnx_matrix.cases.case import ModelMetadata, OperatorUsage
from onnx_matrix.records.result import Outcome, Result, Stage

REJECTED_OUTCOMES = frozenset({Outcome.UNSUPPORTED, Outcome.ERROR})
VERSION_KINDS = frozenset({GapKind.OPSET, GapKind.IR_VERSION})


class Feature(NamedTuple):
    """Something that a case needs. An empty `operator` or a `version` of 0 stands for any."""

    kind: GapKind
    operator: str = ""
    version: int = 0
    value: str = ""  # A type, bindings of type parameters, an attribute, or a message's key.

    def __str__(self) -> str:
        operator = f"{self.operator}-{self.version}" if self.version else self.operator
        match self.kind:
            case GapKind.OPSET | GapKind.IR_VERSION:
                return f"{self.kind} {self.version}"
            case GapKind.FUNCTIONS:
                return "local functions"
            case GapKind.TYPE | GapKind.ATTRIBUTE:
                return f"{operator} {self.value}".strip()
        return operator


def get_direct_operator(facts: ModelMetadata) -> str:
    """Return the operator that a case tests, or "" for a model or an expanded function body."""
    return facts.subject if facts.subject in get_usages(facts) else ""


def get_usages(facts: ModelMetadata) -> dict[str, OperatorUsage]:
    """Return the usage of each operator, or for an old record what its other fields say of it.

    There, a signature is all the types of a case that has one node, as in "float32+int64".
    """
    if facts.usages:
        return facts.usages
    return {
        op: OperatorUsage(
            ("+".join(facts.types),) if op == facts.subject and facts.types else (),
            facts.attributes.get(op, ()) if op != "Constant" else (),
        )
        for op in facts.ops
    }


def list_cpu_operators(result: Result) -> set[str]:
    """Return the operators of `result` that had a node on the CPU instead of the device."""
    names = {node.partition(" ")[0] for node in result.fallback}
    return {op for op in result.facts.ops if op.rpartition(".")[2] in names}


def has_outputs(result: Result) -> bool:
    """Return whether the backend computed outputs, right or wrong."""
    return result.stage is Stage.COMPARE or result.outcome in (Outcome.PASS, Outcome.MISMATCH)


def collect_accepted_features(results: Iterable[Result]) -> set[Feature]:
    """Return the features of the `results` for which the backend computed outputs."""
    accepted: set[Feature] = set()
    seen_ids = set()  # Results share their equal metadata.
    for result in results:
        if has_outputs(result):
            if (key := (id(result.facts), result.fallback)) in seen_ids:
                continue
            seen_ids.add(key)
            accepted.update(_iterate_model_features(result.facts))
            cpu_operators = list_cpu_operators(result)
            for op, usage in get_usages(result.facts).items():
                if op not in cpu_operators:
                    accepted.update(_iterate_operator_features(op, result.facts.ops[op], usage))
    return accepted


def find_unproven_features(facts: ModelMetadata, accepted: Set[Feature]) -> set[Feature]:
    """Return the most general features of a case that are not in `accepted`."""
    unproven = set(_iterate_model_features(facts)) - accepted
    unproven_types = {feature.value for feature in unproven if feature.kind is GapKind.TYPE}
    for op, usage in get_usages(facts).items():
        if (operator := Feature(GapKind.OPERATOR, op)) not in accepted:
            unproven.add(operator)
            continue
        version = Feature(GapKind.VERSION, op, facts.ops[op])
        features = {version, *(Feature(GapKind.ATTRIBUTE, op, 0, x) for x in usage.attributes)}
        for signature in usage.signatures:
            levels = _list_type_levels(op, version.version, signature)
            if version not in accepted:
                levels.pop()
            missing = next(filter(None, (level - accepted for level in levels)), set())
            features |= {x for x in missing if unproven_types.isdisjoint(list_types(x.value))}
        unproven |= features - accepted
    return unproven


def list_types(signature: str) -> list[str]:
    """Return the names of the element types and the containers in `signature`."""
    return re.findall(r"\w+", re.sub(r"[^ =]*=", "", signature))


def _iterate_model_features(facts: ModelMetadata) -> Iterator[Feature]:
    """Yield the features of a case that belong to no operator."""
    for kind, version in ((GapKind.OPSET, facts.opset), (GapKind.IR_VERSION, facts.ir_version)):
        if version:
            yield Feature(kind, version=version)
    usages = get_usages(facts)
    if len(usages) < len(facts.ops):
        yield Feature(GapKind.FUNCTIONS)
    signatures = " ".join(item for usage in usages.values() for item in usage.signatures)
    for type_name in {*facts.types, *list_types(signatures)}:
        yield Feature(GapKind.TYPE, value=type_name)


def _iterate_operator_features(op: str, version: int, usage: OperatorUsage) -> Iterator[Feature]:
    """Yield every feature of one operator of a case."""
    yield Feature(GapKind.OPERATOR, op)
    yield Feature(GapKind.VERSION, op, version)
    for attribute in usage.attributes:
        yield Feature(GapKind.ATTRIBUTE, op, 0, attribute)
    for signature in usage.signatures:
        for level in _list_type_levels(op, version, signature):
            yield from level


def _list_type_levels(op: str, version: int, signature: str) -> list[set[Feature]]:
    """Return the features of `signature`: each binding, their combination, and it at `version`."""
    return [
        {Feature(GapKind.TYPE, op, 0, binding) for binding in signature.split()},
        {Feature(GapKind.TYPE, op, 0, signature)},
        {Feature(GapKind.TYPE, op, version, signature)},
    ]
