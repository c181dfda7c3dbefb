"""Measures the suites' coverage of ONNX Runtime on exported cases, and checks the hook by it."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import ONNX_MATRIX, Row, time_command
from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project
from onnx_matrix.records.coverage import COVERAGE_FILE
from onnx_matrix.records.record import RESULTS_FILE, read_record
from onnx_matrix.records.result import Stage

_MIN_OPTIMIZER_COUNT = 60
_MIN_KERNEL_FRACTIONS = {"all": 0.88, "ai.onnx.ml": 0.9, "com.microsoft": 0.55}


def measure_rows(directory: Path, selection: str = "--suite=all") -> Iterator[Row]:
    """Yield the optimisers and the kernels that the computed cases of `selection` reach."""
    time_command([ONNX_MATRIX, "run", "ort-cpu", selection, "--coverage"], directory, (0, 1))
    time_command([ONNX_MATRIX, "export", "exported", selection], directory)
    record_directory = directory / "reports" / "ort-cpu"
    kinds = json.loads((record_directory / COVERAGE_FILE).read_text())["kinds"]
    reported = {kind.removesuffix(" kernels"): len(x["reached"]) for kind, x in kinds.items()}
    names = kinds["optimisers"]["reached"] + kinds["optimisers"]["unreached"]
    models = [
        str(directory / "exported" / result.case / "model.onnx")
        for result in read_record(record_directory / RESULTS_FILE).results
        if result.stage is Stage.COMPARE
    ]
    (request := directory / "request.json").write_text(
        json.dumps({"models": models, "optimisers": names})
    )
    python = ensure_interpreter(find_backend(find_project(), "ort-cpu"))
    command = [python, "-P", str(Path(__file__).with_name("coverage_loop.py")), str(request)]
    measured = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    yield Row("exported cases measured", f"{measured['loaded']:,} of {len(models):,} computed")
    yield Row(
        "optimisers triggered",
        f"{len(measured['optimisers'])} of {len(names)}",
        f"--coverage, {reported['optimisers']}",
        target=f">= {_MIN_OPTIMIZER_COUNT}",
        is_met=len(measured["optimisers"]) >= _MIN_OPTIMIZER_COUNT,
    )
    for domain in (*sorted(measured["total"]), "all"):
        domains = measured["total"] if domain == "all" else [domain]
        reached, total, reported_count = (
            sum(counts.get(key, 0) for key in domains)
            for counts in (measured["reached"], measured["total"], reported)
        )
        row = Row(
            f"kernels run, {domain}",
            f"{reached:,} of {total:,} ({reached / total:.1%})",
            f"--coverage, {reported_count:,}",
        )
        if minimum := _MIN_KERNEL_FRACTIONS.get(domain):
            row = row._replace(target=f">= {minimum:.0%}", is_met=reached >= minimum * total)
        yield row
