"""Running variants of a failing graph, to learn which of them fail as it does."""

import time
from collections.abc import Iterable
from enum import Enum, auto

from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reduction.evaluators import Evaluator
from onnx_matrix.reduction.lossy import is_lossy_by_design
from onnx_matrix.reduction.symptoms import is_same_failure_kind
from onnx_matrix.runner.scheduler import Scheduler

MAX_TRIAL_SECONDS = 10  # For all variants of one failure, each of which may crash or hang.


class TrialOutcome(Enum):
    """What a variant shows about a failure."""

    FAILS = auto()
    PASSES = auto()
    INCONCLUSIVE = auto()  # It is invalid, is refused, fails in another way, or was not run.


class Trials:
    """Runs variants of the graph that has `failure` on `scheduler`, for a limited time."""

    def __init__(
        self, scheduler: Scheduler, failure: Result, evaluator: Evaluator | None = None
    ) -> None:
        self._scheduler, self.failure = scheduler, failure
        self.evaluator = evaluator or Evaluator()
        self._deadline = time.monotonic() + MAX_TRIAL_SECONDS

    def run_variant(self, candidate: GraphCase) -> tuple[TrialOutcome, Result | None]:
        """Return what the unevaluated `candidate` shows, and its result if it was run."""
        is_late = time.monotonic() > self._deadline
        if is_late or not (graph_case := self.evaluator.evaluate_if_valid(candidate)):
            return TrialOutcome.INCONCLUSIVE, None
        result = self._scheduler.run_case(case := self.evaluator.make_case(graph_case, "variant"))
        if result.outcome is Outcome.PASS or is_lossy_by_design(self._scheduler, case, result):
            return TrialOutcome.PASSES, result
        is_same = is_same_failure_kind(self.failure, result)
        return TrialOutcome.FAILS if is_same else TrialOutcome.INCONCLUSIVE, result

    def find_failing(
        self, candidates: Iterable[GraphCase]
    ) -> tuple[TrialOutcome, GraphCase | None]:
        """Return FAILS and the first of `candidates` that does, or else the first that PASSES."""
        passing = None
        for candidate in candidates:
            outcome, _ = self.run_variant(candidate)
            if outcome is TrialOutcome.FAILS:
                return outcome, candidate
            if outcome is TrialOutcome.PASSES:
                passing = passing or candidate
        return TrialOutcome.PASSES if passing else TrialOutcome.INCONCLUSIVE, passing
