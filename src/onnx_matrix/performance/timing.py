"""Measuring the time and memory of models on several targets, and their ratios to a baseline.

The targets are interleaved, one worker at a time, so that machine noise affects them equally.
Two processes that run one model differ by about a percent throughout their lifetimes. So a ratio
is estimated over rounds, each with fresh workers and several samples of each target.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import BrokenCaseError, CaseData, DataSet
from onnx_matrix.cases.decoders.calls import get_first_sequence
from onnx_matrix.cases.loading import open_case
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.execution.session import Session
from onnx_matrix.oracles.inputs import find_valid_inputs
from onnx_matrix.oracles.model_pair import open_pair
from onnx_matrix.performance.intervals import is_conclusive
from onnx_matrix.performance.rounds import MIN_ROUNDS, Round, compute_timing
from onnx_matrix.performance.timed_outputs import TimedOutputComparer
from onnx_matrix.protocol.messages import TimingSample
from onnx_matrix.records.result import Outcome, Result, Stage, Timing, UnverifiedReason
from onnx_matrix.runner.plan import Plan
from onnx_matrix.system.text import format_count, print_notice

# These apply to each target in each round.
_MIN_SAMPLES, _MAX_SAMPLES, _SAMPLING_BUDGET_SECONDS = 3, 12, 1.5
_SAMPLE_SECONDS, _WARM_UP_SECONDS = 0.008, 0.03
_MAX_ROUNDS, _MODEL_BUDGET_SECONDS = 16, 40
_MAX_INTERVAL_WIDTH = 0.06  # An interval of this relative width needs no further round.


class BenchmarkTarget(NamedTuple):
    """A backend to time, under the name `label`."""

    label: str
    backend: Backend
    original: Case | None = None  # If set, it runs this model instead of each case's model.
    comparer: TimedOutputComparer | None = None  # By default, its calls must only agree.


class PerformanceLimits(NamedTuple):
    """The maximum ratios of time and of peak memory to the baseline's. None means no limit."""

    slowdown: float | None = None
    memory_growth: float | None = None


class _InputFinder:
    """Finds valid generated inputs for each model, once, on a worker that is not timed."""

    def __init__(self, backend: Backend, comparer: TimedOutputComparer) -> None:
        self.worker, self._data_sets = Worker(backend), dict[str, list[DataSet]]()
        self._comparer = comparer

    def find_data_sets(self, case: Case, content: CaseData) -> list[DataSet]:
        """Return the first valid data set or sequence for `case`, cached by its id."""
        if case.id not in self._data_sets:
            content = (
                self._comparer.choose_source_inputs(case, content)
                or find_valid_inputs(self.worker, case, content).content
            )
            self._data_sets[case.id] = get_first_sequence(content.data_sets)
        return self._data_sets[case.id]


def should_be_timed(result: Result) -> bool:
    """Return whether `result` passed, or has outputs that could not be verified.

    A case that fails even without the backend's transform is not timed.
    """
    is_uncompared = result.outcome is Outcome.UNVERIFIED and result.stage is Stage.COMPARE
    return result.outcome is Outcome.PASS or (
        is_uncompared and result.doubt is not UnverifiedReason.UNTRANSFORMED
    )


def measure_timings(
    targets: Sequence[BenchmarkTarget],
    cases: Sequence[tuple[Case, Sequence[int]]],
    thread_count: int = 1,
    limits: PerformanceLimits | None = None,
) -> dict[str, dict[int, Timing | str]]:
    """Return timings by case id and target index, or an error message where a target failed.

    Each item of `cases` has the indices of the `targets` to time it on. Ratios are to target 0.
    Without `limits` there is one round. With them, rounds continue until each ratio's interval
    excludes its limit, or is narrow if no limit is set, or until the budget is spent.
    """
    rounds: defaultdict[tuple[str, int], list[Round]] = defaultdict(list)
    timings: dict[str, dict[int, Timing | str]] = {case.id: {} for case, _ in cases}
    elapsed = dict.fromkeys(timings, 0.0)
    pending = [(case, list(indices)) for case, indices in cases if indices]
    print_notice(
        f"Timing {format_count(len(pending), 'model')} on {format_count(thread_count, 'thread')}"
    )
    comparers = [
        target.comparer or TimedOutputComparer(Plan(subject=target.backend)) for target in targets
    ]
    input_finder = _InputFinder(targets[0].backend, comparers[-1])
    for round_index in range(_MAX_ROUNDS):
        with ExitStack() as stack:
            workers = [
                stack.enter_context(Worker(target.backend, timing_thread_count=thread_count))
                for target in targets
            ]
            stack.enter_context(input_finder.worker)
            for comparer in comparers:
                stack.callback(comparer.stop_worker)
            active_workers = [
                workers[index]
                for index in sorted({index for _, indices in pending for index in indices})
            ]
            for step in (Worker.launch_process, Worker.wait_until_ready):
                for worker in active_workers:
                    step(worker)
            for case, indices in pending:
                started = time.monotonic()
                order = indices[:: -1 if round_index % 2 else 1]
                for index, measurement in _measure_round(
                    case, targets, workers, comparers, order, input_finder
                ).items():
                    if isinstance(measurement, str):
                        timings[case.id][index] = measurement
                        indices.remove(index)
                    else:
                        rounds[case.id, index].append(measurement)
                elapsed[case.id] += time.monotonic() - started
                baseline_rounds = rounds[case.id, 0] if 0 in indices else []
                timings[case.id] |= {
                    index: compute_timing(
                        rounds[case.id, index],
                        baseline_rounds if index else [],
                        targets[0].label,
                        (targets[0].backend, targets[index].backend),
                    )
                    for index in indices
                }
        pending = [
            (case, indices)
            for case, indices in pending
            if limits
            and indices
            and (
                round_index + 1 < MIN_ROUNDS
                or (
                    elapsed[case.id] < _MODEL_BUDGET_SECONDS
                    and not _are_conclusive(timings[case.id], limits)
                )
            )
        ]
        if not pending:
            break
    return timings


def _are_conclusive(timings: dict[int, Timing | str], limits: PerformanceLimits) -> bool:
    """Return whether the ratios in `timings` are conclusive: those with a limit, or else all."""
    return all(
        is_conclusive(ratio, limit, _MAX_INTERVAL_WIDTH)
        for timing in timings.values()
        if isinstance(timing, Timing)
        for ratio, limit in zip((timing.slowdown, timing.memory_growth), limits, strict=True)
        if ratio and (limit or not any(limits))
    )


@contextmanager
def _open_models(
    case: Case, targets: Sequence[BenchmarkTarget], input_finder: _InputFinder
) -> Iterator[list[tuple[Case, CaseData]]]:
    """Yield the open case and data that each of `targets` runs, all with the same inputs."""
    with ExitStack() as stack:
        case, content = stack.enter_context(open_case(case))
        original = next((target.original for target in targets if target.original), None)
        pair = stack.enter_context(open_pair(case, content, original)) if original else None
        source = (pair.original, pair.original_content) if pair else (case, content)
        if source[1].other_inputs:
            source = source[0], source[1]._replace(data_sets=input_finder.find_data_sets(*source))
        copy = (case, pair.convert_to_copy(source[1])) if pair else source
        yield [source if target.original else copy for target in targets]


def _measure_round(
    case: Case,
    targets: Sequence[BenchmarkTarget],
    workers: list[Worker],
    comparers: list[TimedOutputComparer],
    order: list[int],
    input_finder: _InputFinder,
) -> dict[int, Round | str]:
    """Return one round of `case`, or an error message, for each target index in `order`."""
    measurements: dict[int, Round | str] = {}
    sessions: dict[int, Session] = {}
    samples: defaultdict[int, list[TimingSample]] = defaultdict(list)

    @contextmanager
    def catch_backend_error(index: int) -> Iterator[None]:
        """On BackendError, store its message for target `index`, and stop timing that target."""
        try:
            yield
        except BackendError as error:
            measurements[index] = str(error)
            sessions.pop(index, None)

    def take_sample(index: int, seconds: float) -> TimingSample:
        """Return a sample of target `index`. Raise BackendError if its outputs mismatch."""
        sample = sessions[index].take_timing_sample(
            get_first_sequence(models[index][1].data_sets), seconds
        )
        if message := compare_functions[index](sample.frames):
            sessions[index].release_model()
            raise BackendError(Outcome.MISMATCH, Stage.COMPARE, message)
        return sample._replace(frames=[])

    try:
        with _open_models(case, targets, input_finder) as models, ExitStack() as stack:
            compare_functions = {
                index: stack.enter_context(comparers[index].open_case(*models[index]))
                for index in order
            }
            for index in order:
                with catch_backend_error(index):
                    session = sessions[index] = Session(
                        workers[index], models[index][0], models[index][1].model
                    )
                    session.prepare_model()
                    load_seconds, first_sample = session.last_reply.seconds, take_sample(index, 0)
                    take_sample(index, _WARM_UP_SECONDS)
                    threads = session.last_reply.threads
                    measurements[index] = Round(
                        load_seconds,
                        first_sample.durations[0],
                        threads,
                        first_sample.uses_gpu,
                        samples[index],
                        models[index][1].data_sets[0].call,
                    )
            deadline = time.monotonic() + _SAMPLING_BUDGET_SECONDS * len(order)
            for sample_index in range(_MAX_SAMPLES):
                if sample_index >= _MIN_SAMPLES and time.monotonic() > deadline:
                    break
                for index in list(sessions)[:: -1 if sample_index % 2 else 1]:
                    with catch_backend_error(index):
                        samples[index].append(take_sample(index, _SAMPLE_SECONDS))
            for index in list(sessions):
                with catch_backend_error(index):
                    sessions[index].release_model()
    except BrokenCaseError as error:
        return dict.fromkeys(order, str(error))
    return measurements
