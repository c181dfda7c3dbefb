"""Benchmarks `layers`, `measure`, and how well `qualify` distinguishes a slowdown from noise."""

import json
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks import bare
from benchmarks.timing import ONNX_MATRIX, Row, make_speedup_row, measure_min_times, time_command
from onnx_matrix.records.record import RESULTS_FILE, read_record
from onnx_matrix.system.environments import ensure_environment

_FAULTY_ADAPTER_PATH = Path(__file__).with_name("performance_faults.py")
_POLYGRAPHY_REQUIREMENTS = [
    "polygraphy",
    "onnx-graphsurgeon",
    "onnxruntime==1.32.0",
    "onnx",
    "ml-dtypes==0.6.0",
]
# For each fault, a node of MiniLM and the operator that replaces its operator.
_FAULTS = {
    "/encoder/layer.0/attention/self/Softmax": "Sigmoid",
    "/encoder/layer.1/intermediate/intermediate_act_fn/Erf": "Tanh",
    "/encoder/layer.2/attention/output/Add": "Sub",
    "/encoder/layer.4/output/LayerNorm/Sqrt": "Abs",
    "/encoder/layer.5/attention/self/Div": "Mul",
}
_BARE_LOOP = """
import sys, time, statistics, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("minilm.onnx", options)
feeds, times = dict(numpy.load("minilm.npz")), []
for _ in range(100):
    start = time.perf_counter(); session.run(None, feeds); times.append(time.perf_counter() - start)
print(statistics.median(times[10:]))
"""


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the accuracy of `layers`, `measure` and `qualify` on MiniLM."""
    _write_project(directory)
    yield from _benchmark_layers(directory)
    yield _compare_with_bare_loop(directory)
    is_reported = "It leaks" in _qualify_candidate("leaky", directory).stdout
    yield Row(
        "a leak of 1 MB a call",
        "named" if is_reported else "missed",
        target="named",
        is_met=is_reported,
    )
    statuses = _count_qualify_statuses("slower", 10, directory)
    yield Row(
        "a slowdown of 15%, limit 1.05",
        _format_statuses(statuses),
        target=">= 9 block",
        is_met=statuses[1] >= 9,
    )
    yield _measure_false_positives("on a quiet machine", directory)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            row = _measure_false_positives("beside a busy core", directory)
        finally:
            busy_process.kill()
    yield row


def _write_project(directory: Path) -> None:
    """Write MiniLM, its inputs and a pyproject.toml with the faulty backends to `directory`."""
    shutil.copyfile(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), directory / "minilm.onnx"
    )
    ids = np.random.default_rng(0).integers(1000, 9000, (1, 32))
    np.savez(
        directory / "minilm.npz", input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0
    )
    backend_options: dict[str, dict[str, Any]] = {
        f"fault{index}": {"node": node, "op": op}
        for index, (node, op) in enumerate(_FAULTS.items())
    }
    backend_options |= {"identical": {}, "slower": {"slowdown": 0.15}, "leaky": {"leak": 1 << 20}}
    (directory / "pyproject.toml").write_text(
        "".join(
            f'[tool.onnx-matrix.backends.{name}]\nextends = "ort-cpu"\n'
            f'adapter = "{_FAULTY_ADAPTER_PATH}:FaultyBackend"\n'
            + "".join(f"options.{key} = {json.dumps(value)}\n" for key, value in options.items())
            for name, options in backend_options.items()
        )
    )


def _qualify_candidate(candidate: str, directory: Path) -> subprocess.CompletedProcess[str]:
    """Run `qualify` for the backend `candidate` against `ort-cpu`, allowing a slowdown of 5%."""
    options = [
        "--baseline=ort-cpu",
        f"--candidate={candidate}",
        "--cases=minilm.onnx",
        "--max-slowdown=1.05",
    ]
    return subprocess.run(
        [ONNX_MATRIX, "qualify", *options], cwd=directory, capture_output=True, text=True
    )


def _count_qualify_statuses(candidate: str, run_count: int, directory: Path) -> Counter[int]:
    """Qualify `candidate` `run_count` times, and return the count of each exit status."""
    return Counter(_qualify_candidate(candidate, directory).returncode for _ in range(run_count))


def _format_statuses(statuses: Counter[int]) -> str:
    """Return the count of each verdict, given the exit `statuses` of `qualify`."""
    return f"{statuses[0]} qualify, {statuses[1]} block, {statuses[3]} cannot tell"


def _measure_false_positives(condition: str, directory: Path) -> Row:
    """Return a row, labelled with `condition`, for how often `qualify` blocks the same backend."""
    statuses = _count_qualify_statuses("identical", 25, directory)
    return Row(
        f"a backend and itself, {condition}",
        _format_statuses(statuses),
        target="0 block",
        is_met=not statuses[1],
    )


def _compare_with_bare_loop(directory: Path) -> Row:
    """Return a row for the ratio of the median latency from `measure` to that of a bare loop."""
    loop_command, measure_medians, loop_medians = bare.make_ort_command(_BARE_LOOP), [], []
    for _ in range(3):
        time_command([ONNX_MATRIX, "measure", "ort-cpu", "--cases=minilm.onnx"], directory)
        timing = read_record(directory / "reports/ort-cpu" / RESULTS_FILE).results[0].timing
        measure_medians.append(timing.median if timing else 0)
        loop_medians.append(float(subprocess.check_output(loop_command, cwd=directory)))
    measure_seconds, loop_seconds = map(statistics.median, (measure_medians, loop_medians))
    ratio = measure_seconds / loop_seconds
    return Row(
        "measure's median",
        f"{1000 * measure_seconds:.2f} ms",
        f"a bare loop, {1000 * loop_seconds:.2f} ms",
        f"{ratio:.3f}x",
        "within 5%",
        abs(ratio - 1) <= 0.05,
    )


def _benchmark_layers(directory: Path) -> Iterator[Row]:
    """Yield how many of `_FAULTS` `layers` locates, and its speedup over Polygraphy."""
    commands = [
        [
            ONNX_MATRIX,
            "layers",
            f"fault{index}",
            "--against=ort-cpu",
            "--cases=minilm.onnx",
            "--json",
        ]
        for index in range(len(_FAULTS))
    ]
    processes = (
        subprocess.run(command, cwd=directory, capture_output=True) for command in commands
    )
    located_count = sum(
        json.loads(process.stdout)["first_node"] == node_name
        for process, node_name in zip(processes, _FAULTS, strict=True)
    )
    yield Row(
        "layers names the planted node",
        f"{located_count} of {len(_FAULTS)}",
        target="all",
        is_met=located_count == len(_FAULTS),
    )
    # Polygraphy cannot call an adapter, so it gets a copy of the model with the first fault.
    faulty_model = onnx.load(directory / "minilm.onnx")
    node_name, op = next(iter(_FAULTS.items()))
    node = next(node for node in faulty_model.graph.node if node.name == node_name)
    node.op_type = op
    node.ClearField("attribute")
    onnx.save(faulty_model, directory / "faulty.model")
    polygraphy = Path(ensure_environment("Polygraphy", _POLYGRAPHY_REQUIREMENTS)).with_name(
        "polygraphy"
    )
    shapes = " ".join(
        f"{name}:[1,32]" for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    run_command = f"{polygraphy} run --model-type onnx --onnxrt --onnx-outputs mark all"
    script = (
        f"{run_command} --input-shapes {shapes} --val-range [0,1] --save-inputs in.json"
        " --save-outputs all.json -- minilm.onnx"
        f" && {run_command} --load-inputs in.json --load-outputs all.json -- faulty.model"
    )
    times = measure_min_times(
        {"layers": commands[0], "Polygraphy": ["sh", "-fc", script]}, directory, (1,)
    )
    yield make_speedup_row(
        "layers on MiniLM", times["layers"], "Polygraphy", times["Polygraphy"], 2
    )
