"""Converts between the values that a backend takes and returns, and those that operators use."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from .registry import get_dtype
from .sequences import MapValue, OptionalValue, SequenceValue
from .simulation import Array
from .tensor import Tensor

_SCALAR_DTYPES = {float: np.float32, int: np.int64, str: object}


def import_value(value: Any) -> Any:
    """Return an array, list, dict or None as a tensor, sequence, map or empty optional."""
    if value is None:
        return OptionalValue(None, None)
    if isinstance(value, list):
        items = tuple(map(import_value, value))
        return SequenceValue(items[0].dtype if items else None, items)
    if isinstance(value, dict):
        entries = {key: import_value(item) for key, item in value.items()}
        return MapValue(next((item.dtype for item in entries.values()), None), entries)
    array = np.asarray(value, _SCALAR_DTYPES.get(type(value)))
    if array.dtype.kind in "OSU":
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]
        array = np.array(texts, object).reshape(array.shape)
    return Tensor.from_array(array)


def export_value(value: Any) -> Any:
    """Return the inverse of `import_value`, with each tensor rounded to its dtype."""
    if isinstance(value, Tensor):
        with np.errstate(all="ignore"):
            return value.array
    if isinstance(value, SequenceValue):
        return list(map(export_value, value.items))
    if isinstance(value, MapValue):
        return {key: export_value(item) for key, item in value.entries.items()}
    return None if value.value is None else export_value(value.value)


def read_weight(directory: Path, tensor: onnx.TensorProto) -> Array:
    """Return the values of `tensor`. External data in `directory` is mapped, and read on use."""
    if tensor.data_location != tensor.EXTERNAL:
        return numpy_helper.to_array(tensor)
    keys, dtype = (
        {item.key: item.value for item in tensor.external_data},
        get_dtype(tensor.data_type),
    )
    if dtype.kind in "fiub" and dtype.name in np.sctypeDict and math.prod(tensor.dims):
        offset, shape = int(keys.get("offset", 0)), (math.prod(tensor.dims),)
        mapped = np.memmap(directory / keys["location"], dtype, "r", offset, shape)
        return np.asarray(mapped).reshape(tensor.dims)
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)  # The data is loaded into the message.
    return numpy_helper.to_array(copy, str(directory))
