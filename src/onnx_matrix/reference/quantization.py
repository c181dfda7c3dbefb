"""Quantization operators, and the operators that compute on quantized values."""

import math
from typing import Any

import numpy as np

from .casts import convert_type
from .conditions import is_bounding, leave_open, require
from .interpolation import shift_ties
from .packed_formats import decode_blocks
from .registry import get_dtype, operator
from .simulation import FLOAT32_ROUNDOFF, Array, compute_once, find_inexact, get_simulation
from .tensor import Tensor, check_broadcast, get_format, make_rounded_tensor, normalize_axis
from .windows import conv

_FLOAT32, _INT32, _UINT8 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.uint8)
# Multiplying by the reciprocal moves a quotient by one ulp, which this many roundings reach.
_QUOTIENT_ROUNDING_COUNT = 8


def _reshape_parameter(
    parameter: Tensor, x: Tensor, axis: int, block_size: int, version: int
) -> Tensor:
    """Return the scale or zero point `parameter` in a shape that broadcasts over `x`."""
    if parameter.data.size == 1 and not is_bounding():
        return parameter.reshape()  # Exporters write some scalars as vectors of one element.
    if block_size:
        axis_index = normalize_axis(axis, x.rank)
        require(
            parameter.shape
            == (
                *x.shape[:axis_index],
                -(-x.shape[axis_index] // block_size),
                *x.shape[axis_index + 1 :],
            )
        )
        return parameter.with_data(
            parameter.data.take(np.arange(x.shape[axis_index]) // block_size, axis_index)
        )
    if not parameter.rank:
        return parameter
    require(version >= 13 and parameter.shape == (x.shape[normalize_axis(axis, x.rank)],))
    return parameter.reshape(x.shape[axis], *[1] * (x.rank - 1 - axis % x.rank))


def round_and_saturate(
    x: Tensor, zero_point: Array, dtype: Any, is_requantized: bool = True
) -> Tensor:
    """Return `x` rounded, offset by `zero_point` and saturated to `dtype`.

    The result is inexact if the error of `x` could change a rounding. `is_requantized` is false if
    `x` is an exact value divided by its scale.
    """
    number_format = get_format(dtype)
    if simulation := get_simulation():
        steps = x.data if x.is_exact else simulation.dither_steps(x.data, is_requantized)
        if not simulation.saturates:  # A zero point at the lower bound may implement a Relu.
            low = np.where(zero_point == number_format.low, zero_point, -np.inf)
            level = np.maximum(np.rint(steps) + zero_point, low)
            return Tensor(level.astype(np.int32), dtype, 0, x.is_exact)
        level = np.clip(np.rint(steps) + zero_point, number_format.low, number_format.high)
        return Tensor(level.astype(number_format.storage_dtype), dtype, 0, x.is_exact)
    low, level, high = (
        np.clip(np.rint(x.data + offset) + zero_point, number_format.low, number_format.high)
        for offset in (-x.tolerance, 0, x.tolerance)
    )
    error = float(np.max(high - low, initial=0))
    return Tensor(level.astype(number_format.storage_dtype), dtype, error, not error)


def truncate_and_saturate(x: Tensor, dtype: Any) -> Tensor:
    """Return `x` truncated to the integer `dtype`: rounded after nearly half a step towards 0."""
    return round_and_saturate(x.with_data(x.data - np.sign(x.data) * (0.5 - 1e-6)), 0, dtype)


def _round_to_dtype(data: Array, dtype: Any) -> Array:
    """Return `data` rounded to the float `dtype`, as float64."""
    return np.asarray(data).astype(dtype).astype(float)


def _divide_by_scale(x: Tensor, scale: Tensor, dtype: Any) -> Tensor:
    """Return `x / scale`, divided in the float `dtype`.

    A simulation rounds a quotient of exact operands as IEEE 754 does, since that decides ties.
    """
    if is_bounding() or not (x.is_exact and scale.is_exact):
        return x.as_type(dtype) / scale.as_type(dtype)
    dividend, divisor = (_round_to_dtype(item.data, dtype) for item in (x, scale))
    quotient = _round_to_dtype(dividend / divisor, dtype)
    if not find_inexact(scale.data, 0).any() and np.array_equal(quotient * scale.data, x.data):
        return Tensor(quotient, dtype)
    return make_rounded_tensor(quotient, dtype, 0, rounding_count=_QUOTIENT_ROUNDING_COUNT)


def _quantize_ratio(
    ratio: Tensor, zero_point: Array, dtype: Any, is_requantized: bool, saturate: int = 1
) -> Tensor:
    """Return `ratio` plus `zero_point` in the integer or float `dtype`."""
    if not get_format(dtype).is_float:
        leave_open(np.isnan(ratio.data).any(), "ONNX does not say which integer a NaN becomes.")
        return round_and_saturate(ratio, zero_point, dtype, is_requantized)
    if np.any(zero_point):
        require(not is_bounding())
        ratio = ratio + Tensor(np.asarray(zero_point, float), ratio.dtype)
    y = convert_type(ratio, dtype, saturate)
    if simulation := get_simulation():
        simulation.has_quantized |= is_requantized
        return Tensor(y.data, dtype, 0, ratio.is_exact)
    return y


def _check_zero_point(zero_point: Tensor | None, scale: Tensor) -> None:
    """Raise UndefinedError unless `zero_point` is omitted or has the shape of `scale`."""
    if zero_point and zero_point.shape != scale.shape:
        require(not is_bounding() and zero_point.data.size == 1)


@operator("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Any = None,
    *,
    version: int,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int | None = None,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else get_dtype(output_dtype) if output_dtype else _UINT8
    _check_zero_point(zero_point, scale)
    require(
        not is_bounding() or ((scale.data > 0).all() and x.format.is_float and precision is None)
    )
    require(not output_dtype or get_dtype(output_dtype) == dtype)
    if x.error:  # A fused kernel adds the zero point before it rounds, which changes ties.
        x = x.as_inexact()
    division_dtype = get_dtype(precision) if precision else scale.dtype
    leave_open(
        division_dtype == _INT32, "ONNX does not say how a division by an int32 scale rounds."
    )
    if not is_bounding() and (division_dtype == _INT32 or division_dtype.itemsize == 1):
        division_dtype = _FLOAT32  # A float8e8m0 scale is a power of two, and holds no quotient.
    ratio = _divide_by_scale(
        x, _reshape_parameter(scale, x, axis, block_size, version), division_dtype
    )
    offset = _reshape_parameter(zero_point, x, axis, block_size, version).data if zero_point else 0
    return _quantize_ratio(ratio, offset, dtype, not x.is_exact, saturate)


@operator("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Any = None,
    *,
    version: int,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    centered = x.data.astype(float)
    if zero_point:
        _check_zero_point(zero_point, scale)
        if zero_point.data.any():
            require(not is_bounding() or not (x.format.is_float or x.dtype == _INT32))
            centered -= _reshape_parameter(zero_point, x, axis, block_size, version).data
    dtype = get_dtype(output_dtype) if output_dtype else scale.dtype
    require(get_format(dtype).is_float and dtype.itemsize > 1)
    levels = Tensor(centered, np.dtype(float), x.error, x.is_exact)
    if is_bounding():
        y = levels.as_type(scale.dtype) * _reshape_parameter(scale, x, axis, block_size, version)
        return y.as_type(dtype)
    # Every output dtype holds the levels of 8 bits or fewer.
    levels = (
        Tensor(centered, dtype, 0, x.is_exact) if x.dtype.itemsize == 1 else levels.as_type(dtype)
    )
    scale = _reshape_parameter(scale.as_type(dtype), x, axis, block_size, version)
    y = levels * scale
    if y.is_exact or not zero_point or not zero_point.data.any():
        return y
    # A runtime may scale the value and the zero point separately, and subtract the products.
    return make_rounded_tensor(
        y.data, dtype, 0, rounding_count=2, magnitude=np.abs((x.data - centered) * scale.data)
    )


@operator("DequantizePacked")
def dequantize_packed(x: Tensor, format: str, shape: list[int], output_dtype: int = 1) -> Tensor:
    require(not is_bounding() and x.rank == 1 and shape and min(shape) >= 0)
    blocks, dtype = decode_blocks(x.data, format), get_dtype(output_dtype)
    require(shape[-1] % blocks.shape[1] == 0)
    # The specification fixes each rounding.
    return Tensor(_round_to_dtype(blocks.reshape(shape), dtype), dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    low, high = float(x.data.min(initial=0)), float(x.data.max(initial=0))
    require(not is_bounding() or high - low > 1e-3)
    leave_open(
        not high - low < math.inf,
        "ONNX does not say how DynamicQuantizeLinear treats a NaN or an infinity.",
    )
    if high == low:
        scale = divisor = Tensor.from_array(1, _FLOAT32)
    elif x.is_exact and not is_bounding():
        divisor = Tensor.from_array(np.float32(high - low) / np.float32(255))
        is_exact = not find_inexact(divisor.data, 0) and divisor.data * 255 == high - low
        scale = divisor
        if not is_exact:
            scale = make_rounded_tensor(divisor.data, _FLOAT32, 0, 0, _QUOTIENT_ROUNDING_COUNT)
    else:
        scale = divisor = make_rounded_tensor(
            np.float64((high - low) / 255), _FLOAT32, 2 * x.error / 255, rounding_count=3
        )
    offset = _divide_by_scale(x.with_data(np.float64(-low)), divisor, _FLOAT32)
    if not offset.is_exact:  # Its tie must flip independently of those in `x`, or they cancel.
        offset = offset.with_data(shift_ties(offset.data, 32 * FLOAT32_ROUNDOFF * offset.data))
    zero_point = round_and_saturate(offset, 0, _UINT8, False)
    require(zero_point.is_exact or not is_bounding())
    ratio = _divide_by_scale(x, divisor, _FLOAT32)
    return [round_and_saturate(ratio, zero_point.data, _UINT8, not x.is_exact), scale, zero_point]


def _reshape_matrix_parameter(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return the scale or zero point `parameter` of the rows (`axis` -2) or columns (-1) of `x`."""
    if is_bounding():
        require(not parameter.rank or (axis == -1 and x.rank == 2))
    elif parameter.rank > 1 and parameter.data.size > 1:
        require(parameter.shape[-3 - axis] == 1)
        return check_broadcast(parameter, x.shape)
    return _reshape_parameter(parameter, x, axis, 0, 13)


def _subtract_zero_point(x: Tensor, zero_point: Tensor | None, axis: int | None = None) -> Tensor:
    """Return `x` minus `zero_point` as int32, or as float32 for a float8 `x`.

    The zero point may vary only along `axis`, which is negative for a matrix.
    """
    require(not is_bounding() or (x.is_exact and not x.format.is_float))
    if zero_point and axis is not None and axis < 0:
        zero_point = _reshape_matrix_parameter(zero_point, x, axis)
    elif zero_point:
        zero_point = _reshape_parameter(zero_point, x, axis or 0, 0, 0 if axis is None else 13)
    offset = zero_point.data if zero_point else 0
    if x.format.is_float:
        return Tensor(x.data - offset, _FLOAT32, 0, x.is_exact)
    return Tensor(np.subtract(x.data, offset, dtype=_INT32), _INT32)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    rows, columns = (
        _subtract_zero_point(a, a_zero, -2),
        compute_once(_subtract_zero_point, b, b_zero, -1),
    )
    if rows.dtype != columns.dtype:
        rows, columns = rows.as_type(_FLOAT32), columns.as_type(_FLOAT32)
    return rows @ columns


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Any = None,
    w_zero: Any = None,
    bias: Any = None,
    **attributes: Any,
) -> Tensor:
    filters = compute_once(_subtract_zero_point, w, w_zero, 0)
    return conv(_subtract_zero_point(x, x_zero), filters, bias, **attributes)


def _requantize_accumulator(
    accumulator: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, zero_point: Tensor
) -> Tensor:
    """Return `accumulator`, of scale `a_scale * b_scale`, quantized to `scale` and `zero_point`."""
    scale, zero_point = (_reshape_parameter(x, accumulator, 0, 0, 0) for x in (scale, zero_point))
    require(not is_bounding() or not zero_point.format.is_float)
    ratio = (accumulator.as_type(a_scale.dtype) * (a_scale * b_scale / scale)).as_inexact()
    return _quantize_ratio(ratio, zero_point.data, zero_point.dtype, True)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    *output_parameters: Tensor,
) -> Tensor:
    require(b_scale.shape == b_zero.shape or not is_bounding())
    return _requantize_accumulator(
        matmul_integer(a, b, a_zero, b_zero),
        _reshape_matrix_parameter(a_scale, a, -2),
        _reshape_matrix_parameter(b_scale, b, -1),
        *output_parameters,
    )


@operator("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    *other_inputs: Any,
    **attributes: Any,
) -> Tensor:
    require(w_scale.shape == w_zero.shape or not is_bounding())
    accumulator = conv_integer(x, w, x_zero, w_zero, *other_inputs[2:], **attributes)
    return _requantize_accumulator(
        accumulator,
        _reshape_parameter(x_scale, x, 0, 0, 0),
        _reshape_parameter(w_scale, accumulator, 1, 0, 13),
        *other_inputs[:2],
    )
