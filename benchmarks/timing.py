"""Measures the time and memory of commands, and builds the rows that the benchmarks print."""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY

ONNX_MATRIX = str(Path(sys.executable).with_name("onnx-matrix"))
NOX = [sys.executable, "-m", "nox", "-f", str(DEFAULTS_DIRECTORY / "noxfile.py")]
PYTEST = [sys.executable, "-m", "pytest", str(DEFAULTS_DIRECTORY / "suites"), "-q"]
# Environment variables are part of the key of cached results, and this one differs in each run.
WITHOUT_REUSE = ["sh", "-c", 'BENCHMARK_ID="$$ $(date +%s)" exec "$@"', "sh"]
Command = Sequence[str | Path]


class Row(NamedTuple):
    """One formatted measurement. `is_met` is None if it has no `target`."""

    label: str
    value: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""
    is_met: bool | None = None


def make_speedup_row(
    label: str,
    seconds: float,
    baseline_name: str,
    baseline_seconds: float,
    min_ratio: float | None = None,
) -> Row:
    """Return a row for `baseline_seconds / seconds`, with `min_ratio` as its target, if any."""
    ratio = baseline_seconds / seconds
    baseline = f"{baseline_name}, {baseline_seconds:.2f} s"
    row = Row(label, f"{seconds:.2f} s", baseline, f"{ratio:.2f}x as fast")
    return (
        row._replace(target=f">= {min_ratio:g}x", is_met=ratio >= min_ratio) if min_ratio else row
    )


def make_slowdown_row(
    label: str,
    seconds: float,
    baseline_name: str,
    baseline_seconds: float,
    max_ratio: float | None = None,
) -> Row:
    """Return a row for `seconds / baseline_seconds`, with `max_ratio` as its target, if any."""
    ratio = seconds / baseline_seconds
    baseline = f"{baseline_name}, {baseline_seconds:.2f} s"
    row = Row(label, f"{seconds:.2f} s", baseline, f"{ratio:.2f}x as long")
    return (
        row._replace(target=f"<= {max_ratio:.3g}x", is_met=ratio <= max_ratio) if max_ratio else row
    )


def make_scaling_row(label: str, base_seconds: float, scaled_seconds: float) -> Row:
    """Return a row for the time of a workload ten times as large. The target is linear scaling."""
    return make_slowdown_row(
        f"{label}, ten times the size", scaled_seconds, "the usual size", base_seconds, 10
    )


def make_limit_row(label: str, value: float, limit: float, unit: str = "s") -> Row:
    """Return a row whose target is that `value` is below `limit`."""
    ratio = f"{value / limit:.2f}x the limit"
    return Row(label, f"{value:.3g} {unit}", "", ratio, f"< {limit:.3g} {unit}", value < limit)


def make_python_command(statement: str) -> list[str]:
    """Return the command that imports `onnx_matrix` and executes `statement`."""
    return [sys.executable, "-c", f"import onnx_matrix; {statement}"]


def time_command(
    command: Command, directory: Path, allowed_statuses: Sequence[int] = (0,)
) -> float:
    """Run `command` in `directory`, and return its wall-clock time in seconds.

    Exit with the command's output if its exit status is not in `allowed_statuses`.
    """
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode not in allowed_statuses:
        sys.exit(
            f"{command} exited with {process.returncode}:\n{process.stdout[-2000:]}{process.stderr}"
        )
    return time.perf_counter() - start_time


def measure_min_times(
    commands: Mapping[str, Command],
    directory: Path,
    allowed_statuses: Sequence[int] = (0,),
    round_count: int = 3,
) -> dict[str, float]:
    """Return the minimum time in seconds of each of `commands` over `round_count` rounds.

    The commands are interleaved, so that drift in the machine's speed affects all of them. After
    the first round their order is shuffled, since a command gains from the memory pages that the
    previous one freed.
    """
    names, rng, rounds = list(commands), random.Random(0), []
    for _ in range(round_count):
        rounds.append(
            {name: time_command(commands[name], directory, allowed_statuses) for name in names}
        )
        rng.shuffle(names)
    return {name: min(times[name] for times in rounds) for name in commands}


def measure_main_cpu_share(command: Command, directory: Path) -> float:
    """Run `command` in `directory`, and return its main process's percentage of the CPU time."""
    process = psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    # The CPU times are readable only until the process is reaped.
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    times = process.cpu_times()
    process.wait()
    main_seconds = times.user + times.system
    return float(100 * main_seconds / (main_seconds + times.children_user + times.children_system))


def measure_peak_host_megabytes(command: Command, directory: Path) -> float:
    """Run `command` in `directory`, and return the peak RSS of its largest non-worker process."""
    peak_kilobytes = 0
    process = psutil.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for member in (process, *process.children(recursive=True)):
                if "server" not in member.cmdline():  # A worker runs the module `server`.
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    peak_kilobytes = max(peak_kilobytes, int(status.split("VmHWM:")[1].split()[0]))
        time.sleep(0.02)
    return peak_kilobytes / 1024
