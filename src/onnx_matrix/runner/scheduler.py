"""Distributing cases among case runners, which are processes if there are several."""

import copy
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, Self

from onnx_matrix.backends import machine
from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case, Cost
from onnx_matrix.cases.content import CaseData
from onnx_matrix.execution.client import BackendError
from onnx_matrix.execution.run_options import DEFAULT_OPTIONS
from onnx_matrix.records.result import Result
from onnx_matrix.runner.host_link import GRACE_SECONDS
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.pool import RunnerPool
from onnx_matrix.runner.processes import LOCAL
from onnx_matrix.runner.provenance import Provenance
from onnx_matrix.runner.remote import expand_specs

# Modules that import numpy are imported in the methods, so that the workers can start first.
if TYPE_CHECKING:
    from onnx_matrix.oracles.computed import OracleOutputs
    from onnx_matrix.runner.case_runner import CaseRunner

_MAX_BATCH_SIZE = 32


class Scheduler(AbstractContextManager["Scheduler"]):
    """Runs cases under a plan. Its workers start at once, and are reused by every call."""

    def __init__(
        self,
        plan: Plan,
        runner_count: int = 1,
        machine_worker_count: int = 0,
        in_process: bool = True,
    ) -> None:
        """Start `runner_count` local case runners, or instead one for each of the plan's remotes.

        `machine_worker_count` also counts the workers of other schedulers, if there are any. With
        `in_process`, a single local runner is part of this process. Only such a runner takes
        `RunOptions`, and serves the methods that ask the subject directly.
        """
        self._plan, self._options = plan, DEFAULT_OPTIONS
        worker_count = machine_worker_count or runner_count
        self._runners: CaseRunner | RunnerPool
        if runner_count == 1 and in_process and not plan.remotes:
            workers = plan.launch_workers(worker_count)
            # Imported here, so that numpy loads while the workers load their backend.
            from onnx_matrix.runner.case_runner import CaseRunner

            self._runners = self._local_runner = CaseRunner(plan, worker_count, workers)
            self._runner_count = 1
            return
        for backend in () if plan.remotes else plan.backends:  # Installed once, before the runners.
            machine.find_required_gpu(backend)
            machine.ensure_interpreter(backend)
            machine.list_environments(backend)
        specs = expand_specs(plan.remotes) or [(LOCAL, worker_count)] * runner_count
        self._runners, self._runner_count = RunnerPool(plan, specs), len(specs)

    @classmethod
    def from_cases(cls, plan: Plan, cases: Sequence[Case]) -> Self:
        """Return a scheduler with the plan's worker count, or a default that suits `cases`."""
        return cls(plan, choose_runner_count(plan, cases))

    def copy_with_options(self, **changes: Any) -> Self:
        """Return a scheduler on the same workers, with `changes` applied to its `RunOptions`."""
        scheduler = copy.copy(self)
        scheduler._options = self._options._replace(**changes)
        return scheduler

    def get_backend_options(self, case: Case) -> dict[str, Any]:
        """Return the options with which the subject prepares `case`."""
        return self._plan.subject.resolve_rule(case).options | self._options.backend_options

    @property
    def provenance(self) -> Provenance:
        """The provenance of the workers. If none has started yet, this waits for one."""
        return self._runners.wait_until_ready()

    @property
    def optimizers(self) -> list[str]:
        """The backend's optimisers that an option can disable, in the order of their use."""
        return list(self._local_runner.worker.wait_until_ready().optimizers)

    def get_loaded_subject(self) -> Backend:
        """Return the subject without the inherited `levels` and `lossy` that its adapter lacks."""
        self._local_runner.worker.wait_until_ready()
        return self._local_runner.worker.backend

    def get_only_ops(self) -> set[str] | None:
        """Return the backend's `only_ops` in lower case, or None if it takes every operator."""
        self._local_runner.wait_until_ready()
        return self._local_runner.only_ops

    def run_cases(self, cases: Iterable[Case]) -> Generator[Result]:
        """Yield each case's result as it finishes, consuming `cases` lazily.

        If the caller stops early or is interrupted, all cases in progress are halted.
        """
        # After a crash, a batch's later cases are sent again, and their hooks would run twice.
        has_hooks = self._plan.subject.set_up or self._plan.subject.tear_down
        batches = _make_batches(cases, self._runner_count, 1 if has_hooks else _MAX_BATCH_SIZE)
        if isinstance(self._runners, RunnerPool):
            yield from self._runners.run_batches(batches)
        else:
            for batch in batches:
                yield from self._local_runner.run_batch(batch, self._options)

    def run_case(self, case: Case) -> Result:
        """Run `case`, and return its result."""
        (result,) = self.run_cases([case])
        return result

    def compute_expected_outputs(self, case: Case, content: CaseData) -> OracleOutputs:
        """Return what the subject computes, as the expected outputs for some other backend."""
        from onnx_matrix.oracles.computed import OracleOutputs

        return OracleOutputs(self._local_runner.worker, case, content)

    def compute_outputs(self, case: Case, content: CaseData) -> list[list[Any]] | None:
        """Return the subject's outputs for each data set, uncompared, or None if it gives none."""
        from onnx_matrix.execution.pipeline import execute_once

        return execute_once(self._local_runner.worker, case, content, self._options).outputs

    def transform_model(self, case: Case, content: CaseData) -> bytes | None:
        """Return the model after the subject's transform, or None if that fails."""
        from onnx_matrix.execution.session import Session

        with suppress(BackendError):
            return Session(
                self._local_runner.worker, case, content.model, self._options
            ).convert_model()
        return None

    def replace_worker(self) -> None:
        """End the subject's worker, so that the next case runs in a fresh one."""
        self._local_runner.replace_worker()

    def request_shutdown(self) -> None:
        """Tell the workers to exit, without waiting for them. `close` must follow."""
        self._runners.request_shutdown()

    def close(self, grace_seconds: float = GRACE_SECONDS) -> None:
        """Stop the workers, killing them after `grace_seconds`. A later run starts fresh ones."""
        if grace_seconds:
            self.request_shutdown()
        self._runners.close(grace_seconds)

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(0 if error_type else GRACE_SECONDS)


def choose_runner_count(plan: Plan, cases: Sequence[Case]) -> int:
    """Return the plan's worker count, or else a default that suits `cases` and the machine."""
    if plan.worker_count is not None or plan.remotes:
        return max(1, min(plan.worker_count or 1, len(cases)))
    return machine.compute_default_worker_count(cases, plan.backends)


def get_schedule_key(case: Case) -> bool:
    """Return a sort key that puts heavy cases first, so that none delays the end of a run."""
    return case.cost is not Cost.HEAVY


def _make_batches(cases: Iterable[Case], runner_count: int, max_size: int) -> Iterator[list[Case]]:
    """Yield `cases` in order: small ones in batches of up to `max_size`, and others alone.

    Batches shrink towards the end, so that several case runners finish together.
    """
    remaining, pending = iter(cases), deque[Case]()
    while True:
        pending.extend(itertools.islice(remaining, 0 if pending else 1))
        if not pending:
            return
        if pending[0].cost is not Cost.SMALL or max_size == 1:
            yield [pending.popleft()]
            continue
        pending.extend(itertools.islice(remaining, 4 * runner_count * max_size - len(pending)))
        size = len(pending) // (4 * runner_count) if runner_count > 1 else max_size
        candidates = itertools.islice(pending, max(1, size))
        small_count = sum(
            1 for _ in itertools.takewhile(lambda case: case.cost is Cost.SMALL, candidates)
        )
        yield [pending.popleft() for _ in range(small_count)]
