"""The layout of a frame: a fixed-size prefix, a JSON text and a binary payload.

Unlike `wire`, this module does not import numpy.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import Any

PREFIX = struct.Struct("<4sIQ")  # MAGIC, the size of the JSON text, the size of the payload.
MAGIC = b"OMX1"
# These skip the searches for cycles and for white space, of which a frame has none.
_encode_json = json.JSONEncoder(check_circular=False).encode
_decode_json = json.JSONDecoder().raw_decode


def pack_parts(
    header: Any, descriptor: list[Any], payload: Sequence[bytes | memoryview]
) -> list[bytes | memoryview]:
    """Return the byte strings that make up a frame, without copying `payload`.

    `descriptor` is the JSON tree with which `wire` describes the value in `payload`.
    """
    text = _encode_json([header, descriptor]).encode()
    return [PREFIX.pack(MAGIC, len(text), sum(map(len, payload))), text, *payload]


def unpack(frame: bytes | bytearray) -> tuple[Any, list[Any], memoryview]:
    """Return the header, the value descriptor and the payload of `frame`."""
    payload_offset = get_payload_offset(frame)
    (header, descriptor), _ = _decode_json(frame[PREFIX.size : payload_offset].decode("ascii"))
    return header, descriptor, memoryview(frame)[payload_offset:]


def get_payload_offset(frame: bytes | bytearray) -> int:
    """Return the offset in `frame` at which the JSON text ends and the payload starts."""
    return int(PREFIX.size + PREFIX.unpack_from(frame)[1])
