"""One process of a fuzzing campaign: it proposes graphs, runs them, and learns from them."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from random import Random

import numpy as np
from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case
from onnx_matrix.coverage.tracer import Tracer
from onnx_matrix.fuzzing.campaign import FuzzJob, FuzzStatistics, ProgressMessage
from onnx_matrix.fuzzing.corpus import Corpus
from onnx_matrix.fuzzing.guide import Baseline, Guide
from onnx_matrix.fuzzing.proposal import Proposal
from onnx_matrix.fuzzing.proposer import Proposer
from onnx_matrix.fuzzing.signatures import Signature, compute_signature
from onnx_matrix.fuzzing.steps import StepChooser
from onnx_matrix.fuzzing.transfer import unpack_files
from onnx_matrix.fuzzing.triage import Triage
from onnx_matrix.fuzzing.unsupported import UnsupportedKernels, find_excluded_operators
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.graphs import OPERATOR_NAMES
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.result import (
    FATAL_OUTCOMES,
    Outcome,
    Result,
)
from onnx_matrix.reduction.symptoms import (
    REDUCIBLE_OUTCOMES,
)
from onnx_matrix.reference.graph import Node
from onnx_matrix.runner.host_link import HostLink
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.remote import localize_backend
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system.cache import reserve_temporary_directory
from onnx_matrix.system.errors import UsageError, format_internal_error

# Results guide the search after each round, whose size does not depend on time. So a seed repeats.
_MAX_ROUND_SIZE, _ROUND_SIZE_AFTER_CRASH, _TARGET_BATCH_SECONDS = 64, 8, 0.3
_GRACE_SECONDS = 5
_MIN_TIMEOUT_SECONDS = _TRACE_TIMEOUT = 10
_TRIVIAL_GRAPH = GraphCase(
    [Node("Neg", ["x"], ["y"], {})], {}, [{"x": np.ones(2, np.float32)}], ["y"], 13
)


class FuzzWorker:
    """Fuzzes the subject of `job` on `scheduler`, and reports progress through `send_message`."""

    def __init__(
        self,
        job: FuzzJob,
        scheduler: Scheduler,
        baseline: Scheduler | None,
        send_message: Callable[[ProgressMessage], None],
        tracers: Sequence[Tracer] = (),
    ) -> None:
        """`tracers` are for the subject and any `baseline`. Without them the search is blind."""
        self._job, self._baseline, self._send_message = job, baseline, send_message
        self._random = Random(f"{job.seed} {job.worker_index}")
        allowed_ops = _get_allowed_operators(job, scheduler)
        self._unsupported = UnsupportedKernels(
            self._random, allowed_ops, job.subject.vendor_domains
        )
        corpus, steps = Corpus(self._random), StepChooser()
        self._proposer = Proposer(
            self._random,
            corpus,
            steps if tracers else None,
            self._unsupported,
            job.ops,
            allowed_ops,
            job.seeds,
        )
        self._statistics, self._graph_count = FuzzStatistics(), 0
        _ = baseline and baseline.provenance  # Waits for the baseline's worker to start.
        timeout = _choose_timeout(job.subject, scheduler)
        self._scheduler = scheduler.copy_with_options(timeout=timeout)
        self._guide = None
        if tracers:
            pair = Baseline(self._scheduler, baseline, tracers[1]) if baseline else None
            self._guide = Guide(self._random, corpus, steps, tracers[0], pair)
        self._triage = Triage(
            job, self._scheduler, baseline, send_message, timeout, allowed_ops, self._guide
        )
        self._batch_size, self._start_time = 1, time.monotonic()

    def run_until_deadline(self) -> None:
        """Run rounds of graphs and learn from each, until the time budget expires."""
        round_size, deadline = 1, self._start_time + self._job.budget
        while time.monotonic() < deadline:
            outcomes = list(self._run_round(round_size, deadline))
            for proposal, _, result in outcomes:
                self._unsupported.record_result(proposal.kernels, result)
            if self._guide and time.monotonic() < deadline:
                with self._count_internal_errors():
                    self._guide.learn_from_passes(
                        (proposal, case)
                        for proposal, case, result in outcomes
                        if result.outcome is Outcome.PASS
                    )
            self._send_statistics()
            has_crashed = any(result.outcome in FATAL_OUTCOMES for *_, result in outcomes)
            max_size = _ROUND_SIZE_AFTER_CRASH if has_crashed else _MAX_ROUND_SIZE
            round_size = min(max_size, 2 * round_size)

    def _run_round(self, size: int, deadline: float) -> Iterator[tuple[Proposal, Case, Result]]:
        """Run up to `size` graphs in batches until `deadline`, and triage their failures."""
        crash_counts = self._triage.crash_counts.copy()  # As they are before this round.
        while size and (start_time := time.monotonic()) < deadline:
            count = min(size, self._batch_size)
            size -= count
            batch = list(self._propose_batch(count, crash_counts))
            results = list(self._scheduler.run_cases([case for _, case in batch]))
            target_size = int(count * _TARGET_BATCH_SECONDS / (time.monotonic() - start_time))
            self._batch_size = max(1, min(_MAX_ROUND_SIZE, 2 * self._batch_size, target_size))
            triage_deadline = max(deadline, time.monotonic()) + _GRACE_SECONDS
            for (proposal, case), result in zip(batch, results, strict=True):
                self._update_statistics(proposal.graph_case, result)
                self._graph_count += 1
                # An unsupported graph is a failure too, if the baseline computes it.
                is_failure = result.outcome in REDUCIBLE_OUTCOMES or (
                    self._baseline and result.outcome is Outcome.UNSUPPORTED
                )
                if is_failure and self._triage.passes_on_baseline(case):
                    with self._count_internal_errors(has_failure=True):
                        is_late = time.monotonic() > triage_deadline
                        self._triage.triage_failure(proposal, result, self._graph_count, is_late)
                yield proposal, case, result
            self._send_statistics()

    def _propose_batch(
        self, max_size: int, crash_counts: Counter[Signature]
    ) -> Iterator[tuple[Proposal, Case]]:
        """Yield up to `max_size` graphs with their cases, and few that are like `crash_counts`."""
        for _ in range(max_size):
            with self._count_internal_errors():
                if proposal := self._proposer.propose_graph():
                    # A restart after a crash costs as much as hundreds of graphs.
                    crash_count = _count_matching_crashes(proposal.graph_case, crash_counts)
                    if self._random.random() * crash_count**3 < 1:
                        yield proposal, proposal.make_case()

    def _send_statistics(self) -> None:
        """Send the statistics and the coverage since the previous call."""
        if self._guide:
            self._statistics.coverage = self._guide.take_coverage()
        self._statistics.add(self._triage.take_statistics())
        self._send_message(ProgressMessage(self._statistics))
        self._statistics = FuzzStatistics()

    @contextmanager
    def _count_internal_errors(self, has_failure: bool = False) -> Iterator[None]:
        """Suppress and count a programming error. With `has_failure`, count it as unexplained too.

        One graph in millions may trigger a bug in onnx-matrix, which must not end a long campaign.
        """
        try:
            yield
        except (
            LookupError,
            AttributeError,
            TypeError,
            ValueError,
            ArithmeticError,
            MemoryError,
        ) as error:
            self._statistics.unexplained_count += has_failure
            self._statistics.internal_error_count += 1
            self._statistics.internal_error = format_internal_error(error)

    def _update_statistics(self, graph_case: GraphCase, result: Result) -> None:
        """Count the outcome of `result`, and the nodes of `graph_case` if it was compared.

        Keep the message of the first graph that was not.
        """
        statistics = self._statistics
        statistics.outcome_counts[result.outcome] = (
            statistics.outcome_counts.get(result.outcome, 0) + 1
        )
        if result.outcome is Outcome.PASS or result.outcome in REDUCIBLE_OUTCOMES:
            statistics.node_count += len(graph_case.nodes)
            statistics.ops.update(node.op for node in graph_case.nodes)
        elif not statistics.rejection_message:
            statistics.rejection_message = summarize_message(result.message)


def _count_matching_crashes(graph_case: GraphCase, crash_counts: Counter[Signature]) -> int:
    """Return the sum of `crash_counts` over the signatures that `graph_case` contains."""
    if not crash_counts:
        return 0
    signature = compute_signature(graph_case, graph_case.nodes)
    return sum(count for known, count in crash_counts.items() if known <= signature)


def _choose_timeout(subject: Backend, scheduler: Scheduler) -> float:
    """Return the timeout of `subject` if it has one, or else derive one from a trivial graph.

    With the default timeout, one hang could consume the entire budget. A device keeps it all the
    same: its driver compiles kernels on first use, which takes seconds for some and not for others.
    """
    if subject.timeout is None and subject.device == "CPU":
        result = scheduler.run_case(_TRIVIAL_GRAPH.prune_and_evaluate().make_case("graph"))
        if result.outcome is Outcome.PASS:
            return min(subject.get_timeout(), max(_MIN_TIMEOUT_SECONDS, 100 * result.seconds))
    return subject.get_timeout()


def _get_allowed_operators(job: FuzzJob, scheduler: Scheduler) -> list[str] | None:
    """Return the operators of the backend's `only_ops` that can be generated, if it has any."""
    if excluded := sorted(find_excluded_operators(job.subject.vendor_domains) & set(job.ops)):
        raise UsageError(
            f"--op {excluded[0]}: it is not in the vendor_domains of {job.subject.name}"
        )
    if (only_ops := scheduler.get_only_ops()) is None:
        return None
    allowed = [op for op in OPERATOR_NAMES if op.casefold() in only_ops]
    if excluded := [op for op in job.ops if op not in allowed]:
        raise UsageError(f"--op {excluded[0]}: it is not among the only_ops of {job.subject.name}")
    if not allowed:
        raise UsageError(f"fuzz can generate none of the only_ops of {job.subject.name}")
    return allowed


def run_fuzz_job(job: FuzzJob, link: HostLink) -> None:
    """Run `job` in this runner process, and report its progress through `link`."""

    def start_scheduler(backend: Backend) -> Scheduler:
        """Return a scheduler for `backend`, which `stack` closes."""
        backend = localize_backend(backend, job.defaults_directory)
        plan = Plan(subject=backend, should_retry=False)
        return stack.enter_context(Scheduler(plan, machine_worker_count=job.worker_count))

    with ExitStack() as stack, np.errstate(all="ignore"):
        if job.archives:
            root = stack.enter_context(reserve_temporary_directory())()
            (output_directory := root / "findings").mkdir()
            job = replace(
                job,
                expectations_directory=str(unpack_files(job.archives[0], root / "expectations")),
                output_directory=str(unpack_files(job.archives[1], output_directory)),
                staging_directory=str(root),
            )
        subject = start_scheduler(job.subject)
        baseline = start_scheduler(job.baseline) if job.baseline else None
        tracers = [
            stack.enter_context(Tracer(item.get_loaded_subject(), job.worker_count, _TRACE_TIMEOUT))
            for item in ([] if job.is_blind else filter(None, [subject, baseline]))
        ]
        FuzzWorker(job, subject, baseline, link.send_message, tracers).run_until_deadline()
    link.send_message(ProgressMessage(is_done=True))
