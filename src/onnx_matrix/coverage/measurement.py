"""Measuring the coverage of a finished run, by tracing the cases that the backend computed."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case, Cost, PackedSource
from onnx_matrix.cases.content import BrokenCaseError, ModelFile
from onnx_matrix.cases.loading import open_case
from onnx_matrix.records.coverage import Coverage
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Stage
from onnx_matrix.runner.host_link import HostLink
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.processes import LOCAL, RunnerProcess, receive_until, stop_processes
from onnx_matrix.runner.remote import expand_specs, localize_plan
from onnx_matrix.runner.scheduler import choose_runner_count

_BATCH_SIZE = 32


class _Job(NamedTuple):
    plan: Plan
    cases: list[Case]
    machine_worker_count: int
    is_brief: bool

    @property
    def subject(self) -> Backend:
        return self.plan.subject


class _Message(msgspec.Struct):
    coverage: Coverage


def measure_coverage(
    plan: Plan, cases: Sequence[Case], record: Record, is_brief: bool = False
) -> Coverage:
    """Return the coverage of those of `cases` that gave outputs in `record`.

    With `is_brief`, only the suites' cases that are not heavy are traced, and of an operator's
    cases only one for each signature. Raise RunError if a runner process fails.
    """
    computed_ids = {result.case for result in record.results if result.stage is Stage.COMPARE}
    cases = [
        case
        for case in cases
        if case.id in computed_ids
        and (not is_brief or (isinstance(case.source, PackedSource) and case.cost != Cost.HEAVY))
    ]
    if is_brief and not cases:
        return Coverage()
    # Cases of one operator go to the same process, which then sees their equal signatures.
    cases.sort(key=lambda case: case.metadata.subject or case.id)
    groups = [list(x) for _, x in itertools.groupby(cases, lambda x: x.metadata.subject or x.id)]
    runner_count = 0 if plan.remotes else choose_runner_count(plan, cases) if cases else 1
    specs = expand_specs(plan.remotes) or [(LOCAL, runner_count)] * runner_count
    coverage, processes = Coverage(), list[RunnerProcess[_Message]]()
    try:
        for index, (spec, count) in enumerate(specs):
            share = [case for group in groups[index :: len(specs)] for case in group]
            job, target = _Job(plan, share, count, is_brief), f"{__name__}:run_tracing_job"
            processes.append(
                RunnerProcess(spec, target, job, _Message, plan.subject.device == "CPU")
            )
        for message in receive_until(processes, lambda _: True, "tracing"):
            coverage.add(message.coverage)
    finally:
        stop_processes(processes)
    return coverage


def run_tracing_job(job: _Job, link: HostLink) -> None:
    """Trace the cases of `job` in this runner process, and send their coverage through `link`."""
    from onnx_matrix.coverage.tracer import Tracer  # The host's start-up must not wait for onnx.

    plan, cases = job.plan, job.cases
    if plan.remotes:  # Each machine has its own copy of a corpus.
        plan, case_ids = localize_plan(plan), {case.id for case in cases}
        cases = [case for case in plan.select_cases().cases if case.id in case_ids]
    signatures: set[Hashable] = set()
    with Tracer(plan.subject, job.machine_worker_count) as tracer:
        coverage = Coverage(tracer.catalog)
        for batch in _make_batches(cases):
            with ExitStack() as stack:
                items = []
                for case in batch:
                    with suppress(BrokenCaseError):
                        model = stack.enter_context(open_case(case))[1].model
                        signature = _get_signature(case, model) if job.is_brief else case.id
                        items += [] if signature in signatures else [(case, model)]
                        signatures.add(signature)
                for features in tracer.trace_models(items):
                    coverage.add_trace(features)
    link.send_message(_Message(coverage))


def _make_batches(cases: list[Case]) -> Iterator[Sequence[Case]]:
    """Yield the small `cases` in batches, and the others alone."""
    yield from itertools.batched(
        (case for case in cases if case.cost is Cost.SMALL), _BATCH_SIZE, strict=False
    )
    yield from ([case] for case in cases if case.cost is not Cost.SMALL)


def _get_signature(case: Case, model: bytes | ModelFile) -> Hashable:
    """Return what selects the kernel of a `case` of one operator, and the id of any other."""
    from onnx_matrix.cases.metadata import iterate_type_names
    from onnx_matrix.cases.model_files import load_graph

    if not case.metadata.subject:
        return case.id
    graph = load_graph(model).graph
    return (
        *case.metadata.ops.items(),
        *(tuple(iterate_type_names(info.type)) for info in (*graph.input, *graph.output)),
        *(tensor.data_type for tensor in graph.initializer),
    )
