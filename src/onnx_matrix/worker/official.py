"""Writes one test suite of the installed onnx release to a directory, for the host to pack."""

from __future__ import annotations

import fcntl
import importlib.util
import json
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace


def main(suite: str, output_directory: str) -> None:
    """Copy `suite` to `output_directory`, or generate it if onnx does not ship it as files."""
    # Old releases ship every case as files, and may fail to import with a recent numpy.
    spec = importlib.util.find_spec("onnx")
    assert spec and spec.origin
    site_directory = Path(spec.origin).parents[1]
    suite_directory = site_directory / "onnx" / "backend" / "test" / "data" / suite
    if suite_directory.is_dir():
        shutil.copytree(suite_directory, output_directory)
    else:
        _generate_suite(suite, Path(output_directory))
    for settings_path in Path(output_directory).glob("*/data.json"):
        # A `real` case points to a model elsewhere in the package, or in old releases to the web.
        model = site_directory / json.loads(settings_path.read_text()).get("url", "")
        if model.is_file():
            shutil.copy(model, settings_path.with_name("model.onnx"))
            data_set = settings_path.with_name("test_data_set_0")
            data_set.mkdir()
            for output in model.parent.glob(f"{model.stem}_output_*.pb"):
                shutil.copy(output, data_set / output.name[len(model.stem) + 1 :])


def collect_node_cases() -> list[SimpleNamespace]:
    """Return onnx's node cases, each with its `name`, `model`, `data_sets`, `rtol` and `atol`.

    Several suites need them, and onnx takes seconds to compute them. So the first worker of a build
    stores them in the directory ONNX_MATRIX_BUILD_DIRECTORY, and the others wait and read them.
    """
    import numpy as np  # Not at module level: `main` must work where onnx fails to import.
    import onnx

    # Some generators take an input from np.empty, which would make every corpus different.
    np.empty = np.zeros
    path = Path(os.environ["ONNX_MATRIX_BUILD_DIRECTORY"], f"node-{onnx.__version__}.pickle")
    with path.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not path.exists():
            partial_path = path.with_suffix(".partial")
            cases = _run_generators("node")
            partial_path.write_bytes(pickle.dumps(cases))
            partial_path.rename(path)
            return cases
    return list(pickle.loads(path.read_bytes()))


def _run_generators(suite: str) -> list[SimpleNamespace]:
    """Run onnx's case generators for `suite`, and return the fields of each case."""
    import numpy as np
    from onnx.backend.test.loader import load_model_tests

    with np.errstate(all="ignore"):
        return [SimpleNamespace(**vars(case)) for case in load_model_tests(kind=suite)]


def _generate_suite(suite: str, output_directory: Path) -> None:
    """Compute the cases of `suite`, and write them to `output_directory`."""
    from ..protocol.data_files import open_suite_writer

    with open_suite_writer(output_directory) as write_case:
        for case in collect_node_cases() if suite == "node" else _run_generators(suite):
            assert case.model and case.data_sets
            write_case(
                case.name, case.model, case.data_sets, {"rtol": case.rtol, "atol": case.atol}
            )
