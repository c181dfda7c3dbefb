"""Benchmarks `ort-cpu` against the stock runner on its 2,260 cases.

Both use the same adapter and packages.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import bare, stock
from benchmarks.timing import (
    NOX,
    ONNX_MATRIX,
    PYTEST,
    Command,
    Row,
    make_limit_row,
    make_python_command,
    make_slowdown_row,
    make_speedup_row,
    measure_main_cpu_share,
    measure_min_times,
    measure_peak_host_megabytes,
    time_command,
)
from onnx_matrix.backends.machine import MEMORY_POISONING_VARIABLES
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.config.project import find_project
from onnx_matrix.runner.plan import make_plan
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system.cgroups import get_processor_count

_SUITES = ("node", "simple", "real")


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the speedup of each interface on all cases and on one, and the host's overhead."""
    stock_command = stock.make_pytest_command()
    all_tests = stock.write_test_module(directory / "test_all.py")
    commands = _make_interface_commands(".", directory / "all")
    # Checks that the results are as expected, and warms the caches.
    time_command(commands["onnx-matrix run"], directory)
    commands["pytest suites -n 2"] = [*commands["pytest suites"], "-n2"]
    baselines: dict[str, Command] = {
        "stock, serial": [*stock_command, all_tests],
        "stock, -n 2": [*stock_command, "-n2", "--dist=worksteal", all_tests],
    }
    loop = bare.prepare_loop_command(
        "ort-cpu", select_cases(Selection(suites=_SUITES)).cases, directory / "frames"
    )
    poisoning = [f"{name}={value}" for name, value in MEMORY_POISONING_VARIABLES.items()]
    times = measure_min_times(
        commands | baselines | {"loop": ["env", "OMP_NUM_THREADS=1", *poisoning, *loop]},
        directory,
        allowed_statuses=(0, 1),
        round_count=5,
    )
    baseline_name, run_seconds = min(baselines, key=times.__getitem__), times["onnx-matrix run"]
    for name in commands:
        min_ratio = {"onnx-matrix run": 3.5, "pytest suites -n 2": None}.get(name, 3)
        yield make_speedup_row(
            f"2,260 cases: {name}", times[name], baseline_name, times[baseline_name], min_ratio
        )
    yield make_slowdown_row(
        "2,260 cases: nox",
        times["nox"],
        "the command",
        run_seconds,
        (run_seconds + 1) / run_seconds,
    )
    ideal_seconds = times["loop"] / get_processor_count()
    yield make_slowdown_row(
        "2,260 cases", run_seconds, "the backend's own time, over all cores", ideal_seconds, 1.25
    )
    share = measure_main_cpu_share(commands["onnx-matrix run"], directory)
    yield make_limit_row("2,260 cases: the main process's CPU time", share, 5, "%")
    (one_case,) = select_cases(Selection(suites=("node",), include=("^test_abs$",))).cases
    yield _measure_fresh_worker(one_case)
    peak_megabytes = measure_peak_host_megabytes(commands["onnx-matrix run"], directory)
    yield make_limit_row("2,260 cases: largest host process", peak_megabytes, 300, "MB")

    one_test = stock.write_test_module(directory / "test_one.py", case_pattern="test_abs")
    # A separate output directory, so that this result is not merged into the record of all cases.
    commands = _make_interface_commands("^test_abs$", directory / "one")
    baselines = {
        "stock": [*stock_command, one_test],
        "loop": bare.prepare_loop_command("ort-cpu", [one_case], directory / "one-frame"),
    }
    times = measure_min_times(commands | baselines, directory)
    yield from (
        make_speedup_row(
            f"one case: {name}", times[name], "stock", times["stock"], 14 if "run" in name else 3
        )
        for name in commands
    )
    # This is the time to start the same adapter and run the case, with no harness.
    yield make_speedup_row("one case: a bare loop", times["loop"], "stock", times["stock"], None)


def _measure_fresh_worker(case: Case) -> Row:
    """Return the time to run `case` in a forked worker, relative to that in a new process."""
    with Scheduler(make_plan(find_project(), "ort-cpu")) as scheduler:

        def time_case(end_worker: Callable[[], None]) -> float:
            """Return the seconds that `end_worker` and then running the case take."""
            start_time = time.perf_counter()
            end_worker()
            scheduler.run_case(case)
            return time.perf_counter() - start_time

        started = min(time_case(lambda: scheduler.close(0)) for _ in range(5))
        forked = min(time_case(scheduler.replace_worker) for _ in range(5))
    return make_slowdown_row("a case in a fresh worker", forked, "a new process", started, 0.1)


def _make_interface_commands(include: str, output_directory: Path) -> dict[str, Command]:
    """Return the command for each interface that runs the cases matching the regex `include`."""
    options = [
        *(f"--suite={name}" for name in _SUITES),
        f"--include={include}",
        f"--out={output_directory}",
    ]
    return {
        "onnx-matrix run": [ONNX_MATRIX, "run", "ort-cpu", *options],
        "nox": [*NOX, "-s", "ort-cpu", "--", *options],
        "pytest suites": [*PYTEST, "--backend=ort-cpu", *options],
        "Python": make_python_command(
            f"onnx_matrix.run('ort-cpu', suites={_SUITES}, include={include!r}, "
            f"out={str(output_directory)!r})"
        ),
    }
