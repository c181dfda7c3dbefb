"""Reads a model's graph without loading its weights, however large they are."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import onnx
from google.protobuf.message import DecodeError, EncodeError

from onnx_matrix.cases.content import BrokenCaseError, ModelFile
from onnx_matrix.cases.functions import check_function_calls
from onnx_matrix.cases.graphs import iterate_all_nodes, list_graphs
from onnx_matrix.system.files import read_bytes
from onnx_matrix.system.limits import MAX_MESSAGE_DEPTH, MAX_MODEL_BYTES, MAX_SUBGRAPH_DEPTH

# onnx's checker does not look for external data whose location starts with "#".
_OMITTED_LOCATION = "#left-out"
_MAX_FULL_READ_BYTES = 1 << 22
_MAX_FIELD_BYTES = 1 << 14
_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5


class NestingError(BrokenCaseError):
    """The model in the file `name` exceeds protobuf's limit on nesting depth."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} is nested beyond protobuf's limit of {MAX_MESSAGE_DEPTH} levels of messages, "
            f"which allows {MAX_SUBGRAPH_DEPTH} levels of subgraphs"
        )


def read_graph(path: Path) -> onnx.ModelProto:
    """Return the model in `path`. Raise BrokenCaseError if it is corrupt or exceeds a limit.

    In a large file, large tensors are skipped and marked as external data at _OMITTED_LOCATION.
    """
    if (size := path.stat().st_size) > MAX_MODEL_BYTES:
        raise BrokenCaseError(
            f"{path.name} exceeds protobuf's limit of 2 GB. Save its weights as external data."
        )
    model = onnx.ModelProto()
    try:
        if size <= _MAX_FULL_READ_BYTES:
            model.MergeFromString(read_bytes(path))
        else:
            # Parsing it in one piece, as a runtime will, applies protobuf's limit on depth.
            model.MergeFromString(_parse_structure(path, _MAX_FIELD_BYTES).SerializeToString())
    except (DecodeError, EncodeError) as error:
        with suppress(DecodeError):
            # Only some releases of protobuf report that the depth is the cause.
            _parse_structure(path, 0)
        raise BrokenCaseError(f"{path.name} is truncated or not an ONNX model") from error
    if not model.graph.output or (model.ir_version >= 3 and not model.opset_import):
        raise BrokenCaseError(f"{path.name} is truncated or not an ONNX model: no outputs or opset")
    if model.functions:
        check_function_calls(model)
    return model


def compute_model_size(path: Path) -> int:
    """Return the size in bytes of a model's file and of the external data that it refers to."""
    size = path.stat().st_size
    for tensor in iterate_tensors(read_graph(path)):
        keys = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location == tensor.EXTERNAL and keys["location"] != _OMITTED_LOCATION:
            remainder = (path.parent / keys["location"]).stat().st_size - int(keys.get("offset", 0))
            size += int(keys.get("length", 0)) or remainder
    return size


def detach_external_data(model: onnx.ModelProto) -> dict[str, int]:
    """Return the minimum size of each external data file of `model`, by location.

    This also sets those tensors' location to _OMITTED_LOCATION, so that the checker does not look
    for their files.
    """
    min_sizes: dict[str, int] = {}
    for tensor in iterate_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            keys = {entry.key: entry.value for entry in tensor.external_data}
            if (location := keys.get("location", "")) != _OMITTED_LOCATION:
                extent = [keys.get(key, "0").strip() for key in ("offset", "length")]
                if not all(map(str.isdecimal, extent)):
                    raise BrokenCaseError(
                        f'"{tensor.name}" has an invalid offset or length in "{location}"'
                    )
                min_sizes[location] = max(sum(map(int, extent)), min_sizes.get(location, 0))
                del tensor.external_data[:]
                tensor.external_data.add(key="location", value=_OMITTED_LOCATION)
    return min_sizes


def iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every initializer and attribute tensor of `model`, and the parts of sparse ones.

    An attribute of another type may yield an empty tensor.
    """
    nodes = list(iterate_all_nodes(model))
    graphs = list_graphs(model.graph, nodes)
    attributes = [attribute for node in nodes for attribute in node.attribute]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in (item for item in attributes if item.type not in (item.INT, item.INTS)):
        yield from (attribute.t, *attribute.tensors)
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _parse_structure(path: Path, max_field_bytes: int) -> onnx.ModelProto:
    """Parse a model without the data in fields of more than `max_field_bytes`."""
    model = onnx.ModelProto()
    with path.open("rb") as file:
        _merge_fields(model, file, path.stat().st_size, max_field_bytes, 0)
    return model


def _merge_fields(
    message: Any, file: IO[bytes], end: int, max_field_bytes: int, depth: int
) -> None:
    """Merge the fields of `file`, up to the offset `end`, into `message`.

    Protobuf parses fields of up to `max_field_bytes`. Larger messages are parsed recursively, and
    other large fields are skipped.
    """
    if depth > MAX_MESSAGE_DEPTH:
        raise NestingError(Path(file.name).name)
    is_tensor, has_skipped_field = isinstance(message, onnx.TensorProto), False
    while (start := file.tell()) < end:
        field_number, wire_type = divmod(_read_varint(file), 8)
        if wire_type not in (_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32):
            raise DecodeError
        value = _read_varint(file) if wire_type in (_VARINT, _LENGTH_DELIMITED) else 0
        field_end = file.tell() + {_LENGTH_DELIMITED: value, _FIXED_64: 8, _FIXED_32: 4}.get(
            wire_type, 0
        )
        field = message.DESCRIPTOR.fields_by_number.get(field_number)
        if field_end > end:
            raise DecodeError
        if field_end - start <= max_field_bytes:
            file.seek(start)
            message.MergeFromString(file.read(field_end - start))
        elif field and field.message_type:
            inner = getattr(message, field.name)
            inner = inner.add() if hasattr(inner, "add") else inner
            _merge_fields(inner, file, field_end, max_field_bytes, depth + 1)
        else:
            has_skipped_field = True
        file.seek(field_end)
    if is_tensor and has_skipped_field:
        message.data_location = onnx.TensorProto.EXTERNAL
        message.external_data.add(key="location", value=_OMITTED_LOCATION)


def _read_varint(file: IO[bytes]) -> int:
    """Read one protobuf varint from `file`. Raise DecodeError if it is invalid."""
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def load_graph(source: bytes | ModelFile) -> onnx.ModelProto:
    """Return the model in `source`, without its weights if it is a large file."""
    if isinstance(source, ModelFile):
        return read_graph(Path(source.path))
    return onnx.load_model_from_string(source)
