"""Benchmarks the first run: no environment or case is cached, but uv's downloads are."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from uv import find_uv_bin

from benchmarks import stock
from benchmarks.timing import ONNX_MATRIX, Command, Row, make_speedup_row, time_command
from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY

# The test module that onnx's documentation shows.
_TEST_MODULE = f"""\
import os, sys

os.environ["ONNX_HOME"] = os.getcwd()
sys.path.insert(0, {str(stock.ORT_ADAPTER_PATH.parent)!r})
import onnx.backend.test
from ort_backend import OrtBackend

globals().update(onnx.backend.test.BackendTest(OrtBackend, __name__).test_cases)
"""
# It installs with uv, as onnx-matrix does: pip would take several times as long.
_STOCK_SCRIPT = """
set -e; uv=$1; python=$2; shift 2
"$uv" venv --python "$python" venv
"$uv" pip install --python venv "$@" || exit 2
venv/bin/pytest --junitxml=stock.xml test_all.py
"""


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the speedup of a first run, by nox and by the command, over the stock runner's."""
    backend = find_backend(find_project(), "ort-cpu")
    packages = [*backend.requirements, *backend.pins, "pytest"]
    commands: dict[str, Command] = {
        "nox in a fresh clone": [sys.executable, "-m", "nox", "-s", "ort-cpu"],
        "onnx-matrix run": [ONNX_MATRIX, "run", "ort-cpu"],
        "stock": [
            "sh",
            "-c",
            _STOCK_SCRIPT,
            "sh",
            find_uv_bin(),
            ensure_interpreter(backend),
            *packages,
        ],
    }
    # The first round may include downloads.
    rounds = [
        {name: _time_cold_run(command, directory) for name, command in commands.items()}
        for _ in range(2)
    ]
    min_times = {name: min(times[name] for times in rounds) for name in commands}
    stock_seconds = min_times.pop("stock")
    for name, seconds in min_times.items():
        yield make_speedup_row(
            f"first run: {name}", seconds, "a virtualenv, and stock's defaults", stock_seconds, 1
        )


def _time_cold_run(command: Command, directory: Path) -> float:
    """Return the seconds of `command` in a new copy of the repository, with an empty cache."""
    clone = directory / "clone"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "results.jsonl", "history")
    shutil.copytree(DEFAULTS_DIRECTORY, clone, ignore=ignore)
    (clone / "test_all.py").write_text(_TEST_MODULE)
    allowed_statuses = (1,) if command[0] == "sh" else (0,)  # Some of the stock tests fail.
    seconds = time_command(
        ["env", f"ONNX_MATRIX_CACHE={clone / 'cache'}", *command], clone, allowed_statuses
    )
    shutil.rmtree(clone)
    return seconds
