"""Writes the cases of a generated suite to a directory, for the host to pack."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..protocol.data_files import open_suite_writer


def main(rules_path: str, built_in_rules_directory: str, output_directory: str) -> None:
    """Write each case that `cases()` in the file `rules_path` yields to `output_directory`.

    Raise ValueError if there is no case, if a name is repeated or is no file name, or if a model
    fails the full checker.
    """
    sys.path[:0] = [str(Path(rules_path).parent), built_in_rules_directory]
    names = set()
    with np.errstate(all="ignore"), open_suite_writer(Path(output_directory)) as write_case:
        for name, model, data_sets, settings in _iterate_cases(rules_path):
            if name in names or "/" in str(name):
                raise ValueError(f'the case name "{name}" is repeated, or has a "/"')
            names.add(name)
            model.graph.name = f"test_{name}"
            try:
                onnx.checker.check_model(model, full_check=True)
            except Exception as error:
                raise ValueError(f"{name} is no valid model: {error}") from error
            write_case(model.graph.name, model, data_sets, settings)
    if not names:
        raise ValueError(f"cases() in {Path(rules_path).name} yields no case")


def _iterate_cases(rules_path: str) -> Iterator[Any]:
    """Yield what `cases()` in the file `rules_path` does. Any exit is an error."""
    try:
        yield from runpy.run_path(rules_path)["cases"]()
    except SystemExit as error:
        raise ValueError(f"{Path(rules_path).name} exited before its last case") from error
