"""A pool of runner processes, each of which loads, runs and compares batches of cases."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case
from onnx_matrix.records.result import Result
from onnx_matrix.runner.host_link import GRACE_SECONDS, HostLink, logger
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.processes import (
    RunnerProcess,
    stop_processes,
    wait_for_messages,
)
from onnx_matrix.runner.provenance import Provenance
from onnx_matrix.runner.remote import localize_plan
from onnx_matrix.system.errors import RunError


class _Job(NamedTuple):
    plan: Plan
    machine_worker_count: int

    @property
    def subject(self) -> Backend:
        return self.plan.subject


class _Message(msgspec.Struct, array_like=True, gc=False):
    result: Result | None = None
    provenance: Provenance | None = None  # In a process's first message.
    is_provisional: bool = False  # Whether `result` is unexpected, and its retry is still to come.


class _Slot:
    """One runner process at a time for `spec`, and the cases that it has not finished."""

    def __init__(self, spec: str, job: _Job) -> None:
        self._spec, self._job = spec, job
        self.pending: dict[str, Case] = {}
        self.provisional: dict[str, Result] = {}  # By the id of a pending case.
        self.has_died = False  # While running the current batch.
        self.start_process()

    def start_process(self) -> None:
        """Start a new process, and send it the pending cases."""
        may_fork = all(backend.device == "CPU" for backend in self._job.plan.backends)
        target = f"{__name__}:serve_batches"
        self.process = RunnerProcess(self._spec, target, self._job, _Message, may_fork)
        if self.pending:
            self.process.send_request(list(self.pending.values()))


class RunnerPool:
    """Runs batches under `plan` in one process for each of `specs`.

    Each is an execnet specification or LOCAL, with the number of workers on its machine.
    """

    def __init__(self, plan: Plan, specs: Sequence[tuple[str, int]]) -> None:
        self._plan, self._specs = plan, specs
        self._provenance: Provenance | None = None
        self._slots: list[_Slot] = []
        self._start_processes()

    def wait_until_ready(self) -> Provenance:
        """Return the provenance of the workers, once the first has loaded its backend."""
        while not self._provenance:
            self._start_processes()
            results = list(self._receive_results())
            assert not results, "a process sends its provenance before any result"
        return self._provenance

    def run_batches(self, batches: Iterator[list[Case]]) -> Iterator[Result]:
        """Yield the results of `batches`. If that is cut short, stop every process."""
        self._start_processes()
        try:
            while True:
                for slot in self._slots:
                    if not slot.pending and (batch := next(batches, None)):
                        slot.pending, slot.has_died = {case.id: case for case in batch}, False
                        slot.process.send_request(batch)
                if not any(slot.pending for slot in self._slots):
                    return
                yield from self._receive_results()
        except BaseException as error:
            finished = self._stop_processes()
            if not isinstance(error, GeneratorExit):
                yield from finished
            raise

    def request_shutdown(self) -> None:
        """Tell the processes to exit, without waiting for them. `close` must follow."""
        for slot in self._slots:
            slot.process.send_request(None)

    def close(self, _grace_seconds: float) -> None:
        """Stop the processes. Those that `request_shutdown` has reached exit by themselves."""
        self._stop_processes()

    def _start_processes(self) -> None:
        """Start the processes, unless they are running."""
        for spec, count in self._specs[len(self._slots) :]:
            self._slots.append(_Slot(spec, _Job(self._plan, count)))

    def _stop_processes(self) -> list[Result]:
        """Stop the processes, and return the results that they had finished and not delivered."""
        slots, self._slots = self._slots, []
        results = {case: item for slot in slots for case, item in slot.provisional.items()}
        for message in stop_processes([slot.process for slot in slots]):
            if self._provenance and message.provenance:
                if message.provenance.build_key != self._provenance.build_key:
                    return []
            elif message.provenance:
                self._provenance = message.provenance
            if message.result:
                results[message.result.case] = message.result
        return list(results.values())

    def _receive_results(self) -> Iterator[Result]:
        """Wait for messages, and yield their results.

        A process's death is not an outcome, so its cases run again in a new one. Raise RunError if
        that dies too, if a failure was awaiting its retry (it may not occur again), or if two
        workers have different builds.
        """
        ready = wait_for_messages([slot.process for slot in self._slots])
        for slot in (slot for slot in self._slots if slot.process in ready):
            try:
                for message in slot.process.receive_messages():
                    if provenance := message.provenance:
                        self._provenance = self._provenance or provenance
                        provenance.check_same_as(self._provenance, self._plan.subject.name)
                    if (result := message.result) and message.is_provisional:
                        slot.provisional[result.case] = result
                    elif result:
                        del slot.pending[result.case]
                        slot.provisional.pop(result.case, None)
                        yield result
            except EOFError:
                stop_processes([slot.process])
                name = f"the worker {slot.process.spec}" if slot.process.spec else "a runner"
                logger.info("lost %s, with %d cases pending", name, len(slot.pending))
                if case_id := next(iter(slot.provisional), ""):
                    raise RunError(f"{name} died before it had retried {case_id}") from None
                if slot.has_died:
                    task = f"running {next(iter(slot.pending))}" if slot.pending else "starting"
                    raise RunError(f"{name} died twice while {task}") from None
                slot.has_died = True
                slot.start_process()


def serve_batches(job: _Job, link: HostLink) -> None:
    """Run each batch that `link` receives, and send back its results. This is a runner's job."""
    plan, local_cases = job.plan, {}
    if plan.remotes:
        # Each machine has its own copy of a corpus, so a case's location may differ.
        plan = localize_plan(plan)
        local_cases = {case.id: case for case in plan.select_cases().cases}
    workers = plan.launch_workers(job.machine_worker_count)
    # Imported here, so that numpy loads while the workers load their backend.
    from onnx_matrix.runner.case_runner import CaseRunner

    def send_provisional(result: Result) -> None:
        """Send `result` at once, so that the host has it even if this process dies."""
        link.send_message(_Message(result, is_provisional=True))
        link.flush()

    runner = CaseRunner(plan, job.machine_worker_count, workers, send_provisional)
    grace_seconds = 0
    try:
        link.send_message(_Message(provenance=runner.wait_until_ready()))
        while batch := link.receive_request():
            for result in runner.run_batch([local_cases.get(case.id, case) for case in batch]):
                link.send_message(_Message(result, is_provisional=link.is_interrupted))
        runner.request_shutdown()
        grace_seconds = GRACE_SECONDS
    finally:
        runner.close(grace_seconds)
