"""Operators on weights that are quantized in blocks, with several values packed in each byte."""

import ml_dtypes
import numpy as np

from ..conditions import is_bounding, require
from ..registry import operator
from ..simulation import Array, compute_once
from ..tensor import Tensor, make_rounded_tensor, normalize_axis

# The 16-bit type in which each of these values of accuracy_level lets a runtime compute.
_ACCURACY_DTYPES = {2: np.dtype(np.float16), 3: np.dtype(ml_dtypes.bfloat16)}
_INT8_ACCURACY_LEVEL = 4
_FLOAT32 = np.dtype(np.float32)


def unpack_bits(packed: Array, bits: int) -> Array:
    """Return the values of `bits` bits in the last axis of `packed`, lowest bits first."""
    require(bits in (2, 4, 8) and packed.dtype == np.uint8)
    if bits == 8:
        return packed
    # Moving each value to its own byte of a wider integer is much faster than interleaving arrays.
    value_count = 8 // bits
    wide = packed.astype(f"<u{value_count}", order="C")
    wide = wide | wide << (8 - bits) * value_count // 2
    if bits == 2:
        wide &= 0x000F000F
        wide |= wide << 6
    wide &= int.from_bytes(bytes([2**bits - 1] * value_count))
    return wide.view(np.uint8)


def _dequantize_matrix(
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    group_indices: Tensor | None,
    row_count: int,
    column_count: int,
    bits: int,
    block_size: int,
) -> Array:
    """Return the weights of a MatMulNBits in float64, as [`row_count`, `column_count`]."""
    block_count = -(-row_count // block_size)
    levels = unpack_bits(b.data.reshape(column_count, block_count, block_size * bits // 8), bits)
    scale = scales.data.reshape(column_count, block_count)
    if not zero_points:
        zero = np.full(scale.shape, 2 ** (bits - 1), np.uint8)
    elif zero_points.format.is_float:
        zero = zero_points.data.reshape(scale.shape)
    else:
        packed = zero_points.data.reshape(column_count, -(-block_count * bits // 8))
        zero = unpack_bits(packed, bits)[:, :block_count]
    if group_indices:
        indices = group_indices.data[:row_count]
        require(indices.shape == (row_count,) and indices.min() >= 0)
        levels = levels.reshape(column_count, -1)[:, :row_count]
        scale, zero = scale[:, indices], zero[:, indices]
    else:
        scale, zero = scale[..., None], zero[..., None]
    weights = np.subtract(levels, zero, dtype=np.result_type(zero, np.int16)).astype(float)
    weights *= scale
    return weights.reshape(column_count, -1)[:, :row_count].T


def _compute_offset_sizes(scales: Tensor, column_count: int, bits: int) -> Array:
    """Return the root mean square of the middle level times the scale, for each column."""
    return 2 ** (bits - 1) * np.sqrt(np.square(scales.data.reshape(column_count, -1)).mean(1))


@operator("com.microsoft.MatMulNBits")
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    require(not weight_prepacked and a.dtype == scales.dtype and a.shape[-1] == K)
    require(not zero_points or zero_points.dtype in (np.uint8, a.dtype))
    weights = Tensor(
        compute_once(
            _dequantize_matrix, b, scales, zero_points, group_indices, K, N, bits, block_size
        ),
        a.dtype,
        0,
        False,
    )
    if is_bounding():
        require(accuracy_level not in _ACCURACY_DTYPES and scales.is_exact)
        require(not zero_points or zero_points.is_exact)
        # This also covers a kernel that scales the levels and the zero point separately.
        weights = make_rounded_tensor(weights.data, a.dtype, 0, 0, 2, scales.max_abs * 2**bits)
    if accuracy_level == _INT8_ACCURACY_LEVEL:
        a = a.allow_quantization(block_size)
    elif accuracy_level in _ACCURACY_DTYPES and a.dtype != ml_dtypes.bfloat16:
        a = a.as_type(_ACCURACY_DTYPES[accuracy_level])
    y = (a @ Tensor(weights.data, a.dtype, weights.error, False)).as_type(scales.dtype)
    if not is_bounding():
        # A kernel may sum a block's products with the levels, and then subtract the zero point's.
        offsets = compute_once(_compute_offset_sizes, scales, N, bits)
        magnitudes = np.sqrt(np.square(a.data).sum(-1, keepdims=True)) * offsets
        accumulator = make_rounded_tensor(y.data, _FLOAT32, 0, 0, block_size / 3, magnitudes)
        y = y.with_data(accumulator.data)
    return y + bias.reshape(N) if bias else y


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    /,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    gather_axis, quantize_axis = (
        normalize_axis(axis, table.rank) for axis in (gather_axis, quantize_axis)
    )
    is_packed, size = table.dtype == np.uint8, table.shape[gather_axis]
    require(not is_packed or gather_axis == 0 < quantize_axis == table.rank - 1)
    require(scales.rank == table.rank and (not zero_points or zero_points.dtype == table.dtype))
    flat_indices = indices.data.reshape(-1).astype(np.int64)
    is_in_range = (flat_indices >= -size) & (flat_indices < size)
    require(not is_bounding() or is_in_range.all())
    row_indices = np.where(is_in_range, flat_indices % size, 0)
    levels = table.data.take(row_indices, gather_axis)
    levels = unpack_bits(levels, bits) if is_packed else levels
    block_size = block_size or table.shape[quantize_axis]

    if is_bounding():
        scale_shape = list(table.shape)
        scale_shape[quantize_axis] = -(
            -scale_shape[quantize_axis] * (8 // bits) ** is_packed // block_size
        )
        require(list(scales.shape) == scale_shape)
        scale_shape[quantize_axis] = -(-scale_shape[quantize_axis] // (8 // bits) ** is_packed)
        require(not zero_points or list(zero_points.shape) == scale_shape)

    def expand_parameter(parameter: Array, is_packed: bool = False) -> Array:
        """Return the scale or zero point in `parameter` for each element of `levels`."""
        if gather_axis == quantize_axis:
            return parameter.take(row_indices // block_size, gather_axis)
        if parameter.shape[gather_axis] != 1:
            parameter = parameter.take(row_indices, gather_axis)
        parameter = unpack_bits(parameter, bits) if is_packed else parameter
        return parameter.take(np.arange(levels.shape[quantize_axis]) // block_size, quantize_axis)

    default_zero = 2 ** (bits - 1) if is_packed else 0
    zero = expand_parameter(zero_points.data, is_packed) if zero_points else default_zero
    # An index that is out of range gives zeros.
    is_in_range = is_in_range.reshape(-1, *[1] * (table.rank - 1 - gather_axis))
    centered = Tensor(np.where(is_in_range, levels.astype(float) - zero, 0), scales.dtype)
    y = centered * scales.with_data(expand_parameter(scales.data))
    return y.reshape(*y.shape[:gather_axis], *indices.shape, *y.shape[gather_axis + 1 :])
