"""Decodes the GGUF block formats of DequantizePacked, except those that need a large codebook.

Each decoder takes bytes as [blocks, bytes per block], and computes in float32 as ONNX specifies.
"""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from .conditions import UndefinedError
from .simulation import Array

_NONLINEAR_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
# Twice each float4e2m1 value. The scales are halved, so that the largest does not overflow.
_FLOAT4_LEVELS = np.int8(
    2 * np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
)


def _read_float(blocks: Array, offset: int, dtype: str = "<f2") -> Array:
    """Return the field at the byte `offset` of each block, as a float32 column."""
    field = blocks[:, offset : offset + np.dtype(dtype).itemsize]
    return field.copy().view(dtype).astype(np.float32)


def _unpack_bits(data: Array, bit_count: int, group_size: int) -> Array:
    """Return the fields of `bit_count` bits, ordered by group of bytes, then by shift."""
    groups = data.reshape(len(data), data.shape[1] // group_size, 1, group_size)
    fields = groups >> np.arange(0, 8, bit_count, dtype=np.uint8)[:, None] & (1 << bit_count) - 1
    return fields.reshape(len(data), data.shape[1] * 8 // bit_count).view(np.int8)


def _apply_scales(scales: Array, levels: Array) -> Array:
    """Return `levels` times `scales`, each of which covers an equal run of a block."""
    return scales.repeat(levels.shape[1] // scales.shape[1], 1) * levels


def _decode_nibbles(blocks: Array, bit_count: int, has_minimum: bool) -> Array:
    """Decode Q4_0, Q4_1, Q5_0 or Q5_1."""
    levels = _unpack_bits(blocks[:, -16:], 4, 16)
    if bit_count == 5:
        levels = levels + 16 * _unpack_bits(blocks[:, -20:-16], 1, 1)
    if has_minimum:
        return _read_float(blocks, 0) * levels + _read_float(blocks, 2)
    return _read_float(blocks, 0) * (levels - (1 << bit_count - 1))


def _decode_q2_k(blocks: Array) -> Array:
    scales = _read_float(blocks, 80) * (blocks[:, :16] & 15)
    minima = _read_float(blocks, 82) * (blocks[:, :16] >> 4)
    return _apply_scales(scales, _unpack_bits(blocks[:, 16:80], 2, 32)) - minima.repeat(16, 1)


def _decode_q3_k(blocks: Array) -> Array:
    scales = _unpack_bits(blocks[:, 96:104], 4, 8) + 16 * _unpack_bits(blocks[:, 104:108], 2, 4)
    levels = _unpack_bits(blocks[:, 32:96], 2, 32) + 4 * _unpack_bits(blocks[:, :32], 1, 32)
    return _apply_scales(_read_float(blocks, 108) * (scales - 32), levels - 4)


def _decode_q4_or_q5_k(blocks: Array, bit_count: int) -> Array:
    # The last four scales and minima have their two high bits in the bytes of the first four.
    first = blocks[:, 4:12].reshape(-1, 2, 4)
    last = _unpack_bits(blocks[:, 12:16], 4, 4).reshape(-1, 2, 4) + 16 * (first >> 6)
    scales, minima = np.concatenate([first & 63, last], 2).astype(np.float32).swapaxes(0, 1)
    levels = _unpack_bits(blocks[:, -128:], 4, 32)
    if bit_count == 5:
        levels = levels + 16 * _unpack_bits(blocks[:, 16:48], 1, 32)
    offsets = (_read_float(blocks, 2) * minima).repeat(32, 1)
    return _apply_scales(_read_float(blocks, 0) * scales, levels) - offsets


def _decode_q6_k(blocks: Array) -> Array:
    levels = _unpack_bits(blocks[:, :128], 4, 64) + 16 * _unpack_bits(blocks[:, 128:192], 2, 32)
    return _apply_scales(_read_float(blocks, 208) * blocks[:, 192:208].view(np.int8), levels - 32)


def _decode_iq4_xs(blocks: Array) -> Array:
    scales = _unpack_bits(blocks[:, 4:8], 4, 1) + 16 * _unpack_bits(blocks[:, 2:4], 2, 1)
    levels = _NONLINEAR_LEVELS[_unpack_bits(blocks[:, 8:], 4, 16)]
    return _apply_scales(_read_float(blocks, 0) * (scales - 32), levels)


def _decode_tq1_0(blocks: Array) -> Array:
    # A byte is a base-3 fraction, and a product that wraps shifts its digits out.
    shifted = [
        blocks[:, start:stop] * np.uint8(3**digit)
        for start, stop, digit_count in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for digit in range(digit_count)
    ]
    return _read_float(blocks, 52) * ((np.hstack(shifted).astype(np.int16) * 3 >> 8) - 1)


def _decode_mxfp4(blocks: Array) -> Array:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(int) - 128)
    return scales * _FLOAT4_LEVELS[_unpack_bits(blocks[:, 1:], 4, 16)]


def _decode_nvfp4(blocks: Array) -> Array:
    scales = (blocks[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    # The encodings of NaN are 0 without the sign bit, and 480 with it.
    scales = np.where(np.isnan(scales), np.float32(480) * (blocks[:, :4] >> 7), scales)
    return _apply_scales(scales / 2, _FLOAT4_LEVELS[_unpack_bits(blocks[:, 4:], 4, 8)])


# The bytes per block and the decoder of each format.
_FORMATS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "gguf:q4_0": (18, functools.partial(_decode_nibbles, bit_count=4, has_minimum=False)),
    "gguf:q4_1": (20, functools.partial(_decode_nibbles, bit_count=4, has_minimum=True)),
    "gguf:q5_0": (22, functools.partial(_decode_nibbles, bit_count=5, has_minimum=False)),
    "gguf:q5_1": (24, functools.partial(_decode_nibbles, bit_count=5, has_minimum=True)),
    "gguf:q8_0": (34, lambda x: _read_float(x, 0) * x[:, 2:].view(np.int8)),
    "gguf:q8_1": (36, lambda x: _read_float(x, 0) * x[:, 4:].view(np.int8)),
    "gguf:q2_k": (84, _decode_q2_k),
    "gguf:q3_k": (110, _decode_q3_k),
    "gguf:q4_k": (144, functools.partial(_decode_q4_or_q5_k, bit_count=4)),
    "gguf:q5_k": (176, functools.partial(_decode_q4_or_q5_k, bit_count=5)),
    "gguf:q6_k": (210, _decode_q6_k),
    "gguf:q8_k": (292, lambda x: _read_float(x, 0, "<f4") * x[:, 4:260].view(np.int8)),
    "gguf:iq4_nl": (
        18,
        lambda x: _read_float(x, 0) * _NONLINEAR_LEVELS[_unpack_bits(x[:, 2:], 4, 16)],
    ),
    "gguf:iq4_xs": (136, _decode_iq4_xs),
    "gguf:tq1_0": (54, _decode_tq1_0),
    "gguf:tq2_0": (66, lambda x: _read_float(x, 64) * (_unpack_bits(x[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": (17, _decode_mxfp4),
    "gguf:nvfp4": (36, _decode_nvfp4),
    "gguf:q1_0": (18, lambda x: _read_float(x, 0) * (2 * _unpack_bits(x[:, 2:], 1, 1) - 1)),
    "gguf:q2_0": (18, lambda x: _read_float(x, 0) * (_unpack_bits(x[:, 2:], 2, 1) - 1)),
}


def decode_blocks(payload: Array, format_name: str) -> Array:
    """Return the uint8 vector `payload` as float32 values, with one row for each block."""
    if format_name not in _FORMATS:
        raise UndefinedError(f"the format {format_name} is not implemented")
    byte_count, decode = _FORMATS[format_name]
    return decode(np.ascontiguousarray(payload).reshape(-1, byte_count))
