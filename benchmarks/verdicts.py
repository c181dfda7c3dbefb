"""Prints a Markdown table of what onnx-matrix and the stock runner report for faulty backends."""

import contextlib
import multiprocessing
import os
import re
import runpy
import tempfile
from pathlib import Path
from typing import Any

import psutil
import pytest
from onnx.backend.test.loader import load_model_tests

from benchmarks import stock
from benchmarks.timing import ONNX_MATRIX, time_command
from onnx_matrix.records.record import RESULTS_FILE, read_record

_BACKENDS_PATH = Path(__file__).parents[1] / "tests" / "fakes" / "misbehaving.py"
_STOCK_TIMEOUT_SECONDS = 20


def run_onnx_matrix(backend: Any, directory: Path) -> str:
    """Run the class `backend` on its case with onnx-matrix, and return the outcomes as Markdown."""
    (directory / "pyproject.toml").write_text(
        f"[tool.onnx-matrix.backends.fake]\nadapter = '{_BACKENDS_PATH}:{backend.__name__}'\n"
        "timeout = 5\nmemory_gb = 1\n"
    )
    time_command([ONNX_MATRIX, "run", "fake", f"--include=^{backend.case}$"], directory, (0, 1))
    record = read_record(directory / "reports" / "fake" / RESULTS_FILE)
    return ", ".join(f"`{outcome}`" for outcome in record.counts)


def run_stock_runner(backend: Any, directory: Path) -> str:
    """Run the class `backend` on its case with the stock runner, and describe how that ends."""
    test_module = stock.write_test_module(
        directory / "test_it.py", _BACKENDS_PATH, backend.__name__, backend.case
    )
    process = multiprocessing.get_context("fork").Process(target=_run_pytest, args=(test_module,))
    process.start()
    process.join(_STOCK_TIMEOUT_SECONDS)
    if (exit_status := process.exitcode) is None:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.join()
        return "never ends"
    if not (directory / "stock.xml").exists():
        return f"dies with no summary, exit status {exit_status}"
    tags = re.findall(r"<(failure|error|skipped)\b", (directory / "stock.xml").read_text())
    return "passed" if not tags else "skipped" if tags[0] == "skipped" else "failed"


def _run_pytest(test_module: Path) -> None:
    """Run pytest on `test_module` in its directory, and exit this process with pytest's status."""
    os.chdir(test_module.parent)
    # Output is discarded and not captured, since unbounded output would fill the disk.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    os._exit(pytest.main(["--tb=native", "--capture=no", "--junitxml=stock.xml", test_module.name]))


def main() -> None:
    """Print a table row for each backend in `SINGLE_CASE_BACKENDS`."""
    load_model_tests(kind="node")  # Before forking, so that loading is outside the timeout.
    print("| the backend | onnx-matrix | `BackendTest` |\n| --- | --- | --- |")
    for backend in runpy.run_path(str(_BACKENDS_PATH))["SINGLE_CASE_BACKENDS"]:
        with tempfile.TemporaryDirectory() as directory:
            verdicts = (
                run_onnx_matrix(backend, Path(directory)),
                run_stock_runner(backend, Path(directory)),
            )
        print(f"| {backend.__doc__} | {' | '.join(verdicts)} |", flush=True)


if __name__ == "__main__":
    main()
