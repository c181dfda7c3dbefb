"""Finding and validating records, and merging shards into one record for each run."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from onnx_matrix.cases.selection import Shard
from onnx_matrix.records.evidence import GraphSummary
from onnx_matrix.records.record import (
    RESULTS_FILE,
    Header,
    Record,
    compute_cases_digest,
    read_record,
)
from onnx_matrix.records.result import Result
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path

# A directory with this file has a qualification's copies of records, which other reports omit.
QUALIFICATION_FILE = "qualification.json"


def load_records(locations: Iterable[Path], number_duplicates: bool = True) -> list[Record]:
    """Return one record for each run in `locations`, which are record files or directories.

    A record with missing results is marked incomplete. If `number_duplicates` is true, a backend's
    second and later records get a number after its name. Raise UsageError if a location has no
    record.
    """
    paths: dict[Path, Path] = {}
    for location in locations:
        if not (record_paths := list(find_record_paths(location))):
            raise UsageError(f"{format_path(location)} holds no record ({RESULTS_FILE})")
        paths |= {path.resolve(): path for path in record_paths}
    by_backend, graphs = defaultdict(list), dict[GraphSummary, GraphSummary]()
    for record in (read_record(path, graphs) for path in paths.values()):
        by_backend[record.header.backend].append(record)
    runs = []
    for name, records in sorted(by_backend.items()):
        shards = [record for record in records if record.header.shard.count > 1]
        unsharded = [record for record in records if record.header.shard.count == 1]
        for number, record in enumerate(
            [*unsharded, *([_merge_shards(shards)] if shards else [])], 1
        ):
            label = f"{name} ({number})" if number > 1 else name
            header = replace(record.header, backend=label) if number_duplicates else record.header
            runs.append(check_completeness(dataclasses.replace(record, header=header)))
    return runs


def has_records(location: Path) -> bool:
    """Return whether `location` is a file, or a directory that contains a record."""
    return any(find_record_paths(location))


def check_completeness(record: Record) -> Record:
    """Return `record`, marked incomplete unless it has each selected case exactly once."""
    header, case_ids = record.header, [result.case for result in record.results]
    if record.incomplete:
        return record
    if header.shard.count > 1:
        return check_completeness(_merge_shards([record]))
    if len(case_ids) != header.cases or len(set(case_ids)) != len(case_ids):
        problem = (
            f"it has {len(case_ids):,} results on {len(set(case_ids)):,} of {header.cases:,} cases"
        )
    elif header.cases_digest not in ("", compute_cases_digest(case_ids)):
        problem = "its cases are not the ones that were selected"
    else:
        return record
    return dataclasses.replace(record, incomplete=problem)


def find_record_paths(location: Path) -> Iterator[Path]:
    """Yield `location` if it is a file, else the records below it that no qualification owns."""
    if location.is_file():
        yield location
    elif location.is_dir():
        for path in sorted(location.rglob(RESULTS_FILE)):
            subdirectories = [
                directory for directory in path.parents if directory.is_relative_to(location)
            ][:-1]
            if not any(
                (directory / QUALIFICATION_FILE).exists() for directory in subdirectories[1:]
            ):
                yield path


def _merge_shards(shards: Sequence[Record]) -> Record:
    """Return one record with the results of all `shards`, incomplete if they are inconsistent."""
    first = min(shards, key=lambda shard: shard.header.shard.index)
    results: dict[str, Result] = {}
    earlier_runs: list[Header] = []
    for shard in shards:
        for result in shard.results:
            results[result.case] = (
                replace(result, run=result.run + len(earlier_runs)) if result.run else result
            )
        earlier_runs += shard.header.earlier
    # Where pytest narrowed the selection, each shard counted only its part.
    is_narrowed = first.header.selection.narrowed_by_pytest and not first.header.cases_digest
    case_count = sum(shard.header.cases for shard in shards) if is_narrowed else first.header.cases
    carried_count = sum(shard.header.carried for shard in shards)
    return Record(
        replace(
            first.header,
            shard=Shard(),
            earlier=tuple(earlier_runs),
            carried=carried_count,
            cases=case_count,
        ),
        [results[case] for case in sorted(results)],
        "; ".join(_find_shard_problems(shards)),
        sum(shard.seconds for shard in shards),
    )


def _find_shard_problems(shards: Sequence[Record]) -> Iterator[str]:
    """Yield a message for each way in which `shards` are not exactly the parts of one run."""
    # Fingerprints are left out: expected values differ in their last bits between processors.
    getters: dict[str, Callable[[Header], object]] = {
        "numbers of shards": lambda header: header.shard.count,
        "corpora": lambda header: sorted(
            {item for run in header.runs for item in run.corpus.items()}
        ),
        "selections": lambda header: header.cases_digest,
        "versions": lambda header: header.environment.version,
        "packages": lambda header: sorted(header.environment.packages.items()),
        "platforms": lambda header: (header.environment.system, header.environment.machine),
        "drivers": lambda header: header.environment.details.get("driver_name"),
        "uses of --original": lambda header: "--original" in header.command,
        "builds, devices or options": lambda header: header.build,
        "oracle backends": lambda header: header.oracle,
    }
    for description, get_value in getters.items():
        if len({repr(get_value(shard.header)) for shard in shards}) > 1:
            yield f"the shards have different {description}"
    shard_count = shards[0].header.shard.count
    index_counts = Counter(shard.header.shard.index for shard in shards)
    for index in range(1, shard_count + 1):
        if index_counts[index] != 1:
            problem = "is there twice" if index_counts[index] else "is missing"
            yield f"shard {index}/{shard_count} {problem}"
    for shard in shards:
        if shard.incomplete:
            yield f"shard {shard.header.shard.index}/{shard_count}: {shard.incomplete}"
    case_ids = [result.case for shard in shards for result in shard.results]
    if len(case_ids) != len(set(case_ids)):
        yield "some cases are there twice"
