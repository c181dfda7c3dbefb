"""Benchmarks `qualify` of two releases on every suite, against its two runs, and with reuse."""

import uuid
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import (
    NOX,
    ONNX_MATRIX,
    WITHOUT_REUSE,
    Command,
    Row,
    make_slowdown_row,
    measure_min_times,
    time_command,
)

_BASELINE, _CANDIDATE = "ort-cpu@1.31.1", "ort-cpu@1.32.0"


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the time of `qualify`, by the command and by nox, relative to the two runs.

    Also yield the time of a second qualification, which reuses the baseline, relative to the first.
    """
    options = [f"--baseline={_BASELINE}", f"--candidate={_CANDIDATE}"]
    qualify = [ONNX_MATRIX, "qualify", *options]
    nox_qualify = [*NOX, "-s", "qualify", "--", *options, f"--out={directory / 'by-nox'}"]
    second_qualify = ["env", f"BENCHMARK_ID={uuid.uuid4()}", *qualify, "--out=second"]
    commands: dict[str, Command] = {
        _BASELINE: [ONNX_MATRIX, "run", _BASELINE, "--suite=all"],
        _CANDIDATE: [ONNX_MATRIX, "run", _CANDIDATE, "--suite=all"],
        "qualify": [*WITHOUT_REUSE, *qualify, "--out=by-command"],
        "nox -s qualify": [*WITHOUT_REUSE, *nox_qualify],
        "second": second_qualify,
    }
    # Installs the releases and generates the suites.
    time_command(
        [ONNX_MATRIX, "run", _BASELINE, _CANDIDATE, "--suite=all", "--op=Abs"], directory, (0, 1)
    )
    time_command(second_qualify, directory, (0, 1, 3))  # Caches the baseline's results.
    times = measure_min_times(commands, directory, (0, 1, 3), round_count=2)
    second_seconds = times.pop("second")
    run_seconds = times.pop(_BASELINE) + times.pop(_CANDIDATE)
    for name, seconds in times.items():
        max_ratio = (run_seconds + 1) / run_seconds if name == "qualify" else None
        yield make_slowdown_row(
            f"{name}, every suite", seconds, "the two runs", run_seconds, max_ratio
        )
    yield make_slowdown_row(
        "a second qualify of the same baseline", second_seconds, "the first", times["qualify"], 0.6
    )
