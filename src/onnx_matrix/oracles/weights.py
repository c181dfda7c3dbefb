"""Decodes the constants of a model into levels and scales, whichever operator reads them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.comparison.tolerance import is_inexact
from onnx_matrix.reference.contrib.block_quantized import unpack_bits
from onnx_matrix.reference.graph import Graph, Node
from onnx_matrix.reference.simulation import Array

# For each quantized operand of an operator, the input indices of its levels, scale and zero point.
# The scale of an operand without such an index is a factor of a later Mul.
_OPERANDS: dict[str, list[tuple[int, int | None, int | None]]] = {
    "Cast": [(0, None, None)],
    "ConvInteger": [(1, None, 3)],
    "DequantizeLinear": [(0, 1, 2)],
    "DynamicQuantizeLSTM": [(1, 8, 9), (2, 10, 11)],
    "DynamicQuantizeMatMul": [(1, 2, 3)],
    "GatherBlockQuantized": [(0, 2, 3)],
    "MatMulInteger": [(1, None, 3)],
    "MatMulIntegerToFloat": [(1, 3, 5)],
    "MatMulNBits": [(1, 2, 3)],
    "QAttention": [(1, 4, 7)],
    "QEmbedLayerNormalization": [(index, index + 6, index + 11) for index in range(2, 7)],
    **{
        op: [(0, 1, 2), (3, 4, 5)]
        for op in ("QGemm", "QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul")
    },
}
_BIAS_INDICES = {"QGemm": 6, "QLinearConv": 8}  # Its scale is the product of inputs 1 and 4.


class Grouping(NamedTuple):
    """Arranges a tensor of `shape` as a matrix with one row for each scale."""

    shape: tuple[int, ...]
    axis: int | None = None  # None if the tensor has one scale.
    block_size: int = 0

    def split_groups(self, array: Array, **padding: Any) -> Array:
        """Return `array` as that matrix. `padding` tells np.pad how to fill a partial block."""
        if self.axis is None:
            return array.reshape(1, -1)
        length = self.shape[self.axis]
        if not self.block_size:
            return np.moveaxis(array, self.axis, 0).reshape(length, -1)
        rows = np.moveaxis(array, self.axis, -1).reshape(-1, length)
        if missing_count := -length % self.block_size:
            rows = np.pad(rows, [(0, 0), (0, missing_count)], **padding)
        return rows.reshape(-1, self.block_size)

    def merge_groups(self, groups: Array) -> Array:
        """Return the inverse of `split_groups`."""
        if self.axis is None:
            return groups.reshape(self.shape)
        others = list(self.shape)
        length = others.pop(self.axis)
        if not self.block_size:
            return np.moveaxis(groups.reshape(length, *others), 0, self.axis)
        return np.moveaxis(groups.reshape(*others, -1)[..., :length], -1, self.axis)

    def arrange_parameter(self, parameter: Array) -> Array:
        """Return a scale or a zero point as a column, with a row for each group or one for all."""
        if self.block_size and self.axis is not None and parameter.ndim == len(self.shape):
            parameter = np.moveaxis(parameter, self.axis, -1)
        return np.asarray(parameter).reshape(-1, 1).astype(np.float32)


class Weight(NamedTuple):
    """A constant whose value is (`levels` - `zero_points`) * `scales`, with a row per group."""

    levels: Array
    grouping: Grouping
    scales: Array = np.ones((1, 1), np.float32)  # NaN if they are unknown.
    zero_points: Array = np.zeros((1, 1), np.float32)
    packed_bits: int = 0  # The width of a level, if the constant packs them into bytes.

    def center_levels(self) -> Array:
        """Return the levels minus their zero points."""
        return self.levels.astype(np.float32) - self.zero_points

    def encode_levels(self, levels: Array, stored: Array) -> Array:
        """Return the constant `stored` with `levels` in place of its own."""
        if not (bits := self.packed_bits):
            return self.grouping.merge_groups(levels).astype(stored.dtype)
        rows = levels.reshape(math.prod(self.grouping.shape[:-1]), -1)
        packed = rows[:, :: 8 // bits].copy()
        for index in range(1, 8 // bits):
            packed |= rows[:, index :: 8 // bits] << index * bits
        return packed[:, : stored.size // len(rows)].reshape(stored.shape)


class WeightTable:
    """The quantized and the float constants that the nodes of `graph` read."""

    def __init__(self, graph: Graph, constants: Mapping[str, Callable[[], Array]]) -> None:
        self._constants, nodes = constants, list(graph.iterate_nodes())
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._consumers = defaultdict[str, list[Node]](list)
        for node in nodes:
            for name in node.inputs:
                self._consumers[name].append(node)
        self._decoders: dict[str, Callable[[], Weight]] = {}
        self._parameter_names: set[str] = set()
        for node in nodes:
            self._add_operands(node)

    def iterate_weights(self) -> Iterator[tuple[str, Weight]]:
        """Yield each weight with its name."""
        return ((name, weight) for name in self._constants if (weight := self.read_weight(name)))

    def read_weight(self, name: str) -> Weight | None:
        """Return the constant `name`, or None if it is a scale, an index, empty or unused."""
        if name in self._decoders:
            return self._decoders[name]()
        if name in self._parameter_names or name not in self._consumers:
            return None
        array = self._constants[name]()
        is_real = is_inexact(array) and array.dtype.kind != "c" and array.size
        return Weight(array.reshape(1, -1), Grouping(array.shape)) if is_real else None

    def _add_operands(self, node: Node) -> None:
        """Register a decoder for each quantized constant that `node` reads."""
        inputs = defaultdict[int | None, str](str, enumerate(node.inputs))
        if node.op == "QuantizeLinear" or node.op.startswith("QLinear"):
            self._parameter_names.update(node.inputs[1:])
        for index, scale_index, zero_index in _OPERANDS.get(node.op, ()):
            name, scale_name = inputs[index], inputs[scale_index]
            if (producer := self._producers.get(name)) and producer.op == "Gather":
                name = producer.inputs[0]  # An embedding table.
            if name in self._constants and self._constants[name]().size:
                if node.op == "Cast" and not self._constants[name]().dtype.name.endswith("int8"):
                    continue
                scale_name = scale_name or self._find_later_scale(node)
                if scale_name or node.op != "Cast":
                    self._decoders[name] = functools.partial(
                        self._decode_operand, node, name, [scale_name], inputs[zero_index]
                    )
            self._parameter_names |= {scale_name, inputs[zero_index]}
        if (name := inputs[_BIAS_INDICES.get(node.op)]) in self._constants:
            self._decoders[name] = functools.partial(
                self._decode_operand, node, name, [inputs[1], inputs[4]], ""
            )

    def _find_later_scale(self, node: Node) -> str:
        """Return the constant that multiplies the output of `node` after a Cast, or ""."""
        for consumer in self._consumers.get(node.outputs[0], ()):
            if consumer.op == "Cast":
                return self._find_later_scale(consumer)
            if consumer.op == "Mul":
                factors = [name for name in consumer.inputs if name != node.outputs[0]]
                if factors and (product := self._producers.get(factors[0])) and product.op == "Mul":
                    factors = list(product.inputs)
                return next((name for name in factors if name in self._constants), "")
        return ""

    def _decode_operand(
        self, node: Node, name: str, scale_names: list[str], zero_name: str
    ) -> Weight:
        """Return the input `name` of `node`, whose scale is the product of `scale_names`."""
        read_scale = [self._constants.get(x, lambda: np.float32("nan")) for x in scale_names]
        scales = np.asarray(math.prod(read().astype(np.float32) for read in read_scale))
        levels, attributes, bits = self._constants[name](), node.attributes, 0
        zeros = self._constants.get(zero_name, lambda: np.zeros((), np.float32))()
        if node.op in ("MatMulNBits", "GatherBlockQuantized") and levels.dtype == np.uint8:
            bits, block_size = attributes.get("bits", 4), attributes.get("block_size", 128)
            row_shape = (attributes["N"],) if "N" in attributes else levels.shape[:-1]
            levels = unpack_bits(levels.reshape(math.prod(row_shape), -1), bits)
            length = attributes.get("K", levels.shape[1])
            grouping = Grouping((*row_shape, length), -1, block_size or length)
            if zeros.dtype == np.uint8:
                zeros = unpack_bits(zeros.reshape(len(levels), -1), bits)
                zeros = zeros[:, : scales.size // len(levels)]
            elif not zero_name:
                zeros = zeros + 2 ** (bits - 1)
            levels = levels[:, :length]
            scales = scales * np.nan if any(node.inputs[4:5]) else scales  # Permuted by g_idx.
        else:
            grouping = _find_grouping(node, levels.shape, scales)
            levels = levels if is_inexact(levels) or levels.itemsize > 1 else levels.astype("i2")
        levels = grouping.split_groups(levels.reshape(grouping.shape), mode="edge")
        scales, zeros = map(grouping.arrange_parameter, (scales, zeros))
        if not {len(scales), len(zeros)} <= {1, len(levels)}:
            scales, zeros = np.full((1, 1), np.nan), np.zeros((1, 1))
        return Weight(levels, grouping, scales, zeros, bits)


def _find_grouping(node: Node, shape: tuple[int, ...], scales: Array) -> Grouping:
    """Return which elements of an operand of `node`, of `shape`, share each of `scales`."""
    attributes = node.attributes
    if scales.size == 1 or not shape:
        return Grouping(shape)
    if node.op == "GatherBlockQuantized":
        axis = attributes.get("quantize_axis", 1)
        return Grouping(shape, axis, attributes.get("block_size", 128) or shape[axis])
    if node.op == "DequantizeLinear":
        axis = attributes.get("axis", 1) % len(shape)
        return Grouping(shape, axis, attributes.get("block_size", 0))
    is_column = node.op == "Cast" and scales.shape[-1] == 1
    return Grouping(shape, 0 if "Conv" in node.op or attributes.get("transB") or is_column else -1)
