"""The forms that operators had before opset 7, in terms of their current implementations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from .conditions import leave_open, require
from .registry import OPERATORS
from .tensor import Tensor, normalize_axis, to_scalar


def _align_axes(operand: Tensor, rank: int, axis: int) -> Tensor:
    """Return `operand` with trailing axes of length 1, so that it starts at `axis` of `rank`."""
    require(axis + operand.rank <= rank)
    return operand.reshape(*operand.shape, *[1] * (rank - axis - operand.rank))


def _make_binary_operator(op: str) -> Callable[..., Tensor]:
    """Return the binary operator `op` with the attributes `broadcast` and `axis`."""

    def apply_operator(a: Tensor, b: Tensor, broadcast: int = 0, axis: Any = None) -> Tensor:
        if broadcast and axis is not None and b.data.size != 1:
            b = _align_axes(b, a.rank, normalize_axis(axis, a.rank))
        y: Tensor = OPERATORS[op](a, b)
        return y

    return apply_operator


def _prelu(x: Tensor, slope: Tensor) -> Any:
    if slope.rank == 1 and x.rank > 2 and slope.shape[0] == x.shape[1] != 1:
        reason = "Before opset 7, ONNX does not say which axis the slope of PRelu lies along."
        if not leave_open(x.shape[-1] == x.shape[1], reason, 2):
            slope = _align_axes(slope, x.rank, 1)
    return OPERATORS["PRelu"](x, slope)


def _tile(x: Tensor, tiles: Tensor, axis: Tensor) -> Any:
    repeats = np.ones(x.rank, np.int64)
    repeats[normalize_axis(int(to_scalar(axis)), x.rank)] = to_scalar(tiles)
    return OPERATORS["Tile"](x, Tensor.from_array(repeats))


def _split(
    x: Tensor, lengths: Any = None, *, output_count: int, axis: int = 0, split: Any = None
) -> Any:
    sizes = split if lengths is None else Tensor.from_array(lengths.data, np.int64)
    return OPERATORS["Split"](x, sizes, output_count=output_count, axis=axis)


def _dropout(
    x: Tensor, *, output_count: int, version: int, is_test: int = 0, ratio: float = 0.5
) -> Any:
    return OPERATORS["Dropout"](x, ratio, not is_test, output_count=output_count, version=version)


def _cast(x: Tensor, to: str) -> Any:
    return OPERATORS["Cast"](x, onnx.TensorProto.DataType.Value(to.upper()), version=1)


def _pad(x: Tensor, paddings: list[int], mode: str = "constant", value: float = 0) -> Any:
    return OPERATORS["Pad"](x, paddings, value, mode=mode)


# By operator and the version of its schema.
LEGACY_OPERATORS: dict[tuple[str, int], Callable[..., Any]] = {
    **{
        (op, version): _make_binary_operator(op)
        for op in "Add Sub Mul Div Pow And Or Xor Equal Less Greater".split()
        for version in (1, 6)
    },
    ("Cast", 1): _cast,
    ("Concat", 1): lambda *parts, axis=1: OPERATORS["Concat"](*parts, axis=axis),
    ("Dropout", 1): _dropout,
    ("Dropout", 6): _dropout,
    ("Pad", 1): _pad,
    ("PRelu", 1): _prelu,
    ("PRelu", 6): _prelu,
    ("Split", 1): _split,
    ("Tile", 1): _tile,
}
