"""Suites whose cases a rules file generates, in the pinned onnx release's environment."""

import functools
import glob
import hashlib
import re
from pathlib import Path

from onnx_matrix.cases.case import Case, PackedSource
from onnx_matrix.cases.pack import PackSpec
from onnx_matrix.cases.selection import PINNED_ONNX, Selection
from onnx_matrix.cases.suite import PackedSuite
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.files import compute_file_digest, find_imported_files, read_text

_BUILT_IN_RULES = DEFAULTS_DIRECTORY / "suites" / "rules"
_REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


def find_generated_suites(directory: Path) -> list[PackedSuite]:
    """Return a suite for each file in `directory` that defines a function `cases`.

    Such a file may import its siblings.
    """
    # The files are not imported: they need numpy and onnx, and run in another environment.
    return [
        PackedSuite(path.stem, functools.partial(_make_pack_spec, path))
        for path in sorted(directory.glob("*.py"))
        if re.search(r"(?m)^def cases\b", read_text(path))
    ]


def _make_pack_spec(rules_path: Path, _: Selection) -> PackSpec:
    """Return the pack of `rules_path`, whose cache key depends on each of its source files."""
    source_paths = [
        *find_imported_files(rules_path, _BUILT_IN_RULES),
        *sorted(_REFERENCE_DIRECTORY.rglob("*.py")),
        *rules_path.parent.glob(f"{glob.escape(rules_path.stem)}.txt"),
    ]
    is_built_in = rules_path.parent == _BUILT_IN_RULES
    # A project's rules may read any data file in their directory.
    data_states = [
        ascii((path, status.st_size, status.st_mtime_ns))
        for path in ([] if is_built_in else sorted(rules_path.parent.rglob("*")))
        if path.suffix not in (".py", ".pyc") and path.is_file() and (status := path.stat())
    ]
    archive_paths = rules_path.parent.glob(f"{glob.escape(rules_path.stem)}.tar.xz")
    data_states += map(compute_file_digest, archive_paths)
    source_text = "".join([PINNED_ONNX, *map(read_text, source_paths), *data_states])
    rules_digest = hashlib.sha256(source_text.encode()).hexdigest()[:8]
    worker_arguments = ("generate", str(rules_path), str(_BUILT_IN_RULES))
    return PackSpec(rules_path.stem, PINNED_ONNX, worker_arguments, rules_digest, is_built_in)


def is_built_in_case(case: Case) -> bool:
    """Return whether `case` ships with onnx or with onnx-matrix, and so holds no user's data."""
    return isinstance(case.source, PackedSource) and (
        case.source.file.startswith(f"{case.suite}-onnx-")
        or (_BUILT_IN_RULES / f"{case.suite}.py").is_file()
    )
