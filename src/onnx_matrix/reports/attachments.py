"""The data that a report shows in addition to records: a verdict, findings, layers and coverage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnx_matrix.records.coverage import COVERAGE_FILE, Coverage, read_coverage
from onnx_matrix.records.findings import Finding, read_all_findings
from onnx_matrix.records.layers import LayerComparison, read_layers
from onnx_matrix.records.loading import find_record_paths
from onnx_matrix.system.errors import UsageError


class Attachments(NamedTuple):
    """The findings, layer comparisons, qualification verdict and coverage of a report."""

    findings: Sequence[tuple[Path, Finding]] = ()  # Each after its directory.
    layers: Sequence[LayerComparison] = ()
    verdict: dict[str, Any] | None = None
    coverage: Mapping[str, Coverage] = {}  # By a title that names the backend.


def read_attachments(locations: Sequence[Path]) -> Attachments:
    """Return the attachments in `locations`."""
    record_paths = (path for location in locations for path in find_record_paths(location))
    fuzz_directories = (path for location in locations for path in location.glob("fuzz/*/"))
    return Attachments(
        [pair for location in locations for pair in read_all_findings(location / "fuzz")],
        [comparison for location in locations for comparison in read_layers(location)],
        coverage=read_all_coverage(path.parent for path in record_paths)
        | read_all_coverage(fuzz_directories, ", in fuzz"),
    )


def read_all_coverage(directories: Iterable[Path], suffix: str = "") -> dict[str, Coverage]:
    """Return the sum of the coverage in `directories`, by backend name followed by `suffix`."""
    totals = defaultdict[str, Coverage](Coverage)
    for directory in sorted({path.resolve() for path in directories}):
        with suppress(FileNotFoundError, UsageError):  # Other tools use this file name too.
            backend_name, coverage = read_coverage(directory / COVERAGE_FILE)
            totals[backend_name + suffix].add(coverage)
    return dict(totals)
