"""Incremental writing of a record during its run."""

import io
import os
import time
from pathlib import Path

import msgspec

from onnx_matrix.records.history import archive_record
from onnx_matrix.records.record import RESULTS_FILE, Footer, Header, Record, make_footer
from onnx_matrix.records.result import Result
from onnx_matrix.system.files import write_atomically


class RecordWriter:
    """A record that is being written. Each result goes to the file as soon as it is added.

    The caller must hold the lock of the backend's directory.
    """

    def __init__(self, directory: Path, header: Header, elapsed_seconds: float = 0) -> None:
        """Archive the current record of `directory`, and start a new one with `header`.

        `elapsed_seconds` is the time that the run has already taken.
        """
        self.path = directory / RESULTS_FILE
        self.results: dict[str, Result] = {}
        self._file: io.FileIO | None = None
        self._start_time = time.monotonic() - elapsed_seconds
        self._had_previous_record = self.path.exists()
        archive_record(directory)
        self.write_header(header)

    def write_header(self, header: Header) -> None:
        """Write `header`, replacing the previous one. No result may have been added yet."""
        assert not self.results
        self.header = header
        write_atomically(self.path, msgspec.json.encode(header) + b"\n")

    def add_result(self, result: Result) -> None:
        """Append `result` to the file and to `results`."""
        self._append_line(result)
        self.results[result.case] = result

    def finish(self, incomplete_reason: str = "") -> Record | None:
        """Write the footer and return the record. `incomplete_reason` is empty if the run finished.

        With no results, delete the file and return None, unless it replaces a previous record,
        which would otherwise be taken for the current one.
        """
        if not self.results and not self._had_previous_record:
            self.path.unlink()
            return None
        seconds = round(time.monotonic() - self._start_time, 2)
        results = sorted(self.results.values(), key=lambda result: result.case)
        record = Record(self.header, results, incomplete_reason, seconds, self.path)
        try:
            self._append_line(make_footer(record))
        finally:
            if self._file:
                self._file.close()
        return record

    def _append_line(self, line: Result | Footer) -> None:
        """Append `line` completely, or restore the file and raise OSError."""
        self._file = file = self._file or self.path.open("ab", buffering=0)
        encoded = remaining = msgspec.json.encode(line) + b"\n"
        try:
            while remaining:
                remaining = remaining[file.write(remaining) :]
        except OSError as error:
            file.truncate(file.tell() - len(encoded) + len(remaining))
            file.seek(0, os.SEEK_END)
            raise OSError(error.errno, error.strerror, str(self.path)) from error
