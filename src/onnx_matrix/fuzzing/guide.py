"""Feedback for the search: it traces graphs that passed, and keeps those with something new."""

import itertools
from collections.abc import Container, Hashable, Iterable, Sequence
from random import Random
from typing import NamedTuple

from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.coverage.tracer import Tracer
from onnx_matrix.fuzzing.corpus import Corpus, Entry
from onnx_matrix.fuzzing.differences import compare_operators
from onnx_matrix.fuzzing.features import list_node_features
from onnx_matrix.fuzzing.mutation import get_max_size
from onnx_matrix.fuzzing.proposal import BOUNDING_EVALUATOR, Proposal
from onnx_matrix.fuzzing.steps import Origin, StepChooser
from onnx_matrix.generation.builder import Kernel
from onnx_matrix.generation.graph_case import GraphCase, can_be_output, find_required_nodes
from onnx_matrix.records.coverage import Coverage, Features
from onnx_matrix.reference.graph import Node
from onnx_matrix.runner.scheduler import Scheduler

_REWRITES = "rewrites"  # The kind whose names are an optimiser and an operator that it replaced.
_TRACED_FRACTION = 0.125  # Tracing a graph costs about half as much as testing it.
_MAX_ENTRY_ELEMENTS = 8000


class Baseline(NamedTuple):
    """A candidate's scheduler, and the scheduler and the tracer of its baseline."""

    candidate: Scheduler
    scheduler: Scheduler
    tracer: Tracer


class _Pass(NamedTuple):
    proposal: Proposal
    case: Case
    node_features: list[list[Hashable]]


class Guide:
    """Informs `corpus` and `steps`, and counts in `coverage` what `tracer` finds."""

    def __init__(
        self,
        random: Random,
        corpus: Corpus,
        steps: StepChooser,
        tracer: Tracer,
        baseline: Baseline | None,
    ) -> None:
        self._steps = steps
        self._random, self._corpus, self._tracer, self._baseline = random, corpus, tracer, baseline
        self._traced_kernels: set[Kernel] = set()
        self._trace_allowance = 0.9  # The fraction of a trace that is carried to the next round.
        self._coverage = Coverage(tracer.catalog)

    def take_coverage(self) -> Coverage:
        """Return the coverage since the previous call. Only the first has the catalog."""
        coverage, self._coverage = self._coverage, Coverage()
        return coverage

    def learn_from_passes(self, passes: Iterable[tuple[Proposal, Case]]) -> None:
        """Update the corpus and its priorities from graphs that the backend computed correctly."""
        items = []
        for proposal, case in passes:
            graph_case = proposal.graph_case
            features = [list_node_features(graph_case, node) for node in graph_case.nodes]
            items.append(_Pass(proposal, case, features))
            for node, node_features in zip(graph_case.nodes, features, strict=True):
                self._keep_if_new(proposal, node.qualified_op, node_features, [node], False)
            self._learn_steps(items[-1])
        sample = self._select_sample(items)
        for item, trace in zip(sample, traces := _trace(self._tracer, sample), strict=True):
            self._coverage.add_trace(trace and {x: trace[x] for x in trace if x != _REWRITES})
            self._learn_rewrites(item, trace or {})
        if self._baseline:
            self._compare_with_baseline(self._baseline, sample, traces)
        self._corpus.update_priorities()
        self._steps.update_weights(self._corpus.get_difference_factor)

    def learn_from_finding(self, shrunk: Proposal) -> None:
        """Favour the steps whose nodes remain in the `shrunk` graph of a new finding."""
        keys = (shrunk.steps.get(node.outputs[0]) for node in shrunk.graph_case.nodes)
        self._steps.record_finding(dict.fromkeys(filter(None, keys)))

    def learn_from_duplicate(self, proposal: Proposal, signature: Container[str]) -> None:
        """Avoid the steps of `proposal` that added the operators in a failure's `signature`."""
        nodes = (node for node in proposal.graph_case.nodes if node.op in signature)
        origins = filter(None, (proposal.steps.get(node.outputs[0]) for node in nodes))
        self._steps.record_duplicate(dict.fromkeys(origins))

    def _learn_steps(self, item: _Pass) -> None:
        """Record the features of each step of the graph of `item`."""
        groups: dict[Origin, list[list[Hashable]]] = {}
        for node, features in zip(item.proposal.graph_case.nodes, item.node_features, strict=True):
            if key := item.proposal.steps.get(node.outputs[0]):
                groups.setdefault(key, []).append([(node.op, x) for x in features])
        for key, group in groups.items():
            self._steps.record_features(key, itertools.chain(*group), len(group))

    def _select_sample(self, items: list[_Pass]) -> list[_Pass]:
        """Return the graphs to trace: those with untraced kernels, and others at random."""

        def get_score(item: _Pass) -> float:
            new_count = len(set(item.proposal.kernels) - self._traced_kernels)
            is_rewritten = self._corpus.is_optimizer(item.proposal.target)
            return self._random.random() + 0.3 * new_count + 0.15 * is_rewritten

        count, self._trace_allowance = divmod(
            self._trace_allowance + _TRACED_FRACTION * len(items), 1
        )
        sample = sorted(items, key=get_score, reverse=True)[: int(count)]
        self._traced_kernels.update(*(item.proposal.kernels for item in sample))
        return sample

    def _learn_rewrites(self, item: _Pass, trace: Features) -> None:
        """Keep the graph of `item` for each optimiser that has replaced a new kind of node."""
        pairs = list(zip(item.proposal.graph_case.nodes, item.node_features, strict=True))
        for optimizer, ops in _group_rewrites(trace).items():
            nodes = [node for node, _ in pairs if node.op in ops]
            features = [(node.op, x) for node, group in pairs if node.op in ops for x in group]
            self._keep_if_new(item.proposal, optimizer, features, nodes, True)

    def _keep_if_new(
        self,
        proposal: Proposal,
        target: str,
        features: Iterable[Hashable],
        nodes: Sequence[Node],
        is_optimizer: bool,
    ) -> None:
        """Add the part of a graph around `nodes` to `target`, if one of `features` is new there."""
        if not self._corpus.add_features(target, features, is_optimizer):
            return
        if proposal.target == target:
            self._corpus.reward_novelty(target)
        if proposal.evaluator is BOUNDING_EVALUATOR:
            graph_case = _crop_graph(proposal.graph_case, nodes)
            if graph_case.outputs and get_max_size(graph_case) <= _MAX_ENTRY_ELEMENTS:
                focus = [node.outputs[0] for node in nodes]
                self._corpus.add_entry(target, Entry(graph_case, focus, proposal.model))

    def _compare_with_baseline(
        self, baseline: Baseline, sample: list[_Pass], traces: list[Features | None]
    ) -> None:
        """Record for each target in `sample` whether the baseline rewrites or computes it alike."""
        old_traces = _trace(baseline.tracer, sample)
        for (proposal, case, _), trace, old_trace in zip(sample, traces, old_traces, strict=True):
            differences = compare_operators(
                baseline.candidate, baseline.scheduler, proposal.graph_case, case
            )
            if differences and trace and old_trace:
                new, old = _group_rewrites(trace), _group_rewrites(old_trace)
                differences |= {key: new.get(key) != old.get(key) for key in new | old}
            for target, is_different in differences.items():
                self._corpus.record_comparison(target, is_different)


def _trace(tracer: Tracer, items: list[_Pass]) -> list[Features | None]:
    """Return the features of each of `items`."""
    cases = [item.case for item in items]
    models = [x.source.content.model for x in cases if isinstance(x.source, InMemorySource)]
    return list(tracer.trace_models(list(zip(cases, models, strict=True))))


def _group_rewrites(trace: Features) -> dict[str, set[str]]:
    """Return the operators that each optimiser in `trace` may have replaced."""
    groups: dict[str, set[str]] = {}
    for optimizer, _, op in (name.rpartition(" ") for name in trace.get(_REWRITES, ())):
        groups.setdefault(optimizer, set()).add(op)
    return groups


def _crop_graph(graph_case: GraphCase, focus: Sequence[Node]) -> GraphCase:
    """Return `focus` with its consumers and all that they need, for one static data set."""
    names = {name for node in focus for name in node.outputs if name}
    consumers = (node for node in graph_case.nodes if not names.isdisjoint(node.inputs))
    names |= {name for node in consumers for name in node.outputs if name}
    nodes, values = find_required_nodes(graph_case.nodes, names), graph_case.values[0]
    consumed = {name for node in nodes for name in node.referenced_names}
    results = [name for node in nodes for name in node.outputs if name]
    feed = {name: x for name, x in graph_case.feeds[0].items() if name in consumed}
    constants = {x: y for x, y in graph_case.constants.items() if x in consumed and x not in feed}
    outputs = [
        name
        for name in results
        if (name not in consumed or name in graph_case.outputs) and can_be_output(values[name])
    ]
    kept_values = {name: values[name] for name in (*feed, *constants, *results)}
    return GraphCase(nodes, constants, [feed], outputs, graph_case.opset, values=[kept_values])
