"""Interval arithmetic: bounds on the values that a model computes from random draws."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnx_matrix.cases.content import AllowedValues, Array

# A normal draw lies beyond this many standard deviations with a probability of 2e-23.
_MAX_DEVIATIONS = 10
_MAX_ELEMENT_COUNT = 1 << 20  # Of any one input or initializer.
# Each of these is monotonic in each input, so that its extremes are at the inputs' extremes.
_MONOTONIC_OPS = {
    *("Add", "Sub", "Mul", "Neg", "Sum", "Mean", "Max", "Min", "Clip", "Where", "Relu", "Tanh"),
    *("Sigmoid", "Erf", "Exp", "Softplus", "Softsign", "Atan", "Asinh", "Identity", "Reshape"),
    *("Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice", "Split", "Gather"),
    *("Expand", "Tile", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "AveragePool"),
    *("Log", "Sqrt"),  # A bound outside their domain becomes NaN, and is not applied.
}
_LINEAR_OPS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
_MAX_INTERVAL_INPUTS = 4


class _Interval(NamedTuple):
    """The elementwise bounds of a tensor."""

    low: Array
    high: Array


def get_parameters(node: onnx.NodeProto) -> tuple[float, float]:
    """Return `low` and `high` of a uniform draw, or `mean` and `scale` of a normal one."""
    attributes = {item.name: item.f for item in node.attribute}
    first, second = ("low", "high") if "Uniform" in node.op_type else ("mean", "scale")
    return attributes.get(first, 0.0), attributes.get(second, 1.0)


def get_support(node: onnx.NodeProto) -> tuple[float, float] | None:
    """Return the lowest and highest possible value, if `node` is a uniform or normal draw."""
    if node.op_type in ("RandomUniform", "RandomUniformLike"):
        return get_parameters(node)
    if node.op_type in ("RandomNormal", "RandomNormalLike"):
        mean, scale = get_parameters(node)
        return mean - _MAX_DEVIATIONS * abs(scale), mean + _MAX_DEVIATIONS * abs(scale)
    return None


def compute_bounds(
    model: onnx.ModelProto, inputs: dict[str, Any], random_names: set[str]
) -> dict[str, AllowedValues]:
    """Return `low` and `high` for each output that can be bounded, by its name.

    `random_names` are the values that depend on a draw. A large model gets no bounds.
    """
    graph = model.graph
    if any(map(onnx.external_data_helper.uses_external_data, graph.initializer)):
        return {}
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    arrays |= {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    if any(array.size > _MAX_ELEMENT_COUNT for array in arrays.values()):
        return {}
    values: dict[str, Any] = {name: _widen_floats(array) for name, array in arrays.items()}
    for node in graph.node:
        if all(name in values for name in node.input if name):
            try:
                with np.errstate(all="ignore"):
                    values |= _evaluate_node(model, node, values, random_names)
            except Exception:  # onnx.reference may lack the operator, and raises any error then.
                continue
    return {
        output.name: {"low": value.low, "high": value.high}
        for output in graph.output
        if isinstance(value := values.get(output.name), _Interval)
    }


def _evaluate_node(
    model: onnx.ModelProto, node: onnx.NodeProto, values: dict[str, Any], random_names: set[str]
) -> dict[str, Any]:
    """Return the value or the interval of each output of `node`, or nothing if it is unknown."""
    from onnx_matrix.reference.stepwise import (
        compute_node_outputs,  # It is slow to import, and rarely needed.
    )

    def evaluate_with(operands: dict[str, Array]) -> dict[str, Any]:
        outputs = compute_node_outputs(node, values | operands, model.opset_import, model.functions)
        return {name: _widen_floats(value) for name, value in outputs.items()}

    intervals = {name: values[name] for name in node.input if name in random_names}
    if support := get_support(node):
        template: Any = values[node.input[0]] if node.input else 0
        shape = next(
            (item.ints for item in node.attribute if item.name == "shape"),
            np.shape(template.low if isinstance(template, _Interval) else template),
        )
        return {node.output[0]: _Interval(*(np.full(tuple(shape), bound) for bound in support))}
    if random_names.isdisjoint(node.output):
        return evaluate_with({})
    if node.op_type in _MONOTONIC_OPS and 0 < len(intervals) <= _MAX_INTERVAL_INPUTS:
        if node.op_type == "Mul" and node.input[0] == node.input[1]:
            return {}  # A square is not monotonic.
        corners = [
            evaluate_with(dict(zip(intervals, corner, strict=True)))
            for corner in itertools.product(*intervals.values())
        ]
        stacks = {name: np.stack([corner[name] for corner in corners]) for name in corners[0]}
        return {name: _Interval(stack.min(0), stack.max(0)) for name, stack in stacks.items()}
    if node.op_type in _LINEAR_OPS and [name for name in node.input if name in intervals] == [
        node.input[0]
    ]:
        (data, weights), output = node.input[:2], node.output[0]
        low, high = intervals[data]
        center = evaluate_with({data: (low + high) / 2})[output]
        magnitudes = {name: np.zeros_like(values[name]) for name in node.input[2:] if name}
        magnitudes |= {data: (high - low) / 2, weights: np.abs(values[weights])}
        radius = np.abs(evaluate_with(magnitudes)[output])
        return {output: _Interval(center - radius, center + radius)}
    return {}


def _widen_floats(value: Any) -> Any:
    """Return `value` as float64 if it is a float tensor, and otherwise unchanged."""
    is_float = isinstance(value, np.ndarray) and "float" in value.dtype.name
    return value.astype(np.float64) if is_float else value
