"""Open cases, each with the oracle that the plan gives it."""

from contextlib import ExitStack
from typing import NamedTuple, Self

from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.cases.content import BrokenCaseError, CaseData, DataSet
from onnx_matrix.comparison.outputs import has_owner_rule
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.backend import BackendOracle
from onnx_matrix.oracles.oracle import Oracle
from onnx_matrix.oracles.stored import StoredOracle
from onnx_matrix.runner.plan import Plan


class Task(NamedTuple):
    """An open case that is ready to run on the backend `subject`."""

    case: Case
    content: CaseData
    subject: Backend
    oracle: Oracle

    @classmethod
    def from_stored_outputs(cls, case: Case, content: CaseData, subject: Backend) -> Self:
        """Return the task whose expected outputs are those in `content`."""
        return cls(case, content, subject, StoredOracle(case, content))

    def replace_data_sets(self, data_sets: list[DataSet]) -> Self:
        """Return the task with `data_sets`, whose outputs replace those of any oracle."""
        content = self.content._replace(data_sets=data_sets)
        return self.from_stored_outputs(self.case, content, self.subject)


def make_task(
    plan: Plan, oracle_worker: Worker | None, case: Case, content: CaseData, stack: ExitStack
) -> Task:
    """Return the task for an open case. An original model stays open until `stack` closes."""
    oracle: Oracle
    stored = StoredOracle(case, content)
    if not oracle_worker or not plan.oracle.applies_to(case):
        oracle, oracle_worker = stored, None
    elif plan.oracle.is_source and case.needs_oracle:
        from onnx_matrix.oracles.source import SourceOracle  # It imports onnx.

        oracle = SourceOracle(oracle_worker, case, content)
        return Task(oracle.case, oracle.content, plan.subject, oracle)
    elif (original := plan.oracle.original) and case.needs_oracle:
        # These import onnx, which a run of the suites does not need.
        from onnx_matrix.oracles.model_pair import open_pair
        from onnx_matrix.oracles.original import OriginalOracle

        try:
            pair = stack.enter_context(open_pair(case, content, original))
        except BrokenCaseError as error:
            raise BrokenCaseError(f"beside {original.id}: {error}") from error
        oracle = OriginalOracle(oracle_worker, case, pair)
        return Task(oracle.case, oracle.content, plan.subject, oracle)
    else:
        oracle = BackendOracle(oracle_worker, stored, plan.oracle.replaces_stored)
    has_stored = any(data.outputs for data in content.data_sets)
    if plan.oracle.is_reference and not case.requires_verification:
        oracle = StoredOracle(replace(case, has_derived_tolerance=True), content)
    if _needs_reference(oracle, plan.oracle.is_reference):
        from onnx_matrix.oracles.reference import ReferenceOracle

        replaces_stored = plan.oracle.is_reference or (
            oracle_worker and plan.oracle.replaces_stored
        )
        # The outputs of a case that `reduce` has derived are only what it last computed.
        checks_stored = (
            has_stored and not replaces_stored and not isinstance(case.source, InMemorySource)
        )
        oracle = ReferenceOracle(oracle, oracle_worker, checks_stored)
    return Task(oracle.case, oracle.content, plan.subject, oracle)


def _needs_reference(oracle: Oracle, is_requested: bool) -> bool:
    """Return whether `oracle` leaves an output with no fixed tolerance or no expected value."""
    case, content = oracle.case, oracle.content
    if is_requested or (
        case.has_derived_tolerance
        and not all(has_owner_rule(case, x) for x in content.output_names)
    ):
        return True
    return (
        case.requires_verification
        and not oracle.other_outputs
        and any(
            data.outputs is None or any(item.get("is_unknown") for item in data.allowed.values())
            for data in content.data_sets
        )
    )
