"""Opening, executing and classifying batches of cases on one worker."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from onnx_matrix.cases.case import Case, Cost
from onnx_matrix.cases.content import BrokenCaseError, Outputs
from onnx_matrix.cases.loading import open_case
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.debugging import DebuggedWorker
from onnx_matrix.execution.pipeline import execute_batch, execute_once
from onnx_matrix.execution.run_options import DEFAULT_OPTIONS, RunOptions
from onnx_matrix.execution.session import ExecutionResult, count_bytes
from onnx_matrix.expectations.verdict import apply_expectation
from onnx_matrix.oracles.inputs import find_valid_inputs, save_inputs
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import FAULT_OUTCOMES, NON_FAILING_OUTCOMES, Outcome, Result
from onnx_matrix.runner import classifier
from onnx_matrix.runner.evidence import add_graph, hide_private_values, needs_graph
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.provenance import Provenance, collect_provenance
from onnx_matrix.runner.refusals import RefusalChecker
from onnx_matrix.runner.repeats import RunComparer
from onnx_matrix.runner.retries import RetryPolicy
from onnx_matrix.runner.scoring import add_scores
from onnx_matrix.runner.segments import check_segments
from onnx_matrix.runner.stale_outputs import iterate_outputs_after_other_inputs
from onnx_matrix.runner.tasks import Task, make_task
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_surrogates

_MAX_BATCHED_DATA_BYTES = 1 << 20
logger = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """One execution of a task, and its result."""

    task: Task
    execution: ExecutionResult
    result: Result


class CaseRunner:
    """Runs batches of cases on `workers`, from `plan.launch_workers(worker_count)`.

    `on_unexpected` gets each result that is held back for a retry.
    """

    def __init__(
        self,
        plan: Plan,
        worker_count: int,
        workers: list[Worker],
        on_unexpected: Callable[[Result], None] = lambda _: None,
    ) -> None:
        self._plan, self._workers, self.worker = plan, workers, workers[0]
        self._refusals = RefusalChecker(lambda: Worker(plan.subject, worker_count))
        self._retries, self._on_unexpected = RetryPolicy(), on_unexpected
        self._options = DEFAULT_OPTIONS  # Of the current batch.
        self._last_pass: Case | None = None  # A small case, which shows if the worker still works.
        self.provenance: Provenance | None = None

    def wait_until_ready(self) -> Provenance:
        """Wait for the backend to load, resolve its expectations, and return its provenance."""
        if not self.provenance:
            plan, provenance = self._plan, Provenance()
            ops = plan.subject.only_ops
            if plan.debugger is None:
                provenance = collect_provenance(*self._workers)
                ops = self.worker.wait_until_ready().ops if isinstance(ops, str) else ops  # type: ignore[assignment]
            self.only_ops = None if ops is None else {op.casefold() for op in ops}
            self._expectations = plan.resolve_expectations(
                provenance.environment.get_run_context(plan.selection)
            )
            self.provenance = provenance
        return self.provenance

    def run_batch(
        self, batch: Sequence[Case], options: RunOptions = DEFAULT_OPTIONS
    ) -> Iterator[Result]:
        """Yield the result of each case in `batch`. Those that are retried come last."""
        self.wait_until_ready()
        self._options, pending, cases = options, deque(batch), {case.id: case for case in batch}
        while pending:
            with ExitStack() as open_cases:
                tasks: list[Task] = []
                while pending and not (tasks and _must_end_batch(tasks[-1])):
                    task = self._open_task(pending.popleft(), open_cases)
                    if isinstance(task, Result):
                        yield self._apply_expectations(task)
                    else:
                        tasks.append(task)
                yield from self._run_tasks(tasks, cases, open_cases)

    def run_once(self, case: Case, stack: ExitStack) -> Attempt | Result:
        """Run `case` with no retry, and keep it open until `stack` closes.

        Return only a result if it is skipped or broken.
        """
        self.wait_until_ready()
        if isinstance(task := self._open_task(case, stack), Result):
            return task
        ((task, execution),) = self._execute_tasks([task])
        return self._classify_attempt(task, execution)

    def replace_worker(self) -> None:
        """End the subject's worker, so that the next case runs in a fresh one."""
        self.worker.end_worker()

    def request_shutdown(self) -> None:
        """Tell the workers to exit, without waiting for them. `close` must follow."""
        for worker in self._workers:
            worker.request_shutdown()

    def close(self, grace_seconds: float) -> None:
        """Stop every worker, and kill those that have not exited after `grace_seconds`."""
        for worker in self._workers:
            worker.stop_process(grace_seconds)
        self._refusals.stop_worker(grace_seconds)

    def _open_task(self, case: Case, stack: ExitStack) -> Task | Result:
        """Return `case` open until `stack` closes, or its result if it is skipped or broken."""
        is_debugged = self._plan.debugger is not None
        if not is_debugged and (reason := self._plan.subject.get_skip_reason(case)):
            return classifier.classify_skipped_case(case, reason)
        try:
            case, content = stack.enter_context(open_case(case))
            if not is_debugged and (ops := self._find_unlisted_ops(case)):
                return classifier.classify_skipped_case(case, f"not among only_ops: {ops}")
            oracle_worker = self._workers[1] if self._plan.oracle.backend else None
            return make_task(self._plan, oracle_worker, case, content, stack)
        except BrokenCaseError as error:
            return classifier.classify_broken_case(case, error)

    def _find_unlisted_ops(self, case: Case) -> str:
        """Return the operators of `case` that the backend's `only_ops` lacks, joined by commas."""
        return ", ".join(
            op
            for op in case.metadata.ops
            if self.only_ops is not None
            and self.only_ops.isdisjoint([op.casefold(), op.rpartition(".")[2].casefold()])
        )

    def _run_tasks(
        self, tasks: list[Task], cases: dict[str, Case], stack: ExitStack
    ) -> Iterator[Result]:
        """Yield the results of `tasks`. `cases` has each one's unopened case, by its id."""
        # A retry ends the worker, so it waits until every reply has been read.
        unexpected: list[Attempt] = []
        self._retries.start_batch(all(worker.is_forked for worker in self._workers))
        try:
            executions = self._execute_tasks(tasks)
            # `_classify_attempt` may run a model in segments or without the transform, so all
            # replies are read first.
            may_run = self._plan.subject.transform or any(x.case.outputs for x in tasks)
            for task, execution in list(executions) if may_run else executions:
                attempt = self._classify_attempt(task, execution)
                case, result = attempt.task.case, attempt.result
                logger.info("ran %s on %s: %s", case.id, self._plan.subject.name, result.outcome)
                if self._plan.should_retry and result.surprise:
                    unexpected.append(attempt)
                    self._on_unexpected(result)
                else:
                    yield result
                if result.outcome is Outcome.PASS and case.cost is Cost.SMALL:
                    self._last_pass = cases[case.id]
            if (
                self._retries.is_rationed
                and unexpected
                and unexpected[-1].task.case.id == tasks[-1].case.id
            ):
                self._check_worker_state(unexpected[-1].result)
            while unexpected:
                if self._retries.is_rationed:
                    # Those with no reason wait, since another retry may yet show corruption.
                    unexpected.sort(key=lambda attempt: not self._find_retry_reason(attempt))
                result = self._confirm_result(
                    unexpected[0], cases[unexpected[0].result.case], stack
                )
                del unexpected[0]
                yield result
        except BaseException as error:
            self.worker.stop_process()  # Pending replies must not be matched to later cases.
            if not isinstance(error, GeneratorExit):
                yield from (attempt.result for attempt in unexpected)
            raise

    def _execute_tasks(self, tasks: list[Task]) -> Iterator[tuple[Task, ExecutionResult]]:
        """Yield each task with its execution result. The last may get other generated inputs."""
        if (debugger := self._plan.debugger) is not None and tasks:
            self.worker = DebuggedWorker(self._plan.subject, debugger, tasks[0].content.data_sets)
        needs_inputs = debugger is None and tasks and _lacks_valid_inputs(tasks[-1])
        batch = tasks[:-1] if needs_inputs else tasks
        executions = execute_batch(self.worker, [task[:2] for task in batch], self._options)
        yield from zip(batch, executions, strict=True)
        if needs_inputs:
            case, content, subject, oracle = tasks[-1]
            case, content, execution = find_valid_inputs(
                self.worker, case, content, lambda item, _: oracle.has_signal(item), self._options
            )
            yield Task(case, content, subject, oracle.replace_inputs(case, content)), execution

    def _classify_attempt(self, task: Task, execution: ExecutionResult) -> Attempt:
        """Classify `execution`. A failure under a transform runs again without the transform."""
        result = self._classify_runs(task, execution)
        has_transform = self._plan.subject.transform and self._plan.debugger is None
        if has_transform and result.outcome not in NON_FAILING_OUTCOMES:
            logger.info("running %s again without the transform", task.case.id)
            options = self._options._replace(skips_transform=True)
            (plain_execution,) = execute_batch(self.worker, [task[:2]], options)
            untransformed = self._classify_runs(task, plain_execution, skips_transform=True)
            result = classifier.classify_transform(result, execution, untransformed)
        if self._plan.output_directory and needs_graph(result):
            result = add_graph(task, result)
        return Attempt(task, execution, self._apply_expectations(result))

    def _classify_runs(
        self, task: Task, execution: ExecutionResult, skips_transform: bool = False
    ) -> Result:
        """Return one result for all runs in `execution`, and save generated inputs that fail."""
        relaxation = self._expectations.tolerances.get(task.case.id)

        def classify_outputs(task: Task, outputs: Outputs | None) -> Result:
            one_run = execution._replace(outputs=outputs)
            return classifier.classify_execution(task, one_run, relaxation, self.worker.secrets)

        options = self._options._replace(skips_transform=True) if skips_transform else self._options
        if execution.outputs and execution.reruns:
            comparer = RunComparer(task, execution.outputs, classify_outputs)
            result = comparer.compare_runs(execution.reruns)
            if result.outcome in NON_FAILING_OUTCOMES and self._plan.debugger is None:
                later = iterate_outputs_after_other_inputs(self.worker, task, execution, options)
                if isinstance(checked := comparer.check_stale_outputs(result, later), Result):
                    result = checked
                else:
                    execution = execution._replace(outputs=None, failure=checked)
                    result = classify_outputs(task, None)
        else:
            result = classify_outputs(task, execution.outputs)
        if execution.outputs and self._plan.debugger is None and not result.relaxed:
            result = check_segments(self.worker, task, result, execution.outputs, options)
        result = classifier.classify_by_checker(task, result)
        if execution.outputs:
            result = add_scores(self._plan, task, result, execution.outputs)
        is_failure = result.outcome in FAULT_OUTCOMES or result.outcome is Outcome.INVALID
        if (
            is_failure
            and task.case.has_generated_inputs
            and result.notes
            and self._plan.output_directory
        ):
            directory = escape_surrogates(
                format_path(save_inputs(task.content, self._plan.record_directory))
            )
            result = replace(result, notes=replace(result.notes, kept=directory))
        return hide_private_values(self._plan, task.case, result)

    def _apply_expectations(self, result: Result) -> Result:
        """Return `result` with the fields that its entry in the expectation file decides."""
        return apply_expectation(result, self._expectations.find_entry(result.partial_case))

    def _check_worker_state(self, last_result: Result) -> None:
        """Run a passing case again after a refusal, since preparing may corrupt a worker too."""
        if last_result.outcome is Outcome.UNSUPPORTED and self._last_pass:
            with open_case(self._last_pass) as (case, content):
                if execute_once(self.worker, case, content, self._options).failure:
                    self._retries.has_seen_corruption = True

    def _find_retry_reason(self, attempt: Attempt) -> str:
        """Return why the policy retries `attempt`, or "" if it does not."""
        return self._retries.find_reason(attempt.result, attempt.execution.previous_case)

    def _confirm_result(self, attempt: Attempt, case: Case, stack: ExitStack) -> Result:
        """Return the final result of an unexpected `attempt` of `case`, after any retries."""
        previous_case = attempt.execution.previous_case
        has_computed_oracle = self._plan.oracle.applies_to(case)
        if has_computed_oracle and attempt.result.differences and self._find_retry_reason(attempt):
            attempt = self._reclassify_with_fresh_oracle(attempt, case, stack)
        task, _, result = attempt
        reason = result.surprise and self._retries.find_reason(result, previous_case)
        is_refusal = result.surprise and result.outcome is Outcome.UNSUPPORTED and previous_case
        if not reason and is_refusal and not self._refusals.is_refused_again(task):
            reason = "another worker did not refuse it"
        if not reason:
            return result
        logger.info("retrying %s (%s) in a fresh worker: %s", case.id, result.outcome, reason)
        run_fresh = functools.partial(self._run_in_fresh_worker, task)
        return self._apply_expectations(self._retries.retry_case(result, previous_case, run_fresh))

    def _reclassify_with_fresh_oracle(
        self, attempt: Attempt, case: Case, stack: ExitStack
    ) -> Attempt:
        """Classify `attempt` again with a fresh oracle worker, as the old one may be corrupted."""
        logger.info("asking the oracle about %s again in a fresh worker", case.id)
        self._workers[1].end_worker()
        if not isinstance(task := self._open_task(case, stack), Task):
            return attempt
        old_inputs, new_inputs = (
            [data.inputs for data in item.content.data_sets] for item in (attempt.task, task)
        )
        if wire.is_identical(old_inputs, new_inputs):
            return self._classify_attempt(task, attempt.execution)
        return Attempt(task, attempt.execution, self._run_in_fresh_worker(task, 1))

    def _run_in_fresh_worker(self, task: Task, min_run_count: int) -> Result:
        """Replace the worker, and return the result of at least `min_run_count` runs of `task`."""
        self.worker.end_worker()
        task = task._replace(case=replace(task.case, runs=max(min_run_count, task.case.runs)))
        (execution,) = execute_batch(self.worker, [task[:2]], self._options)
        return self._classify_attempt(task, execution).result


def _lacks_valid_inputs(task: Task) -> bool:
    """Return whether the inputs of `task` are generated, and no oracle has accepted them."""
    return bool(task.content.other_inputs) and not task.oracle.has_run_inputs


def _must_end_batch(task: Task) -> bool:
    """Return whether `task`, once open, has too much data or too few inputs to be followed."""
    size = sum(count_bytes([data.inputs, data.outputs]) for data in task.content.data_sets)
    return size > _MAX_BATCHED_DATA_BYTES or _lacks_valid_inputs(task)
