"""Storage of `fuzz` findings: one subdirectory for each cause, which is never replaced."""

import errno
import hashlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated

import msgspec

from onnx_matrix.cases.case import FUZZ_SUITE
from onnx_matrix.records.pins import compute_digest
from onnx_matrix.records.record import RunContext, read_versioned_json
from onnx_matrix.records.result import Result
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import compute_file_digest, format_path
from onnx_matrix.system.versions import BackendName

FINDING_FILE = "finding.json"
FORMAT = 1
# How the first paragraph of report.md starts if the graph has nothing from a user's model.
GENERATED_ORIGIN = "It was generated from seed"


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `finding.json`: one reduced failure that `fuzz` found."""

    format: int = FORMAT
    name: str
    backend: str
    circumstances: RunContext
    seed: int
    ops: tuple[str, ...]
    optimizer: str = ""
    lossy: str = ""
    result: Result
    cause: str = ""  # The signature after shrinking. Findings of 0.5.0 and earlier have none.
    # A digest of its case and its failure. It becomes the name of a directory.
    example: Annotated[str, msgspec.Meta(pattern=r"^\w*$")] = ""
    duplicate_of: str = ""  # The `example` of an adopted finding with the same cause.
    expected_case: str = ""  # The id of a case that is expected to fail, and has the same cause.
    expected_pin: str = ""  # The pin that this case had then.

    @property
    def is_lossy(self) -> bool:
        """Whether a lossy rewrite explains it. Without a `cause`, its error was never bounded."""
        return bool(self.lossy and self.cause)

    @property
    def case(self) -> str:
        """The id of the finding's case."""
        return f"{FUZZ_SUITE}/{self.name}"


def find_case_files(directory: Path) -> list[Path]:
    """Return the files of the finding in `directory` that hold its model and its data."""
    data_files = sorted(directory.glob("test_data_set_*/*.pb"))
    return [directory / "model.onnx", directory / "data.json", *data_files]


def compute_example_id(directory: Path, result: Result) -> str:
    """Return a digest of the case in `directory`, and of its failure in `result`."""
    digests = map(compute_file_digest, find_case_files(directory))
    content = " ".join([*digests, result.outcome, result.pin])
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def choose_finding_name(finding: Finding, is_taken: Callable[[str], bool]) -> str:
    """Return the name of `finding`, with a digest after it if another cause has taken that name."""
    suffixes = ("", f"-{compute_digest(finding.cause.encode())[:6]}")
    names = (f"{finding.name}{suffix}" for suffix in suffixes)
    return next((name for name in names if not is_taken(name)), f"{finding.name}-{finding.example}")


def read_findings(
    directory: Path, backend: str, skipped_names: Container[str] = ()
) -> list[Finding]:
    """Return the findings in `directory`, except those in `skipped_names`.

    Raise UsageError if one is not of `backend`. Any release of `backend` is accepted.
    """
    paths = sorted(directory.glob(f"[!.]*/{FINDING_FILE}"))
    findings = [_read_finding(path) for path in paths if path.parent.name not in skipped_names]
    for finding in findings:
        if BackendName.parse(finding.backend).family != BackendName.parse(backend).family:
            raise UsageError(
                f"{format_path(directory)} has findings of {finding.backend}. Name another "
                f"directory."
            )
    return findings


def read_all_findings(directory: Path) -> list[tuple[Path, Finding]]:
    """Return each finding and its directory, from every backend's subdirectory of `directory`."""
    return [
        (path.parent, _read_finding(path))
        for path in sorted(directory.glob(f"*/[!.]*/{FINDING_FILE}"))
    ]


def _read_finding(path: Path) -> Finding:
    """Return the finding in the file `path`, named after its directory."""
    finding = read_versioned_json(path, Finding, FORMAT)
    return msgspec.structs.replace(finding, name=path.parent.name)


def publish_finding(temporary_directory: Path, directory: Path) -> bool:
    """Rename `temporary_directory` to `directory`. Return False if a finding is already there.

    Raise UsageError if `directory` is not empty and contains no finding.
    """
    try:
        temporary_directory.rename(directory)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not (directory / FINDING_FILE).is_file():
            raise UsageError(
                f"{format_path(directory)} is in the way of a finding. Move it."
            ) from error
        return False
    return True
