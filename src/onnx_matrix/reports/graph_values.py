"""Formats the types, values and attributes of a graph, and withholds those that may be weights."""

import math
from typing import Any

import numpy as np
import onnx

from onnx_matrix.cases.usages import get_element_type_name
from onnx_matrix.system.secrets import REDACTED

_MAX_ELEMENT_COUNT, _MAX_TEXT_LENGTH = 8, 80
_MAX_DECODED_SIZE = 1 << 12
_Attribute = onnx.AttributeProto
# Operators that keep a vocabulary or a constant in attributes, as all of `ai.onnx.ml` do.
_DATA_OPS = ("Constant", "TfIdfVectorizer", "EPContext")


def shorten_text(text: str | bytes) -> str:
    """Return `text` without its middle if it is long. Protobuf gives bytes for invalid UTF-8."""
    text = text.decode(errors="backslashreplace") if isinstance(text, bytes) else text
    half = _MAX_TEXT_LENGTH // 2
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:half]}…{text[1 - half :]}"


def format_type(declared: onnx.TypeProto) -> str:
    """Return `declared` as in "float32[2,n,?]" or "sequence(int64[])", or "" if it is unknown."""
    match kind := declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            tensor = getattr(declared, kind)
            sizes = (
                str(x.dim_value) if x.HasField("dim_value") else _format_symbol(x.dim_param)
                for x in tensor.shape.dim
            )
            shape = f"[{','.join(sizes)}]" if tensor.HasField("shape") else ""
            return get_element_type_name(tensor.elem_type) + shape if tensor.elem_type else ""
        case "sequence_type" | "optional_type":
            return f"{kind.removesuffix('_type')}({format_type(getattr(declared, kind).elem_type)})"
        case "map_type":
            key_name = get_element_type_name(declared.map_type.key_type)
            return f"map({key_name}, {format_type(declared.map_type.value_type)})"
    return ""


def _format_symbol(name: str | bytes) -> str:
    """Return the name of a dimension, or "?" if it has none or shape inference has made it up."""
    text = shorten_text(name)
    return "?" if not text or text.startswith("unk__") else text


def format_tensor_type(tensor: onnx.TensorProto) -> str:
    """Return the element type and the shape of `tensor`."""
    return f"{get_element_type_name(tensor.data_type)}[{','.join(map(str, tensor.dims))}]"


def is_shape_like(tensor: onnx.TensorProto) -> bool:
    """Return whether `tensor` is a few int64 values, as shapes, axes and pads are."""
    is_small = len(tensor.dims) < 2 and math.prod(tensor.dims) <= _MAX_ELEMENT_COUNT
    return tensor.data_type == tensor.INT64 and is_small


def format_tensor_values(tensor: onnx.TensorProto, is_public: bool) -> str:
    """Return the first values of `tensor`, or "" if they are private or not in the message."""
    is_loaded = tensor.data_location != tensor.EXTERNAL
    is_visible = is_public or is_shape_like(tensor)
    if not is_loaded or not is_visible or math.prod(tensor.dims) > _MAX_DECODED_SIZE:
        return ""
    return format_array(onnx.numpy_helper.to_array(tensor))


def format_array(array: Any) -> str:
    """Return the first elements of `array` in row-major order, or "" if it is no tensor."""
    if not isinstance(array, np.ndarray):
        return ""
    text = _format_items(array.flat[: _MAX_ELEMENT_COUNT + 1].tolist())
    return text if array.ndim else text[1:-1]


def _format_items(items: Any) -> str:
    """Return the first of `items` as a list, which ends in an ellipsis if there are more."""
    texts = [_format_item(item) for item in items[:_MAX_ELEMENT_COUNT]]
    while len(texts) > 1 and len(", ".join(texts)) > _MAX_TEXT_LENGTH:
        texts.pop()
    return f"[{', '.join(texts + ['…'] * (len(items) > len(texts)))}]"


def _format_item(item: Any) -> str:
    if isinstance(item, str | bytes):
        return f'"{shorten_text(item)}"'
    return f"{item:.6g}" if isinstance(item, float) else str(item)


def format_attribute(node: onnx.NodeProto, attribute: onnx.AttributeProto, is_public: bool) -> str:
    """Return "name = value" for an `attribute` of `node`, or only its size if it may be weights."""
    kind, name = attribute.type, shorten_text(attribute.name)
    holds_data = node.domain == "ai.onnx.ml" or node.op_type in _DATA_OPS
    if not is_public and node.op_type == "Constant" and name in ("value_float", "value_string"):
        text = REDACTED
    elif kind == _Attribute.INT and name == "to" and node.op_type == "Cast":
        text = get_element_type_name(attribute.i)
    elif kind in (_Attribute.INT, _Attribute.FLOAT):
        text = _format_item(attribute.i if kind == _Attribute.INT else attribute.f)
    elif kind == _Attribute.STRING:
        is_visible = is_public or len(attribute.s) <= _MAX_TEXT_LENGTH // 2
        text = _format_item(attribute.s) if is_visible else f"({len(attribute.s):,} bytes)"
    elif kind in (_Attribute.INTS, _Attribute.FLOATS, _Attribute.STRINGS):
        items = attribute.ints or attribute.floats or attribute.strings
        is_short = kind == _Attribute.INTS and len(items) <= _MAX_ELEMENT_COUNT
        is_visible = is_public or (not holds_data and (is_short or name == "activations"))
        text = _format_items(items) if is_visible else f"(a list of {len(items):,})"
    elif kind == _Attribute.TENSOR:
        values = format_tensor_values(attribute.t, True) if is_public else ""
        text = f"{format_tensor_type(attribute.t)} {values}".rstrip()
    else:
        text = f"({_Attribute.AttributeType.Name(kind).lower().replace('_', ' ')})"
    return f"{name} = {text}"
