"""Benchmarks `compare`, `report` and `read_records`, on full records and at ten times the size."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks.timing import (
    ONNX_MATRIX,
    Row,
    make_limit_row,
    make_python_command,
    make_scaling_row,
    measure_min_times,
    measure_peak_host_megabytes,
    time_command,
)
from onnx_matrix.config.project import find_project
from onnx_matrix.records.record import (
    RESULTS_FILE,
    Record,
    compute_cases_digest,
    encode_record,
    read_record,
)
from onnx_matrix.system.files import write_atomically


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the time and scaling of each command, and the memory of `report`.

    Use the project's record of each required backend, or run the backend if it has no full one.
    """
    project = find_project()
    for backend in project.settings.required_backends:
        path = project.reports_directory / backend / RESULTS_FILE
        if not path.exists() or read_record(path).header.cases < 2000:
            path = directory / "reports" / backend / RESULTS_FILE
            time_command([ONNX_MATRIX, "run", backend], directory, (0, 1))
        for copy_count in (1, 10):
            record = _replicate_results(read_record(path), copy_count)
            write_atomically(
                directory / f"x{copy_count}" / backend / RESULTS_FILE, encode_record(record)
            )
    base_times, scaled_times = (
        measure_min_times(
            {
                "compare": [ONNX_MATRIX, "compare", f"{scale}/ort-cpu", f"{scale}/torch"],
                "report": [ONNX_MATRIX, "report", "--out", scale],
                "read_records": make_python_command(f"onnx_matrix.read_records({scale!r})"),
            },
            directory,
            allowed_statuses=(0, 1),
        )
        for scale in ("x1", "x10")
    )
    yield make_limit_row("compare, two full records", base_times["compare"], 1)
    yield make_limit_row("report, five backends", base_times["report"], 2)
    yield make_limit_row("read_records, five backends", base_times["read_records"], 1)
    yield from (make_scaling_row(name, base_times[name], scaled_times[name]) for name in base_times)
    peak_megabytes = measure_peak_host_megabytes([ONNX_MATRIX, "report", "--out", "x10"], directory)
    yield make_limit_row("report, ten times the size: memory", peak_megabytes, 500, "MB")


def _replicate_results(record: Record, copy_count: int) -> Record:
    """Return `record` with `copy_count` copies of each result, under distinct case ids."""
    results = [
        msgspec.structs.replace(result, case=f"{result.case}#{index}")
        for index in range(copy_count)
        for result in record.results
    ]
    digest = compute_cases_digest(result.case for result in results)
    header = msgspec.structs.replace(record.header, cases=len(results), cases_digest=digest)
    return dataclasses.replace(record, header=header, results=results)
