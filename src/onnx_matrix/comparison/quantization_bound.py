"""Bound the change in a model's outputs if a rewrite adds or removes a quantization.

The model is evaluated with each value that such a rewrite may round perturbed by a full step,
which is twice the error of rounding. Three kinds of value qualify:

- a value that is quantized a second time;
- the float operands of a product that lies between DequantizeLinear and QuantizeLinear;
- the activations of a matrix product with dequantized weights, unless both have 8 bits.
"""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import Array, DataSet
from onnx_matrix.comparison.tolerance import widen_tensor
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.reference.stepwise import compute_node_outputs

_TRIAL_COUNT = 16
_SAMPLING_MARGIN = 4  # The steps may nearly cancel in each trial, for one value of many.
_ROUNDING_MARGIN = 1.01  # An integer number of steps, in float32, may exceed its bound by rounding.
_INT8_MAX = 127
_PRODUCT_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# An optimiser moves a quantization across these.
_TRANSPARENT_OPS = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "MaxPool"),
    *("Relu", "Clip"),
}


def compute_error_bounds(model: onnx.ModelProto, data_set: DataSet) -> dict[str, Array]:
    """Return, by output name, the absolute error that quantization steps explain in each value."""
    graph = model.graph
    inputs = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    inputs |= data_set.overrides or dict(
        zip((value.name for value in get_required_inputs(graph)), data_set.inputs, strict=True)
    )
    exact = _evaluate_graph(model, inputs, None)
    errors = {output.name: np.zeros(np.shape(exact[output.name])) for output in graph.output}
    numeric_names = [name for name in errors if np.asarray(exact[name]).dtype.kind not in "OU"]
    for seed in range(_TRIAL_COUNT):
        perturbed = _evaluate_graph(model, inputs, np.random.default_rng(seed))
        for name in numeric_names:
            error = np.abs(np.asarray(perturbed[name], float) - np.asarray(exact[name], float))
            errors[name] = np.maximum(errors[name], np.where(np.isfinite(error), error, 0))
    return {
        name: np.minimum(_SAMPLING_MARGIN * max_error, max_error.max(initial=0))
        for name, max_error in errors.items()
    }


def is_within_bounds(actual: Any, expected: Array, bounds: Array, case: Case) -> bool:
    """Return whether each error of `actual` is within `bounds` plus the tolerance of `case`."""
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return False
    atol = case.atol + _ROUNDING_MARGIN * bounds
    return bool(
        np.isclose(widen_tensor(actual), widen_tensor(expected), case.rtol, atol, True).all()
    )


def _evaluate_graph(
    model: onnx.ModelProto, inputs: dict[str, Any], rng: np.random.Generator | None
) -> dict[str, Any]:
    """Return every value of the graph. With `rng`, those that qualify move up or down by a step."""
    values, perturbed_names = dict(inputs), set[str]()
    step_sizes: dict[str, Array] = {}  # Of each dequantized value, or of each of its channels.
    requantized_names, byte_names = _find_requantized_values(model.graph), set[str]()
    for node in model.graph.node:
        operands = dict(values)
        steps = _compute_input_steps(node, values, step_sizes, requantized_names, byte_names)
        for name, step in steps.items():
            if rng:
                operands[name] = _perturb_value(operands[name], step, rng)
                perturbed_names.add(name)
        if not perturbed_names.isdisjoint(node.input):
            perturbed_names.update(node.output)
            if rng and node.op_type == "QuantizeLinear":  # Any change may cross a step.
                data, scale = node.input[:2]
                operands[data] = _perturb_value(
                    operands[data], _compute_max_abs(values[scale]), rng
                )
        values |= compute_node_outputs(node, operands, model.opset_import, model.functions)
        if node.op_type == "DequantizeLinear":
            step_sizes[node.output[0]] = np.abs(values[node.input[1]].astype(np.float64))
            if values[node.input[0]].dtype in (np.int8, np.uint8):
                byte_names.update(node.output)
        elif source := _find_forwarded_input(node, values, step_sizes):
            step_sizes[node.output[0]] = step_sizes[source]
            if source in byte_names:
                byte_names.add(node.output[0])
    return values


def _find_forwarded_input(
    node: onnx.NodeProto, values: dict[str, Any], step_sizes: dict[str, Array]
) -> str:
    """Return the dequantized input that `node` only moves or copies to its output, or ""."""
    names = [name for name in node.input if name in step_sizes]
    if node.op_type in _TRANSPARENT_OPS:
        return node.input[0] if node.input[0] in names else ""
    # An optimiser removes a no-op, such as an Expand to the same shape.
    output: Any = values.get(node.output[0])
    is_tensor = isinstance(output, np.ndarray) and node.op_type != "QuantizeLinear"
    return next((name for name in names if is_tensor and np.array_equal(values[name], output)), "")


def _compute_input_steps(
    node: onnx.NodeProto,
    values: dict[str, Any],
    step_sizes: dict[str, Array],
    requantized_names: set[str],
    byte_names: set[str],
) -> dict[str, float | Array]:
    """Return the step of each input of `node` that a rewrite may round differently.

    `byte_names` are the values that were dequantized from int8 or uint8.
    """
    if node.op_type == "QuantizeLinear" and node.input[0] in step_sizes:
        return {node.input[0]: _compute_max_abs(step_sizes[node.input[0]])}
    if node.op_type not in _PRODUCT_OPS:
        return {}
    data, weights, *bias = filter(None, node.input)
    steps: dict[str, float | Array] = {
        name: _compute_max_abs(step_sizes[name] if name in step_sizes else values[name] / _INT8_MAX)
        for name in (data, weights)
    }
    is_weighted_product = weights in step_sizes and node.op_type in ("MatMul", "Gemm")
    if data in step_sizes and node.output[0] in requantized_names:
        for name in bias:
            is_per_channel = np.shape(step_sizes.get(weights, 0)) == values[name].shape[-1:] != ()
            # Weights that are all 0 get a scale of 1.
            steps[name] = steps[data] * (
                step_sizes[weights] if is_per_channel else steps[weights] or 1
            )
    elif not is_weighted_product:
        return {}
    steps = {name: step for name, step in steps.items() if name not in step_sizes}
    # No integer kernel takes other types, so the activations are floats to the fused product.
    if is_weighted_product and not byte_names >= {data, weights}:
        steps[data] = _compute_max_abs(values[data]) / _INT8_MAX
    return steps


def _find_requantized_values(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the values that reach QuantizeLinear through transparent operators."""
    names = set[str]()
    for node in reversed(graph.node):
        is_forwarded = node.op_type in _TRANSPARENT_OPS and node.output[0] in names
        if node.op_type == "QuantizeLinear" or is_forwarded:
            names.add(node.input[0])
    return names


def _perturb_value(value: Array, step: float | Array, rng: np.random.Generator) -> Array:
    """Return `value` with `step` added to or subtracted from each element at random."""
    return np.asarray(value + step * rng.choice([-1, 1], np.shape(value))).astype(value.dtype)


def _compute_max_abs(value: Array) -> float:
    """Return the largest absolute element of `value`, or 0 if it is empty."""
    return float(np.abs(value.astype(np.float64)).max(initial=0))
