"""Conversions between element types."""

import math
import re
from typing import Any

import ml_dtypes
import numpy as np

from .conditions import is_bounding, leave_open, require
from .registry import get_dtype, get_element_type, operator
from .simulation import Array, get_simulation
from .tensor import (
    Tensor,
    compute_max_abs,
    get_format,
    make_integer_tensor,
    make_rounded_tensor,
)

_FRACTION_REASON = "ONNX does not say which way a fraction is rounded in a cast to an integer."
_INTEGER_ROUNDINGS = (np.trunc, np.rint, np.floor, lambda x: np.copysign(np.ceil(np.abs(x)), x))
_INTEGER_PATTERN = re.compile(r"\s*[+-]?\d+\s*", re.ASCII)
_SPECIAL_LITERALS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_E8M0_MIN = 2.0**-127


@operator("Cast", accepts_nan=True)
def cast(x: Tensor, to: int, *, version: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = get_dtype(to)
    y = convert_type(x, dtype, saturate, round_mode)
    if version < 24 and saturate and dtype.name.endswith("fnuz") and x.format.is_float:
        is_infinite = np.isinf(x.data)
        reason = (
            "ONNX casts an infinity to a saturating FNUZ type as NaN before opset 24, which it "
            "then corrected to the largest value."
        )
        if leave_open(is_infinite.any(), reason, 2):
            return y.with_data(np.where(is_infinite, np.nan, y.data))
    return y


@operator("CastLike", accepts_nan=True)
def cast_like(
    x: Tensor, target: Tensor, *, version: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    to = get_element_type(target.dtype)
    return cast(x, to, version=version, saturate=saturate, round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, to: int) -> Tensor:
    dtype = get_dtype(to)
    require(_count_bits(dtype) == _count_bits(x.dtype))
    if is_bounding():
        require(x.is_exact and dtype.kind in "iu")
        require(x.dtype.kind in "iu" or (x.dtype.kind == "f" and x.data.all()))  # 0 has two signs.
    leave_open(
        x.format.is_float and np.isnan(x.data).any(), "ONNX does not specify the bits of a NaN."
    )
    return Tensor.from_array(x.array.view(dtype))


def convert_type(x: Tensor, dtype: Any, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Return `x` converted to `dtype` as Cast does."""
    number_format = get_format(dtype)
    if is_bounding():
        require((x.format.is_float or x.is_exact) and "O" not in (x.dtype.kind, dtype.kind))
    elif dtype == x.dtype and not (number_format.is_float and dtype.itemsize == 1):
        return x
    if dtype.kind == "O":
        return _format_numbers(x)
    if x.dtype.kind == "O":
        return convert_type(_parse_numbers(x, dtype), dtype, saturate, round_mode)
    if number_format.name == "bool":
        return Tensor.from_array(
            x.apply_discontinuous(np.sign) != 0 if x.format.is_float else x.data != 0
        )
    if not number_format.is_float:
        return _convert_to_integer(x, dtype)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _convert_to_power_of_two(x, dtype, saturate, round_mode)
    if dtype.itemsize == 1:
        return _convert_to_small_float(x, dtype, saturate)
    return _bound_float_cast(x, dtype) if is_bounding() else _simulate_float_cast(x, dtype)


def round_fractions(data: Array, reason: str = _FRACTION_REASON) -> Array:
    """Return the floats `data` rounded to integers, in a direction that ONNX leaves open."""
    truncated = np.trunc(data)
    reading = leave_open(np.any(np.abs(data - truncated) > 0), reason, len(_INTEGER_ROUNDINGS))
    return _INTEGER_ROUNDINGS[reading](data) if reading else truncated


def round_to_integers(data: Array, dtype: Any, reason: str = _FRACTION_REASON) -> Tensor:
    """Return the floats `data` as the integer `dtype`. `reason` is that of `round_fractions`."""
    number_format, rounded = get_format(dtype), round_fractions(data, reason)
    low, end = float(number_format.low), float(number_format.high + 1)
    truncated = np.trunc(data)
    if not np.all((truncated >= low) & (truncated < end)):
        leave_open(True, "ONNX does not say what a float outside an integer type's range gives.")
        return _convert_to_integer(Tensor.from_array(rounded.astype(np.int64)), dtype)
    in_range = np.clip(rounded, low, np.nextafter(end, 0))
    return Tensor(in_range.astype(number_format.storage_dtype), dtype)


def _count_bits(dtype: Any) -> int:
    require(dtype.kind != "O")
    if dtype.kind == "b":
        return 8
    return int((ml_dtypes.finfo if get_format(dtype).is_float else ml_dtypes.iinfo)(dtype).bits)


def _convert_to_integer(x: Tensor, dtype: Any) -> Tensor:
    number_format = get_format(dtype)
    if x.format.is_float:
        if not is_bounding():
            return round_to_integers(x.data, dtype)
        require(x.max_abs < math.inf and (number_format.low < 0 or (x.data >= 0).all()))
        require(x.max_abs < number_format.high and (dtype.kind in "iu" or (x.data % 1 == 0).all()))
        return Tensor(x.apply_discontinuous(np.trunc).astype(number_format.storage_dtype), dtype)
    if dtype.kind in "iu":
        return Tensor.from_array(x.data, dtype)  # The higher bits are discarded.
    if is_bounding():
        return make_integer_tensor(x.data, dtype)
    low, mask = int(number_format.low), int(number_format.high - number_format.low)
    return Tensor(((x.data.astype(np.int8) - low) & mask) + low, dtype)


def _round_to_precision(data: Array, dtype: Any) -> Array:
    """Return `data` rounded to the precision of `dtype`, with no upper limit on the exponent.

    ml_dtypes converts through float32, and so rounds twice.
    """
    info = ml_dtypes.finfo(dtype)
    exponents = np.maximum(np.frexp(data)[1] - 1, info.minexp) - info.nmant
    significands = np.ldexp(data, -exponents)
    return np.ldexp(np.rint(significands), exponents)


def _convert_to_small_float(x: Tensor, dtype: Any, saturate: int) -> Tensor:
    """Return `x` as a float of at most 8 bits, a rounding that no runtime may skip."""
    high = get_format(dtype).high
    if is_bounding():
        require(x.max_abs <= high or (saturate and x.max_abs < math.inf))
    if _count_bits(dtype) < 8:
        leave_open(
            np.isnan(x.data).any() or (not saturate and np.any(np.abs(x.data) > high)),
            "ONNX does not say what a NaN or an unsaturated overflow gives in a type without NaN.",
        )

    def round_values(data: Array) -> Array:
        nearest = _round_to_precision(np.asarray(data, float), dtype)
        return (np.clip(nearest, -high, high) if saturate else nearest).astype(dtype).astype(float)

    return Tensor(x.apply_discontinuous(round_values), dtype)


def _convert_to_power_of_two(x: Tensor, dtype: Any, saturate: int, round_mode: str) -> Tensor:
    """Return `x` as `dtype`, which is float8e8m0."""
    high = get_format(dtype).high
    require(round_mode in ("up", "down", "nearest"))
    leave_open(
        np.any(np.signbit(x.data) & ~np.isnan(x.data)),
        "ONNX does not say what a negative value gives in a cast to float8e8m0.",
    )

    def round_values(data: Array) -> Array:
        magnitudes = np.abs(np.asarray(data, float))
        limited = np.clip(magnitudes, _E8M0_MIN, high)
        fractions, exponents = np.frexp(limited)
        is_raised = {"up": fractions > 0.5, "down": False, "nearest": fractions >= 0.75}[round_mode]
        is_number = ~np.isnan(magnitudes) if saturate else limited == magnitudes
        return np.where(is_number, np.ldexp(np.where(is_raised, 1, 0.5), exponents), np.nan)

    return Tensor(x.apply_discontinuous(round_values), dtype)


def _round_to_float(data: Array, dtype: Any) -> Array:
    """Return the nearest values of `dtype` to `data`, in float64."""
    if dtype.kind != "f":
        data = _round_to_precision(np.asarray(data, float), dtype)
    return data.astype(dtype).astype(float)


def _simulate_float_cast(x: Tensor, dtype: Any) -> Tensor:
    """Return `x` as a float `dtype` of at least 16 bits, in a simulation."""
    simulation, source, target = get_simulation(), x.format, get_format(dtype)
    assert simulation
    data = x.data.astype(float, copy=False)
    if source.is_float:
        if source.high <= target.high and source.max_exact_integer <= target.max_exact_integer:
            return Tensor(data, dtype, 0, x.is_exact)
    elif max(source.high, -source.low) <= target.max_exact_integer:
        return Tensor(data, dtype, 0, x.is_exact)
    rounded = _round_to_float(x.data, dtype)
    if source.is_float and not x.is_exact:
        y = x.as_type(dtype)
        return y.with_data(np.where(np.isinf(rounded), rounded, y.data))
    if np.all((rounded == data) | np.isinf(rounded) | np.isnan(rounded)):
        return Tensor(rounded, dtype, 0, x.is_exact)
    simulation.has_rounded = True
    if (index := simulation.sample_index) is not None:
        if index % 4 < 2:  # A runtime may keep the wider type until the next operator.
            rounded = np.where(np.isinf(rounded), rounded, data)
        else:  # It may also convert through a wider float, and so round twice.
            rounded = _round_to_float(data.astype(np.float32), dtype)
    return Tensor(rounded, dtype, 0, False)


def _bound_float_cast(x: Tensor, dtype: Any) -> Tensor:
    """Return `x` as a float `dtype` of at least 16 bits, with a bound on the error."""
    if not x.is_exact:
        return make_rounded_tensor(x.data, dtype, x.error)
    data = x.data.astype(dtype).astype(float)
    require(compute_max_abs(data) < math.inf or not x.max_abs < math.inf)
    if dtype.itemsize == 2 or not x.format.is_float:
        # A runtime may convert through float32 or float64, and so round twice.
        intermediate_dtype = np.float32 if dtype.itemsize == 2 else float
        require(
            np.array_equal(
                x.data.astype(intermediate_dtype).astype(dtype).astype(float), data, True
            )
        )
    # A runtime may keep the wider type between two operators, which the next one's bound allows.
    return Tensor(data, dtype, x.error + compute_max_abs(np.nan_to_num(data - x.data)))


def _format_numbers(x: Tensor) -> Tensor:
    """Return the numbers `x` as strings."""
    leave_open(
        x.data.size and (x.format.is_float or x.dtype == bool),
        "ONNX does not specify the text of a float or a boolean that is cast to a string.",
    )
    if x.format.is_float:
        texts = [f"{value:.8g}" for value in x.array.astype(float).ravel().tolist()]
        texts = [_SPECIAL_LITERALS.get(text, text) for text in texts]
    else:
        texts = [str(int(value)) for value in x.data.ravel().tolist()]
    return Tensor.from_array(np.array(texts, object).reshape(x.shape))


def _parse_numbers(x: Tensor, dtype: Any) -> Tensor:
    """Return the strings `x` as numbers, from which a cast to `dtype` can continue."""
    texts = x.data.ravel().tolist()
    require(all(text.isascii() and "_" not in text for text in texts))  # Python accepts more.
    if "int" in dtype.name:
        if all(map(_INTEGER_PATTERN.fullmatch, texts)):
            integers = np.array(list(map(int, texts)), object)
            return make_integer_tensor(integers.reshape(x.shape), dtype)
        leave_open(
            True, "ONNX does not say what the text of a float gives in a cast to an integer."
        )
    return Tensor.from_array(np.reshape(list(map(float, texts)), x.shape), float)
