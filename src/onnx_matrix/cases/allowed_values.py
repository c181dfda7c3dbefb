"""Finds the outputs for which ONNX allows other values than the stored ones."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnx_matrix.cases.content import AllowedValues, Array
from onnx_matrix.cases.draw_bounds import compute_bounds, get_parameters, get_support
from onnx_matrix.cases.graphs import (
    get_attribute,
    get_input_name,
    iterate_all_nodes,
    iterate_nodes,
    iterate_subgraphs,
)
from onnx_matrix.cases.metadata import get_opset_versions
from onnx_matrix.protocol.model_backend import get_required_inputs

_RANDOM_OPS = {
    *("Bernoulli", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
_UNDERSPECIFIED_OPS = {*_RANDOM_OPS, "Dropout", "Cast", "CastLike"}
_COMPARISON_OPS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
_BINARY_CHOICES = [np.array(0), np.array(1)]
# These are undefined for some finite inputs, or overflow on ordinary ones.
_PARTIAL_OPS = {
    *("Log", "Sqrt", "Pow", "Div", "Mod", "Reciprocal", "Exp", "Sinh", "Cosh", "Tan"),
    *("Acos", "Asin", "Acosh", "Atanh", "ReduceLogSum", "ReduceProd", "CumProd", "BitCast"),
    *("LpNormalization", "MeanVarianceNormalization", "BatchNormalization"),
}


def find_allowed_values(
    model: onnx.ModelProto, inputs: list[Any], outputs: list[Any] | None
) -> dict[int, AllowedValues]:
    """Return the allowed values of each random or partly undefined output, by output index."""
    if not any(node.op_type in _UNDERSPECIFIED_OPS for node in iterate_all_nodes(model)):
        return {}
    graph = _GraphAnalysis(model, inputs)
    random_names = graph.find_random_values()
    allowed: dict[int, AllowedValues] = {}
    for index, declared in enumerate(model.graph.output):
        node = graph.producers.get(declared.name)
        if declared.name in random_names:
            assert node
            allowed[index] = {"random": True, **graph.describe_random_output(node, declared)}
            if not allowed[index].get("is_derived") and get_attribute(node, "seed", None) is None:
                allowed[index]["unseeded_node"] = list(model.graph.node).index(node)
        elif (
            node
            and outputs
            and (undefined := graph.find_undefined_elements(node, outputs[index])) is not None
        ):
            allowed[index] = {"undefined": undefined}
    return allowed


class _GraphAnalysis:
    """A model and the inputs of one data set, analyzed without running the model."""

    def __init__(self, model: onnx.ModelProto, inputs: list[Any]) -> None:
        self.model = model
        self.inputs = dict(
            zip((value.name for value in get_required_inputs(model.graph)), inputs, strict=True)
        )
        self.producers = {name: node for node in model.graph.node for name in node.output}

    def get_value(self, name: str) -> Array | None:
        """Return the value of the input or constant `name`, or None if it is unknown."""
        if name in self.inputs:
            return np.asarray(self.inputs[name])
        tensors = [tensor for tensor in self.model.graph.initializer if tensor.name == name]
        if (node := self.producers.get(name)) and node.op_type == "Constant":
            tensors = [attribute.t for attribute in node.attribute if attribute.name == "value"]
        if not tensors or onnx.external_data_helper.uses_external_data(tensors[0]):
            return None
        return onnx.numpy_helper.to_array(tensors[0])

    def get_operand(self, node: onnx.NodeProto, index: int, default: Any = None) -> Any:
        """Return input `index` of `node`: `default` if it is omitted, None if it is unknown."""
        name = get_input_name(node, index)
        return self.get_value(name) if name else default

    def get_dropout_ratio(self, dropout: onnx.NodeProto) -> Any:
        """Return the ratio of the node `dropout`, or None if it is unknown."""
        return self.get_operand(dropout, 1, get_attribute(dropout, "ratio", 0.5))

    def is_random(self, node: onnx.NodeProto) -> bool:
        """Return whether `node`, or a function that it calls, may draw random numbers."""
        if node.op_type == "Dropout":
            trains_by_default = get_opset_versions(self.model).get("", 0) < 7
            default = trains_by_default and not get_attribute(node, "is_test", 0)
            training = self.get_operand(node, 2, default)
            return bool(training is None or training) and self.get_dropout_ratio(node) != 0
        return node.op_type in _RANDOM_OPS or any(
            self.is_random(inner)
            for function in self.model.functions
            if (function.domain, function.name) == (node.domain, node.op_type)
            for inner in iterate_nodes(function.node)
        )

    def find_random_values(self) -> set[str]:
        """Return the names of the values that depend on a random draw."""
        random_names: set[str] = set()
        for node in self.model.graph.node:
            if any(
                self.is_random(inner) or random_names.intersection(inner.input)
                for inner in iterate_nodes([node])
            ):
                random_names.update(filter(None, node.output))
        return random_names

    def describe_random_output(
        self, node: onnx.NodeProto, declared: onnx.ValueInfoProto
    ) -> AllowedValues:
        """Return the allowed values of the random output `declared`, which `node` produces."""
        data = self.get_operand(node, 0)
        source = self.producers.get(node.input[0]) if node.input else None
        if node.op_type == "Bernoulli" and data is not None:
            return {
                "choices": _BINARY_CHOICES,
                "probability": data.astype(np.float64),
                "is_bernoulli": True,
            }
        if node.op_type == "Bernoulli" or (
            node.op_type == "Cast" and source and source.op_type in _COMPARISON_OPS
        ):
            return {"choices": _BINARY_CHOICES}
        if support := get_support(node):
            if "Uniform" in node.op_type:
                return {"low": support[0], "high": support[1], "uniform": support}
            return {"low": support[0], "high": support[1], "normal": get_parameters(node)}
        if node.op_type == "Multinomial" and data is not None and data.size:
            logits = data.astype(np.float64)
            cumulative = np.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1)
            cumulative /= cumulative[..., -1:]
            return {"low": 0, "high": data.shape[-1] - 1, "cumulative": cumulative}
        if node.op_type == "Dropout" and (allowed := self.describe_dropout(node, declared.name)):
            return allowed
        dims = declared.type.tensor_type.shape.dim
        return {
            "any_size": not all(dim.HasField("dim_value") for dim in dims),
            "is_seeded": any(
                get_attribute(other_node, "seed", None) is not None
                for other_node in iterate_all_nodes(self.model)
                if other_node.op_type in _UNDERSPECIFIED_OPS
            ),
            "is_derived": True,
            "excludes_nan": declared.name not in self.values_with_partial_operators,
            **self.bounds.get(declared.name, {}),
        }

    def describe_dropout(self, node: onnx.NodeProto, output_name: str) -> AllowedValues:
        """Return the allowed values of a Dropout's data or mask output, or {} if unknown."""
        data, ratio = self.get_operand(node, 0), self.get_dropout_ratio(node)
        if ratio is None or not self.is_random(node):
            return {}
        allowed: AllowedValues = {}
        keep_probability = np.asarray(1 - float(ratio))
        if output_name != node.output[0]:
            allowed = {"choices": _BINARY_CHOICES, "probability": keep_probability}
        elif data is not None:
            scaled = np.asarray(data.astype(np.float64) / keep_probability)
            allowed = {
                "choices": [np.array(0), scaled],
                "probability": keep_probability * (scaled != 0),
            }
            for index, output in enumerate(self.model.graph.output):
                if output.name in node.output[1:]:
                    allowed["kept_by"] = index
        if self.get_operand(node, 2, True) is None:  # training_mode is unknown.
            allowed.pop("probability", None)
        return allowed

    @functools.cached_property
    def values_with_partial_operators(self) -> set[str]:
        """The values that a draw reaches through an operator that could turn it into NaN."""
        random_names, names = self.find_random_values(), set[str]()
        for node in self.model.graph.node:
            is_partial = node.domain or node.op_type in _PARTIAL_OPS or any(iterate_subgraphs(node))
            if node.op_type == "Div" and not node.domain:
                is_partial = node.input[1] in random_names
            if is_partial or names.intersection(node.input):
                names.update(random_names.intersection(node.output))
        return names

    @functools.cached_property
    def bounds(self) -> dict[str, AllowedValues]:
        """The lower and upper bounds of the random outputs, by name."""
        return compute_bounds(self.model, self.inputs, self.find_random_values())

    def find_undefined_elements(self, node: onnx.NodeProto, expected: Any) -> Array | None:
        """Return a mask of the undefined elements of `node`'s output, or None if there are none.

        A cast from floating point to an integer is undefined where the value is out of range.
        """
        if node.op_type not in ("Cast", "CastLike") or "int" not in expected.dtype.name:
            return None
        source = self.get_operand(node, 0)
        if source is None or "float" not in source.dtype.name or source.shape != expected.shape:
            return None
        limits, truncated = ml_dtypes.iinfo(expected.dtype), np.trunc(source.astype(np.float64))
        is_out_of_range = np.asarray(
            ~((truncated >= float(limits.min)) & (truncated < float(limits.max + 1)))
        )
        return is_out_of_range if is_out_of_range.any() else None
