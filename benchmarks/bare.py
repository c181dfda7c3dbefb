"""Builds the commands for bare loops, which run models on a runtime and have no test harness."""

from pathlib import Path

from benchmarks.timing import Command
from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.loading import open_case
from onnx_matrix.config.project import find_project
from onnx_matrix.protocol import wire


def prepare_loop_command(backend_name: str, cases: list[Case], frame_path: Path) -> Command:
    """Write `cases` to `frame_path`, and return the command that runs bare_loop.py on them."""
    backend, entries = find_backend(find_project(), backend_name), []
    for case in cases:
        with open_case(case) as (_, (model, _, data_sets, _)):
            model_bytes = model if isinstance(model, bytes) else Path(model.path).read_bytes()
        entries.append(
            [
                model_bytes,
                backend.resolve_rule(case).options,
                [data_set.inputs for data_set in data_sets],
            ]
        )
    frame_path.write_bytes(wire.encode({"adapter": backend.adapter}, entries))
    script = Path(__file__).with_name("bare_loop.py")
    return [ensure_interpreter(backend), script, Path(wire.__file__).parents[1], frame_path]


def make_ort_command(source: str) -> Command:
    """Return the command that executes the Python `source` in the environment of `ort-cpu`."""
    return [ensure_interpreter(find_backend(find_project(), "ort-cpu")), "-c", source]
