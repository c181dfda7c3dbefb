"""Matching a shrunk failure to a case that the backend's expectations already hold as failing.

Such a case must fail exactly as pinned, so its failure is the recorded one. Shrinking it freely
could end at a newer bug in one of its operators, which would then pass for known. So it only loses
the nodes and traits without which it gives the same wrong answer, and the rest must match.
"""

import functools
import hashlib
from contextlib import suppress
from pathlib import Path

from onnx_matrix.cases.case import FUZZ_SUITE, MAX_SMALL_MODEL_NODES, MODELS_SUITE, Case
from onnx_matrix.cases.content import BrokenCaseError, ModelFile
from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import load_all_suites, select_cases
from onnx_matrix.expectations.findings import (
    get_example_directory,
    identifies_failure,
    list_examples,
)
from onnx_matrix.expectations.verdict import Expectations
from onnx_matrix.fuzzing.campaign import FuzzJob
from onnx_matrix.fuzzing.naming import (
    Diagnosis,
    diagnose_failure,
    get_family,
    list_needed_ops,
    summarize_error,
)
from onnx_matrix.fuzzing.requirements import Requirements, includes_traits
from onnx_matrix.fuzzing.traits import (
    NEGATIVE_AXIS,
    Trait,
    TraitKind,
    list_traits,
)
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.values import FLOAT32
from onnx_matrix.records.pins import is_variable, matches_pin
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import FAULT_OUTCOMES, MismatchKind, Outcome, Result
from onnx_matrix.reduction.editing import iterate_node_sites
from onnx_matrix.reduction.evaluators import Evaluator, convert_to_graph_case
from onnx_matrix.reduction.extraction import load_complete_model
from onnx_matrix.reduction.operator_forms import normalize_axes
from onnx_matrix.reduction.shrinker import Shrinker
from onnx_matrix.reduction.simplifications import list_dtypes
from onnx_matrix.reduction.symptoms import bisect_optimizers, is_same_failure_kind
from onnx_matrix.reduction.trials import MAX_TRIAL_SECONDS
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.result_key import compute_run_key, is_cacheable_plan
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.memos import memoize_result

_MAX_CANDIDATES = 16  # Of the cases that are run for one failure, the smallest first.


class ExpectedFailures:
    """The cases that `job` expects to fail in `context`. Each is analysed at most once."""

    def __init__(self, job: FuzzJob, context: RunContext, scheduler: Scheduler) -> None:
        self._scheduler, self._worker_count = scheduler, job.worker_count
        self._expectations = Expectations(job.expectations, context)
        self._cases = _load_failing_cases(job, context)
        self._load_graph = functools.cache(self._load_graph_case)
        self._list_traits = functools.cache(self._list_case_traits)
        self._run_pinned = functools.cache(self._run_pinned_case)
        self._analyze = functools.cache(self._find_requirements)

    def find_same_failure(self, diagnosis: Diagnosis) -> Result | None:
        """Return the result of an expected failure that has the cause of `diagnosis`, or None."""
        if diagnosis.bisection.lossy.is_within_bound:
            return None
        requirements = Requirements.from_diagnosis(diagnosis)
        for case_id in self._list_candidates(diagnosis.result, requirements)[:_MAX_CANDIDATES]:
            result = self._run_pinned(case_id)
            is_alike = result and _has_same_symptom(diagnosis.result, result)
            known = is_alike and self._analyze(case_id)
            if known and requirements.has_same_cause(known):
                return result
        return None

    def _list_candidates(self, failure: Result, requirements: Requirements) -> list[str]:
        """Return the ids of the cases with the outcome and the `requirements` of `failure`."""
        outcome = Outcome.MISMATCH if failure.differences else failure.outcome
        ops, required = requirements.get_required_ops(), requirements.get_required_traits()
        needed_ops, ranked = set(requirements.ops), []
        for case in self._cases.values():
            entry = self._expectations.find_entry(case)
            case_ops = set(case.metadata.ops)
            has_ops = not case_ops or ops <= {*case_ops, *map(get_family, case_ops)}
            if (
                entry
                and outcome in entry.outcomes
                and has_ops
                and (graph := self._load_graph(case.id))
            ):
                present = self._list_traits(case.id)
                if includes_traits(present, required):
                    other_ops = needed_ops ^ set(list_needed_ops(graph))
                    ranked.append((len(other_ops), len(present), case.id))
        return [case_id for *_, case_id in sorted(ranked)]

    def _load_graph_case(self, case_id: str) -> GraphCase | None:
        """Return the evaluated graph of `case_id`, or None if the reference cannot bound it."""
        with suppress(UndefinedError, BrokenCaseError), open_case(self._cases[case_id]) as opened:
            case, content = opened
            if not (isinstance(content.model, ModelFile) and content.model.has_external_data):
                input_sets = [data.inputs for data in content.data_sets[:2]]
                model = load_complete_model(content)
                return Evaluator().evaluate_if_valid(
                    convert_to_graph_case(model, input_sets, case.runs)
                )
        return None

    def _list_case_traits(self, case_id: str) -> frozenset[Trait]:
        graph_case = self._load_graph(case_id)
        return list_traits(graph_case) if graph_case else frozenset()

    def _run_pinned_case(self, case_id: str) -> Result | None:
        """Return the result of `case_id`, if it is the failure that its entry identifies."""
        result = self._scheduler.run_case(case := self._cases[case_id])
        entry = self._expectations.find_entry(case)
        return (
            result
            if entry and identifies_failure(entry, case_id, result.outcome, result.pin)
            else None
        )

    def _find_requirements(self, case_id: str) -> Requirements | None:
        """Return what the pinned failure of `case_id` needs. Searches on one build share that."""
        pinned = self._run_pinned(case_id)
        assert pinned

        def compute() -> Requirements | None:
            diagnosis = self._diagnose_case(case_id)
            return Requirements.from_diagnosis(diagnosis) if diagnosis else None

        if not self._build_key or not pinned.pin or pinned.is_race or is_variable(pinned.pin):
            return compute()
        text = ascii([self._build_key, case_id, pinned.fingerprint, pinned.pin])
        key = hashlib.sha256(text.encode()).hexdigest()
        # In a slower analysis, the deadline may have skipped trials.
        return memoize_result("causes", key, Requirements, compute, MAX_TRIAL_SECONDS)

    @functools.cached_property
    def _build_key(self) -> str:
        """All that the backend's results depend on, or "" if it is no published release."""
        if not is_cacheable_plan(plan := Plan(subject=self._scheduler.get_loaded_subject())):
            return ""
        return compute_run_key(plan, self._scheduler.provenance.environment, self._worker_count)

    def _diagnose_case(self, case_id: str) -> Diagnosis | None:
        """Return what the pinned failure of `case_id` needs, or None if its graph lacks it."""
        graph_case, pinned = self._load_graph(case_id), self._run_pinned(case_id)
        assert graph_case and pinned

        def run_graph(graph_case: GraphCase) -> Result:
            return self._scheduler.run_case(graph_case.make_case("known"))

        if not is_same_failure_kind(pinned, failure := run_graph(graph_case)):
            return None
        if failure.pin and not failure.is_race:
            # One message may stand for several types, of which the case holds only its own.
            dtypes = {FLOAT32, *list_dtypes(graph_case)}
            shrinker = Shrinker(
                graph_case,
                lambda x: (
                    (failure.outcome is not Outcome.ERROR or dtypes >= {*list_dtypes(x)})
                    and _is_same_answer(failure, run_graph(x))
                ),
            )
            shrinker.drop_nodes()
            shrinker.simplify_case()
            failure = run_graph(graph_case := shrinker.best)
        bisection = bisect_optimizers(self._scheduler, graph_case.make_case("known"), failure)
        diagnosis = diagnose_failure(self._scheduler, graph_case, failure, bisection)
        present, needed = diagnosis.ablation.present, set(diagnosis.ablation.needed)
        if self._cases[case_id].suite == FUZZ_SUITE:  # When it was shrunk, it needed its signs.
            needed |= {x for x in present if x.kind is TraitKind.SIGN}
        # A variant that fails with another answer may show a new bug, so its trait is needed.
        for site in iterate_node_sites(graph_case):
            variant = normalize_axes(graph_case, site)
            evaluated = variant and Evaluator().evaluate_if_valid(variant)
            if evaluated and failure.pin and not _is_same_answer(failure, run_graph(evaluated)):
                needed |= present & {Trait(TraitKind.DETAIL, NEGATIVE_AXIS, site.node.qualified_op)}
        return diagnosis._replace(ablation=diagnosis.ablation._replace(needed=frozenset(needed)))


def _load_failing_cases(job: FuzzJob, context: RunContext) -> dict[str, Case]:
    """Return the small cases of suites and findings that `job` expects to fail, by id."""
    case_ids = {
        case_id
        for entry in job.expectations.expect
        if entry.when.matches(context) and not FAULT_OUTCOMES.isdisjoint(entry.outcomes)
        for case_id in entry.cases
    }
    findings = {
        case_id: str(get_example_directory(Path(job.expectations_directory), example))
        for case_id, example in list_examples(job.expectations).items()
        if case_id in case_ids
    }
    names = {case_id.partition("/")[0] for case_id in case_ids} - {MODELS_SUITE}
    if not (suites := tuple(sorted(names & load_all_suites().keys()) if names else ())):
        return {}
    with suppress(UsageError):  # An entry may name only cases that no longer exist.
        selection = Selection(suites=suites, findings=findings, onnx=context.onnx)
        return {
            case.id: case
            for case in select_cases(selection).cases
            if case.id in case_ids and case.metadata.nodes <= MAX_SMALL_MODEL_NODES
        }
    return {}


def _is_same_answer(failure: Result, other: Result) -> bool:
    """Return whether `other` has the error, the wrong shapes or else the pin of `failure`."""
    if failure.outcome is Outcome.ERROR:
        return is_same_failure_kind(failure, other)
    shapes, other_shapes = (
        [
            (x.got.partition("[")[2], x.want.partition("[")[2])
            for x in result.differences
            if MismatchKind.SHAPE in x.wrong
        ]
        for result in (failure, other)
    )
    return shapes == other_shapes if shapes else matches_pin(failure.pin, other.pin)


def _has_same_symptom(failure: Result, other: Result) -> bool:
    """Return whether both have the same kind of mismatch, the same error or the same signal."""
    if failure.outcome is Outcome.ERROR:
        is_same_error = summarize_error(failure) == summarize_error(other)
        return (other.outcome, other.stage) == (failure.outcome, failure.stage) and is_same_error
    # A classifier's labels and its scores come from different code.
    kinds, other_kinds = (
        {"float" in x.want for x in y.differences if x.has_only_wrong_values}
        for y in (failure, other)
    )
    is_alike = (failure.signal, failure.is_race) == (
        other.signal,
        other.is_race,
    ) and kinds <= other_kinds
    return is_alike and is_same_failure_kind(failure, other)
