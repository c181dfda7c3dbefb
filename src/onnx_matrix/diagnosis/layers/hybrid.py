"""Runs an original model with some of its nodes computed as in its float16 or quantized copy."""

from collections import Counter
from collections.abc import Collection, Container
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.comparison.tolerance import MASK_MAGNITUDE
from onnx_matrix.diagnosis.layers.model import (
    Region,
    TracedModel,
    compute_relative_error,
    make_runs,
)
from onnx_matrix.reference.boundary import export_value, import_value
from onnx_matrix.reference.interpreter import Value
from onnx_matrix.reference.tensor import Tensor, get_format


class Replacement(NamedTuple):
    """How the copy computes one tensor of the original, from other tensors that both have."""

    copy_name: str  # The tensor's name in the copy.
    region: Region  # In the copy.
    original_names: list[str]  # One output of each original node that `region` replaces.


class HybridModel:
    """The model `original`, in which each of `replacements` can replace the nodes of a tensor.

    `overflowing` has the tensors of `copy` that overflow.
    """

    def __init__(
        self, original: TracedModel, copy: TracedModel, overflowing: Container[str]
    ) -> None:
        self._original, self._copy, self._overflowing = original, copy, overflowing
        self.replacements = _find_replacements(original, copy)
        self._exact_outputs = self._evaluate_model(())

    def measure_output_error(self, names: Collection[str]) -> float:
        """Return the error of the outputs if the copy computes only the tensors `names`."""
        return compute_relative_error(self._evaluate_model(names), self._exact_outputs)

    def measure_own_losses(self) -> dict[str, float]:
        """Return the error of each replacement when its inputs are the original's exact ones."""
        losses: dict[str, float] = {}
        self._evaluate_model(self.replacements, losses)
        return losses

    def _evaluate_model(
        self, names: Collection[str], losses: dict[str, float] | None = None
    ) -> list[Any]:
        """Return the outputs with the tensors `names` replaced, or only measured into `losses`."""
        selected = {name: self.replacements[name] for name in names}
        use_counts = Counter(x for item in selected.values() for x in item.region.inputs)
        live_values: dict[str, Value] = {}

        def replace_value(name: str, value: Value) -> Value:
            if replacement := selected.get(name):
                item, result = value.items[0], self._evaluate_replacement(replacement, live_values)
                if losses is None:
                    value = value._replace(items=[Tensor(result.data, item.dtype, 0, False)])
                else:
                    losses[name] = compute_loss(result.data, item.data)
                use_counts.subtract(replacement.region.inputs)
                for source in replacement.region.inputs:
                    if not use_counts[source]:
                        live_values.pop(source, None)
            if use_counts[name]:
                live_values[name] = value
            return value

        outputs = self._original.evaluate_runs(make_runs(), replace_value)
        return [export_value(value.items[0]) for value in outputs.values()]

    def _evaluate_replacement(self, replacement: Replacement, live_values: dict[str, Value]) -> Any:
        """Return the tensor of `replacement`, with every value rounded to its type in the copy."""
        inputs = {}
        for name in replacement.region.inputs:
            if name in self._copy.inputs:
                inputs[name] = Value([import_value(self._copy.inputs[name])], has_float_source=True)
                continue
            data, dtype = live_values[name].items[0].data, self._copy.tensors[name].dtype
            if (limits := get_format(dtype)).is_float and name not in self._overflowing:
                # Converters clamp a mask's constant to the range of the type.
                data = np.where(np.isinf(data), data, np.clip(data, limits.low, limits.high))
            inputs[name] = _round_value(
                name, live_values[name]._replace(items=[Tensor(data, dtype)])
            )
        outputs = self._copy.evaluate_region(replacement.region, make_runs(), inputs, _round_value)
        return outputs[replacement.copy_name].items[0]


def compute_loss(actual: Any, expected: Any) -> float:
    """Return the relative error of a copy's tensor. Mask values, which vary by type, are equal."""
    if np.shape(actual) == np.shape(expected):
        is_mask = (actual <= -MASK_MAGNITUDE) & (expected < float(np.finfo(np.float16).min))
        actual = np.where(is_mask, expected, actual)
    return compute_relative_error(actual, expected)


def _round_value(_name: str, value: Value) -> Value:
    """Return the single-run `value` rounded to its type, as hardware of that type does."""
    item = value.items[0]
    is_tensor = isinstance(item, Tensor) and not value.is_constant
    return value._replace(items=[import_value(export_value(item))]) if is_tensor else value


def _find_replacements(original: TracedModel, copy: TracedModel) -> dict[str, Replacement]:
    """Return the replacement of each float tensor that has the same name and shape in both."""
    replacements, boundary, readers = {}, set[str](), copy.readers
    for name, info in original.tensors.items():
        is_float, other = get_format(info.dtype).is_float, copy.tensors.get(name)
        if not other or (other.shape, get_format(other.dtype).is_float) != (info.shape, is_float):
            continue
        if is_float:
            # A quantizer may leave a Relu or a Clip to the saturation of the QuantizeLinear.
            copy_name = name
            if readers[name] and all(node.op == "QuantizeLinear" for node in readers[name]):
                quantized_readers = readers[readers[name][0].outputs[0]]
                dequantized = (
                    x.outputs[0] for x in quantized_readers if x.op == "DequantizeLinear"
                )
                copy_name = next(dequantized, name)
            outputs = (node.outputs[0] for node in original.find_region(name, boundary).nodes)
            replacements[name] = Replacement(
                copy_name,
                copy.find_region(copy_name, boundary),
                [x for x in outputs if x in original.tensors] or [name],
            )
        boundary.add(name)
    return replacements
