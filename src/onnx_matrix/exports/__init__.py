"""Export of cases as files, for runtimes with no Python.

A format is a module of this package whose `open_writer` returns a context manager of a
`CaseWriter`.
"""

import hashlib
import importlib
import json
import os
import pkgutil
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import BrokenCaseError, CaseData
from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.runner.input_function import resolve_input_function
from onnx_matrix.system.errors import UsageError, resolve_name
from onnx_matrix.system.files import compute_file_digest, format_path, hold_lock

CaseWriter = Callable[[Case, CaseData, Path], None]
_STATE_DIRECTORY = ".onnx-matrix-export"


class UnsupportedCaseError(Exception):
    """The case cannot be exported in this format, or to this directory."""


def export_cases(
    selection: Selection, format_name: str, output_directory: Path
) -> Iterator[tuple[Case, str]]:
    """Write each case of `selection` atomically to a subdirectory of `output_directory`.

    Yield each case with the reason why it was omitted, or with an empty string if it was written.
    """
    format_name = resolve_name(
        "format", format_name, (module.name for module in pkgutil.iter_modules(__path__))
    )
    cases = select_cases(resolve_input_function(selection)).cases
    _check_destination(output_directory, selection)
    (output_directory / _STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    temporary_directory = output_directory / _STATE_DIRECTORY / "temporary"
    case_ids = {case.id for case in cases}
    with (
        hold_lock(output_directory / _STATE_DIRECTORY / "lock", format_path(output_directory)),
        importlib.import_module(f"{__name__}.{format_name}").open_writer() as write_case,
        (output_directory / _STATE_DIRECTORY / "written.jsonl").open("a+") as log,
    ):
        log.seek(0)
        written = {tuple(json.loads(line)) for line in log if line.endswith("]\n")}
        case_ids |= {case_id for case_id, _ in written if (output_directory / case_id).exists()}
        for selected_case in cases:
            shutil.rmtree(temporary_directory, ignore_errors=True)
            target, new_directory = output_directory / selected_case.id, temporary_directory / "new"
            try:
                if any(str(parent) in case_ids for parent in Path(selected_case.id).parents):
                    raise UnsupportedCaseError(
                        "its directory would lie inside that of another case"
                    )
                new_directory.mkdir(parents=True)
                with open_case(selected_case) as (case, case_data):
                    write_case(case, case_data, new_directory)
                digest = _compute_directory_digest(new_directory)
                old_digest = _compute_directory_digest(target) if os.path.lexists(target) else None
                if (
                    old_digest not in (None, digest)
                    and (selected_case.id, old_digest) not in written
                ):
                    raise UnsupportedCaseError(
                        f"{format_path(target)} holds other files than its last export"
                    )
            except (UnsupportedCaseError, BrokenCaseError) as error:
                yield selected_case, str(error)
                continue
            print(json.dumps([selected_case.id, digest]), file=log, flush=True)
            if old_digest != digest:
                target.parent.mkdir(parents=True, exist_ok=True)
                if old_digest:
                    target.rename(temporary_directory / "old")
                new_directory.rename(target)
            yield selected_case, ""
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _check_destination(output_directory: Path, selection: Selection) -> None:
    """Raise UsageError if `output_directory` has an input, or is neither empty nor an export."""
    is_in_use = output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    )
    if is_in_use and not (output_directory / _STATE_DIRECTORY).exists():
        raise UsageError(
            f"{format_path(output_directory)} is not empty, and is no earlier export. "
            "Name a new directory."
        )
    for source in map(Path, filter(None, [*selection.cases, selection.inputs])):
        if source.exists() and source.resolve().is_relative_to(output_directory.resolve()):
            raise UsageError(
                f"{format_path(source)} is being read, and lies in "
                f"{format_path(output_directory)}. "
                "Name another directory."
            )


def _compute_directory_digest(directory: Path) -> str:
    """Return a digest of the names and contents of the files in `directory`."""
    if directory.is_symlink() or not directory.is_dir():
        return "not a directory"
    files = sorted(Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    listing = [
        (os.path.relpath(file, directory), file.is_file() and compute_file_digest(file))
        for file in files
    ]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
