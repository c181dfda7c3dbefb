"""Packed corpora in the cache: a file of frames, and an index that needs neither numpy nor onnx."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from onnx_matrix.cases.case import Corpus, PackedSource
from onnx_matrix.cases.content import CaseData, DataSet, ModelFile
from onnx_matrix.protocol import frames
from onnx_matrix.system.cache import get_cache_directory, lease_if_complete
from onnx_matrix.system.errors import RunError

# Increment this whenever the layout of a pack, its contents or the corpus id's algorithm changes.
_LAYOUT = 7
INDEX_FILE, DATA_FILE = "index.msgpack", "cases.bin"


class PackSpec(NamedTuple):
    """What the pack of a suite is built from."""

    suite: str
    onnx_release: str
    # A module of `worker` and its arguments. It runs with `onnx_release`, and writes the cases into
    # the directory that is appended to its arguments.
    worker_arguments: tuple[str, ...]
    # The hash of a generated suite's source text. That is only the cache key: the corpus id is
    # computed from the cases. An official suite has none, and its id is its onnx release.
    rules_digest: str = ""
    is_built_in: bool = True

    @property
    def directory(self) -> Path:
        """The cache entry of the pack."""
        key = f"rules-{self.rules_digest}" if self.rules_digest else f"onnx-{self.onnx_release}"
        return get_cache_directory() / "cases" / f"{self.suite}-{key}-{_LAYOUT}"

    def lease_if_built(self) -> bool:
        """Lease the cache entry of the pack, and return whether it is complete."""
        return lease_if_complete(self.directory, DATA_FILE, "")

    def read_corpus(self) -> Corpus:
        """Return the index of the pack, which must have been built."""
        return msgspec.msgpack.decode((self.directory / INDEX_FILE).read_bytes(), type=Corpus)


def read_packed(location: PackedSource) -> CaseData:
    """Return the model and data sets at `location`. Raise RunError if the pack is corrupt."""
    from onnx_matrix.protocol import wire  # It imports numpy.

    path = _get_pack_path(get_cache_directory(), location.file)
    descriptor = os.open(path, os.O_RDONLY)  # A file object takes longer than the read.
    try:
        frame = os.pread(descriptor, location.size, location.offset)
    finally:
        os.close(descriptor)
    if len(frame) != location.size or not frame.startswith(frames.MAGIC):
        raise RunError(f"{path} is corrupt. Delete its directory, and it will be built again.")
    model, output_names, data_sets = wire.decode(frame)[1]
    if isinstance(model, str):
        model = ModelFile(str(path.with_name(model)), has_external_data=False)
    return CaseData(model, output_names, [DataSet(*data_set) for data_set in data_sets])


@functools.cache
def _get_pack_path(cache_directory: Path, relative_path: str) -> Path:
    """Return the path of a pack file. It is memoized, since every case that is read needs it."""
    return cache_directory / "cases" / relative_path
