"""Finds which of ONNX Runtime's optimizers change a model, from the log of a session."""

from __future__ import annotations

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import onnx
import ort_kernels
from model_backend import make_probe_model
from ort_log import capture_log

OPTIMIZERS, REWRITES = "optimisers", "rewrites"
# Creates a session from a serialized model, further optimizers to disable, and session options.
SessionFactory = Callable[[bytes, Collection[str], dict[str, Any]], object]

_LOG_LINE = re.compile(rb"GraphTransformer (\w+) modified: (\d)")
_RULE_TRANSFORMERS = _LEVEL_1, _LEVEL_2 = tuple(f"Level{n}_RuleBasedTransformer" for n in (1, 2))
# These run in each session, but act only for another provider or with a setting that we lack.
_INACTIVE_TRANSFORMERS = """
BiasDropoutFusion BiasSoftmaxFusion FreeDimensionOverrideTransformer GroupQueryAttentionFusion
GroupQueryAttentionPreNormFusion MatMulActivationFusion MemcpyTransformer SwiGluFusion
""".split()
# The rewrite rules of each level, with the operators to which each is applied.
_RULES = {
    _LEVEL_1: {
        "CastElimination": {"Cast"},
        "ConvAddFusion": {"Conv"},
        "ConvBNFusion": {"Conv", "ConvTranspose"},
        "ConvMulFusion": {"Conv"},
        "DivMulFusion": {"Div"},
        "EliminateDropout": {"Dropout"},
        "EliminateIdentity": {"Identity"},
        "EliminateSlice": {"Slice"},
        "ExpandElimination": {"Expand"},
        "FuseReluClip": {"Relu"},
        "GemmSumFusion": {"Gemm", "MatMul"},
        "GemmTransposeFusion": {"Gemm", "MatMul"},
        "LabelEncoderFusion": {"LabelEncoder"},
        "MatMul_BatchNormalization_Fusion": {"MatMul"},
        "NoopElimination": {"Add", "Sub", "Mul", "Div"},
        "NotWhereFusion": {"Where"},
        "Pad_Fusion": {"Pad"},
        "PreShapeNodeElimination": {"Cast"},
        "UnsqueezeElimination": {"Unsqueeze"},
    },
    _LEVEL_2: {"ClipQuantRewrite": {"Clip"}, "ReluQuantRewrite": {"Relu"}},
}
_ALL_RULES = {rule for rules in _RULES.values() for rule in rules}


def list_coverage(
    create_session: SessionFactory, disabled: Collection[str]
) -> dict[str, list[str]]:
    """Return, by kind, the kernels and the optimizers that are neither inactive nor `disabled`."""
    transformers = _read_log(create_session, make_probe_model().SerializeToString())
    names = {name for key in transformers for name in _RULES.get(key, [key])}
    names -= {*_INACTIVE_TRANSFORMERS, *disabled}
    return _group_by_kind([*((OPTIMIZERS, name) for name in names), *ort_kernels.list_kernels()])


def trace_coverage(
    create_session: SessionFactory, model: onnx.ModelProto, reached: Collection[str]
) -> dict[str, list[str]]:
    """Return, by kind, the optimizers that change `model` and the kernels that it then uses.

    The log does not name rewrite rules, so each that is not in `reached` takes another session,
    without the other rules.
    """
    source = model.SerializeToString()
    with tempfile.TemporaryFile() as file:  # It has no name, so a crash leaves nothing behind.
        path = f"/dev/fd/{file.fileno()}"
        transformers = _read_log(create_session, source, optimized_model_filepath=path)
        file.seek(0)
        optimized = onnx.load_model_from_string(file.read())

    def applies_rule(enabled: set[str]) -> bool:
        """Return whether a rule changes the model, if only those in `enabled` are on."""
        flags = _read_log(create_session, source, _ALL_RULES - enabled)
        return any(map(flags.get, _RULE_TRANSFORMERS))

    ops = Counter(_iterate_operators(model.graph))
    names = [name for name, is_modified in transformers.items() if is_modified]
    for level in [name for name in names if name in _RULES]:
        rules = [
            key
            for key, targets in _RULES[level].items()
            if targets & set(ops) and key not in reached
        ]
        try:
            rules = [rule for rule in rules if applies_rule({rule})]
            # A newer release may have a rule that is not listed, and so is never disabled.
            names += rules if rules and not applies_rule(set()) else []
        except Exception:  # The model may load only after a rule that is now disabled.
            continue
    replaced_ops = ops - Counter(_iterate_operators(optimized.graph))
    # A rule that was reached earlier is not looked for, so its transformer stands for it.
    items = [(OPTIMIZERS, name) for name in names] + [
        (REWRITES, f"{name} {op}")
        for name in names
        if name in transformers
        for op in replaced_ops or ops
    ]
    return _group_by_kind([*items, *ort_kernels.find_kernels(optimized)])


def _read_log(
    create_session: SessionFactory, source: bytes, disabled: Collection[str] = (), **settings: Any
) -> dict[str, bool]:
    """Create a session for `source`, and return whether each transformer changed the graph."""
    log = capture_log(
        lambda: create_session(source, disabled, {"log_severity_level": 1, **settings})
    )
    # Sorted, so that a pass that changed the graph overrides those that did not.
    lines = sorted(set(_LOG_LINE.findall(log)))
    return {name.decode(): flag == b"1" for name, flag in lines}


def _iterate_operators(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the operator of each node of `graph` and its subgraphs."""
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _iterate_operators(attribute.g)


def _group_by_kind(items: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Return the sorted, distinct names of each kind among the (kind, name) `items`."""
    groups = defaultdict(set)
    for kind, name in items:
        groups[kind].add(name)
    return {kind: sorted(names) for kind, names in groups.items()}
