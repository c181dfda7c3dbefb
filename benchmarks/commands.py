"""Benchmarks the latency of the interactive commands, and of calling a backend from Python."""

import multiprocessing
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnx_matrix
from benchmarks.timing import (
    NOX,
    ONNX_MATRIX,
    Command,
    Row,
    make_limit_row,
    make_speedup_row,
    measure_min_times,
)

_MAX_SECONDS = {
    "--help": 0.3,
    "list backends": 0.3,
    "list cases": 0.5,
    "init": 0.3,
    "cache": 5,
    "debug ort-cpu --include=^test_abs$ --under=env": 2,
}


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the time of each command in `_MAX_SECONDS`, and the overhead of `backend().run`."""
    commands: dict[str, Command] = {line: [ONNX_MATRIX, *line.split()] for line in _MAX_SECONDS}
    times = measure_min_times(commands | {"nox --list": [*NOX, "--list"]}, directory)
    for line, seconds in times.items():
        yield make_limit_row(line.partition(" ort-cpu")[0], seconds, _MAX_SECONDS.get(line, 0.5))

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
    )
    prepared = onnx_matrix.backend("ort-cpu").prepare(model)
    assert prepared
    # The seconds for 1,000 calls equal the milliseconds for one.
    yield make_limit_row("backend().run, one value", _time_calls(prepared.run, 1000, 1), 1, "ms")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for megabytes in (4, 40):
            yield make_speedup_row(
                f"backend().run, 10 times {megabytes} MB",
                _time_calls(prepared.run, 10, megabytes * 250_000),
                "multiprocessing",
                _time_calls(
                    lambda inputs: pool.apply(np.negative, inputs), 10, megabytes * 250_000
                ),
            )


def _time_calls(function: Callable[[Any], object], call_count: int, element_count: int) -> float:
    """Return the minimum seconds for `call_count` calls on one input of `element_count` floats."""
    inputs = [np.ones(element_count, np.float32)]
    return min(timeit.repeat(lambda: function(inputs), number=call_count, repeat=3))
