"""Timing the models of finished runs, and adding the timings to their records."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from onnx_matrix.cases.case import Case
from onnx_matrix.performance.timed_outputs import TimedOutputComparer
from onnx_matrix.performance.timing import (
    BenchmarkTarget,
    PerformanceLimits,
    measure_timings,
    should_be_timed,
)
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Result, Timing
from onnx_matrix.runner.classifier import classify_timed_calls
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.runs import apply_current_expectations, update_stored_results


class TimedRecords(NamedTuple):
    """Records with timings added, the failures during timing, and the original model's timings."""

    records: list[Record]
    failures: list[tuple[str, str, str]]  # The case id, the target's label and the error message.
    original_timings: dict[str, Timing]  # By the case id of the changed copy.


def add_timings(
    plans: Sequence[Plan],
    records: Sequence[Record],
    cases: Sequence[Case],
    thread_count: int,
    limits: PerformanceLimits | None,
) -> TimedRecords:
    """Time `cases` on the backend of each plan, and update its record, also on disk.

    Ratios are to the original model if the plans have one, and otherwise to the first backend.
    `limits` is as for `measure_timings`.
    """
    comparers = [
        TimedOutputComparer(plan, plan.resolve_expectations(record.header.run_context).tolerances)
        for plan, record in zip(plans, records, strict=True)
    ]
    targets = [
        BenchmarkTarget(plan.subject.name, plan.subject, comparer=comparer)
        for plan, comparer in zip(plans, comparers, strict=True)
    ]
    if original := plans[0].oracle.original:
        backend = plans[0].oracle.backend or plans[0].subject
        targets.insert(0, BenchmarkTarget(f"the original {original.id}", backend, original))
    offset = len(targets) - len(plans)
    eligible_ids = [
        {result.case for result in record.results if should_be_timed(result)} for record in records
    ]
    jobs = [
        (case, [*range(offset), *indices])
        for case in cases
        if (indices := [index for index, ids in enumerate(eligible_ids, offset) if case.id in ids])
    ]
    timings = measure_timings(targets, jobs, thread_count, limits) if jobs else {}
    timed_records = []
    for index, (plan, record, comparer) in enumerate(
        zip(plans, records, comparers, strict=True), offset
    ):
        by_case = {case: row[index] for case, row in timings.items() if index in row}
        results = [
            _add_timing(result, by_case.get(result.case), comparer.results.get(result.case))
            for result in record.results
        ]
        timed_records.append(
            apply_current_expectations(plan, dataclasses.replace(record, results=results))
        )
        if by_case:
            update_stored_results(plan, timed_records[-1], by_case.keys())
    original_timings = {
        case: timing for case, row in timings.items() if isinstance(timing := row.get(0), Timing)
    }
    failures = [
        (case, targets[index].label, message)
        for case, row in timings.items()
        for index, message in row.items()
        if isinstance(message, str)
    ]
    return TimedRecords(timed_records, failures, original_timings if offset else {})


def _add_timing(result: Result, timing: Timing | str | None, timed: Result | None) -> Result:
    """Return `result` with `timing`, or as `flaky` if `timing` is an error message.

    `timed` is the worst result of the timed calls.
    """
    if isinstance(timing, str):
        return classify_timed_calls(result, timed, timing)
    return replace(classify_timed_calls(result, timed, None), timing=timing)
