"""Benchmarks `--cases`: listing many models, running many small ones, and one over 2 GB."""

import itertools
import os
import random
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import bare
from benchmarks.timing import (
    ONNX_MATRIX,
    Row,
    make_limit_row,
    make_slowdown_row,
    measure_min_times,
    measure_peak_host_megabytes,
    time_command,
)
from onnx_matrix.records.record import RESULTS_FILE, read_record

_BARE_LOOP = """
import sys, pathlib, numpy, onnx, onnxruntime
for directory in pathlib.Path(sys.argv[1]).iterdir():
    x, expected = (
        onnx.numpy_helper.to_array(onnx.load_tensor(directory / f"{prefix}_0.pb"))
        for prefix in ("input", "output")
    )
    (actual,) = onnxruntime.InferenceSession(directory / "model.onnx").run(None, {"x": x})
    numpy.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
"""


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the times to list 2,500 models and to run 100, and the memory for a large one."""
    names = ["hundred", "second", "third"]
    for name, index in itertools.product(names, range(100)):
        # The cache has the exact answer of no model with a new seed.
        write_small_case(directory / name / f"net{index}", seed=random.getrandbits(64))
    write_small_case(directory / "one" / "net0", seed=0)
    for index in range(2500):
        case_directory = directory / "many" / f"family{index % 50}" / f"net{index}"
        shutil.copytree(directory / "one" / "net0", case_directory, copy_function=os.link)
    run_command = [ONNX_MATRIX, "run", "ort-cpu", "--cases"]
    first_seconds = min(time_command([*run_command, name], directory) for name in names)
    times = measure_min_times(
        {
            "list": [ONNX_MATRIX, "list", "cases", "--cases", "many"],
            "run": [*run_command, "hundred"],
            "start-up": [*run_command, "one"],
            "loop": [*bare.make_ort_command(_BARE_LOOP), "hundred"],
        },
        directory,
    )
    yield make_limit_row("list 2,500 models", times["list"], 2)
    baseline_name = f"after {times['start-up']:.2f} s of start-up; a bare loop"
    for label, seconds in (("first verdict", first_seconds), ("repeat", times["run"])):
        seconds -= times["start-up"]
        yield make_slowdown_row(
            f"100 small models, {label}", seconds, baseline_name, times["loop"], 1.5
        )

    _write_large_case(directory / "large")
    peak_megabytes = measure_peak_host_megabytes(
        [*run_command, "large", "--out=large-reports"], directory
    )
    (result,) = read_record(directory / "large-reports" / "ort-cpu" / RESULTS_FILE).results
    yield make_limit_row(
        f"a model of 2.4 GB ({result.outcome}): largest host process", peak_megabytes, 300, "MB"
    )


def _make_mlp(layer_count: int, width: int) -> onnx.ModelProto:
    """Return a model of MatMul and Tanh layers. The caller adds the weights `w0`, `w1`..."""
    nodes = " ".join(
        f"m{index} = MatMul(h{index}, w{index}) h{index + 1} = Tanh(m{index})"
        for index in range(layer_count)
    )
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[4, {width}] x) => (float[4, {width}] y)'
        f"{{ h0 = Identity(x) {nodes} y = Identity(h{layer_count}) }}"
    )


def write_small_case(directory: Path, seed: int) -> None:
    """Create `directory` with a small random model, an input and the expected output."""
    rng, model = np.random.default_rng(seed), _make_mlp(12, 64)
    x = y = rng.standard_normal((4, 64), np.float32)
    for index in range(12):
        weights = rng.standard_normal((64, 64), np.float32) / 8
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{index}"))
        y = np.tanh(y @ weights)
    directory.mkdir(parents=True)
    onnx.save(model, directory / "model.onnx")
    onnx.save_tensor(numpy_helper.from_array(x), directory / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(y), directory / "output_0.pb")


def _write_large_case(directory: Path) -> None:
    """Create `directory` with a model whose 2.4 GB of weights are zeros in a sparse file."""
    layer_count, width = 9, 8192
    model, layer_bytes = _make_mlp(layer_count, width), 4 * width * width
    for index in range(layer_count):
        weights = model.graph.initializer.add(
            name=f"w{index}", data_type=onnx.TensorProto.FLOAT, dims=[width, width]
        )
        weights.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {
            "location": "weights",
            "offset": index * layer_bytes,
            "length": layer_bytes,
        }.items():
            weights.external_data.add(key=key, value=str(value))
    directory.mkdir()
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    with (directory / "weights").open("wb") as file:
        file.truncate(layer_count * layer_bytes)
