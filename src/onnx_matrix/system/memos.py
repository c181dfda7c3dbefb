"""Small results of onnx-matrix's analyses, kept in the cache until its code changes."""

import functools
import hashlib
import importlib.util
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from onnx_matrix.system import cache
from onnx_matrix.system.files import read_bytes, write_atomically

SECTION = "reference"
_SOURCE_PACKAGES = ("reference", "oracles", "comparison", "cases", "records", "reports")
_LIBRARIES = ("numpy", "onnx")


def memoize_result[Result](
    kind: str,
    key: str,
    result_type: Any,
    compute: Callable[[], Result],
    max_seconds: float = math.inf,
) -> Result:
    """Return `compute()`, or the `result_type` that it returned for `kind` and the digest `key`.

    None is not stored, nor is a result that took `max_seconds` or longer.
    """
    entry = _get_entry(cache.get_cache_directory(), kind)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(read_bytes(entry / key), type=result_type)  # type: ignore[no-any-return]
    start_time = time.monotonic()
    if (result := compute()) is not None and time.monotonic() - start_time < max_seconds:
        with suppress(OSError):
            write_atomically(cache.claim_entry(entry) / key, msgspec.json.encode(result), False)
    return result


@functools.cache
def _get_entry(cache_directory: Path, kind: str) -> Path:
    return cache_directory / SECTION / f"{kind}-{hash_source().hex()[:24]}"


@functools.cache
def hash_source() -> bytes:
    """Return a digest of the code that computes the stored results, without importing it."""
    digest = hashlib.sha256()
    for library in _LIBRARIES:
        spec = importlib.util.find_spec(library)
        assert spec and spec.origin
        site_directory = Path(spec.origin).parents[1]
        releases = sorted(path.name for path in site_directory.glob(f"{library}*-info"))
        digest.update(ascii(releases or spec.origin).encode())
    for package in _SOURCE_PACKAGES:
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py"), key=str):
            digest.update(read_bytes(path))
    return digest.digest()
