"""Benchmarks how commands scale, from the node cases as files to ten copies of them."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import (
    NOX,
    ONNX_MATRIX,
    PYTEST,
    Command,
    Row,
    make_limit_row,
    make_python_command,
    make_scaling_row,
    measure_main_cpu_share,
    measure_min_times,
    measure_peak_host_megabytes,
    time_command,
)


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the time of `export`, each command's scaling, and the host's CPU time and memory."""
    seconds = min(
        time_command([ONNX_MATRIX, "export", f"official-{index}"], directory) for index in range(3)
    )
    yield make_limit_row("export the official suites", seconds, 5)
    # Generates the suites, which `expect check` needs.
    time_command([ONNX_MATRIX, "list", "cases", "--suite=all"], directory)
    base_project, scaled_project = (
        _create_project(directory, copy_count) for copy_count in (1, 10)
    )
    # `qualify` is inconclusive and exits with 3, since the backend refuses some of these models.
    base_times, scaled_times = (
        measure_min_times(_make_commands(project), project, (0, 1, 3), round_count=1)
        for project in (base_project, scaled_project)
    )
    yield from (make_scaling_row(name, base_times[name], scaled_times[name]) for name in base_times)
    case_count = 10 * len(list((base_project / "cases" / "copy0").iterdir()))
    commands = _make_commands(scaled_project)
    share = measure_main_cpu_share(commands["run"], scaled_project)
    yield make_limit_row(f"{case_count:,} tiny models: the main process's CPU time", share, 5, "%")
    for name in ("run", "pytest", "qualify"):
        peak_megabytes = measure_peak_host_megabytes(commands[name], scaled_project)
        yield make_limit_row(
            f"{name}, ten times the size: largest host process", peak_megabytes, 500, "MB"
        )


def _create_project(directory: Path, copy_count: int) -> Path:
    """Create and return a project with `copy_count` copies of the node cases in `directory`."""
    project = directory / f"x{copy_count}"
    for index in range(copy_count):
        destination = project / "cases" / f"copy{index}"
        shutil.copytree(directory / "official-0" / "node", destination, copy_function=os.link)
    (project / "pyproject.toml").write_text('[tool.onnx-matrix]\nrequired_backends = ["ort-cpu"]')
    return project


def _make_commands(project: Path) -> dict[str, Command]:
    """Return the commands for `project` by label. Later ones read the files of earlier ones."""
    cases = f"--cases={project / 'cases'}"
    return {
        "list cases": [ONNX_MATRIX, "list", "cases", cases],
        "run, with nothing expected": [ONNX_MATRIX, "run", "ort-cpu", cases],
        "expect update": [ONNX_MATRIX, "expect", "update"],
        "expect check": [ONNX_MATRIX, "expect", "check"],
        "run": [ONNX_MATRIX, "run", "ort-cpu", cases],
        "nox": [*NOX, "-s", "ort-cpu", "--", cases, f"--out={project / 'by-nox'}"],
        "pytest": [*PYTEST, "--backend=ort-cpu", cases],
        "Python": make_python_command("onnx_matrix.run('ort-cpu', cases='cases')"),
        "report of models": [ONNX_MATRIX, "report"],
        "qualify": [ONNX_MATRIX, "qualify", "--records=reports", cases, "--out=verdict"],
        "export": [ONNX_MATRIX, "export", "again", cases],
    }
