"""Compares guided with blind `fuzz` on `ort-cpu`, for the same CPU time and a random seed.

The two searches run side by side, so that the machine's load affects both alike.
"""

import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.timing import ONNX_MATRIX, Row
from onnx_matrix.records.findings import read_findings

_MODES = {"guided": [], "blind": ["--blind"]}
_MIN_RATIO, _MIN_GRAPH_RATE = 2, 220


def measure_rows(directory: Path, cpu_seconds: float = 240) -> Iterator[Row]:
    """Yield the findings and the throughput of each search in `cpu_seconds`."""
    seed, running = random.randrange(1, 10**6), {}
    for mode, options in _MODES.items():
        arguments = ["fuzz", "ort-cpu", f"--seed={seed}", "--budget=100000", "-n1", f"--out={mode}"]
        with (directory / f"{mode}.log").open("w") as log:
            command = [ONNX_MATRIX, *arguments, *options]
            running[mode] = psutil.Popen(command, cwd=directory, stdout=log, stderr=log)
    while running:
        time.sleep(1)
        for mode, process in list(running.items()):
            if process.poll() is not None or _get_cpu_seconds(process) >= cpu_seconds:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
                running.pop(mode).wait()
    guided, blind = (read_findings(directory / mode, "ort-cpu") for mode in _MODES)
    # A finding with a digest after its name may be another form of the same fault.
    guided_count, blind_count = (
        len({re.sub(r"-[\da-f]{6,12}$", "", item.name) for item in findings if not item.is_lossy})
        for findings in (guided, blind)
    )
    yield Row(
        f"names of findings in {cpu_seconds:g} CPU-seconds, seed {seed}",
        str(guided_count),
        f"--blind, {blind_count}",
        f"{guided_count / max(1, blind_count):.2f}x as many",
        f">= {_MIN_RATIO}x",
        guided_count >= _MIN_RATIO * blind_count,
    )
    guided_rate, blind_rate = (
        _read_graph_count(directory / f"{mode}.log") / cpu_seconds for mode in _MODES
    )
    yield Row(
        "graphs for each CPU-second, with shrinking",
        f"{guided_rate:.0f}",
        f"--blind, {blind_rate:.0f}",
        f"{guided_rate / blind_rate:.2f}x as many",
        f">= {_MIN_GRAPH_RATE}",
        guided_rate >= _MIN_GRAPH_RATE,
    )


def _read_graph_count(log_path: Path) -> int:
    """Return the number of compared graphs in the output of `fuzz` at `log_path`."""
    return int(re.findall(r"compared ([\d,]+) graph", log_path.read_text())[-1].replace(",", ""))


def _get_cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of `process` and its descendants, including those that were reaped."""
    seconds = 0.0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                seconds += sum(member.cpu_times()[:4])
    return seconds
