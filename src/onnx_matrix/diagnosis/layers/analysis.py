"""Judges one case as `run` does, and then analyzes its intermediate tensors."""

from contextlib import ExitStack
from datetime import UTC, datetime

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.loading import open_case
from onnx_matrix.diagnosis.layers.backends import compare_backends
from onnx_matrix.diagnosis.layers.loss import measure_loss
from onnx_matrix.diagnosis.layers.model import TracedModel, compute_relative_error
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.layers import WRONG_OUTCOMES, BackendErrors, CopyLoss, LayerComparison
from onnx_matrix.records.result import REFERENCE_NAME, Result
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.runner.case_runner import Attempt, CaseRunner
from onnx_matrix.runner.evidence import summarize_task
from onnx_matrix.runner.plan import OracleSettings, Plan
from onnx_matrix.system.errors import RunError


def analyze_layers(plan: Plan, case: Case, workers: list[Worker]) -> LayerComparison:
    """Return the errors of `case` on `workers`, which `plan` has launched.

    Raise RunError if the subject computes no outputs.
    """
    with ExitStack() as stack:
        attempt = _run_case(plan, case, workers, stack)
        task, result = attempt.task, attempt.result
        # With --original alone, the second worker runs the subject's backend.
        compared = workers[: 1 + (plan.oracle.backend != plan.subject)]
        oracle_worker = workers[1] if len(workers) > 1 else None
        reference = Reference(task.case, task.content, oracle_worker)
        data_set = task.content.data_sets[index := _select_data_set(attempt)]
        original = plan.oracle.original
        subject, others, loss = BackendErrors(name=plan.subject.name), list[BackendErrors](), None
        try:
            reference = reference.isolate_calls()
            data_set = data_set._replace(inputs=reference.content.data_sets[index].inputs)
            model = TracedModel(reference, reference.name_inputs(data_set))
            subject, *others = compare_backends(model, data_set, compared)
            if original:
                opened = stack.enter_context(open_case(original))
                loss = _measure_copy_loss(Reference(*opened, oracle_worker), model)
        except UndefinedError as error:
            subject.failure = f"{REFERENCE_NAME} {workers[0].secrets.redact(str(error))}"
        delegated_ops = [] if subject.failure else sorted(reference.interpreter.delegated_ops)
        if any(side.has_wrong_outputs for side in others) and not (original or delegated_ops):
            # Under a fixed tolerance, that backend's outputs were the expected ones.
            result = _run_case(
                replace(plan, oracle=OracleSettings()), case, workers[:1], stack
            ).result
        first = subject.find_first(result.outcome in WRONG_OUTCOMES)
        graph = summarize_task(task, index, [first.tensor]) if first else None
    return LayerComparison(
        case=case.id,
        backend=subject.name,
        against=" and ".join(
            [REFERENCE_NAME, *(side.name for side in others), *([original.id] if original else [])]
        ),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        first=first.tensor if first else None,
        first_node=(first.node or first.op) if first else None,
        output_error=subject.output_error,
        vanishes=subject.vanishes and result.outcome in WRONG_OUTCOMES,
        not_compared=sum(
            len(list(filter(None, x.output))) for x in reference.graph_model.graph.node
        )
        - len(subject.layers),
        layers=subject.layers,
        outcome=result.outcome,
        message=result.message,
        data_set=index,
        failure=subject.failure,
        delegated=delegated_ops,
        other=others[0] if others else None,
        loss=loss,
        graph=graph,
    )


def _run_case(plan: Plan, case: Case, workers: list[Worker], stack: ExitStack) -> Attempt:
    """Return the attempt of `case`, which stays open until `stack` closes."""
    attempt = CaseRunner(plan, len(workers), workers).run_once(case, stack)
    if isinstance(attempt, Attempt) and attempt.execution.outputs:
        return attempt
    result = attempt if isinstance(attempt, Result) else attempt.result
    reason = f"{result.outcome}: {summarize_message(result.message)}"
    raise RunError(f"{plan.subject.name} did not compute {case.id}: {reason}")


def _select_data_set(attempt: Attempt) -> int:
    """Return the index of a data set with a mismatch, or else where the backends differ most."""
    if attempt.result.differences:
        return attempt.result.differences[0].data_set
    pairs = zip(
        attempt.execution.outputs or (), attempt.task.oracle.other_outputs or (), strict=False
    )
    return int(np.argmax([compute_relative_error(*pair) for pair in pairs] or [0]))


def _measure_copy_loss(original: Reference, copy: TracedModel) -> CopyLoss:
    """Return what `copy` loses against `original`, which gets the same inputs in its own types."""
    declared, inputs = original.interpreter.graph.inputs, dict(copy.inputs)
    for name, value in copy.inputs.items():
        if isinstance(value, np.ndarray) and name in declared and declared[name].dtype is not None:
            inputs[name] = value.astype(declared[name].dtype)
    all_inputs = map(copy.reference.name_inputs, copy.reference.content.data_sets)
    return measure_loss(TracedModel(original, inputs), copy, all_inputs)
