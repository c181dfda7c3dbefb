"""Defines `Coverage`: which features of a backend exist, and which of them were reached."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from onnx_matrix.records.record import read_versioned_json

COVERAGE_FILE = "coverage.json"
# Names by kind, such as "optimisers". A name is unique among all kinds.
type Features = dict[str, list[str]]


class KindCoverage(NamedTuple):
    """The sorted names of one kind of feature."""

    kind: str
    reached: list[str]
    unreached: list[str]


class Coverage(msgspec.Struct, omit_defaults=True):
    """The features in `catalog`, and the names that `traced_count` models have reached."""

    catalog: Features = {}
    reached: set[str] = set()
    traced_count: int = 0
    untraced_count: int = 0  # The models whose tracing failed.

    def add_trace(self, features: Features | None) -> None:
        """Add the `features` of one model, which are None if it could not be traced."""
        self.traced_count += features is not None
        self.untraced_count += features is None
        self.reached.update(*(features or {}).values())

    def add(self, other: Coverage) -> None:
        """Add the names and the counts of `other` in place."""
        self.catalog = self.catalog or other.catalog
        self.reached |= other.reached
        self.traced_count += other.traced_count
        self.untraced_count += other.untraced_count

    def iterate_kinds(self) -> Iterator[KindCoverage]:
        """Yield each kind of `catalog`. A reached name that it lacks does not count."""
        for kind, names in self.catalog.items():
            reached = self.reached.intersection(names)
            yield KindCoverage(kind, sorted(reached), sorted(set(names) - reached))


class _KindNames(msgspec.Struct):
    reached: list[str]
    unreached: list[str]


class _CoverageFile(msgspec.Struct):
    """The content of COVERAGE_FILE."""

    format: int
    backend: str
    traced: int
    untraced: int
    kinds: dict[str, _KindNames]


def encode_coverage(backend_name: str, coverage: Coverage) -> bytes:
    """Return `coverage` as the content of COVERAGE_FILE."""
    kinds = {kind: _KindNames(*names) for kind, *names in coverage.iterate_kinds()}
    document = _CoverageFile(1, backend_name, coverage.traced_count, coverage.untraced_count, kinds)
    return msgspec.json.format(msgspec.json.encode(document))


def read_coverage(path: Path) -> tuple[str, Coverage]:
    """Return the backend's name and the coverage in `path`. Raise UsageError if it is invalid."""
    document = read_versioned_json(path, _CoverageFile, 1)
    catalog = {kind: names.reached + names.unreached for kind, names in document.kinds.items()}
    reached = {name for names in document.kinds.values() for name in names.reached}
    return document.backend, Coverage(catalog, reached, document.traced, document.untraced)
