"""The evidence from which a bug report is written."""

from contextlib import suppress
from typing import Any, NamedTuple

import onnx
from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.cases.content import CaseData
from onnx_matrix.oracles.answer import ExactAnswer
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.records.record import Environment
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reduction.realism import Realism
from onnx_matrix.reduction.symptoms import OptimizerBisection
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.runner.scheduler import Scheduler

SPECIFICATION_ORIGIN = "The expected values follow from the ONNX specification."


class Bug(NamedTuple):
    """The data from which a bug report is written."""

    backend: Backend
    case: Case  # It holds its model and data, and the tolerance that they exceed.
    result: Result  # From a new worker.
    actual_outputs: list[list[Any]] | None  # For each data set, if the outcome is a mismatch.
    environment: Environment
    bisection: OptimizerBisection
    origin: str  # A sentence on the source of the graph and of the expected values.
    transformed_model: bytes | None
    options: dict[str, Any]  # With which the backend prepared the model.
    realism: Realism | None = None  # None if no variant was tried.
    baseline_name: str = ""  # A backend on which the case has passed.

    @property
    def content(self) -> CaseData:
        """The serialized model and the data sets of `case`."""
        assert isinstance(self.case.source, InMemorySource)
        return self.case.source.content  # type: ignore[no-any-return]

    @property
    def model(self) -> onnx.ModelProto:
        """The model of `case`, parsed on each access."""
        assert isinstance(self.content.model, bytes)
        return onnx.load_model_from_string(self.content.model)


def collect_bug(
    scheduler: Scheduler,
    backend: Backend,
    case: Case,
    result: Result,
    bisection: OptimizerBisection,
    origin: str,
) -> Bug:
    """Return a Bug for `case`, rerunning it for the actual outputs and the transformed model."""
    assert isinstance(case.source, InMemorySource)
    content, is_mismatch = case.source.content, result.outcome is Outcome.MISMATCH
    if case.has_derived_tolerance:
        with suppress(UndefinedError):  # The stored outputs and an assumed noise then apply.
            content = ExactAnswer(Reference(case, content)).content
            case = replace(case, source=InMemorySource(content))
    return Bug(
        backend=backend,
        case=case,
        result=result,
        actual_outputs=scheduler.compute_outputs(case, content) if is_mismatch else None,
        transformed_model=scheduler.transform_model(case, content) if backend.transform else None,
        environment=scheduler.provenance.environment,
        bisection=bisection,
        origin=origin,
        options=scheduler.get_backend_options(case),
    )
