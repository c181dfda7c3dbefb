"""The scheduler's batching of cases and its reuse of workers."""

import itertools
import os
from contextlib import closing

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_memory_cases import generate_cases
from msgspec.structs import replace
from support import FAKES_DIRECTORY

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case, Cost
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler, _make_batches

PLAN = Plan(subject=Backend(name="good", adapter=str(FAKES_DIRECTORY / "faulty.py")))


@pytest.mark.parametrize("worker_count", [1, 2])
def test_scheduler_consumes_cases_lazily_and_reuses_workers(worker_count):
    environment, generated_indices = dict(os.environ), []
    with Scheduler(replace(PLAN, should_retry=False), worker_count) as scheduler:
        results = list(scheduler.run_cases(itertools.islice(generate_cases([]), 40)))
        workers = set(psutil.Process().children(recursive=True))
        assert [result.case for result in results if result.surprise] == ["3"]
        assert len(results) == 40
        assert len(list(scheduler.run_cases(itertools.islice(generate_cases([]), 40)))) == 40
        assert set(psutil.Process().children(recursive=True)) == workers

        with closing(scheduler.run_cases(generate_cases(generated_indices))) as result_stream:
            assert len(list(itertools.islice(result_stream, 50))) == 50
        assert len(generated_indices) < 2000
        assert scheduler.run_case(next(generate_cases([]))).outcome == "pass"
    assert dict(os.environ) == environment


@given(st.lists(st.sampled_from(Cost), max_size=400), st.integers(1, 4))
def test_batches_preserve_cases_and_group_only_small_ones(costs, worker_count):
    cases = [Case(id=str(index), suite="", cost=cost) for index, cost in enumerate(costs)]
    batches = list(_make_batches(cases, worker_count, 32))
    assert [case for batch in batches for case in batch] == cases
    assert all(
        len(batch) == 1 or (len(batch) <= 32 and {case.cost for case in batch} == {Cost.SMALL})
        for batch in batches
    )
