"""Runs a quantized model in segments, where a fault cannot hide in the noise of later layers."""

from collections.abc import Iterator

from msgspec.structs import replace

from onnx_matrix.cases.content import Outputs
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.pipeline import execute_batch
from onnx_matrix.execution.run_options import RunOptions
from onnx_matrix.oracles.oracle import Probe
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.result import REFERENCE_NAME, Result, UnverifiedReason
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.runner import classifier
from onnx_matrix.runner.evidence import add_graph
from onnx_matrix.runner.tasks import Task
from onnx_matrix.system.cache import reserve_temporary_directory

_FAILED = UnverifiedReason.SEGMENTS_FAILED


def check_segments(
    worker: Worker, task: Task, whole: Result, outputs: Outputs, options: RunOptions
) -> Result:
    """Return `whole`, the result of `outputs` for `task`, revised by its segments if it has any."""
    if whole.is_race or not any(rule.is_quantized for rule in task.case.outputs.values()):
        return whole
    result = whole
    with reserve_temporary_directory() as get_directory:
        try:
            for probes in task.oracle.iterate_probes(outputs, get_directory):
                result = _run_probes(worker, task, result, probes, options)
                # A probe that hangs would cost a timeout in each further batch.
                if result.segment or result.doubt is _FAILED:
                    break
        except UndefinedError as error:
            detail = worker.secrets.redact(f"{REFERENCE_NAME} {error}")
            return classifier.classify_unchecked_segments(result, _FAILED, detail)
    return result


def _run_probes(
    worker: Worker, task: Task, whole: Result, probes: Iterator[Probe], options: RunOptions
) -> Result:
    """Run `probes` until one has a wrong segment, or reproduces the outputs of `whole`."""
    # A case with several runs gets more threads, which can change the order of a sum.
    case, result = replace(task.case, runs=min(task.case.runs, 2), is_repeated=False), whole
    for index, (content, check_outputs) in enumerate(probes):
        ((outputs, failure, *_),) = execute_batch(worker, [(case, content)], options)
        if not outputs or {*map(len, outputs)} != {len(content.output_names)}:
            if index:
                continue
            detail = summarize_message(str(failure or "the number of outputs is wrong"))
            return classifier.classify_unchecked_segments(whole, _FAILED, detail)
        is_reproduced, segments = check_outputs(outputs)
        result = whole
        if segments:
            result = classifier.classify_segments(task, whole, segments, worker.secrets)
            if result.segment:
                return add_graph(task, result, segments.ends)
        if is_reproduced:
            return result
        result = classifier.classify_unchecked_segments(whole, UnverifiedReason.NOT_REPRODUCED)
    return result
