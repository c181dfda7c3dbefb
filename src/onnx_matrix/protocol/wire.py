"""Serializes ONNX values, for messages between host and worker and for the corpus.

A frame's JSON text describes one value. Its tensors are in the payload, in C order and native byte
order, with one byte for each element of 8 bits or fewer.

A tensor is a numpy array, a sequence a list, a map a dict and an empty optional None.
"""

from __future__ import annotations

import functools
import hashlib
import math
from typing import Any, NamedTuple

import numpy as np

from . import frames

_NUMPY_TYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
SMALL_TYPES = {"bfloat16", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"} | {
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    *(f"float6_{kind}" for kind in ("e2m3fn", "e3m2fn")),
}
_CHUNK_SIZE = 1 << 14  # In elements.


class OpaqueValue(NamedTuple):
    """A placeholder for an object that is not an ONNX value, or is too large to send."""

    description: str


@functools.cache
def get_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype of the numeric or boolean ONNX element type `name`, or raise ValueError."""
    if name in _NUMPY_TYPES:
        return np.dtype(name)
    if name not in SMALL_TYPES:
        raise ValueError(f"{name} is not an ONNX element type")
    try:
        import ml_dtypes  # A backend's environment may lack it.

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    except (ImportError, AttributeError):
        # A structured dtype keeps the bits and the name, and cannot be mistaken for integers.
        return np.dtype([(name, "<u2" if name == "bfloat16" else "u1")])


@functools.cache
def get_type_name(dtype: np.dtype[Any]) -> str:
    """Return the element type name of `dtype`, such as "float32", "bfloat16" or "string"."""
    if dtype.kind in "OUST":
        return "string"
    if dtype.names and len(dtype.names) == 1:
        # A structured dtype from `get_dtype`, or from onnx before 1.19 (a field like "e4m3fn").
        field = dtype.names[0]
        return f"float8_{field}" if f"float8_{field}" in SMALL_TYPES else field
    return dtype.name


def encode(header: Any, value: Any = None, max_bytes: float = math.inf) -> bytes:
    """Return a frame that holds `header` and `value`.

    A tensor that would take the payload beyond `max_bytes` is replaced by a placeholder.
    """
    return b"".join(_encode_parts(header, value, max_bytes))


def hash_frame(header: Any, value: Any) -> hashlib._Hash:
    """Return the SHA-256 of `encode(header, value)`, without copying large tensors."""
    digest = hashlib.sha256()
    for part in _encode_parts(header, value, math.inf):
        digest.update(part)
    return digest


def is_identical(value: Any, other: Any) -> bool:
    """Return whether two values have the same structure, types and bytes."""
    if value is other:
        return True
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(is_identical, value, other))
    if type(value) is type(other) is np.ndarray and value.dtype == other.dtype != object:
        if value.shape != other.shape:
            return False
        # Chunks bound the copies. Comparing views instead would be slower than those.
        first, second = value.reshape(-1), other.reshape(-1)
        chunks = (slice(x, x + _CHUNK_SIZE) for x in range(0, value.size, _CHUNK_SIZE))
        return all(first[chunk].tobytes() == second[chunk].tobytes() for chunk in chunks)
    return _encode_parts(None, value, math.inf) == _encode_parts(None, other, math.inf)


def _encode_parts(header: Any, value: Any, max_bytes: float) -> list[bytes | memoryview]:
    """Return the byte strings that `encode` joins. Large contiguous tensors are not copied."""
    payload = _Payload(max_bytes)
    return frames.pack_parts(header, payload.describe_value(value), payload.chunks)


class _Payload:
    """Collects the bytes of a frame's tensors, up to `max_bytes`."""

    __slots__ = ("_max_bytes", "_size", "chunks")

    def __init__(self, max_bytes: float) -> None:
        self.chunks: list[bytes | memoryview] = []
        self._size, self._max_bytes = 0, max_bytes

    def describe_value(self, item: Any) -> list[Any]:
        """Return the descriptor of any `item`, and append its tensors."""
        if type(item) is np.ndarray:
            return self._describe_tensor(item)
        if isinstance(item, OpaqueValue):
            return ["foreign", item.description]
        if isinstance(item, (list, tuple)):
            return ["sequence", list(map(self.describe_value, item))]
        if isinstance(item, dict):
            return ["map", [[_convert_map_key(x), self.describe_value(y)] for x, y in item.items()]]
        if isinstance(item, np.ndarray) and np.any(getattr(item, "mask", False)):
            return ["foreign", "a masked array"]
        if hasattr(item, "__array__"):
            return self._describe_tensor(np.asarray(item))
        if isinstance(item, bytes):
            return ["bytes", self._append_chunk(item)]
        if item is None or isinstance(item, (bool, int, float, str)):
            return ["plain", item]
        return ["foreign", f"a {type(item).__name__}"]

    def _describe_tensor(self, array: np.ndarray[Any, Any]) -> list[Any]:
        """Return the descriptor of `array`, and append its bytes."""
        name = get_type_name(array.dtype)
        if self._size + array.nbytes > self._max_bytes:
            return ["foreign", f"{name}{list(array.shape)}, too large to fetch"]
        if name == "string":
            items = array.ravel().tolist()
            if not all(isinstance(item, (str, bytes)) for item in items):
                return ["foreign", "an array of objects that are not strings"]
            return ["strings", array.shape, [_decode_string(item) for item in items]]
        if name not in _NUMPY_TYPES and name not in SMALL_TYPES:
            return ["foreign", f"an array of {name}"]
        if array.dtype.byteorder == ">":
            array = array.astype(get_dtype(name))
        # Copying a small tensor takes less time than making a view of it.
        is_small = array.size < _CHUNK_SIZE
        data = array.tobytes() if is_small else array.ravel().view("u1").data
        return ["tensor", array.shape, name, self._append_chunk(data)]

    def _append_chunk(self, data: bytes | memoryview) -> list[int]:
        """Append `data`, and return its start and end offsets."""
        self.chunks.append(data)
        self._size += len(data)
        return [self._size - len(data), self._size]


def decode(frame: bytes | bytearray) -> tuple[Any, Any]:
    """Return the header and value of `frame`. Each tensor is an aligned, writable copy."""
    header, tree, payload = frames.unpack(frame)
    return header, _decode_value(tree, payload)


def _decode_value(tree: list[Any], payload: memoryview) -> Any:
    """Return the value that the descriptor `tree` describes, reading tensors from `payload`."""
    kind = tree[0]
    if kind == "tensor":
        _, shape, name, (start, end) = tree
        return np.frombuffer(payload[start:end], get_dtype(name)).reshape(shape).copy()
    if kind == "strings":
        return np.array(tree[2], dtype=object).reshape(tree[1])
    if kind == "sequence":
        return [_decode_value(element, payload) for element in tree[1]]
    if kind == "map":
        return {key: _decode_value(element, payload) for key, element in tree[1]}
    if kind == "bytes":
        return bytes(payload[tree[1][0] : tree[1][1]])
    return OpaqueValue(tree[1]) if kind == "foreign" else tree[1]


def _decode_string(item: str | bytes) -> str:
    """Return `item` as a str. Invalid UTF-8 is preserved as surrogate escapes."""
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item


def _convert_map_key(key: Any) -> int | str:
    """Return `key` as a str or an int, or else its repr."""
    if isinstance(key, (str, bytes)):
        return _decode_string(key)
    return int(key) if isinstance(key, (int, np.integer)) else repr(key)
