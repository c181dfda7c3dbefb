"""Read users' TOML files into typed values."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from onnx_matrix.system import declarations
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.limits import MAX_TOML_DEPTH
from onnx_matrix.system.validation import format_validation_error

_DEPTH_ERROR = f"nested beyond the limit of {MAX_TOML_DEPTH} levels of tables and arrays"


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of a table that users write, in which an undeclared key is an error."""


@contextmanager
def raise_as_usage_error() -> Iterator[None]:
    """Re-raise a ValueError, which `declarations` raises for an invalid file, as UsageError."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from error


def read_file(path: Path) -> dict[str, Any]:
    """Return the parsed content of the TOML file `path`. Raise UsageError if it is invalid."""
    with raise_as_usage_error():
        return declarations.read_toml(Path(format_path(path)))


def convert_table[T](data: object, target_type: type[T], location: str) -> T:
    """Return `data` as `target_type`, or raise UsageError with `location` as its prefix."""
    if _exceeds_depth(data, MAX_TOML_DEPTH):
        raise UsageError(f"{location}: {_DEPTH_ERROR}")
    try:
        return msgspec.convert(data, target_type)
    except msgspec.ValidationError as error:
        message = format_validation_error(error, target_type)
        raise UsageError(f"{location}: {message}" if location else message) from error


def _exceeds_depth(value: object, max_depth: int) -> bool:
    """Return whether `value` nests more than `max_depth` levels of dicts and lists."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not max_depth or any(_exceeds_depth(item, max_depth - 1) for item in items)
