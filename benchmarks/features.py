"""Benchmarks reports, `support`, `--json`, `--coverage`, the marker, and models without data.

Each runs through the interfaces that have it, on small inputs and on ten times as much.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.feature_inputs import (
    BACKEND,
    SUITE,
    write_decoder,
    write_encoders,
    write_marked_test,
    write_project,
)
from benchmarks.timing import (
    ONNX_MATRIX,
    Command,
    Row,
    make_python_command,
    make_scaling_row,
    make_slowdown_row,
    measure_min_times,
    time_command,
)

# These use the project's noxfile and tests, and not those of this repository.
_NOX = [sys.executable, "-m", "nox", "-s"]
_PYTEST = [sys.executable, "-m", "pytest", "-q"]
_PLUGIN = [*_PYTEST, "-ponnx_matrix.plugin", "--ignore-glob=test_*.py"]
_INTERFACES = ("command", "nox", "pytest", "marker", "Python")
# By label, in groups. The first command of a group is the baseline of the others.
type _CommandGroups = list[dict[str, Command]]


def measure_rows(directory: Path, case_count: int = 150, model_count: int = 1) -> Iterator[Row]:
    """Yield each command's scaling, and its time relative to the first of its group.

    The small inputs have `case_count` cases, `model_count` models, and a decoder of one layer.
    """
    times: list[list[dict[str, float]]] = []
    for scale in (1, 10):
        write_project(project := directory / f"x{scale}", scale * case_count)
        # This builds the suite and the environment, and makes the failures expected.
        time_command([ONNX_MATRIX, "run", BACKEND, f"--suite={SUITE}"], project, (1,))
        time_command([ONNX_MATRIX, "expect", "update"], project)
        for interface in _INTERFACES:
            write_encoders(project / "encoders" / interface, scale * model_count)
            write_decoder(project / "decoder" / interface, scale)
        groups = [
            *_make_suite_commands(project),
            _make_model_commands(project, "generated shapes", "encoders"),
            _make_model_commands(project, "a decoder", "decoder"),
        ]
        times.append([measure_min_times(group, project, round_count=1) for group in groups])
    for base_times, scaled_times in zip(*times, strict=True):
        baseline = next(iter(scaled_times))
        for name, seconds in scaled_times.items():
            if name != baseline:
                yield make_slowdown_row(name, seconds, baseline, scaled_times[baseline])
            yield make_scaling_row(name, base_times[name], seconds)


def _make_suite_commands(project: Path) -> _CommandGroups:
    """Return the commands that run the suite of `project`, and then those that read its record."""
    suite, arguments = f"--suite={SUITE}", f"{BACKEND!r}, suites={SUITE!r}"
    coverage_options = [suite, "--out=coverage", "--coverage"]
    return [
        {
            "failures, command": [ONNX_MATRIX, "run", BACKEND, suite],
            "failures, --json": [ONNX_MATRIX, "run", BACKEND, suite, "--json"],
            "failures, nox": [*_NOX, BACKEND, "--", suite],
            "failures, pytest": [*_PLUGIN, f"--backend={BACKEND}", suite],
            "failures, marker": [*_PYTEST, write_marked_test(project / "test_suite.py", arguments)],
            "failures, Python": make_python_command(f"onnx_matrix.run({arguments})"),
        },
        {
            "ort-cpu, command": [ONNX_MATRIX, "run", "ort-cpu", *coverage_options[:-1]],
            "--coverage, command": [ONNX_MATRIX, "run", "ort-cpu", *coverage_options],
            "--coverage, nox": [*_NOX, "ort-cpu", "--", *coverage_options],
            "--coverage, pytest": [*_PLUGIN, "--backend=ort-cpu", *coverage_options],
        },
        {
            "report, command": [ONNX_MATRIX, "report"],
            "report, --json": [ONNX_MATRIX, "report", "--json"],
            "report, nox": [*_NOX, "report"],
        },
        {
            "support, command": [ONNX_MATRIX, "support", BACKEND],
            "support, --json": [ONNX_MATRIX, "support", BACKEND, "--json"],
            "support, --markdown": [ONNX_MATRIX, "support", BACKEND, "--markdown"],
            "support, Python": make_python_command(
                "onnx_matrix.analyze_support(*onnx_matrix.read_records())"
            ),
        },
    ]


def _make_model_commands(project: Path, label: str, name: str) -> dict[str, Command]:
    """Return a command for each interface, which runs its own models in `project` / `name`."""
    options = {item: [f"--cases={name}/{item}", "--out=models"] for item in _INTERFACES}
    arguments = {item: f"'ort-cpu', cases='{name}/{item}', out='models'" for item in _INTERFACES}
    test_path = write_marked_test(project / f"test_{name}.py", arguments["marker"])
    return {
        f"{label}, command": [ONNX_MATRIX, "run", "ort-cpu", *options["command"]],
        f"{label}, nox": [*_NOX, "ort-cpu", "--", *options["nox"]],
        f"{label}, pytest": [*_PLUGIN, "--backend=ort-cpu", *options["pytest"]],
        f"{label}, marker": [*_PYTEST, test_path],
        f"{label}, Python": make_python_command(f"onnx_matrix.run({arguments['Python']})"),
    }
