"""Comparing the outputs of timed calls by the same rule as those of any other call."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.cases.content import CaseData, DataSet, Outputs
from onnx_matrix.cases.decoders.calls import clear_padding, get_first_sequence
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.session import ExecutionResult
from onnx_matrix.expectations.file import ToleranceEntry
from onnx_matrix.oracles.source import Source
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import Outcome, Result, Stage
from onnx_matrix.runner import classifier
from onnx_matrix.runner.evidence import hide_private_values
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.repeats import RunComparer
from onnx_matrix.runner.tasks import Task, make_task


class TimedOutputComparer:
    """Stores, in `results`, the worst result of each case's timed calls on one backend."""

    def __init__(self, plan: Plan, tolerances: Mapping[str, ToleranceEntry] | None = None) -> None:
        """Compare with the oracle of `plan`. If `tolerances` is None, calls need only agree."""
        self.results: dict[str, Result] = {}
        self._plan, self._tolerances = plan, tolerances
        self._oracle_worker = Worker(plan.oracle.backend) if plan.oracle.backend else None
        self._first_frames: dict[str, bytes] = {}
        self._compared_digests: set[tuple[str, bytes]] = set()

    def stop_worker(self) -> None:
        """Stop the oracle's worker process, if there is one."""
        if self._oracle_worker:
            self._oracle_worker.stop_process()

    def choose_source_inputs(self, case: Case, content: CaseData) -> CaseData | None:
        """Return `content` with inputs that the export's source accepts, or None without a source.

        Raise BrokenCaseError if the source fails.
        """
        if not (self._oracle_worker and self._plan.oracle.is_source and case.needs_oracle):
            return None
        _, chosen = Source(self._oracle_worker, case, content).choose_inputs(content)
        return chosen._replace(data_sets=[x._replace(outputs=None) for x in chosen.data_sets])

    @contextmanager
    def open_case(
        self, case: Case, content: CaseData
    ) -> Iterator[Callable[[Iterable[bytes]], str]]:
        """Yield a function that compares outputs for the first sequence in `content`.

        It takes the outputs of some calls as frames, and returns the message of a mismatch or "".
        The oracle is asked only when a frame is new, which is once for a deterministic backend.
        """
        data_sets = [
            data._replace(outputs=None) if self._tolerances is None else data
            for data in get_first_sequence(content.data_sets)
        ]
        content = content._replace(data_sets=data_sets, other_inputs=None)
        timed_case = replace(
            case,
            source=InMemorySource(content),
            has_generated_inputs=False,
            runs=1,
            is_repeated=False,
        )
        with ExitStack() as stack:

            @functools.cache
            def make_comparer() -> RunComparer:
                """Return the comparer of later calls, which runs the oracle."""
                task = make_task(self._plan, self._oracle_worker, timed_case, content, stack)
                return RunComparer(
                    task,
                    _decode_outputs(self._first_frames[case.id], data_sets),
                    self._classify_outputs,
                )

            def compare_frames(frames: Iterable[bytes]) -> str:
                """Compare the new `frames`, and return the first mismatch's message or ""."""
                for frame in frames:
                    key = case.id, hashlib.sha256(frame).digest()
                    if key in self._compared_digests:
                        continue
                    self._compared_digests.add(key)
                    is_first = self._first_frames.setdefault(case.id, frame) is frame
                    comparer = make_comparer()
                    result = classifier.classify_rare_draw(
                        comparer.first_result
                        if is_first
                        else comparer.compare_run(_decode_outputs(frame, data_sets)),
                        comparer.task.oracle.steady_output_names,
                    )
                    result = hide_private_values(self._plan, case, result)
                    if result.outcome is Outcome.MISMATCH:
                        self.results[case.id] = result
                        return result.message
                    self.results[case.id] = classifier.classify_runs(
                        [self.results.get(case.id, result), result]
                    )
                return ""

            yield compare_frames

    def _classify_outputs(self, task: Task, outputs: Outputs) -> Result:
        """Return the result of one timed call of `task` that gave `outputs`."""
        execution = ExecutionResult(outputs, None, {Stage.PREPARE: 0, Stage.RUN: 0}, (), "")
        relaxation, secrets = (self._tolerances or {}).get(task.case.id), self._plan.subject.secrets
        return classifier.classify_execution(task, execution, relaxation, secrets)


def _decode_outputs(frame: bytes, data_sets: list[DataSet]) -> Outputs:
    """Return the outputs in `frame`, which has a list of them for each call of a sequence."""
    value = wire.decode(frame)[1]
    if not data_sets[0].call:
        return [value]
    return [clear_padding(row, data.call) for row, data in zip(value, data_sets, strict=True)]
