"""Executing cases on a worker."""

from collections.abc import Iterator, Sequence

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.run_options import DEFAULT_OPTIONS, RunOptions
from onnx_matrix.execution.session import ExecutionResult, Session
from onnx_matrix.execution.varied_inputs import iterate_varied_data_sets


def execute_batch(
    worker: Worker, cases: Sequence[tuple[Case, CaseData]], options: RunOptions = DEFAULT_OPTIONS
) -> Iterator[ExecutionResult]:
    """Yield the execution result of each of `cases`, in order, with all the runs that it requires.

    All requests are sent first, so that the worker and the host each process many cases in a row.
    Each case still has a separate timeout and output. After a crash, the rest are sent again. A
    device gets one case at a time, so that it runs no model that has fallen back to the CPU.
    A user's model with only one set of inputs is then called on others, and on that set again.
    """
    finished_count, batch_size = 0, len(cases) if worker.backend.device == "CPU" else 1
    while finished_count < len(cases):
        sessions = []
        for case, content in cases[finished_count : finished_count + batch_size]:
            sessions.append(Session(worker, case, content.model, options))
            data_sets = content.data_sets
            varied = next(iterate_varied_data_sets(case, data_sets), None)
            extra_data_sets = [varied, data_sets[0]] if varied else ()
            sessions[-1].send_case(data_sets, case.count_runs(len(data_sets)), extra_data_sets)
        for session in sessions:
            if session.is_stale:
                break
            yield session.receive_result()
            finished_count += 1


def execute_once(
    worker: Worker, case: Case, content: CaseData, options: RunOptions = DEFAULT_OPTIONS
) -> ExecutionResult:
    """Prepare the model of `content` on `worker`, and run each of its data sets once."""
    session = Session(worker, case, content.model, options)
    session.send_case(content.data_sets)
    return session.receive_result()
