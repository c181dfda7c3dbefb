"""Tracking of the report files that onnx-matrix wrote, so that users' files are never replaced."""

import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import compute_file_digest, format_path, write_atomically
from onnx_matrix.system.text import print_notice

_MANIFEST_FILE = "onnx-matrix-files.json"
# How generated files start, in earlier releases too. A matching file that is not in the manifest
# may have been edited, so it is backed up.
_HEADER_PATTERNS = {
    "junit.xml": rb'<\?xml [^>]*>\s*<testsuites name="onnx-matrix">',
    "index.html": rb"(?s).*Content-Security-Policy.*<title>ONNX backend matrix</title>\s*<style>",
    "summary.md": rb"## ONNX backend matrix\n\n[\d,]+ cases from ",
    "coverage.md": rb"## Operator coverage\n\nThese cases test \d+ of the ",
    "coverage.csv": rb"operator,version,backend,passed,run,attributes",
    "models.md": rb"## Models\n\n### Environment\n\n\| backend \| version \| onnx \|",
    "qualification.md": rb"## (NOT )?QUALIFIED: ",
    "qualification.json": rb'\{\s*"format": 1,\s*"verdict": "(NOT )?QUALIFIED"',
}
# onnx's test runner writes these too, so they count as generated only if coverage.csv exists.
_ONNX_CSV_PATTERNS = {
    "nodes.csv": rb"Op,",
    "models.csv": rb"Model,",
    "metadata.csv": rb"Latest Update,",
}


def append_checksum(xml: bytes) -> bytes:
    """Return `xml` followed by a comment with its digest, by which later edits are detected."""
    return xml + f"<!-- {hashlib.sha256(xml).hexdigest()[:16]} -->\n".encode()


class GeneratedFiles:
    """The generated files in one directory, whose digests are stored in a manifest there."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._digests: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):
            self._digests = msgspec.json.decode(
                (directory / _MANIFEST_FILE).read_bytes(), type=dict[str, list[str]]
            )

    def is_replaceable(self, name: str) -> bool:
        """Return whether the file `name` does not exist, or is unchanged since it was generated."""
        path = self._directory / name
        if not path.is_file():
            return not os.path.lexists(path)
        if name in self._digests:
            return compute_file_digest(path) in self._digests[name]
        content = path.read_bytes() if name == "junit.xml" else b""
        return append_checksum(content.partition(b"<!--")[0]) == content

    def back_up_untracked(self, names: Iterable[str]) -> None:
        """Rename to `NAME.N.bak` each of `names` that looks generated but has no known digest."""
        for name in [name for name in names if self._is_untracked_report(name)]:
            candidates = (self._directory / f"{name}.{index}.bak" for index in itertools.count(1))
            backup_path = next(path for path in candidates if not os.path.lexists(path))
            with suppress(FileNotFoundError):  # Another run has just done so.
                (self._directory / name).rename(backup_path)
                print_notice(
                    f"{format_path(self._directory / name)} may have been edited, "
                    f"and is now {backup_path.name}"
                )

    def _is_untracked_report(self, name: str) -> bool:
        """Return whether the file `name` starts like a generated file, and has no known digest."""
        if name in self._digests or not (path := self._directory / name).is_file():
            return False
        has_coverage_csv = not self._digests and (self._directory / "coverage.csv").is_file()
        pattern = _HEADER_PATTERNS.get(name) or (has_coverage_csv and _ONNX_CSV_PATTERNS.get(name))
        content = path.read_bytes() if pattern else b""
        has_checksum = name == "junit.xml" and b"<!--" in content
        return bool(pattern and re.match(pattern, content[:1000])) and not has_checksum

    def prepare_overwrite(self, names: Collection[str]) -> None:
        """Back up the untracked reports among `names`. Raise UsageError if one is a user's file."""
        self._reject_user_files(names)
        self.back_up_untracked(names)

    def _reject_user_files(self, names: Collection[str]) -> None:
        """Raise UsageError if any of `names` is a file that a user wrote or edited."""
        if user_paths := [
            format_path(self._directory / name)
            for name in names
            if not self.is_replaceable(name) and not self._is_untracked_report(name)
        ]:
            raise UsageError(
                f"{', '.join(user_paths)} would be replaced, and onnx-matrix cannot tell that "
                "it wrote what is there. Move it, or name another directory with --out."
            )

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Write `files`, a content for each name. Empty content deletes a replaceable file.

        Raise UsageError, before anything is written, if a user's file would be replaced.
        """
        contents = {
            name: text.encode() if isinstance(text, str) else text for name, text in files.items()
        }
        self._reject_user_files([name for name, content in contents.items() if content])
        self.back_up_untracked(contents)
        replaceable_names = [name for name in contents if self.is_replaceable(name)]
        # Each run rewrites the JUnit file, which contains its checksum instead.
        for name in (name for name in replaceable_names if contents[name] and name != "junit.xml"):
            # The old digest stays, in case this is interrupted before the file is replaced.
            old_digests = (
                [compute_file_digest(path)] if (path := self._directory / name).exists() else []
            )
            self._digests[name] = [hashlib.sha256(contents[name]).hexdigest(), *old_digests]
        if self._digests:
            write_atomically(self._directory / _MANIFEST_FILE, msgspec.json.encode(self._digests))
        for name in replaceable_names:
            if contents[name]:
                write_atomically(self._directory / name, contents[name])
            else:
                (self._directory / name).unlink(missing_ok=True)
