"""Finds the record that a command's argument names."""

from pathlib import Path

from onnx_matrix.backends.catalog import resolve_record_name
from onnx_matrix.config.project import find_project
from onnx_matrix.records.loading import load_records
from onnx_matrix.records.record import RESULTS_FILE, Record, read_header, read_record
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path


def load_named_record(name: str, output_directory: Path | None) -> Record:
    """Return the record that `name` identifies: a file, a directory or a backend.

    A backend's record is looked up in `output_directory`, by default the project's reports
    directory. Raise UsageError unless there is exactly one record.
    """
    location = Path(name)
    # Ignore a directory that merely has a backend's name, such as a checkout of torch.
    if location.suffix != ".jsonl" and not (
        location.is_dir() and ("/" in name or any(location.rglob(RESULTS_FILE)))
    ):
        project = find_project()
        output_directory = output_directory or project.reports_directory
        location = output_directory / resolve_record_name(
            project, name, [path.name for path in output_directory.glob("*")]
        )
        if not (location / RESULTS_FILE).exists():
            raise UsageError(
                f"there is no record in {format_path(location)}. Make one: onnx-matrix run {name}"
            )
    records = load_records([location])
    paths = [location] if location.is_file() else list(location.rglob(RESULTS_FILE))
    if len(paths) == 1 and read_header(paths[0]).shard.count > 1:
        return read_record(paths[0])  # It can be compared with the same shard of another run.
    if len(records) > 1:
        names = ", ".join(record.header.backend for record in records)
        raise UsageError(
            f"{format_path(location)} holds the records of {names}. Name the directory of one."
        )
    return records[0]
