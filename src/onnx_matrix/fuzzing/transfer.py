"""Carrying findings between machines, for `fuzz --tx`."""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from onnx_matrix.records.findings import (
    FINDING_FILE,
    Finding,
    choose_finding_name,
    publish_finding,
)


def pack_files(root: Path, directories: Iterable[Path]) -> bytes:
    """Return a zip archive of the files in `directories`, with their paths relative to `root`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for path in (path for directory in directories for path in directory.rglob("*")):
            archive.write(path, path.relative_to(root))
    return buffer.getvalue()


def unpack_files(archive: bytes, root: Path) -> Path:
    """Write the files of `archive` under `root`, and return `root`."""
    zipfile.ZipFile(io.BytesIO(archive)).extractall(root)
    return root


def store_remote_finding(finding: Finding, directory: Path, output_directory: Path) -> Finding:
    """Move `directory`, which holds `finding`, into `output_directory` under an unused name."""
    name = choose_finding_name(finding, lambda name: (output_directory / name).exists())
    finding = replace(finding, name=name)
    (directory / FINDING_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(finding)))
    publish_finding(directory, output_directory / name)  # Only this very case can be in the way.
    return finding
