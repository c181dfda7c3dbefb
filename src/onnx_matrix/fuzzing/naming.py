"""Names and causes of shrunk failures, which are the same for any seed or machine.

Both come from the traits that an ablation shows the failure to need. An adopted finding whose
stored cause is from another release is matched by its case instead (`fuzzing/expected.py`).
"""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from onnx_matrix.fuzzing.traits import Ablation, Trait, TraitKind, ablate_traits
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.records.causes import compute_cause
from onnx_matrix.records.result import MismatchKind, Outcome, Result
from onnx_matrix.reduction.editing import iterate_node_sites, list_all_nodes
from onnx_matrix.reduction.evaluators import Evaluator
from onnx_matrix.reduction.symptoms import OUTCOMES_WITH_MESSAGES, OptimizerBisection
from onnx_matrix.reduction.trials import TrialOutcome, Trials
from onnx_matrix.reference.registry import get_schema
from onnx_matrix.runner.scheduler import Scheduler

_MAX_NAME_LENGTH = 90
# Operators that runtimes implement with shared code, and that therefore share their bugs.
_FAMILIES = {
    "Reduce": (
        *(
            "ReduceSum",
            "ReduceMean",
            "ReduceMax",
            "ReduceMin",
            "ReduceProd",
            "ReduceL1",
            "ReduceL2",
        ),
        *("ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"),
    ),
    "Arg": ("ArgMax", "ArgMin"),
    "Pool": ("MaxPool", "AveragePool", "LpPool"),
    "GlobalPool": ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"),
    "Arithmetic": ("Add", "Sub", "Mul", "Div"),
    "Extreme": ("Max", "Min"),
    "Comparison": ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
    "Window": ("HannWindow", "HammingWindow", "BlackmanWindow"),
    "Softmax": ("Softmax", "LogSoftmax"),
}
# Operators that only give a failing node its input, or make its output observable.
_NEIGHBOR_OPS = re.compile(r"Identity|Neg|Constant")
_SEQUENCE_OPS = re.compile(r"Sequence(Construct|Empty|At|Length|Insert|Erase)|ConcatFromSequence")
# Operators that usually only feed or consume the faulty node.
_AUXILIARY_OPS = re.compile(
    r"Add|Sub|Mul|Div|Sum|Mean|(Deq|Q)uantizeLinear|Cast(Like)?|Abs|If|Loop"
)
_NAMED_KINDS = (
    *(TraitKind.ATTRIBUTE, TraitKind.INPUT, TraitKind.TYPE, TraitKind.VALUES, TraitKind.SHAPE),
)
# A trait that decides the failure alone. The others only determine which elements are wrong.
_DOMINANT_LABELS = ("empty", "nonfinite", "antialias", "block_size", "per_axis")
_MAX_NAMED_OPS = 3
_SIBLING_OPSET = 19  # From here on, all pools have the same attributes.
# Matches an optimiser with many rules, each for different operators.
_MULTI_RULE_OPTIMIZER = re.compile(r"Transformer$|Optimizer$|Folding$")


class Diagnosis(NamedTuple):
    """A shrunk failure, with what it needs."""

    graph_case: GraphCase
    result: Result
    bisection: OptimizerBisection
    ablation: Ablation
    # For each operator, the family whose other members fail identically in its position.
    families: dict[str, str]

    @property
    def optimizer(self) -> str:
        """The optimiser at fault, or "". A backend may list it under a name for each pass."""
        return re.sub(r"(L\d|_\w+Provider)$", "", self.bisection.optimizer)

    @property
    def ops(self) -> list[str]:
        """The operators that the failure needs, each replaced by its family if it has one."""
        return sorted({self.families.get(op, op) for op in list_needed_ops(self.graph_case)})


def diagnose_failure(
    scheduler: Scheduler,
    graph_case: GraphCase,
    result: Result,
    bisection: OptimizerBisection,
    evaluator: Evaluator | None = None,
) -> Diagnosis:
    """Ablate the traits and operators of the shrunk `graph_case`, which fails with `result`.

    Nothing is run if the cause is known already, or if a variant that passes would prove nothing.
    """
    if bisection.lossy.is_within_bound or result.is_race or result.outcome is Outcome.TIMEOUT:
        return Diagnosis(graph_case, result, bisection, ablate_traits(None, graph_case), {})
    trials = Trials(scheduler, result, evaluator)
    ops = {"", *list_needed_ops(graph_case)}  # The traits of a mere neighbor say nothing.
    ablation = Ablation(
        *(
            frozenset(x for x in traits if x.op in ops)
            for traits in ablate_traits(trials, graph_case)
        )
    )
    return Diagnosis(graph_case, result, bisection, ablation, _find_families(trials, graph_case))


def _find_families(trials: Trials, graph_case: GraphCase) -> dict[str, str]:
    """Return the family of each operator whose sibling gives the same error or wrong shape.

    Wrong values cannot be compared between operators, so they may be two bugs.
    """
    families, failure = {}, trials.failure
    wrong_forms = [(item.got, item.want) for item in failure.differences]
    if failure.outcome is not Outcome.ERROR and not any(x.got for x in failure.differences):
        return {}

    def fails_identically(variant: GraphCase) -> bool:
        outcome, result = trials.run_variant(variant)
        forms = [(item.got, item.want) for item in result.differences] if result else None
        return outcome is TrialOutcome.FAILS and forms == wrong_forms

    opsets = dict.fromkeys([graph_case.opset, max(graph_case.opset, _SIBLING_OPSET)])
    for node, replace in iterate_node_sites(graph_case):
        siblings = [op for op in _FAMILIES.get(get_family(node.qualified_op), ()) if op != node.op]
        variants = (
            replace(node._replace(op=op))._replace(opset=x) for x in opsets for op in siblings
        )
        if any(map(fails_identically, variants)):
            families[node.op] = get_family(node.op)
    return families


def get_family(op: str) -> str:
    """Return the name of the family of `op`, or `op` if it has none."""
    return next((name for name, members in _FAMILIES.items() if op in members), op)


def list_needed_ops(graph_case: GraphCase) -> list[str]:
    """Return the operators of the shrunk `graph_case`, but for those that any other can replace."""
    ops = sorted({node.qualified_op for node in list_all_nodes(graph_case)})
    return _exclude_ops(_exclude_ops(ops, _NEIGHBOR_OPS), _SEQUENCE_OPS)


def _exclude_ops(ops: list[str], pattern: re.Pattern[str]) -> list[str]:
    """Return those of `ops` that do not match `pattern`, or all if none is left."""
    return [op for op in ops if not pattern.fullmatch(op)] or ops


def describe_finding_cause(diagnosis: Diagnosis) -> str:
    """Return what identifies the cause of a shrunk failure, more finely than its name does."""
    result, bisection, ablation = diagnosis.result, diagnosis.bisection, diagnosis.ablation
    parts = [make_finding_name(diagnosis)]
    # If the error is within a known bound, the name alone identifies the cause.
    if bisection.lossy.is_within_bound or _is_float32_in_float64(result):
        return parts[0]
    if result.outcome in OUTCOMES_WITH_MESSAGES:
        # An optimiser's error has the same cause for every operator that it does not mention.
        ops = list_mentioned_ops(result) if bisection.optimizer else diagnosis.ops
        parts += [*ops, summarize_error(result)]
    else:
        kinds = (TraitKind.ATTRIBUTE, TraitKind.TYPE, TraitKind.VALUES)
        traits = [
            *(x for x in ablation.untested if x.kind in kinds),
            *(x for x in ablation.needed if x.kind in (*_NAMED_KINDS, TraitKind.SIGN)),
        ]
        # An optimiser's bugs in values may differ only in the constants that trigger them.
        if bisection.optimizer and all(x.has_only_wrong_values for x in result.differences):
            traits += [x for x in ablation.needed if x.kind is TraitKind.SCALAR]
        parts += [*diagnosis.ops, *sorted({trait.label for trait in traits})]
    parts.append(result.differences[0].wrong[0] if result.differences else result.outcome)
    return " ".join(parts)


def make_finding_name(diagnosis: Diagnosis) -> str:
    """Return a failure's directory name: its optimiser or operators, symptom and needed traits."""
    result, lossy = diagnosis.result, diagnosis.bisection.lossy
    optimizer = diagnosis.optimizer
    symptom, labels = _classify_symptom(result), _select_labels(diagnosis)
    ops = _exclude_ops(list_needed_ops(diagnosis.graph_case), _AUXILIARY_OPS)
    ops = sorted({diagnosis.families.get(op, op).rpartition(".")[2] for op in ops})[:_MAX_NAMED_OPS]
    if lossy.is_within_bound:
        parts = [optimizer or "kernel", "lossy", _hash_text(lossy.description)]
    elif _is_float32_in_float64(result):
        parts = [optimizer or "kernel", "float64_through_float32"]
    else:
        has_message = result.outcome in OUTCOMES_WITH_MESSAGES
        if not optimizer:
            subject = ops
        elif not _MULTI_RULE_OPTIMIZER.search(optimizer):
            subject = [optimizer]
        else:  # A rule that mishandles a trait does so for any operator that it applies to.
            subject = [optimizer, *(() if has_message and labels else ops)]
        is_ambiguous = has_message and not labels and subject != [optimizer]
        # Only a rewrite of one pattern is known to give a shape error and a wrong answer alike.
        is_rewrite = optimizer and not _MULTI_RULE_OPTIMIZER.search(optimizer)
        symptom = result.outcome if has_message and not is_rewrite else symptom
        parts = [*subject, symptom, *labels, *[summarize_error(result)] * is_ambiguous]
    name = re.sub(r"[^\w=+-]", "_", "-".join(parts), flags=re.ASCII)
    return (
        name
        if len(name) <= _MAX_NAME_LENGTH
        else f"{name[: _MAX_NAME_LENGTH - 7]}-{_hash_text(name)}"
    )


def _select_labels(diagnosis: Diagnosis) -> list[str]:
    """Return the labels of the needed traits that go into the name. A dominant one is alone.

    A standard kernel with none gets the attributes that no valid variant lacks, or else structural
    ones. In other domains, the former are the tables that every such node has.
    """
    ablation, optimizer = diagnosis.ablation, diagnosis.bisection.optimizer
    # Nearly every rewrite needs its constants, so only a kernel that does is remarkable.
    kinds = (*_NAMED_KINDS, *[TraitKind.STORAGE] * (not optimizer))
    labels = _get_labels(x for x in ablation.needed if x.kind in kinds)
    if not (labels and optimizer):
        labels |= _get_labels(ablation.untested) & {"empty"}
    for traits, kind in (
        (ablation.untested, TraitKind.ATTRIBUTE),
        (ablation.needed, TraitKind.STRUCTURE),
    ):
        if not labels and not optimizer:
            labels = _get_labels(x for x in traits if x.kind is kind and "." not in x.op)
    if dominant := [label for label in _DOMINANT_LABELS if label in labels]:
        return dominant[:1]
    if any(label.startswith("coordinate_transformation_mode=") for label in labels):
        labels = {x for x in labels if not x.startswith(("mode=", "nearest_mode=", "extra"))}
    return sorted(labels)


def _get_labels(traits: Iterable[Trait]) -> set[str]:
    return {trait.label for trait in traits}


def _is_float32_in_float64(result: Result) -> bool:
    """Return whether all differences in `result` are float32 rounding in float64 outputs.

    A runtime that computes float64 in float32 has this error in every operator.
    """
    return bool(result.differences) and all(
        item.wrong == (MismatchKind.VALUES,)
        and item.want.startswith("float64")
        and item.l2_error < 2e-7
        for item in result.differences
    )


def _classify_symptom(result: Result) -> str:
    """Return "race", "type", "wrong" or else the outcome of `result`.

    Wrong values, a wrong shape and a shape error are all "wrong", since one bug can produce any of
    them, depending on the input sizes.
    """
    if result.outcome in (Outcome.MISMATCH, Outcome.FLAKY):
        return (
            "race"
            if result.is_race
            else "type"
            if result.differences[0].wrong[0] is MismatchKind.TYPE
            else "wrong"
        )
    is_shape_error = re.search(
        r"(?i)shape|dim|rank|size|broadcast|axis|bounds", compute_cause(result)
    )
    return "wrong" if result.outcome is Outcome.ERROR and is_shape_error else result.outcome


def list_mentioned_ops(result: Result) -> list[str]:
    """Return the operators that the error in `result` names, but for those around a subgraph."""
    words = set(re.findall(r"\b[A-Z]\w+", compute_cause(result))) - {"If", "Loop", "Scan"}
    return sorted(word for word in words if get_schema(word, 23))


def summarize_error(result: Result) -> str:
    """Return a slug of the error in `result`, without operators, types and sizes.

    Those vary between failures that have the same cause.
    """
    text = re.sub(
        r"\S*(?:_N|/)\S*|'[^']*'|\"[^\"]*\"|\(\S*\)|\b[bcvx]\d+\w*|\b(u?int|b?float|[fiu])\d+\b",
        " ",
        compute_cause(result).rpartition("Message:")[2],
    )
    words = [
        word
        for word in dict.fromkeys(re.findall(r"[A-Za-z_]{2,}", text))
        if not get_schema(word, 23)
    ][:8]
    return "_".join([*words[-3:], _hash_text(" ".join(words))]).lower()[-40:]


def _hash_text(text: str) -> str:
    """Return the first 6 hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
