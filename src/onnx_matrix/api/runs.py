"""The API functions that run a selection of cases and read records."""

from collections.abc import Iterable
from pathlib import Path

from onnx_matrix.api.plans import Strings, make_plan_from_arguments
from onnx_matrix.config.project import find_project
from onnx_matrix.records.loading import load_records
from onnx_matrix.records.record import Record
from onnx_matrix.runner.runs import run_and_record


def run(
    backend: str,
    *,
    suites: Strings = (),
    cases: str | Path | Iterable[str | Path] = (),
    include: Strings = (),
    exclude: Strings = (),
    ops: Strings = (),
    onnx: str = "",
    against: str = "",
    python: str | Path = "",
    timeout: float | None = None,
    workers: int | None = None,
    out: str | Path | None = None,
    show_values: bool = False,
) -> Record:
    """Run the selected cases on `backend`, as `onnx-matrix run` does, and return the record.

    Raise MatrixError for invalid input, or if the run cannot start or finish.
    """
    plan = make_plan_from_arguments(
        backend,
        suites=suites,
        cases=cases,
        include=include,
        exclude=exclude,
        ops=ops,
        onnx=onnx,
        against=against,
        python=python,
        timeout=timeout,
        workers=workers,
        out=out,
        show_values=show_values,
    )
    return run_and_record(plan, plan.select_cases())


def read_records(*directories: str | Path) -> list[Record]:
    """Return a record for each run under `directories` (default reports/), with shards merged."""
    return load_records(list(map(Path, directories)) or [find_project().reports_directory])
