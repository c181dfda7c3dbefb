"""The record format: `results.jsonl` has a header, a line for each result, and a footer."""

import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from onnx_matrix.cases.case import MODELS_SUITE, ModelMetadata
from onnx_matrix.cases.selection import Selection, Shard
from onnx_matrix.records.evidence import GraphSummary
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.versions import BackendName

FORMAT = 1
RESULTS_FILE = "results.jsonl"
HISTORY_DIRECTORY = "history"
_MAX_FOOTER_BYTES = 1000


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    """The software and hardware on which the backend ran."""

    version: str = ""
    packages: dict[str, str] = {}
    python: str = ""
    system: str = ""
    machine: str = ""
    processor: str = ""
    details: dict[str, str] = {}  # What the adapter and the GPU's driver report about themselves.
    code: str = ""  # A digest of the code that was loaded, where no release identifies it.
    libraries: dict[str, str] = {}  # A digest of each plugin or custom operator library, by name.

    def get_run_context(self, selection: Selection) -> RunContext:
        """Return the context of a run of `selection` in this environment."""
        driver = self.details.get("driver_name", "")
        return RunContext(self.version, selection.release, self.machine, self.system, driver)

    @property
    def device_name(self) -> str:
        """The name of the GPU, or else of the processor."""
        return self.details.get("gpu") or self.processor


class RunContext(NamedTuple):
    """The values that an expectation's `when` condition is evaluated against."""

    version: str
    onnx: str
    machine: str
    system: str
    driver: str = ""


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """The identity of the tested backend. Results are evidence for this build only."""

    backend: str
    adapter: str = ""
    version: str = ""
    device: str = "CPU"
    options: dict[str, Any] = {}
    digests: dict[str, str] = {}
    code: str = ""
    libraries: dict[str, str] = {}
    software_driver: bool = False  # Whether a software driver stood in for a GPU.

    def find_differences(self, other: Build) -> list[str]:
        """Return the names of the fields and digests that differ from `other`, except `backend`."""
        field_names = (
            *("adapter", "version", "device", "options"),
            *("code", "libraries", "software_driver"),
        )
        differences = [name for name in field_names if getattr(self, name) != getattr(other, name)]
        differences += [name for name, _ in sorted(self.digests.items() ^ other.digests.items())]
        return list(dict.fromkeys(differences))


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """The first line of a record. See docs/reference/records.md."""

    format: int
    backend: str
    adapter: str = ""
    started: str = ""
    onnx_matrix: str = ""
    environment: Environment = Environment()
    device: str = "CPU"
    options: dict[str, Any] = {}
    corpus: dict[str, str] = {}
    selection: Selection = Selection()
    shard: Shard = Shard()
    cases: int = 0
    cases_digest: str = ""
    command: tuple[str, ...] = ()
    digests: dict[str, str] = {}
    oracle: Build | None = None
    baseline: str = ""  # As the user named it, if `qualify` made this run.

    earlier: tuple[Header, ...] = ()  # The runs whose results were carried into this record.
    carried: int = 0
    is_rerun: bool = False  # Whether it repeated a part of a wider run.

    @property
    def family(self) -> str:
        """The backend's name without its release."""
        return BackendName.parse(self.backend).family

    @property
    def run_context(self) -> RunContext:
        return self.environment.get_run_context(self.selection)

    @property
    def build(self) -> Build:
        return Build(
            backend=self.backend,
            adapter=self.adapter,
            version=self.environment.version,
            device=self.device,
            options=self.options,
            digests=self.digests,
            code=self.environment.code,
            libraries=self.environment.libraries,
            software_driver="software_driver" in self.environment.details,
        )

    @property
    def runs(self) -> tuple[Header, ...]:
        """The header of each run in the record, indexed by `Result.run`."""
        return (self, *self.earlier)


class Footer(msgspec.Struct, frozen=True, omit_defaults=True):
    """The last line of a record: its totals and, if the run did not finish, the reason."""

    finished: bool
    results: int = 0
    passes: int = 0
    seconds: float = 0
    reason: str = ""


class TrendPoint(msgspec.Struct, frozen=True):
    """One run in a backend's trend of pass counts."""

    started: str
    version: str
    passes: int


@dataclass(frozen=True)
class Record:
    """A header and the results of one backend."""

    header: Header
    results: list[Result]
    incomplete: str = ""  # The reason why requested results are missing, if any are.
    seconds: float = 0
    path: Path | None = None

    @functools.cached_property
    def counts(self) -> Counter[Outcome]:
        """The number of results with each outcome."""
        return Counter(result.outcome for result in self.results)

    @property
    def surprises(self) -> list[Result]:
        """The results that the expectations do not accept."""
        return [result for result in self.results if result.surprise]

    def get_run_header(self, result: Result) -> Header:
        """Return the header of the run that produced `result`."""
        return self.header.earlier[result.run - 1] if result.run else self.header

    def get_corpus_source(self, result: Result) -> str | None:
        """Return the source of the suite of `result` in its run, or None if the header lacks it."""
        return self.get_run_header(result).corpus.get(result.suite)


def compute_cases_digest(case_ids: Iterable[str]) -> str:
    """Return a digest of `case_ids` that does not depend on their order."""
    return hashlib.sha256("\n".join(sorted(case_ids)).encode()).hexdigest()[:16]


class _Versioned(msgspec.Struct):
    """The `format` field alone, which can be decoded from a header of any version."""

    format: int


def read_header(path: Path) -> Header:
    """Return the header of the record at `path`. Raise UsageError if it is invalid."""
    with path.open("rb") as file:
        return _decode_header(path, file.readline())


def read_footer(path: Path) -> Footer:
    """Return the footer of the record at `path`, or an unfinished footer if it has none."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_FOOTER_BYTES))
        last_line = file.read().splitlines()[-1:]
    try:
        return msgspec.json.decode(b"".join(last_line), type=Footer)
    except ValueError:
        return Footer(False)


def read_record(path: Path, graphs: dict[GraphSummary, GraphSummary] | None = None) -> Record:
    """Return the record at `path`, sorted by case, and marked incomplete if results are missing.

    Equal graphs share one object, with those in `graphs` too, since many backends fail on a case.
    Raise UsageError if the header, or any line but the last, is invalid.
    """
    header_line, *lines = path.read_bytes().splitlines() or [b""]
    header, lines = _decode_header(path, header_line), [line for line in lines if line.strip()]
    decoder = msgspec.json.Decoder(Result)
    metadata_cache: dict[bytes, ModelMetadata] = {}
    graphs = {} if graphs is None else graphs
    results, footer = [], Footer(False, reason="the run did not finish")
    for line_number, line in enumerate(lines, 1):
        try:
            result = decoder.decode(line)
            # Metadata is most of a result's size, and is equal for many cases.
            metadata = metadata_cache.setdefault(msgspec.json.encode(result.facts), result.facts)
            graph = result.graph and graphs.setdefault(result.graph, result.graph)
            results.append(replace(result, facts=metadata, graph=graph))
        except ValueError as error:
            if line_number < len(lines):
                raise UsageError(
                    f"{format_path(path)}, line {line_number + 1}: corrupt: {error}"
                ) from error
            try:
                footer = msgspec.json.decode(line, type=Footer)
            except ValueError:
                break  # The line that was being written when the run was interrupted.
    incomplete = "" if footer.finished else footer.reason or "the run did not finish"
    case_count = len({result.case for result in results})
    if footer.finished and not footer.results == len(results) == case_count:
        incomplete = f"it holds {len(results)} lines on {case_count} cases, not {footer.results}"
    if any(not 0 <= result.run <= len(header.earlier) for result in results):
        raise UsageError(
            f"{format_path(path)}: corrupt: a result is of a run that the header lacks"
        )
    results = sorted(map(_migrate_result, results), key=lambda result: result.case)
    return Record(header, results, incomplete, footer.seconds, path)


def _migrate_result(result: Result) -> Result:
    """Return `result`, marked as requiring verification if it is in the suite of users' models.

    In records of releases before 0.3.0, only the suite's name identifies a user's model.
    """
    is_unmarked = result.suite == MODELS_SUITE and not result.needs_proof
    return replace(result, needs_proof=True) if is_unmarked else result


def make_footer(record: Record) -> Footer:
    """Return the last line of `record`."""
    pass_count, reason = record.counts[Outcome.PASS], record.incomplete
    return Footer(not reason, len(record.results), pass_count, record.seconds, reason)


def encode_record(record: Record) -> bytes:
    """Return `record` as the content of a `results.jsonl`."""
    lines = [record.header, *record.results, make_footer(record)]
    return msgspec.json.Encoder().encode_lines(lines)


def read_trend(record: Record) -> list[TrendPoint]:
    """Return a point for each finished run of the same cases, oldest first, up to `record`."""
    header, points = record.header, []
    for path in list_archived_records(record.path.parent) if record.path else []:
        with contextlib.suppress(UsageError):
            old_header, footer = read_header(path), read_footer(path)
            has_same_cases = (old_header.cases_digest, old_header.shard) == (
                header.cases_digest,
                header.shard,
            )
            if footer.finished and has_same_cases and not old_header.is_rerun:
                points.append(
                    TrendPoint(old_header.started, old_header.environment.version, footer.passes)
                )
    current_point = TrendPoint(
        header.started, header.environment.version, record.counts[Outcome.PASS]
    )
    return points if record.incomplete else [*points, current_point]


def list_archived_records(directory: Path) -> list[Path]:
    """Return the paths of the records in the history of a backend's `directory`, oldest first."""
    return sorted((directory / HISTORY_DIRECTORY).glob("*.jsonl"))


def read_versioned_json[T](path: Path, struct_type: type[T], max_format: int) -> T:
    """Return the JSON file `path` as a `struct_type`.

    Raise UsageError if it is invalid, or if its `format` exceeds `max_format`.
    """
    try:
        document = msgspec.json.decode(path.read_text("utf-8-sig"), type=struct_type)
    except ValueError as error:
        raise UsageError(f"{format_path(path)}: {error}") from error
    if (version := document.format) > max_format:  # type: ignore[attr-defined]
        raise UsageError(f"{format_path(path)}: format {version} needs a newer onnx-matrix")
    return document


def _decode_header(path: Path, line: bytes) -> Header:
    """Return the header in `line`. Raise UsageError, naming `path`, if it is invalid or too new."""
    line = line.removeprefix(b"\xef\xbb\xbf")
    try:
        if (version := msgspec.json.decode(line, type=_Versioned).format) != FORMAT:
            raise UsageError(f"{format_path(path)}: format {version} needs a newer onnx-matrix")
        return msgspec.json.decode(line, type=Header)
    except ValueError as error:
        raise UsageError(f"{format_path(path)} is not a record of onnx-matrix: {error}") from error
