"""Benchmarks `bisect`, and `reduce` against Polygraphy on an optimizer bug of onnxruntime 1.29."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.timing import (
    ONNX_MATRIX,
    WITHOUT_REUSE,
    Command,
    Row,
    make_limit_row,
    make_scaling_row,
    make_speedup_row,
    measure_min_times,
    time_command,
)
from onnx_matrix.system.environments import ensure_environment

_POLYGRAPHY_REQUIREMENTS = [
    "polygraphy",
    "onnx-graphsurgeon",
    "onnxruntime==1.29.0",
    "onnx",
    "ml-dtypes==0.6.0",
]
# Polygraphy's documented procedure. Marking every tensor as an output disables the faulty fusion,
# so the saved values are correct.
_POLYGRAPHY_SCRIPT = """
set -e; export PATH="$1:$PATH"
polygraphy run "$2" --onnxrt --save-inputs in.json --onnx-outputs mark all --save-outputs all.json
polygraphy data merge in.json all.json -o layers.json
polygraphy debug reduce "$2" -o reduced.onnx --mode bisect --load-inputs layers.json --check \\
    polygraphy run polygraphy_debug.onnx --onnxrt --load-inputs layers.json \\
    --load-outputs all.json --atol 1e-3
"""


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the time and the scaling of `reduce` and of `bisect`."""
    base_seconds, scaled_seconds = (
        min(_time_reduction(node_count, directory) for _ in range(2)) for node_count in (150, 1500)
    )
    bin_directory = Path(ensure_environment("Polygraphy", _POLYGRAPHY_REQUIREMENTS)).parent
    polygraphy: Command = ["sh", "-c", _POLYGRAPHY_SCRIPT, "sh", bin_directory, "chain150.onnx"]
    polygraphy_seconds = min(time_command(polygraphy, directory) for _ in range(2))
    baseline_name = f"Polygraphy (to {len(onnx.load(directory / 'reduced.onnx').graph.node)})"
    yield make_speedup_row(
        "reduce 150 nodes to 3", base_seconds, baseline_name, polygraphy_seconds, 3
    )
    yield make_scaling_row("reduce", base_seconds, scaled_seconds)

    bisect = [*WITHOUT_REUSE, ONNX_MATRIX, "bisect", "ort-cpu", "--from=1.29.0", "--to=1.32.0"]
    bisect.append("--every")
    time_command([*bisect, "--include=^test_abs$"], directory)  # Installs the releases.
    bisect.append("--suite=node")
    times = measure_min_times(
        {
            "one case": [*bisect, "--include=^test_abs$"],
            "base": [*bisect, "--include=^test_[m-p]"],  # A tenth of the node cases.
            "scaled": bisect,
        },
        directory,
    )
    yield make_limit_row("bisect, one case on installed releases", times["one case"], 5)
    yield make_scaling_row("bisect", times["base"], times["scaled"])


def _time_reduction(node_count: int, directory: Path) -> float:
    """Save a chain of `node_count` nodes in `directory`, and return the seconds to reduce it."""
    file_name = f"chain{node_count}.onnx"
    onnx.save(_make_chain_model(node_count), directory / file_name)
    shutil.rmtree(directory / "bug", ignore_errors=True)
    seconds = time_command(
        [ONNX_MATRIX, "reduce", "ort-cpu@1.29.0", f"--cases={file_name}", "--out=bug"], directory
    )
    assert len(onnx.load(directory / "bug" / "model.onnx").graph.node) == 3
    return seconds


def _make_chain_model(node_count: int) -> onnx.ModelProto:
    """Return a chain of `node_count` nodes, of which three near the middle trigger the bug.

    The other nodes neither mask nor amplify an error.
    """
    templates = [
        ("Neg({})", "Add({}, bias)", "Sub({}, other)")[index % 3] for index in range(node_count - 3)
    ]
    middle = node_count * 47 // 100
    templates[middle:middle] = [
        "Transpose<perm = [0, 1]>({})",
        "MatMul({}, weight)",
        "Add({}, bias)",
    ]
    body = " ".join(
        f"t{index + 1} = {template.format(f't{index}')}" for index, template in enumerate(templates)
    )
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]>'
        f"chain (float[6, 6] t0) => (float[6, 6] t{node_count}) {{ {body} }}"
    )
    rng = np.random.default_rng(0)
    for name, shape in {"bias": (6,), "other": (6,), "weight": (6, 6)}.items():
        values = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model
