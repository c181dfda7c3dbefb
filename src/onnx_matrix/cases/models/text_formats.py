"""Converts models in onnx's text formats to the binary format that backends read."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
from onnx.serialization import registry

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.model_files import NestingError
from onnx_matrix.cases.protos import wrap_decode_errors
from onnx_matrix.system.limits import MAX_TEXT_MODEL_BYTES

_DEPTH_ERROR = re.compile(r"(?i)max\w* (?:parser )?recursion depth|MaxDepth|Stack overflow")
_MAX_MESSAGE_LENGTH = 300

warnings.filterwarnings("ignore", "The onnxtxt format is experimental")


def ensure_binary(source: Path, get_temporary_directory: Callable[[], Path]) -> Path:
    """Return `source` if it is a binary model, or else a temporary copy converted to protobuf."""
    file_format = registry.get_format_from_file_extension(source.suffix.casefold())
    if file_format is None or file_format == "protobuf":
        return source
    if source.stat().st_size > MAX_TEXT_MODEL_BYTES:
        raise BrokenCaseError(
            f"{source.name} exceeds the limit of {MAX_TEXT_MODEL_BYTES >> 20} MB for a text model"
        )
    serializer = registry.get(file_format)
    try:
        with wrap_decode_errors(source):
            model = serializer.deserialize_proto(source.read_text("utf-8-sig"), onnx.ModelProto())
            serialized = model.SerializeToString()
    except BrokenCaseError as error:
        message = str(error)
        if _DEPTH_ERROR.search(message):
            raise NestingError(source.name) from error
        if len(message) > _MAX_MESSAGE_LENGTH:  # Parsers quote the line, which may be the model.
            half = _MAX_MESSAGE_LENGTH // 2
            raise BrokenCaseError(f"{message[:half]} [...] {message[-half:]}") from error
        raise
    (directory := get_temporary_directory() / "binary").mkdir()
    (binary := directory / f"{source.name}.onnx").write_bytes(serialized)
    return binary
