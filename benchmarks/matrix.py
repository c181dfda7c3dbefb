"""Measures the CPU utilization and oversubscription of plain `nox`."""

import itertools
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.timing import NOX, Row, time_command
from onnx_matrix.system.cgroups import get_processor_count

_SAMPLE_INTERVAL_SECONDS = 0.1


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the mean CPU utilization, and the mean number of runnable threads for each core."""
    command = [*NOX, "--", f"--out={directory}"]
    time_command([*command, "--include=^test_abs$"], directory)  # Installs missing environments.
    utilizations, runnable_counts = [], []
    psutil.cpu_percent()  # Each call measures from the previous one.
    with ThreadPoolExecutor() as pool:
        future = pool.submit(time_command, command, directory)
        while not future.done():
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
            utilizations.append(psutil.cpu_percent() / 100)
            # Subtract this process, which is runnable while it reads the file.
            runnable_counts.append(
                int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
            )
    utilization = statistics.mean(utilizations)
    threads_per_core = statistics.mean(runnable_counts) / get_processor_count()
    idle_sample_counts = (
        len(list(samples))
        for is_idle, samples in itertools.groupby(utilizations, lambda sample: sample < 0.75)
        if is_idle
    )
    max_idle_seconds = max(idle_sample_counts, default=0) * _SAMPLE_INTERVAL_SECONDS
    duration = f"{future.result():.1f} s"
    yield Row(
        "the CPU matrix: cores busy",
        duration,
        f"longest idle period {max_idle_seconds:.1f} s",
        f"{utilization:.2f}x the cores",
        ">= 0.9x",
        utilization >= 0.9,
    )
    yield Row(
        "the CPU matrix: threads ready to run",
        duration,
        ratio=f"{threads_per_core:.2f}x the cores",
        target="<= 1.5x",
        is_met=threads_per_core <= 1.5,
    )
