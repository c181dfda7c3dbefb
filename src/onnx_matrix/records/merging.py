"""Merging the findings of several `fuzz` runs into one directory."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from onnx_matrix.records.findings import (
    FINDING_FILE,
    Finding,
    choose_finding_name,
    publish_finding,
    read_findings,
)
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path


def merge_findings(
    sources: list[Path],
    output_directory: Path,
    temporary_directory: Path,
    backend: str,
    get_status: Callable[[Finding], str],
) -> list[Finding]:
    """Copy the findings in `sources` whose cause `output_directory` lacks, and return all it has.

    Of the findings with one cause, the one with the fewest nodes is copied. Several are copied if
    `get_status` differs for them, or if one search stored them all, which shows that they fail
    differently.
    """

    def get_key(finding: Finding) -> tuple[str, str]:
        """Return the key that duplicates of `finding` share."""
        return finding.cause or finding.name, get_status(finding)

    findings = [pair for source in sources for pair in _read_source(source, backend)]
    stored = read_findings(output_directory, backend)
    origins = dict.fromkeys(map(get_key, stored), output_directory.resolve())
    examples = {finding.example or finding.name for finding in stored}
    for finding, directory in sorted(findings, key=lambda pair: len(pair[0].ops)):
        origin, example = directory.parent.resolve(), finding.example or finding.name
        if origins.setdefault(get_key(finding), origin) != origin or example in examples:
            continue
        examples.add(example)
        name = choose_finding_name(
            finding, lambda name: (output_directory / name / FINDING_FILE).exists()
        )
        if not publish_finding(
            shutil.copytree(directory, temporary_directory / name), output_directory / name
        ):
            raise UsageError(
                f"--merge: {format_path(output_directory / name)} is in the way of "
                f"{format_path(directory)}"
            )
    return read_findings(output_directory, backend)


def _read_source(source: Path, backend: str) -> Iterator[tuple[Finding, Path]]:
    """Yield each finding at or below `source`, with its directory."""
    if not source.is_dir():
        raise UsageError(f"--merge {format_path(source)}: no such directory")
    directories = set(_find_directories(source))
    if not directories:
        raise UsageError(
            f"--merge {format_path(source)}: it holds no {FINDING_FILE}. Omit the directory "
            f"of a run that had "
            "no findings."
        )
    for parent in sorted({directory.parent for directory in directories}):
        for finding in read_findings(parent, backend):
            if parent / finding.name in directories:
                yield finding, parent / finding.name


def _find_directories(source: Path) -> Iterator[Path]:
    """Yield the directory of each finding. A CI job's artifact has them several levels down."""
    visited: set[Path] = set()
    for directory, subdirectories, files in source.walk(
        on_error=_raise_usage_error, follow_symlinks=True
    ):
        resolved = directory.resolve()
        # A link to an ancestor would add every sibling of `source`.
        if resolved in visited or resolved in source.resolve().parents:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if broken := [name for name in files if not (directory / name).exists()]:
            raise UsageError(f"--merge: {format_path(directory / min(broken))} is a broken link")
        if FINDING_FILE in files:
            subdirectories.clear()
            _check_links(directory)
            yield directory
        elif "repro.py" in files:
            raise UsageError(
                f"--merge: {format_path(directory)} has a repro.py, but no {FINDING_FILE}"
            )


def _check_links(directory: Path) -> None:
    """Raise UsageError if `directory` contains a symbolic link.

    Its target, such as a secret, would be copied and published.
    """
    if link := next(filter(Path.is_symlink, directory.rglob("*")), None):
        raise UsageError(f"--merge: {format_path(link)} is a link. Copy its finding with `cp -rL`.")


def _raise_usage_error(error: OSError) -> None:
    """Raise `error`, from walking a source directory, as a UsageError."""
    raise UsageError(f"--merge: {error.filename}: {error.strerror}")
