"""Reduction of a failing model to a minimal subgraph that fails in the same way."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.allowed_values import find_allowed_values
from onnx_matrix.cases.case import Case, InMemorySource, OutputOverrides
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.decoders.calls import isolate_calls
from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.cases.metadata import read_metadata
from onnx_matrix.cases.output_rules import infer_output_rules
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.result import NON_FAILING_OUTCOMES, REFERENCE_NAME, Outcome, Result
from onnx_matrix.records.rounding import is_intermediate_rounding
from onnx_matrix.reduction.bug import SPECIFICATION_ORIGIN, Bug, collect_bug
from onnx_matrix.reduction.evaluators import Evaluator, ExactEvaluator, convert_to_graph_case
from onnx_matrix.reduction.extraction import (
    Subgraph,
    SubgraphExtractor,
    add_graph_outputs,
    load_complete_model,
)
from onnx_matrix.reduction.lossy import is_lossy_by_design
from onnx_matrix.reduction.realism import Realism, measure_realism
from onnx_matrix.reduction.shrinker import Shrinker, minimize_nodes
from onnx_matrix.reduction.symptoms import (
    REDUCIBLE_OUTCOMES,
    bisect_optimizers,
    is_same_failure_kind,
)
from onnx_matrix.reduction.trials import Trials
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.text import format_count, print_notice

NUMPY_BACKEND = Backend(name=REFERENCE_NAME, adapter="onnx_matrix.worker.numpy_backend")
# A simplified case must keep this fraction of the relative error, or it may show another bug.
_MIN_SEVERITY_FRACTION = 0.1
_MIN_TOLERANCE_RATIO = 3  # Of a simplified case, so that it fails by a clear margin.
_MAX_FALLBACK_STEPS = 4  # Retained in case the smallest does not fail in a new worker.


class StopReason(StrEnum):
    """Why a reduction ended early. The value is part of a sentence that the user sees."""

    BUDGET = "the time budget"
    INTERRUPTION = "an interruption"


class Reduction(NamedTuple):
    """The result of `reduce_case`."""

    bug: Bug
    original_node_count: int
    stop_reason: StopReason | None  # If set, the case may not be minimal.


def reduce_case(
    backend: Backend,
    oracle_backend: Backend,
    case: Case,
    content: CaseData,
    budget: float,
    prefers_oracle: bool = False,
) -> Reduction:
    """Return the smallest part of `case` that fails on `backend`, searching for `budget` seconds.

    `oracle_backend` computes the intermediate values. With `prefers_oracle`, its outputs also
    replace the stored ones of a user's model. Raise UsageError if `case` cannot be reduced.
    """
    deadline, oracle_name = time.monotonic() + budget, oracle_backend.name
    with (
        Scheduler(Plan(subject=backend, should_retry=False)) as subject,
        Scheduler(Plan(subject=oracle_backend, should_retry=False)) as oracle,
    ):
        model = load_complete_model(content)
        case, content = _prepare_case(oracle, oracle_name, case, content, prefers_oracle)
        failure, content = _find_reproducible_failure(subject, backend.name, case, content)
        reducer = _Reducer(subject, backend, case, content, failure, deadline)

        start_time = time.monotonic()
        values = _compute_all_values(oracle, oracle_name, case, model, content.data_sets[0])
        oracle.close(0)
        reducer.derive_tolerance(model)
        reducer.reduce_model(model, values, start_time)
        reduced_case, result = reducer.confirm_smallest_case()

        node_count = len(list(iterate_nodes(model.graph.node)))
        origin = f"It is reduced from the {format_count(node_count, 'node')} of {case.id}. " + (
            SPECIFICATION_ORIGIN
            if reducer.is_simplified(reduced_case) or result.against == REFERENCE_NAME
            else f"The expected values are those of {oracle_name}."
        )
        bisection = bisect_optimizers(reducer.scheduler, reduced_case, result)
        bug = collect_bug(reducer.scheduler, backend, reduced_case, result, bisection, origin)
        bug = bug._replace(realism=reducer.measure_realism(reduced_case, result))
        return Reduction(bug, node_count, reducer.stop_reason)


class _Reducer:
    """A search for smaller cases that reproduce `failure` of `case`, until `deadline`."""

    def __init__(
        self,
        scheduler: Scheduler,
        backend: Backend,
        case: Case,
        content: CaseData,
        failure: Result,
        deadline: float,
    ) -> None:
        self.scheduler, self._backend, self._deadline = scheduler, backend, deadline
        self._case, self._content, self._failure = case, content, failure
        self.stop_reason: StopReason | None = None
        self._failing_cases: list[Case] = []  # The smallest is last.
        # The last few of them that the reference has computed, each with its graph and evaluator.
        self._simplified: list[tuple[Case, GraphCase, Evaluator]] = []
        if case.is_repeated:
            self._accept_if_failing(replace(case, is_repeated=False))
        self._is_lossy = is_lossy_by_design(
            scheduler, replace(self._case, source=InMemorySource(content)), failure
        )

    def derive_tolerance(self, model: onnx.ModelProto) -> None:
        """Compare with the exact answer of `model` and of its parts, if it mismatches that too.

        This prevents rounding in an intermediate tensor from being mistaken for the bug.
        """
        if self._failure.outcome is Outcome.MISMATCH and not self._case.has_derived_tolerance:
            rules = self._case.outputs or infer_output_rules(model)
            self._accept_if_failing(replace(self._case, has_derived_tolerance=True, outputs=rules))

    def reduce_model(
        self, model: onnx.ModelProto, values: dict[str, Any], start_time: float
    ) -> None:
        """Remove nodes from `model`, whose tensors have `values`, and then simplify the rest.

        `start_time` is when the oracle began computing `values`. If the failure is a timeout, the
        time since then determines a shorter timeout for the candidates.
        """
        extractor, node_indices = SubgraphExtractor(model, values), range(len(model.graph.node))
        is_rounding = is_intermediate_rounding(self._failure, extractor.get_max_ulp(node_indices))
        scheduler, timeout = self.scheduler, None
        if self._failure.outcome is Outcome.TIMEOUT:
            timeout = min(self._backend.get_timeout(), max(2, 20 * (time.monotonic() - start_time)))
            scheduler = scheduler.copy_with_options(timeout=timeout)
        subsets = self._find_failing_subsets(scheduler, extractor, list(node_indices), is_rounding)
        subgraphs = [extractor.extract_nodes(subset) for subset in subsets[-_MAX_FALLBACK_STEPS:]]
        self._failing_cases = [_make_subgraph_case(self._case, x) for x in subgraphs if x]
        # A simplified case has another id, which the backend's rules no longer match.
        rule = self._backend.resolve_rule(self._case)
        self.scheduler = self.scheduler.copy_with_options(
            backend_options=rule.options, timeout=rule.timeout
        )
        if not (self.stop_reason or is_rounding) and (subgraph := subgraphs[-1]):
            with self._record_stop_reason(), np.errstate(all="ignore"), suppress(UndefinedError):
                self._simplify_subgraph(subgraph, timeout)

    def is_simplified(self, case: Case) -> bool:
        """Return whether the reference has computed the expected values of the failing `case`."""
        return any(case is simplified for simplified, *_ in self._simplified)

    def measure_realism(self, case: Case, result: Result) -> Realism | None:
        """Return what larger variants of the failing `case` show, or None if none can be tried."""
        is_skipped = self.stop_reason or result.outcome is Outcome.TIMEOUT
        for simplified, graph_case, evaluator in () if is_skipped else self._simplified:
            if simplified is case:
                with np.errstate(all="ignore"):
                    return measure_realism(Trials(self.scheduler, result, evaluator), graph_case)
        return None

    def confirm_smallest_case(self) -> tuple[Case, Result]:
        """Return the smallest case that fails in a new worker, and its result.

        Raise UsageError if there is none.
        """
        for case in reversed(self._failing_cases):
            self.scheduler.replace_worker()
            if is_same_failure_kind(self._failure, result := self.scheduler.run_case(case)):
                return case, result
        raise UsageError(f"{self._case.id} stops failing as soon as it is rebuilt from its nodes")

    def _find_failing_subsets(
        self,
        scheduler: Scheduler,
        extractor: SubgraphExtractor,
        node_indices: list[int],
        allows_rounding: bool,
    ) -> list[list[int]]:
        """Return `node_indices`, followed by successively smaller subsets that still fail.

        A failure that is only intermediate rounding counts if `allows_rounding` is set.
        """

        def is_failing(subset: list[int]) -> bool:
            self._check_deadline()
            if not (subgraph := extractor.extract_nodes(subset)):
                return False
            result = scheduler.run_case(candidate := _make_subgraph_case(self._case, subgraph))
            return self._is_same_failure(candidate, result) and (
                allows_rounding
                or not is_intermediate_rounding(result, extractor.get_max_ulp(subset))
            )

        subsets = [node_indices]
        with self._record_stop_reason():
            for subset in minimize_nodes(node_indices, is_failing):
                subsets.append(subset)
                print_notice(f"{len(subset):,} of {len(node_indices):,} nodes still fail")
        return subsets

    def _simplify_subgraph(self, subgraph: Subgraph, hang_timeout: float | None) -> None:
        """Shrink the subgraphs, shapes and attributes of `subgraph`, retaining each that fails.

        `hang_timeout` is set if the failure is a timeout. Each failing candidate then takes that
        long, so only nodes are removed, and only from a subgraph.
        Raise UndefinedError if it has an input that is no tensor, or has functions.
        """
        candidate = convert_to_graph_case(subgraph.model, [subgraph.inputs], self._case.runs)
        scheduler = self.scheduler
        if hang_timeout:
            if not any(node.subgraphs for node in candidate.nodes):
                return
            scheduler = scheduler.copy_with_options(timeout=hang_timeout)
        severity = _compute_severity(scheduler.run_case(self._failing_cases[-1]))
        min_severity = _MIN_SEVERITY_FRACTION * min(1, severity)

        def is_failing(evaluator: Evaluator, graph_case: GraphCase) -> bool:
            self._check_deadline()
            case = evaluator.make_case(graph_case, self._case.name)
            result = scheduler.run_case(case)
            if is_accepted := (
                (not result.differences or result.excess >= _MIN_TOLERANCE_RATIO)
                and _compute_severity(result) >= min_severity
                and self._is_same_failure(case, result)
            ):
                self._failing_cases.append(case)
                self._simplified = [
                    *self._simplified[-_MAX_FALLBACK_STEPS:],
                    (case, graph_case, evaluator),
                ]
            return is_accepted

        # An error bound is tighter and needs no simulation, but few real graphs have one.
        evaluators = [Evaluator()]
        if self._case.has_derived_tolerance or not self._failure.differences:
            make_case = functools.partial(_make_subgraph_case, self._case)
            evaluators.append(ExactEvaluator(subgraph.model, make_case))
        for evaluator in evaluators:
            graph_case = evaluator.evaluate_if_valid(candidate)
            if graph_case and is_failing(evaluator, graph_case):
                shrinker = Shrinker(graph_case, functools.partial(is_failing, evaluator), evaluator)
                shrinker.drop_nodes()
                if not hang_timeout:
                    shrinker.simplify_case()
                return

    def _accept_if_failing(self, variant: Case) -> None:
        """Replace the case with `variant`, which has other settings, if that still fails."""
        if is_same_failure_kind(self._failure, _run_case(self.scheduler, variant, self._content)):
            self._case = variant

    def _is_same_failure(self, candidate: Case, result: Result) -> bool:
        """Return whether `result` of `candidate` reproduces the failure.

        A bug must not shrink to a failure that is lossy by design.
        """
        return is_same_failure_kind(self._failure, result) and (
            self._is_lossy or not is_lossy_by_design(self.scheduler, candidate, result)
        )

    def _check_deadline(self) -> None:
        """Raise TimeoutError if the time budget has expired."""
        if time.monotonic() > self._deadline:
            raise TimeoutError

    @contextmanager
    def _record_stop_reason(self) -> Iterator[None]:
        """Suppress TimeoutError and KeyboardInterrupt, and set `stop_reason` accordingly."""
        try:
            yield
        except TimeoutError:
            self.stop_reason = StopReason.BUDGET
        except KeyboardInterrupt:
            self.stop_reason = StopReason.INTERRUPTION


def _prepare_case(
    oracle: Scheduler,
    oracle_name: str,
    case: Case,
    content: CaseData,
    prefers_oracle: bool,
) -> tuple[Case, CaseData]:
    """Return `case` and `content` with expected outputs that `oracle` has computed or verified.

    Raise UsageError if `oracle` fails the case, or if an input overrides an initializer.
    """
    if any(data.overrides for data in content.data_sets):
        raise UsageError("reduce takes no input that overrides an initializer")
    replaces_outputs = prefers_oracle and case.needs_oracle
    error_message = ""
    if replaces_outputs or any(data.outputs is None for data in content.data_sets):
        computed = oracle.compute_expected_outputs(case, content)
        content, error_message = computed.content._replace(other_inputs=None), computed.detail
        if computed.outputs:  # A step of a decoder is reduced alone, on the oracle's cache.
            content = content._replace(data_sets=isolate_calls(content.data_sets, computed.outputs))
    elif case.has_derived_tolerance and oracle_name == NUMPY_BACKEND.name:
        pass  # The reference decides, whatever is stored.
    elif (result := _run_case(oracle, case, content)).outcome not in NON_FAILING_OUTCOMES:
        error_message = f"{result.outcome}: {summarize_message(result.message)}"
    if error_message:
        raise UsageError(
            f"{oracle_name} does not get {case.id} right ({error_message}). "
            "Name another with --against."
        )
    return replace(case, notes=None, needs_metrics=False, has_generated_inputs=False), content


def _find_reproducible_failure(
    subject: Scheduler, subject_name: str, case: Case, content: CaseData
) -> tuple[Result, CaseData]:
    """Return the result of the first failing data set, and `content` with only that data set.

    Raise UsageError if no data set fails, or if the failure is intermittent.
    """
    for data_set in content.data_sets:
        single_content = content._replace(data_sets=[data_set])
        if (result := _run_case(subject, case, single_content)).outcome in REDUCIBLE_OUTCOMES:
            subject.replace_worker()
            for _ in range(2):  # In a new worker, then in a used one.
                if not is_same_failure_kind(
                    result, retry := _run_case(subject, case, single_content)
                ):
                    raise UsageError(
                        f"{case.id} fails only sometimes ({result.outcome}, then {retry.outcome}), "
                        "so it cannot be reduced"
                    )
            return result, single_content
    if len(content.data_sets) > 1:
        result = _run_case(subject, case, content)
    if result.outcome in REDUCIBLE_OUTCOMES:
        raise UsageError(
            f"{case.id} fails only when its data sets run in sequence ({result.outcome}), "
            "so it cannot be reduced"
        )
    raise UsageError(f"{case.id} does not fail on {subject_name}: it is {result.outcome}")


def _compute_all_values(
    oracle: Scheduler, oracle_name: str, case: Case, model: onnx.ModelProto, data_set: DataSet
) -> dict[str, Any]:
    """Return the inputs in `data_set` and each node's outputs on `oracle`, by name.

    Raise UsageError if `oracle` cannot compute them.
    """
    graph_outputs = {output.name for output in model.graph.output}
    node_outputs = (name for node in model.graph.node for name in node.output if name)
    exposed = add_graph_outputs(model, (name for name in node_outputs if name not in graph_outputs))
    output_names = [output.name for output in exposed.graph.output]
    data_sets = [DataSet(data_set.inputs, None, {})]
    computed = oracle.compute_expected_outputs(
        case, CaseData(exposed.SerializeToString(), output_names, data_sets)
    )
    if not computed.outputs:
        raise UsageError(f"{oracle_name} cannot compute the intermediate values: {computed.detail}")
    names = [*(value.name for value in get_required_inputs(model.graph)), *output_names]
    return dict(zip(names, [*data_set.inputs, *computed.outputs[0]], strict=True))


def _run_case(scheduler: Scheduler, case: Case, content: CaseData) -> Result:
    """Run `case` with the model and data in `content` instead of its source."""
    return scheduler.run_case(replace(case, source=InMemorySource(content)))


def _make_subgraph_case(case: Case, subgraph: Subgraph) -> Case:
    """Return `case` with `subgraph` as its model and data, and with rules for the new outputs."""
    overrides = {
        name: rule.overrides for name, rule in case.outputs.items() if not rule.overrides.mask
    }
    model = subgraph.model
    rules = {
        name: replace(rule, overrides=overrides.get(name, OutputOverrides()))
        for name, rule in infer_output_rules(model).items()
    }
    data_set = DataSet(subgraph.inputs, subgraph.outputs, find_allowed_values(*subgraph))
    content = CaseData(model.SerializeToString(), [y.name for y in model.graph.output], [data_set])
    return replace(
        case, metadata=read_metadata(model), outputs=rules, source=InMemorySource(content)
    )


def _compute_severity(result: Result) -> float:
    """Return the largest relative L2 error in `result`. Any other kind of failure counts as 1."""
    return max(
        (item.l2_error if item.has_only_wrong_values else 1 for item in result.differences),
        default=1,
    )
