"""Benchmarks backends whose time dominates a run, against a bare serial loop on the same cases."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import bare
from benchmarks.timing import ONNX_MATRIX, Row, make_slowdown_row, make_speedup_row, time_command
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.config.project import find_project
from onnx_matrix.expectations.file import find_expectations_path, load_expectations
from onnx_matrix.records.record import RESULTS_FILE, read_record
from onnx_matrix.records.result import Outcome
from onnx_matrix.system.cgroups import get_processor_count


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield each run's time relative to a bare loop, and to the time spent in the backend."""
    for backend in ("onnx-tf", "openvino"):
        # A crash or a hang would stop the bare loop, so both commands exclude those cases.
        exclude = tuple(
            f"^{case}$"
            for entry in load_expectations(find_expectations_path(find_project(), backend)).expect
            if {Outcome.CRASH, Outcome.TIMEOUT} & set(entry.outcomes)
            for case in entry.cases
        )
        cases = select_cases(Selection(exclude=exclude)).cases
        run_command = [
            ONNX_MATRIX,
            "run",
            backend,
            *(f"--exclude={pattern}" for pattern in exclude),
        ]
        loop_command = bare.prepare_loop_command(backend, cases, directory / "frames")
        run_seconds = time_command(run_command, directory)
        label = f"{backend}, {len(cases):,} cases"
        yield make_speedup_row(
            label, run_seconds, "a bare serial loop", time_command(loop_command, directory), 1.7
        )
        results = read_record(directory / "reports" / backend / RESULTS_FILE).results
        backend_seconds = sum(result.seconds for result in results) / get_processor_count()
        yield make_slowdown_row(
            label, run_seconds, "the time inside the backend, for each core", backend_seconds
        )
