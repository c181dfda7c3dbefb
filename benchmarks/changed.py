"""Benchmarks `--original`, `measure`, an optimizer and a program backend on each interface."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.models import write_small_case
from benchmarks.timing import (
    NOX,
    ONNX_MATRIX,
    PYTEST,
    Command,
    Row,
    make_python_command,
    make_scaling_row,
    make_slowdown_row,
    measure_min_times,
    time_command,
)


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield each command's time relative to a plain run, and its scaling with the model count."""
    for model_count in (1, 10, 100):
        for index in range(model_count):
            write_small_case(directory / f"copies{model_count}" / f"net{index}", seed=0)
    base_times, scaled_times = (
        measure_min_times(_make_commands(directory, model_count), directory, round_count=2)
        for model_count in (10, 100)
    )
    for name, seconds in scaled_times.items():
        if name != "run":
            yield make_slowdown_row(
                f"100 models: {name}", seconds, "a plain run", scaled_times["run"]
            )
        yield make_scaling_row(name, base_times[name], seconds)
    base_seconds, scaled_seconds = (
        time_command([ONNX_MATRIX, "measure", "ort-cpu", f"--cases=copies{model_count}"], directory)
        for model_count in (1, 10)
    )
    yield make_scaling_row("measure", base_seconds, scaled_seconds)


def _make_commands(directory: Path, model_count: int) -> dict[str, Command]:
    """Return the commands, by label, that run the `model_count` models under `directory`."""
    cases_directory = directory / f"copies{model_count}"
    output_directory = directory / f"reports{model_count}"
    options = [f"--cases={cases_directory}", f"--out={output_directory}"]
    original_options = [*options, f"--original={directory / 'copies1'}"]
    commands: dict[str, Command] = {
        "run": [ONNX_MATRIX, "run", "ort-cpu", *options],
        "--original": [ONNX_MATRIX, "run", "ort-cpu", *original_options],
        "--original, nox": [*NOX, "-s", "ort-cpu", "--", *original_options],
        "--original, pytest": [*PYTEST, "--backend=ort-cpu", *original_options],
    }
    for backend in ("onnxslim", "ort-web"):
        commands |= {
            backend: [ONNX_MATRIX, "run", backend, *options],
            f"{backend}, nox": [*NOX, "-s", backend, "--", *options],
            f"{backend}, pytest": [*PYTEST, f"--backend={backend}", *options],
            f"{backend}, Python": make_python_command(
                f"onnx_matrix.run({backend!r}, cases={str(cases_directory)!r}, "
                f"out={str(output_directory)!r})"
            ),
        }
    return commands
