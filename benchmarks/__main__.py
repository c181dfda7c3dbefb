"""Runs the benchmark sections named on the command line, and prints a table of their rows."""

import compileall
import importlib
import os
import sys
import tempfile
from pathlib import Path

from onnx_matrix.reports.console import format_table
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.errors import resolve_name

SECTIONS = [
    *("official", "first", "slow", "matrix", "commands", "scale"),
    *("reports", "models", "generated", "release", "changed", "features"),
    *("diagnosis", "judge", "fuzz", "guidance", "coverage", "performance"),
]


def main(section_names: list[str]) -> None:
    """Run the sections in `section_names`, or all of them if it is empty."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")
    compileall.compile_dir(DEFAULTS_DIRECTORY / "src", quiet=1)
    table = [["work", "ours", "compared with", "ratio", "target", ""]]
    sections = [resolve_name("benchmark", name, SECTIONS) for name in section_names]
    for section in sections or SECTIONS:
        with tempfile.TemporaryDirectory() as directory:
            module = importlib.import_module(f"benchmarks.{section}")
            for *cells, is_met in module.measure_rows(Path(directory)):
                print(*filter(None, cells), sep="; ", file=sys.stderr, flush=True)
                table.append([*cells, {True: "met", False: "MISSED", None: ""}[is_met]])
    print("", format_table(table), sep="\n")


main(sys.argv[1:])
