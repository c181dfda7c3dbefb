"""Benchmarks the throughput of `fuzz` against NNSmith, and its findings, with a random seed."""

import json
import random
import re
import resource
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import (
    ONNX_MATRIX,
    Row,
    make_limit_row,
    make_scaling_row,
    measure_peak_host_megabytes,
    time_command,
)
from onnx_matrix.records.findings import Finding, read_findings
from onnx_matrix.records.record import RESULTS_FILE, read_record
from onnx_matrix.records.result import Outcome
from onnx_matrix.system.cgroups import get_processor_count
from onnx_matrix.system.environments import ensure_environment

_FAULTY_ADAPTER_PATH = Path(__file__).with_name("fuzz_faults.py")
_NNSMITH_REQUIREMENTS = [
    *("nnsmith==0.1.0", "torch==2.16.0", "z3-solver==4.12.2.0", "setuptools==79.0.1"),
    *("onnx==1.24.0", "onnxruntime==1.32.0", "numpy==2.6.0", "ml-dtypes==0.6.0"),
]
_BUDGET_CPU_SECONDS = 240
_PYPROJECT = f"""
[tool.onnx-matrix.backends.unoptimized]
extends = "ort-cpu"
options = {{ optimization = "none" }}

[tool.onnx-matrix.backends.faulty]
extends = "ort-cpu"
adapter = "{_FAULTY_ADAPTER_PATH}:FaultyBackend"
"""


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the throughput, findings, fault detection rate, scaling and memory of `fuzz`."""
    (directory / "pyproject.toml").write_text(_PYPROJECT)
    seed = random.randrange(1, 10**6)
    yield from _compare_with_nnsmith(seed, directory)
    for backend in ("openvino", "torch", "tract"):
        _, findings = _run_fuzzer(backend, 30, seed, directory)
        yield _confirm_findings(
            f"findings on {backend} in 30 s",
            backend,
            findings,
            ["unoptimized", "reference"],
            directory,
        )
    yield _measure_fault_detection(seed, directory)

    # The findings are already stored, so these two runs do little shrinking.
    short_rate, long_rate = (
        _parse_summary(_run_fuzzer("ort-cpu", budget, seed, directory)[0])[0] / budget
        for budget in (6, 60)
    )
    yield make_scaling_row("fuzz, 1,000 graphs", 1_000 / short_rate, 10_000 / long_rate)
    peak_megabytes = measure_peak_host_megabytes(
        [ONNX_MATRIX, "fuzz", "ort-cpu", "--budget=60", "--out=ort-cpu"], directory
    )
    yield make_limit_row("fuzz for a minute: largest process", peak_megabytes, 500, "MB")


def _compare_with_nnsmith(seed: int, directory: Path) -> Iterator[Row]:
    """Fuzz `ort-cpu` with both tools. Yield the throughput, operator coverage and findings."""
    python = ensure_environment("NNSmith", _NNSMITH_REQUIREMENTS)
    command = [python, str(Path(__file__).with_name("nnsmith_loop.py")), "30", str(seed), "nnsmith"]
    stdout = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, check=True
    ).stdout
    nnsmith_graph_count, nnsmith_mean_nodes, nnsmith_seconds = json.loads(stdout.splitlines()[-1])

    processor_count = get_processor_count()
    start_cpu_seconds, start_time = _get_child_cpu_seconds(), time.monotonic()
    stdout, findings = _run_fuzzer(
        "ort-cpu", _BUDGET_CPU_SECONDS / processor_count, seed, directory
    )
    cpu_seconds = _get_child_cpu_seconds() - start_cpu_seconds
    wall_seconds = time.monotonic() - start_time
    graph_count, mean_nodes, operator_count = _parse_summary(stdout)
    rate, nnsmith_rate = graph_count / cpu_seconds, nnsmith_graph_count / nnsmith_seconds
    yield Row(
        f"graphs for each CPU-second, seed {seed}",
        f"{rate:.0f}, of {mean_nodes:.1f} nodes",
        f"NNSmith, {nnsmith_rate:.1f}, of {nnsmith_mean_nodes:.1f} nodes",
        f"{rate / nnsmith_rate:.1f}x as many",
        ">= 10x",
        rate >= 10 * nnsmith_rate,
    )
    yield Row("cores in use", f"{cpu_seconds / wall_seconds:.2f}", f"of {processor_count}")
    yield Row(
        "operators compared", str(operator_count), target=">= 170", is_met=operator_count >= 170
    )
    yield _confirm_findings(
        f"findings on ort-cpu in {graph_count:,} graphs",
        "ort-cpu",
        [finding for finding in findings if not finding.is_lossy],
        ["unoptimized", "reference", "openvino"],
        directory,
    )


def _measure_fault_detection(seed: int, directory: Path) -> Row:
    """Return a row for how many of the faults in fuzz_faults.py a 60-second run detects."""
    _, findings = _run_fuzzer("faulty", 60, seed, directory)
    confirmed_names = _find_passing_findings("faulty", ["ort-cpu"], directory)
    # The keys of `FAULTS` are parsed, since importing the adapter requires onnxruntime.
    faulty_ops = set(re.findall(r'(?m)^    "(\w+)": \(', _FAULTY_ADAPTER_PATH.read_text()))
    detected_ops = faulty_ops & {
        op for finding in findings if finding.name in confirmed_names for op in finding.ops
    }
    return Row(
        "planted faults found in 60 s",
        f"{len(detected_ops)} of {len(faulty_ops)}",
        " ".join(sorted(faulty_ops - detected_ops)),
        target=">= 9",
        is_met=len(detected_ops) >= 9,
    )


def _parse_summary(stdout: str) -> tuple[int, float, int]:
    """Return the graph count, mean node count and operator count in the `stdout` of `fuzz`."""
    graphs, nodes, operators = re.findall(r"([\d,]+) graphs of ([\d.]+) nodes and (\d+)", stdout)[0]
    return int(graphs.replace(",", "")), float(nodes), int(operators)


def _get_child_cpu_seconds() -> float:
    """Return the total CPU time of the child processes that have been reaped."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run_fuzzer(
    backend: str, budget_seconds: float, seed: int, directory: Path
) -> tuple[str, list[Finding]]:
    """Fuzz `backend`, and return the stdout and the findings in `directory / backend`."""
    options = [f"--budget={budget_seconds}", f"--seed={seed}", f"--out={backend}"]
    process = subprocess.run(
        [ONNX_MATRIX, "fuzz", backend, *options], cwd=directory, capture_output=True, text=True
    )
    return process.stdout, read_findings(directory / backend, backend)


def _find_passing_findings(backend: str, other_backends: list[str], directory: Path) -> set[str]:
    """Return the names of the findings of `backend` that pass on any of `other_backends`."""
    output_directory = f"checked-{backend}"
    options = ["--cases", backend, "--out", output_directory, "--timeout=10"]
    time_command([ONNX_MATRIX, "run", *other_backends, *options], directory, (0, 1))
    return {
        result.case.rpartition("/")[2]
        for name in other_backends
        for result in read_record(directory / output_directory / name / RESULTS_FILE).results
        if result.outcome is Outcome.PASS
    }


def _confirm_findings(
    label: str, backend: str, findings: list[Finding], other_backends: list[str], directory: Path
) -> Row:
    """Return a row for how many `findings` pass on any of `other_backends`, and print the rest.

    A finding is no false positive if another implementation computes the expected values.
    """
    unconfirmed_names = sorted(
        {finding.name for finding in findings}
        - _find_passing_findings(backend, other_backends, directory)
    )
    print(
        *(f"no other backend passes {backend}'s {name}\n" for name in unconfirmed_names),
        sep="",
        end="",
    )
    return Row(
        label,
        str(len(findings)),
        f"{len(findings) - len(unconfirmed_names)} pass on another backend",
    )
