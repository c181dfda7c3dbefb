"""Detecting outputs that depend on an earlier call, in a model with only one set of inputs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from onnx_matrix.cases.content import DataSet, Outputs
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.execution.run_options import RunOptions
from onnx_matrix.execution.session import ExecutionResult, Session
from onnx_matrix.execution.varied_inputs import iterate_varied_data_sets
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import Stage
from onnx_matrix.runner.tasks import Task

_MAX_VARIATION_COUNT = 3  # Each prepares the model again.
# Unlike SIGKILL or a timeout, these cannot come from inputs that only need more memory or time.
_FAULT_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")


def iterate_outputs_after_other_inputs(
    worker: Worker, task: Task, execution: ExecutionResult, options: RunOptions
) -> Iterator[Outputs | BackendError]:
    """Yield outputs for the inputs of `task`, each from a call that followed one on other inputs.

    `execution` has the first, unless its other inputs failed. The outputs for the other inputs have
    no expected values. So if one of them has not changed, the model is prepared again and gets the
    other inputs first. That is repeated with the next variation until some output changes.

    Yield a failure instead if such a call has one, or if valid other inputs crash the backend.
    """
    if not execution.outputs:
        return
    data_sets, first_outputs = task.content.data_sets, execution.outputs[0]
    if execution.extra_outputs:
        varied_outputs, outputs = execution.extra_outputs
        yield [outputs] * len(data_sets)
        if not any(map(wire.is_identical, varied_outputs, first_outputs, strict=False)):
            return
    variations = iterate_varied_data_sets(task.case, data_sets)
    for index, varied in enumerate(itertools.islice(variations, _MAX_VARIATION_COUNT)):
        if not index and execution.extra_failure:
            yield from _confirm_crash(task, varied, execution.extra_failure)
            continue
        session = Session(worker, task.case, task.content.model, options)
        session.send_case([varied], task.case.count_runs(1), data_sets[:1])
        result = session.receive_result()
        if result.failure:
            yield from _confirm_crash(task, varied, result.failure)
        if failure := result.extra_failure:
            yield replace(failure, message=f"after a call on other inputs, {failure.message}")
        for outputs in result.extra_outputs:
            yield [outputs] * len(data_sets)
        if result.outputs and not wire.is_identical(result.outputs[0], first_outputs):
            return


def _confirm_crash(task: Task, varied: DataSet, failure: BackendError) -> Iterator[BackendError]:
    """Yield `failure` if it is a crash, and the inputs `varied` are valid for the model."""
    if failure.stage is not Stage.RUN or failure.signal not in _FAULT_SIGNALS:
        return
    from onnx_matrix.oracles.input_validity import is_valid_variation  # It imports every operator.

    if is_valid_variation(task.case, task.content, varied):
        yield replace(failure, message=f"on other valid values of its inputs, {failure.message}")
