"""Benchmarks running every suite, and building every suite with an empty cache."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import ONNX_MATRIX, Row, make_limit_row, time_command


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the time to run every suite on `ort-cpu`, and the time to build them all."""
    time_command([ONNX_MATRIX, "list", "cases", "--suite=all"], directory)  # Fills the cache.
    seconds = time_command([ONNX_MATRIX, "run", "ort-cpu", "--suite=all"], directory)
    yield make_limit_row("ort-cpu --suite all", seconds, 60)
    command = ["env", f"ONNX_MATRIX_CACHE={directory / 'cache'}", ONNX_MATRIX, "list", "cases"]
    seconds = time_command([*command, "--suite=all"], directory)
    yield make_limit_row("building every suite", seconds, 77 / 4)
