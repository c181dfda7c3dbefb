"""Classifies the files in a directory by name or, if that is ambiguous, by their first bytes."""

import os
import re
from collections.abc import Callable
from enum import StrEnum, auto
from pathlib import Path

HEAD_BYTES = 1 << 16
ARCHIVE_EXTENSION = re.compile(r"\.(tar\.gz|tgz|zip)$", re.IGNORECASE)
# The extensions of onnx.serialization.registry, which is too slow to import for a listing.
# Other programs use all but the first four too.
MODEL_EXTENSION = re.compile(
    r"\.(?:(?P<onnx_only>onnx|onnxtxt|onnxtext|onnxjson)|pb|json|txtpb|textproto|prototxt|pbtxt)$",
    re.IGNORECASE,
)
DATA_SET_NAME = re.compile(r"test[_ -]?data(?:[_ -]?set)?[_ -]?\d+", re.IGNORECASE)
NUMBERED_NAME = re.compile(r"(input|output)[_ -]?(\d+)", re.IGNORECASE)

_TENSOR_NAME = re.compile(r".*(?:\.npy|put[_ -]?\d+.*\.pb)", re.DOTALL)
_DATA_SUFFIXES = "bin|raw|dat|csv|pt|pth|pkl|pickle|safetensors|h5|mat"
_UNREADABLE_DATA = re.compile(
    rf"(?:input|output)_\d+\.(?:{_DATA_SUFFIXES}|txt|json|txtpb|textproto|prototxt|pb.+|np.*)"
    rf"|{DATA_SET_NAME.pattern}(?:\.(?:zip|tgz|7z|tar(?:\.\w+)?|{_DATA_SUFFIXES}))?"
    r"|data\.(?:json\.txt|json[c5]|jsn)"
)
_UNSUPPORTED = re.compile(r".*\.(?:ort|7z|tar|tar\.(?:xz|bz2|zst)|onnx\.(?:gz|xz|bz2|zst))")
# A ModelProto starts with ir_version and another of its fields. TensorFlow's SavedModel starts
# in the same way, with version 1.
_BINARY_MODEL = re.compile(rb"\x08[\x02-\x20][\x12\x1a\x22\x28\x32\x3a]")
# A TensorProto starts with dims, which may be packed, and then data_type.
_BINARY_TENSOR = re.compile(
    rb"(?:(?:\x08[\x80-\xff]{0,9}[\x00-\x7f])*|\x0a[\x01-\x10].{1,16}?)"
    rb"\x10[\x01-\x20](?:[\x22\x2a\x32\x3a\x42\x4a\x52\x5a]|\Z)",
    re.DOTALL,
)
# A model in JSON or textproto starts with a field of ModelProto, and has a graph with nodes.
_TEXT_MODEL_START = re.compile(
    rb'(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+(?:\{\s*")?(?:ir_?version|opset_?import|producer_?name'
    rb"|producer_?version|domain|model_?version|doc_?string|graph|metadata_?props|functions)\b",
    re.IGNORECASE,
)
_TEXT_GRAPH = re.compile(rb'\bgraph"?\s*+:?\s*+[{<]')
_TEXT_FIELD = re.compile(
    rb"\b(?:op_type|opType|elem_type|elemType|raw_data|rawData|ir_version|irVersion)\b"
)


class FileKind(StrEnum):
    """The role of a directory entry in a case."""

    DIRECTORY = auto()
    MODEL = auto()
    ARCHIVE = auto()
    TENSOR = auto()  # A .pb or .npy file of one value.
    NPZ = auto()
    SETTINGS = auto()
    UNREADABLE_DATA = auto()  # Named like a case's data, in a format that is not read.
    UNSUPPORTED = auto()  # A model or an archive in a format that is not read.
    OTHER = auto()


DATA_KINDS = frozenset({FileKind.TENSOR, FileKind.NPZ, FileKind.SETTINGS, FileKind.UNREADABLE_DATA})
type Listing = dict[str, FileKind]  # The entries of one directory, by name.


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is a hidden file or macOS archive metadata."""
    return name.startswith(".") or name == "__MACOSX"


def classify_file(name: str, read_head: Callable[[], bytes] = bytes) -> FileKind:
    """Return the kind of the file `name`.

    `read_head` returns its first HEAD_BYTES, and is called only if the name is ambiguous.
    """
    name = name.casefold()
    extension = MODEL_EXTENSION.search(name)
    if extension and extension["onnx_only"]:
        return FileKind.MODEL
    if name == "data.json":
        return FileKind.SETTINGS
    if name.endswith(".npz"):
        return FileKind.NPZ
    if _TENSOR_NAME.fullmatch(name):
        return FileKind.TENSOR
    if _UNREADABLE_DATA.fullmatch(name):
        return FileKind.UNREADABLE_DATA
    if name.endswith(".pb"):
        if _BINARY_MODEL.match(head := read_head()):
            return FileKind.MODEL
        return FileKind.TENSOR if _BINARY_TENSOR.match(head) else FileKind.OTHER
    if extension:
        head = read_head()
        is_model = _TEXT_MODEL_START.match(head) and _TEXT_GRAPH.search(head)
        return FileKind.MODEL if is_model and _TEXT_FIELD.search(head) else FileKind.OTHER
    if ARCHIVE_EXTENSION.search(name):
        return FileKind.ARCHIVE
    return FileKind.UNSUPPORTED if _UNSUPPORTED.fullmatch(name) else FileKind.OTHER


def list_directory(directory: Path) -> Listing:
    """Return the entries of `directory` that are not hidden. Links are followed."""
    with os.scandir(directory) as entries:
        return {
            entry.name: _classify_entry(entry)
            for entry in entries
            if not is_ignored_name(entry.name)
        }


def _classify_entry(entry: os.DirEntry[str]) -> FileKind:
    """Return the kind of `entry`, by its name alone if it cannot be read."""
    try:
        if entry.is_dir():
            return FileKind.DIRECTORY
        return classify_file(entry.name, lambda: read_file_head(Path(entry)))
    except OSError:
        # Opening the case reports the error, if it needs the file.
        return classify_file(entry.name)


def read_file_head(path: Path) -> bytes:
    """Return the first HEAD_BYTES of `path`, or no bytes if it is not a regular file."""
    if not path.is_file():  # A named pipe would block.
        return b""
    with path.open("rb", buffering=0) as file:
        return file.read(HEAD_BYTES)
