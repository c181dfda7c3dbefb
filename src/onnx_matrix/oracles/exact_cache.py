"""Keeps the reference's results in the cache, so that a model is computed once for all backends."""

import functools
import hashlib
import pickle
import random
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.cases.content import CaseData
from onnx_matrix.cases.decoders.calls import get_links
from onnx_matrix.protocol import wire
from onnx_matrix.system import cache, memos
from onnx_matrix.system.files import get_file_version, read_bytes, write_atomically

_MAX_SECTION_BYTES, _MAX_ENTRY_COUNT = 8 << 30, 10_000
# An eviction measures every entry. On average, one follows this many bytes or stores.
_BYTES_PER_EVICTION, _STORES_PER_EVICTION = 256 << 20, 1000
# Faster runs are not stored. A model in memory is a candidate of a search, and rarely recurs.
_MIN_SECONDS, _MIN_IN_MEMORY_SECONDS = 0.002, 0.2
_CHECKSUM_SIZE = 4
_RANDOM = random.SystemRandom()  # The user's code may have seeded the global generator.


class ExactCache:
    """The cache entry of the model in `content`, with a file for each data set and kind of run."""

    def __init__(self, case: Case, content: CaseData) -> None:
        self._data_sets, self._file_versions = content.data_sets, case.file_versions
        # The fingerprint covers a model's files, but not a model that is derived in memory.
        model_id = content.model if isinstance(content.model, bytes) else case.fingerprint.encode()
        key = memos.hash_source() + msgspec.msgpack.encode([model_id, case.outputs])
        self._entry = (
            cache.get_cache_directory() / memos.SECTION / hashlib.sha256(key).hexdigest()[:24]
        )
        self._is_enabled = bool(model_id)
        is_in_memory = isinstance(case.source, InMemorySource)
        self._min_seconds = _MIN_IN_MEMORY_SECONDS if is_in_memory else _MIN_SECONDS
        self._exists = self._is_enabled and self._entry.exists()

    def load_run(self, kind: str, index: int) -> Any:
        """Return what was stored as `kind` for the data set `index`, or None."""
        if self._exists:
            with suppress(OSError):  # A missing or corrupt run is computed again.
                data = memoryview(read_bytes(self._get_path(kind, index)))
                if data[-_CHECKSUM_SIZE:] == _compute_checksum(data[:-_CHECKSUM_SIZE]):
                    return pickle.loads(data)
        return None

    def store_runs(self, kind: str, runs: Mapping[int, Any], seconds: float) -> None:
        """Store `runs`, by the index of their data set, if they took enough `seconds` and fit."""
        if not self._is_enabled or seconds < self._min_seconds:
            return
        with suppress(OSError):
            if any(get_file_version(x) != version for x, version in self._file_versions.items()):
                return  # The runs may be of another model than the fingerprint's.
            cache.claim_entry(self._entry)
            size = 0
            for index, run in runs.items():
                data = pickle.dumps(run)
                write_atomically(self._get_path(kind, index), data + _compute_checksum(data), False)
                size += len(data)
            # A random draw needs no counter that processes share.
            if _RANDOM.random() < size / _BYTES_PER_EVICTION + 1 / _STORES_PER_EVICTION:
                cache.evict_oldest_entries(memos.SECTION, _MAX_ENTRY_COUNT)
                cache.evict_beyond_size(memos.SECTION, _MAX_SECTION_BYTES)

    def _get_path(self, kind: str, index: int) -> Path:
        return self._entry / wire.hash_frame(kind, self._digests[index]).hexdigest()[:24]

    @functools.cached_property
    def _digests(self) -> list[str]:
        """A digest of each data set's inputs, and of the calls that precede it in its sequence."""
        digests = list[str]()
        for data in self._data_sets:
            previous = digests[-1:] if get_links(data).fed_inputs else []
            header = [previous, msgspec.to_builtins(data.call)]
            digests.append(wire.hash_frame(header, data.overrides or data.inputs).hexdigest())
        return digests


def _compute_checksum(data: bytes | memoryview) -> bytes:
    """Return the CRC-32 of `data`. Files are not synced, so a loss of power may zero any block."""
    return zlib.crc32(data, 1).to_bytes(_CHECKSUM_SIZE)
