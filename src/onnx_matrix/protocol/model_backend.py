"""Code that adapters share: naming inputs, validating options, and a base class.

adapters/model_backend.py is a link to this file, so that an adapter also works without onnx-matrix.
It must therefore import nothing from onnx-matrix.
"""

from __future__ import annotations

import copy
import difflib
import inspect
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend

InputShapes = dict[str, tuple[int, ...]]
# What exporters write for any unknown size. As names, they would make all those sizes equal.
_PLACEHOLDER_NAMES = ("?", "None", "-1")


class OptionError(ValueError):
    """The user's options are invalid. This is a usage error, not a failure of the runtime."""


def require_choice(kind: str, name: str, choices: Iterable[str]) -> None:
    """Raise OptionError, with a suggestion, unless `name` is one of `choices`."""
    names = sorted(choices)
    if name in names:
        return
    by_folded_name = {choice.casefold(): choice for choice in names}
    close_matches = difflib.get_close_matches(name.casefold(), by_folded_name, n=1)
    message = f'unknown {kind} "{name}".'
    if close_matches:
        message += f' Did you mean "{by_folded_name[close_matches[0]]}"?'
    if len(names) <= 12:
        message += f" There are: {', '.join(names)}." if names else " There are none."
    raise OptionError(message)


class ModelBackend(Backend):
    """A base class for backends whose runtime runs only complete models, not single nodes."""

    refusal_pattern = ""  # A regular expression for the runtime's "unsupported" messages.

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Wrap `node` in a one-node model, run it on `inputs`, and return its outputs."""
        opset = options.pop("opset_version", None)
        opset = opset or onnx.defs.get_schema(node.op_type, domain=node.domain).since_version
        names = [name for name in node.input if name]
        feeds = inputs if isinstance(inputs, dict) else dict(zip(names, inputs))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, type_of(value)) for name, value in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        for output, (dtype, shape) in zip(graph.output, outputs_info or ()):
            element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            output.type.CopyFrom(helper.make_tensor_type_proto(element_type, shape))
        opsets = [helper.make_opsetid(node.domain, opset)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets)
        )
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        return cls.run_model(model, list(feeds.values()), device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether `device` is "CPU"."""
        return device == "CPU"

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        """Return whether the message of `error` matches `refusal_pattern`."""
        return bool(cls.refusal_pattern and re.search(cls.refusal_pattern, str(error)))


def infer_option_types(function: Any) -> dict[str, type]:
    """Return `option_types` for the parameters of `function` that have a default."""
    return {
        name: type(parameter.default) if isinstance(parameter.default, (bool, int)) else object
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty
    }


def make_probe_model() -> onnx.ModelProto:
    """Return a model of one Relu on float32[2], for testing a device or options."""
    values = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", values[:1], values[1:])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


def get_required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs of `graph` that have no initializer.

    Older models list their initializers as inputs too.
    """
    initializer_names = {tensor.name for tensor in graph.initializer}
    initializer_names.update(tensor.values.name for tensor in graph.sparse_initializer)
    return [value for value in graph.input if value.name not in initializer_names]


def get_declared_shapes(model: onnx.ModelProto) -> dict[str, tuple[int | str, ...] | None]:
    """Return the shape of each required tensor input, or None for one of unknown rank.

    A dimension is a size, a name, or "" if it has neither. Some exporters write that as -1.
    """
    return {
        value.name: tuple(map(_read_dimension, value.type.tensor_type.shape.dim))
        if value.type.tensor_type.HasField("shape")
        else None
        for value in get_required_inputs(model.graph)
        if value.type.HasField("tensor_type")
    }


def _read_dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str:
    """Return the size of `dimension`, or else its name, or "" if it has neither."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return "" if dimension.dim_param in _PLACEHOLDER_NAMES else dimension.dim_param


def has_only_static_shapes(model: onnx.ModelProto) -> bool:
    """Return whether `model` declares the size of each dimension of its tensor inputs."""
    shapes = get_declared_shapes(model).values()
    return all(shape is not None and all(isinstance(x, int) for x in shape) for shape in shapes)


def has_unnamed_dimension(model: onnx.ModelProto) -> bool:
    """Return whether an input of `model` has no rank, or a dimension with no size and no name."""
    return any(shape is None or "" in shape for shape in get_declared_shapes(model).values())


def has_unknown_rank(model: onnx.ModelProto) -> bool:
    """Return whether a tensor input of `model` declares no shape."""
    return None in get_declared_shapes(model).values()


def bind_input_shapes(model: onnx.ModelProto, input_shapes: InputShapes | None) -> onnx.ModelProto:
    """Return a copy of `model` whose inputs declare `input_shapes`, or `model` if there are none.

    Other values lose their dynamic dimensions' names, which would contradict the sizes.
    """
    if not input_shapes:
        return model
    model = copy.deepcopy(model)
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        if value.name in input_shapes:
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(
                helper.make_tensor_type_proto(element_type, input_shapes[value.name])
            )
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param or dim.dim_value < 0:
                dim.Clear()
    return model


def map_inputs_by_name(model: onnx.ModelProto, inputs: Any) -> dict[str, Any]:
    """Return `inputs`, which may be an array, a sequence or a dict, as a dict by input name.

    Numpy scalars, which onnx's runner passes, are converted to arrays.
    """
    if not isinstance(inputs, dict):
        names = [value.name for value in get_required_inputs(model.graph)]
        inputs = dict(zip(names, [inputs] if isinstance(inputs, np.ndarray) else inputs))
    return {
        name: np.asarray(value) if isinstance(value, np.generic) else value
        for name, value in inputs.items()
    }


def type_of(value: Any) -> onnx.TypeProto:
    """Return the ONNX type of `value`, which is an array, or a non-empty list or dict."""
    if isinstance(value, list):
        element_type = type_of(value[0])
        if element_type.HasField("tensor_type"):
            element_type.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(element_type)
    if isinstance(value, dict):
        key, entry = next(iter(value.items()))
        key_type = onnx.TensorProto.STRING if isinstance(key, str) else onnx.TensorProto.INT64
        return helper.make_map_type_proto(key_type, type_of(entry))
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def has_only_plain_tensors(model: onnx.ModelProto) -> bool:
    """Return whether each input and output is a tensor of numpy's booleans, integers or floats."""
    types = (
        x.type.tensor_type.elem_type
        for x in (*get_required_inputs(model.graph), *model.graph.output)
    )
    return all(
        1 <= element_type <= 13 and element_type != onnx.TensorProto.STRING
        for element_type in types
    )
