"""Operators that pack small unsigned codes into words, and unpack them."""

from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .registry import get_dtype, operator
from .simulation import Array
from .tensor import Tensor, normalize_axis, to_scalar


def _get_grouping(bits: int, radix: int, group_size: int) -> tuple[int, int, int]:
    """Return the radix, the number of codes in a group, and the number of bits in a group."""
    require(not is_bounding())
    if bits:
        require(1 <= bits <= 8 and not radix and not group_size)
        return 2**bits, 1, bits
    require(2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63)
    return radix, group_size, (radix**group_size - 1).bit_length()


def _split_rows(data: Array, length: int) -> Array:
    """Return `data` with its last axis padded with zeros and split into parts of `length`."""
    count = -(-data.shape[-1] // length)
    padded = np.zeros((*data.shape[:-1], count * length), data.dtype)
    padded[..., : data.shape[-1]] = data
    return padded.reshape(*data.shape[:-1], count, length)


def _merge_rows(data: Array) -> Array:
    """Return `data` with its last two axes merged."""
    return data.reshape(*data.shape[:-2], data.shape[-2] * data.shape[-1])


def _split_digits(numbers: Array, radix: int, count: int) -> Array:
    """Return the `count` lowest digits of each of `numbers` in a row, least significant first."""
    digits = np.empty((*numbers.shape, count), np.uint8)
    for index in range(count):
        numbers, digits[..., index] = np.divmod(numbers, radix) if count > 1 else (0, numbers)
    return _merge_rows(digits)


def _join_digits(digits: Array, radix: int, count: int) -> Array:
    """Return the inverse of `_split_digits`, in the narrowest type that holds it."""
    groups = _split_rows(digits, count)
    dtype: Any = np.min_scalar_type(radix**count - 1)
    numbers = np.zeros(groups.shape[:-1], dtype)
    for index in range(count):
        numbers += groups[..., index].astype(dtype) * radix**index
    return numbers


@operator("Pack")
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
    output_type: int = 2,
) -> Tensor:
    radix, group_size, width = _get_grouping(bits, radix, group_size)
    codes, dtype = np.moveaxis(x.data, normalize_axis(axis, x.rank), -1), get_dtype(output_type)
    require(dtype in (np.uint8, np.uint32))
    leave_open(np.any(codes >= radix), "ONNX does not say what Pack gives for a code out of range.")
    stream = _split_digits(_join_digits(codes, radix, group_size), 2, width)
    return Tensor(np.moveaxis(_join_digits(stream, 2, 8 * dtype.itemsize), -1, axis), dtype)


@operator("Unpack")
def unpack(
    x: Tensor, count: Tensor, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 0
) -> Tensor:
    radix, group_size, width = _get_grouping(bits, radix, group_size)
    words, word_bits = np.moveaxis(x.data, normalize_axis(axis, x.rank), -1), 8 * x.dtype.itemsize
    code_count = to_scalar(count)
    bit_count = -(-code_count // group_size) * width
    require(code_count >= 0 and words.shape[-1] == -(-bit_count // word_bits))
    groups = _join_digits(_split_digits(words, 2, word_bits)[..., :bit_count], 2, width)
    leave_open(
        np.any(groups >= radix**group_size),
        "ONNX does not say what Unpack gives for a group out of range.",
    )
    codes = _split_digits(groups, radix, group_size)[..., :code_count]
    return Tensor.from_array(np.moveaxis(codes, -1, axis))
