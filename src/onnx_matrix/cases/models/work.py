"""Estimates what one run of the float64 reference costs, from a graph and its inputs' shapes.

It follows only the number of elements of each value, so it needs no weights, and works where
shape inference stops. The unit is one multiply-add of a matrix product.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx

from onnx_matrix.cases.graphs import get_attribute, get_input_name, iterate_nodes
from onnx_matrix.cases.models.graph_index import (
    LAYOUT_OPS,
    GraphIndex,
    list_operands,
)

_ELEMENT_WORK = 150  # To compute one element of a result, and to simulate its rounding.
_STEP_WORK = 300_000  # To dispatch one node in an iteration of a loop.
_RECURRENT_NODE_COUNT = 20  # The operations in one step of an LSTM.
_SCORE_WORK = 16  # Of attention, for each pair of a position and an element of its queries.
# After a length that the model predicts, such as the frames of speech for its phonemes.
_PREDICTED_LENGTH_FACTOR = 4
_DEFAULT_UPSAMPLING = 4  # Of a Resize whose scales are not constant.
_RECURRENT_OPS = ("LSTM", "GRU", "RNN")
_PRODUCT_OPS = ("MatMul", "Gemm", "Conv", "Attention", "Einsum", *_RECURRENT_OPS)
_FREE_OPS = {*LAYOUT_OPS, "Gather", "Slice", "Split", "Concat"}


class _Value(NamedTuple):
    """The estimated size of a value."""

    element_count: float
    # Tokens or pixels in the whole batch. Only upsampling raises it, so errors do not compound.
    position_count: float


def estimate_work(
    index: GraphIndex,
    shapes: Mapping[str, Sequence[int]],
    min_counts: Mapping[str, int],
    batch: int,
    length: int,
) -> float:
    """Return the work for inputs of `shapes`, by name, with `batch` rows of at most `length`.

    `min_counts` has the number of elements that shape inference finds for some values.
    """
    values = {name: _Value(math.prod(x), math.prod(x)) for name, x in shapes.items()}
    work = _ELEMENT_WORK * sum(value.element_count for value in values.values())
    expansion, predictions = 1, set[str]()
    for node in index.nodes:
        operands = [values[name] for name in list_operands(node) if name in values]
        if not operands or not node.output or node.op_type in ("Shape", "Size"):
            continue
        weights = [
            [size or 1 for size in index.shapes[name]]
            for name in node.input
            if name in index.constant_names and len(index.shapes.get(name, ())) > 1
        ]
        if any(name in node.op_type for name in _PRODUCT_OPS):
            result, product_work = _estimate_product(node, operands[0], weights, length)
        else:
            product_work = 0
            result = _estimate_result(index, node, operands, weights, batch)
        if (min_count := min_counts.get(node.output[0], 0)) > result.element_count:
            result = result._replace(element_count=min_count)
        output_count = 1 if "Quantize" in node.op_type else None  # The others are scalars.
        values |= dict.fromkeys(node.output[:output_count], result)
        element_work = _ELEMENT_WORK * result.element_count * (node.op_type not in _FREE_OPS)
        work += expansion * (product_work + element_work)
        if node.op_type == "Range" and get_input_name(node, 1) in predictions:
            expansion = _PREDICTED_LENGTH_FACTOR
        if product_work or not predictions.isdisjoint(node.input):
            predictions.update(node.output)
        if node.op_type in ("Loop", "Scan"):
            work += _STEP_WORK * length * sum(1 for _ in iterate_nodes([node]))
        elif node.op_type.endswith(_RECURRENT_OPS):
            work += _STEP_WORK * length * _RECURRENT_NODE_COUNT
    return work


def _estimate_product(
    node: onnx.NodeProto, operand: _Value, weights: list[list[int]], length: int
) -> tuple[_Value, float]:
    """Return the result of multiplying `operand` by the first of `weights`, and the work of it."""
    op, count = node.op_type, operand.element_count
    if "Attention" in op:
        projected_width = weights[0][-1] if weights and op in ("Attention", "QAttention") else 0
        return operand, count * (2 * _SCORE_WORK * length + projected_width)
    if not weights:
        return operand, count * _SCORE_WORK * length
    shape = weights[0]
    if op.endswith(_RECURRENT_OPS):
        return operand, 2 * count * math.prod(shape[:2])
    if "Conv" in op:
        widths = shape[1] * max(1, get_attribute(node, "group", 1)), shape[0]
        inner, outer = widths[:: -1 if "Transpose" in op else 1]
        positions = min(operand.position_count, count / inner)
        if "Transpose" in op:
            upsampled = positions * _get_stride(node)
            return _Value(upsampled * outer, upsampled), positions * math.prod(shape)
        positions /= _get_stride(node)
        return _Value(positions * outer, positions), positions * math.prod(shape)
    inner, outer = shape[-2:][:: -1 if get_attribute(node, "transB", 0) else 1]
    inner, outer = max(1, get_attribute(node, "K", inner)), get_attribute(node, "N", outer)
    positions = min(operand.position_count, count / inner)
    return _Value(positions * outer, positions), positions * inner * outer


def _estimate_result(
    index: GraphIndex,
    node: onnx.NodeProto,
    operands: list[_Value],
    weights: list[list[int]],
    batch: int,
) -> _Value:
    """Return the result of `node`, which is no product, for its dynamic `operands`."""
    op, (count, positions) = node.op_type, max(operands)
    if weights and (op.startswith("Gather") or "Embed" in op):
        return _Value(count * math.prod(weights[0][1:]), count)
    if "Global" in op:
        return _Value(batch * count / max(1, positions), batch)
    if op.startswith("Reduce"):
        return _Value(positions, positions)
    if op == "Concat":
        return _Value(sum(item.element_count for item in operands), positions)
    if op == "Split":
        return _Value(count / len(node.output), positions)
    if op == "DepthToSpace":
        return _Value(count, positions * get_attribute(node, "blocksize", 1) ** 2)
    if op == "OneHot":
        return _Value(count * math.prod(index.get_integers(node, 1)), positions)
    if op == "Equal" and weights and count <= positions:  # Converters write OneHot in this way.
        return _Value(count * weights[0][-1], positions)
    factor = 1 / _get_stride(node)
    if op in ("Resize", "Upsample"):
        constants = (index.get_constant(name) for name in node.input[1:])
        scales = [x.prod() for x in constants if x is not None and x.size and x.dtype.kind == "f"]
        factor = float(scales[-1]) if scales and 0 < scales[-1] < math.inf else _DEFAULT_UPSAMPLING
    return _Value(count * factor, positions * factor)


def _get_stride(node: onnx.NodeProto) -> int:
    """Return the product of the strides of `node`."""
    return max(1, int(math.prod(get_attribute(node, "strides", ()))))
