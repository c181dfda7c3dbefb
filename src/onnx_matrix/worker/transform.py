"""Applies a backend's transform, a function from model to model, before its runtime runs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import onnx

from ..protocol.model_backend import get_required_inputs


class TransformError(Exception):
    """The transform returned an invalid model, or one with a different interface."""


class TransformedModel:
    """The result of `function` on a copy of `original`, with the mapping between their values.

    The constructor raises TransformError if the result cannot replace `original`.
    """

    def __init__(
        self, function: Callable[[onnx.ModelProto], Any], original: onnx.ModelProto
    ) -> None:
        self.model = function(copy.deepcopy(original))
        if not isinstance(self.model, onnx.ModelProto):
            raise TransformError(
                f"the transform returned a {type(self.model).__name__}, not a model"
            )
        self._original_input_names = [value.name for value in get_required_inputs(original.graph)]
        if added_inputs := [
            value.name
            for value in get_required_inputs(self.model.graph)
            if value.name not in self._original_input_names
        ]:
            raise TransformError(
                f"the transformed model needs an input that is new: {added_inputs[0]}"
            )
        self._original_output_names = [value.name for value in original.graph.output]
        self._output_names = [value.name for value in self.model.graph.output]
        if missing_outputs := [
            name for name in self._original_output_names if name not in self._output_names
        ]:
            raise TransformError(f"the transformed model has lost the output {missing_outputs[0]}")
        if (error_message := _get_checker_error(self.model)) and not _get_checker_error(original):
            raise TransformError(f"the transformed model fails the checker: {error_message}")
        self.is_changed = _hash_graph(self.model.graph, {}) != _hash_graph(original.graph, {})

    def select_inputs(self, original_inputs: list[Any]) -> list[Any]:
        """Select the transformed model's inputs from `original_inputs`.

        An optimizer may drop an input that no node reads.
        """
        by_name = dict(zip(self._original_input_names, original_inputs))
        return [by_name[value.name] for value in get_required_inputs(self.model.graph)]

    def reorder_outputs(self, outputs: list[Any]) -> list[Any]:
        """Reorder the transformed model's `outputs` by name into the original model's order.

        Return them unchanged if their count is wrong.
        """
        if len(outputs) != len(self._output_names):
            return outputs
        return [outputs[self._output_names.index(name)] for name in self._original_output_names]


def _get_checker_error(model: onnx.ModelProto) -> str:
    """Return the full checker's error message for `model`, or "" if it is valid."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except Exception as error:
        return str(error).strip() or type(error).__name__
    return ""


def _hash_graph(graph: onnx.GraphProto, outer_hashes: dict[str, int]) -> int:
    """Hash what `graph` computes, ignoring internal names, node order and metadata.

    Every optimizer changes those. `outer_hashes` has the hash of each value of the enclosing
    graphs.
    """
    value_hashes = {**outer_hashes, **{value.name: hash(value.name) for value in graph.input}}
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        content = tuple(tensor.string_data) or array.tobytes()
        value_hashes[tensor.name] = hash((tensor.data_type, array.shape, content))
    node_hashes = []
    for node in graph.node:
        attributes = frozenset(
            _hash_graph(attribute.g, value_hashes)
            if attribute.HasField("g")
            else attribute.SerializeToString()
            for attribute in node.attribute
        )
        node_hashes.append(hash((node.op_type, attributes, *map(value_hashes.get, node.input))))
        value_hashes.update(
            (name, hash((node_hashes[-1], index))) for index, name in enumerate(node.output) if name
        )
    outputs = (
        (index if outer_hashes else output.name, value_hashes.get(output.name))
        for index, output in enumerate(graph.output)
    )
    return hash((*sorted(node_hashes), frozenset(outputs)))
