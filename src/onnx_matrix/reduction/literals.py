"""Python expressions for models and values, which need only onnx and numpy.

Every name and string is written with `repr`, so that text from a model stays text.
"""

import base64
import keyword
import math
import textwrap
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

_MAX_LISTED_ELEMENTS = 256
_MAX_LISTED_NODES = 200
_MAX_EMBEDDED_BYTES = 1 << 20  # In all. What does not fit is read from a file.
_LINE_LENGTH = 88
_MAKE_NODE_PARAMETERS = ("op_type", "inputs", "outputs", "name", "doc_string", "domain", "overload")
# The functions that the expressions may call, by name.
FUNCTIONS = {
    "make_array": """
def make_array(element_type, values):
    return np.array(values).astype(helper.tensor_dtype_to_np_dtype(element_type))
""",
    "decode_bytes": """
def decode_bytes(text):
    return zlib.decompress(base64.b64decode(text))
""",
    "read_bytes": """
def read_bytes(name):
    with open(os.path.join(SCRIPT_DIRECTORY, name), "rb") as file:
        return file.read()
""",
}


class _UnlistableError(Exception):
    """The model has a part that `onnx.helper` calls do not rebuild."""


def format_call(opening: str, items: Iterable[str], closing: str) -> str:
    """Return `items` between `opening` and `closing`: on one line if it is short, else one each."""
    items = list(items)
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _LINE_LENGTH and "\n" not in line:
        return line
    body = "".join(f"{item},\n" for item in items)
    return f"{opening}\n{textwrap.indent(body, '    ')}{closing}"


class LiteralWriter:
    """Formats the values of one script. `files` has those too large for it, by relative path."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.function_names: set[str] = set()  # Those of FUNCTIONS that the expressions call.
        self._free_bytes = _MAX_EMBEDDED_BYTES

    def format_value(self, value: Any) -> str:
        """Return an expression for an array, a scalar, None, or a list or a dict of those."""
        if isinstance(value, list):
            return format_call("[", map(self.format_value, value), "]")
        if isinstance(value, dict):
            items = (f"{self.format_value(k)}: {self.format_value(x)}" for k, x in value.items())
            return format_call("{", items, "}")
        if isinstance(value, np.ndarray):
            return self._format_array(value)
        return repr(value.item() if isinstance(value, np.generic) else value)

    def format_model(self, model: onnx.ModelProto, path: str) -> str:
        """Return an expression for `model`, which reads the file `path` if it is large."""
        content = model.SerializeToString()
        if len(content) <= self._free_bytes and not model.functions:
            try:
                opsets = [
                    f"helper.make_opsetid({x.domain!r}, {x.version})" for x in model.opset_import
                ]
                arguments = [
                    self._format_graph(model.graph),
                    format_call("opset_imports=[", opsets, "]"),
                    f"ir_version={model.ir_version}",
                ]
                return format_call("helper.make_model(", arguments, ")")
            except _UnlistableError:
                pass
        return f"onnx.load_model_from_string({self._format_bytes(content, path)})"

    def _format_bytes(self, content: bytes, path: str = "") -> str:
        """Return an expression for `content`. If it is large, it is read from `path` or `files`."""
        if len(content) <= self._free_bytes:
            self._free_bytes -= len(content)
            self.function_names.add("decode_bytes")
            text = base64.b64encode(zlib.compress(content)).decode()
            lines = (repr(text[i : i + _LINE_LENGTH]) for i in range(0, len(text), _LINE_LENGTH))
            return format_call("decode_bytes(", ["\n".join(lines)], ")")
        if not path:
            self.files[path := f"repro_data/{len(self.files)}.pb"] = content
        self.function_names.add("read_bytes")
        return f"read_bytes({path!r})"

    def _format_array(self, array: np.ndarray[Any, Any]) -> str:
        if array.size > _MAX_LISTED_ELEMENTS or array.dtype.kind == "c":
            content = self._format_bytes(numpy_helper.from_array(array).SerializeToString())
            return f"numpy_helper.to_array(TensorProto.FromString({content}))"
        if array.dtype.type.__module__ == "numpy":
            items = [_format_element(x) for x in array.flat]
            dtype = "object" if array.dtype.kind in "OUS" else repr(array.dtype.name)
            text = format_call("np.array(", [_format_elements(items), dtype], ")")
        else:
            self.function_names.add("make_array")
            wide = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
            arguments = [
                _format_element_type(helper.np_dtype_to_tensor_dtype(array.dtype)),
                _format_elements([_format_element(x) for x in wide.flat]),
            ]
            text = format_call("make_array(", arguments, ")")
        return text if array.ndim == 1 else f"{text}.reshape({list(array.shape)})"

    def _format_tensor(self, tensor: TensorProto) -> str:
        arguments = [self._format_array(numpy_helper.to_array(tensor)), repr(tensor.name)]
        return format_call("numpy_helper.from_array(", arguments, ")")

    def _format_graph(self, graph: onnx.GraphProto) -> str:
        if graph.sparse_initializer or len(graph.node) > _MAX_LISTED_NODES:
            raise _UnlistableError
        lists = {
            "nodes": [self._format_node(node) for node in graph.node],
            "inputs": [*map(_format_value_info, graph.input)],
            "outputs": [*map(_format_value_info, graph.output)],
            "initializer": [*map(self._format_tensor, graph.initializer)],
            "value_info": [*map(_format_value_info, graph.value_info)],
        }
        arguments = [
            format_call(f"{key}=[", items, "]")
            for key, items in lists.items()
            if items or key in ("nodes", "inputs")
        ]
        return format_call("helper.make_graph(", [f"name={graph.name!r}", *arguments], ")")

    def _format_node(self, node: onnx.NodeProto) -> str:
        arguments = [repr(node.op_type), repr(list(node.input)), repr(list(node.output))]
        arguments += [
            f"{key}={getattr(node, key)!r}" for key in ("domain", "name") if getattr(node, key)
        ]
        for item in node.attribute:
            is_keyword = keyword.iskeyword(item.name) or item.name in _MAKE_NODE_PARAMETERS
            if is_keyword or not (item.name.isascii() and item.name.isidentifier()):
                raise _UnlistableError
            arguments.append(f"{item.name}={self._format_attribute(item)}")
        return format_call("helper.make_node(", arguments, ")")

    def _format_attribute(self, attribute: AttributeProto) -> str:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.GRAPH:
                return self._format_graph(value)
            case AttributeProto.TENSOR:
                return self._format_tensor(value)
            case AttributeProto.INT | AttributeProto.FLOAT | AttributeProto.STRING:
                return _format_attribute_item(value)
            case AttributeProto.INTS | AttributeProto.FLOATS | AttributeProto.STRINGS if value:
                return _format_elements([*map(_format_attribute_item, value)])
        raise _UnlistableError


def _format_attribute_item(item: float | bytes) -> str:
    if isinstance(item, bytes):
        return repr(item.decode() if item.isascii() else item)
    return _format_element(np.float32(item) if isinstance(item, float) else item)


def _format_element(item: Any) -> str:
    """Return the shortest literal that gives `item` in its own type. `inf` and `nan` are names."""
    if isinstance(item, np.floating):
        shortest = float(str(item))
        return repr(shortest if math.isnan(item) or type(item)(shortest) == item else float(item))
    return repr(item.item() if isinstance(item, np.generic) else item)


def _format_elements(items: list[str]) -> str:
    """Return a list of `items`, with as many on each line as fit."""
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > _LINE_LENGTH - 16:
            lines.append("")
        lines[-1] += f"{item}, "
    return format_call("[", [line.removesuffix(", ") for line in lines], "]")


def _format_element_type(element_type: int) -> str:
    return f"TensorProto.{TensorProto.DataType.Name(element_type)}"


def _format_value_info(info: onnx.ValueInfoProto) -> str:
    function, declared = "make_tensor_value_info", info.type
    if declared.HasField("sequence_type"):
        function, declared = "make_tensor_sequence_value_info", declared.sequence_type.elem_type
    if not declared.HasField("tensor_type"):
        raise _UnlistableError
    dims = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
        for dim in declared.tensor_type.shape.dim
    ]
    shape = dims if declared.tensor_type.HasField("shape") else None
    element_type = _format_element_type(declared.tensor_type.elem_type)
    return f"helper.{function}({info.name!r}, {element_type}, {shape!r})"
