"""Measures the time and memory of a verdict, beside the last release without the reference."""

import compileall
import io
import shutil
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_matrix
from benchmarks.judge_catalog import ensure_model
from benchmarks.judge_trials import ONNX_MATRIX_COMMAND, ORACLE
from benchmarks.timing import (
    Row,
    make_limit_row,
    make_slowdown_row,
    measure_min_times,
    measure_peak_host_megabytes,
    time_command,
)
from onnx_matrix.system.cache import get_cache_directory

COST_MODELS = ("minilm", "smollm2")
_BASELINE_COMMIT = "ce34b26"
_SUBJECT = "ort-cpu@1.28.0"
_MAX_FIRST_SLOWDOWN = 5
_MAX_GIGABYTES = 3


def measure_cost_rows(directory: Path, models: Sequence[str]) -> Iterator[Row]:
    """Yield the cost of a first and of a repeated verdict on each of `models`."""
    # A private cache, so that emptying `reference` deletes nothing of the user's.
    cache_directory, environments = directory / "cache", get_cache_directory() / "environments"
    cache_directory.mkdir()
    environments.mkdir(parents=True, exist_ok=True)
    (cache_directory / "environments").symlink_to(environments)
    baseline_directory = _extract_baseline(directory / "baseline")
    if not baseline_directory:
        yield Row(
            f"time beside the commit {_BASELINE_COMMIT}",
            "skipped",
            "git archive failed: this checkout lacks the commit",
        )
    for model in models:
        # Both sides read inputs.npz. They would generate different numbers and sizes of inputs.
        cases_directory = directory / model
        shutil.copytree(ensure_model(model), cases_directory)
        yield from _measure_model(cases_directory, cache_directory, baseline_directory)
        shutil.rmtree(cases_directory)


def _extract_baseline(directory: Path) -> Path | None:
    """Extract the baseline commit to `directory` and return it, or None if git cannot read it."""
    if not shutil.which("git"):
        return None
    process = subprocess.run(
        ["git", "archive", _BASELINE_COMMIT], cwd=Path(__file__).parents[1], capture_output=True
    )
    if process.returncode:
        return None
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(directory)
    compileall.compile_dir(directory / "src", quiet=1)
    return directory


def _measure_model(
    cases_directory: Path, cache_directory: Path, baseline_directory: Path | None
) -> Iterator[Row]:
    """Yield the rows of the model in `cases_directory`."""
    model, directory = cases_directory.name, cases_directory.parent
    output_directory = directory / f"{model}-reports"
    prefix = ["env", f"ONNX_MATRIX_CACHE={cache_directory}"]
    run = [*ONNX_MATRIX_COMMAND, "run", _SUBJECT, "--cases", str(cases_directory)]
    commands = {"repeat": [*prefix, *run, "--out", str(output_directory)]}
    if baseline_directory:
        python_path = f"PYTHONPATH={baseline_directory / 'src'}"
        commands["baseline"] = [*prefix, python_path, *run, "--against", ORACLE]

    # Polling the memory uses CPU time, so these runs are not timed. They also install environments.
    shutil.rmtree(cache_directory / "reference", ignore_errors=True)
    gigabytes = {
        name: measure_peak_host_megabytes(command, directory) / 1024
        for name, command in {"first": commands["repeat"], **commands}.items()
    }
    shutil.rmtree(cache_directory / "reference", ignore_errors=True)
    seconds = {"first": time_command(commands["repeat"], directory, allowed_statuses=(0, 1))}
    (record,) = onnx_matrix.read_records(output_directory)
    outcome = record.results[0].outcome
    seconds |= measure_min_times(commands, directory, allowed_statuses=(0, 1), round_count=2)

    is_pass = outcome is onnx_matrix.Outcome.PASS
    yield Row(f"{model}, outcome", str(outcome), target="pass", is_met=is_pass)
    baseline_name = f"{_BASELINE_COMMIT} with --against"
    for name, max_slowdown in (("first", _MAX_FIRST_SLOWDOWN), ("repeat", 1)):
        label = f"{model}, {name} verdict"
        memory_row = make_limit_row(f"{label}, host memory", gigabytes[name], _MAX_GIGABYTES, "GB")
        if baseline_directory:
            yield make_slowdown_row(
                label, seconds[name], baseline_name, seconds["baseline"], max_slowdown
            )
            yield memory_row._replace(baseline=f"{baseline_name}, {gigabytes['baseline']:.3g} GB")
        else:
            yield Row(label, f"{seconds[name]:.2f} s")
            yield memory_row
