"""Decodes onnx's .pb data files into values of the types that the graph declares."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx_matrix.cases.content import Array, BrokenCaseError
from onnx_matrix.system.files import read_bytes

_CONTAINERS: dict[str | None, Any] = {
    "sequence_type": onnx.SequenceProto,
    "map_type": onnx.MapProto,
    "optional_type": onnx.OptionalProto,
}


@contextmanager
def wrap_decode_errors(path: Path) -> Iterator[None]:
    """Convert any error that a library raises while decoding `path` into BrokenCaseError.

    Wrap only library calls, so that an internal error is not attributed to the file.
    """
    try:
        yield
    except BrokenCaseError, MemoryError:
        raise
    except Exception as error:
        raise BrokenCaseError.wrap_error(error, path.name) from error


class ValueFile:
    """A `.pb` file. It does not record its message type, so it is first parsed as a tensor."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensor: onnx.TensorProto | None = None
        with suppress(DecodeError):
            self._tensor = onnx.TensorProto.FromString(read_bytes(path))

    @property
    def name(self) -> str:
        """The tensor's name, or "" for other values, which are matched by position."""
        name = self._tensor.name if self._tensor else ""
        return name if isinstance(name, str) else ""

    def read_value(self, declared: onnx.TypeProto) -> Any:
        """Return the file's value as the `declared` type, and release the parsed message."""
        container_type = _CONTAINERS.get(declared.WhichOneof("value"))
        proto, self._tensor = self._tensor, None
        if container_type or not proto:
            with wrap_decode_errors(self._path):
                proto = (container_type or onnx.TensorProto).FromString(read_bytes(self._path))
        return _convert_proto(proto, declared, self._path)


def _convert_proto(proto: Any, declared: onnx.TypeProto, path: Path) -> Any:
    """Convert a tensor, sequence, map or optional `proto` to an array, list, dict or None."""
    if isinstance(proto, onnx.TensorProto):
        return _convert_tensor(proto, declared.tensor_type.elem_type, path)
    if isinstance(proto, onnx.SequenceProto):
        items = [*proto.tensor_values, *proto.sequence_values, *proto.map_values]
        return [_convert_proto(item, declared.sequence_type.elem_type, path) for item in items]
    if isinstance(proto, onnx.MapProto):
        keys = [*proto.keys, *(key.decode(errors="surrogateescape") for key in proto.string_keys)]
        values = onnx.helper.make_sequence_type_proto(declared.map_type.value_type)
        if len(entries := _convert_proto(proto.values, values, path)) != len(keys):
            raise BrokenCaseError(f"{path.name} has {len(keys)} keys and {len(entries)} values")
        return dict(zip(keys, entries, strict=True))
    for field in ("tensor_value", "sequence_value", "map_value"):
        if proto.HasField(field):
            return _convert_proto(getattr(proto, field), declared.optional_type.elem_type, path)
    return None


def _convert_tensor(proto: onnx.TensorProto, declared_element_type: int, path: Path) -> Array:
    """Convert `proto`, which was read from `path`, to an array."""
    if proto.data_type == onnx.TensorProto.STRING:
        # numpy_helper goes through a fixed-width array, which drops trailing NULs.
        texts = [text.decode(errors="surrogateescape") for text in proto.string_data]
        with wrap_decode_errors(path):
            return np.array(texts, dtype=object).reshape(tuple(proto.dims))
    if (proto.data_type, declared_element_type) == (
        onnx.TensorProto.UINT16,
        onnx.TensorProto.BFLOAT16,
    ):
        proto.data_type = onnx.TensorProto.BFLOAT16  # As older onnx releases store it.
    with wrap_decode_errors(path):
        return numpy_helper.to_array(proto, str(path.parent))
