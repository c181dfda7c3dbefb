"""Loads a case from its source."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from onnx_matrix.cases.case import Case, FileSource, InMemorySource, PackedSource
from onnx_matrix.cases.content import BrokenCaseError, CaseData
from onnx_matrix.cases.pack import read_packed


def open_case(case: Case) -> AbstractContextManager[tuple[Case, CaseData]]:
    """Return a context manager for `case`, with its metadata completed, and its loaded data.

    Raise BrokenCaseError if the case is invalid.
    """
    match None if case.error_message else case.source:
        case PackedSource() as location:
            return nullcontext((case, read_packed(location)))
        case InMemorySource(content):
            return nullcontext((case, content))
        case FileSource() as files:
            from onnx_matrix.cases.models.loader import open_model  # It imports numpy and onnx.

            return open_model(case, files)
    raise BrokenCaseError(case.error_message)


def get_download_size(case: Case) -> int | None:
    """Return the number of bytes that opening `case` would download, or None if unknown."""
    if not isinstance(files := case.source, FileSource) or files.member:
        return 0
    from onnx_matrix.cases.models import hub, lfs  # Packed cases do not need them.

    if (location := os.fsdecode(files.path)).startswith(hub.SCHEME):
        return hub.get_download_size(hub.parse_address(location))
    if not files.is_pointer:
        return 0
    paths = [Path(location), *(Path(location).parent / os.fsdecode(name) for name in files.data)]
    return sum(map(lfs.get_download_size, paths))
