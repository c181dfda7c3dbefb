"""Random shapes and arrays, weighted towards those that expose bugs in runtimes."""

import functools
import math
from collections.abc import Callable
from random import Random
from typing import Any

import ml_dtypes
import numpy as np

from onnx_matrix.reference.simulation import Array
from onnx_matrix.reference.tensor import get_format

FLOAT16, FLOAT32, FLOAT64, BOOL, INT8, UINT8, INT32, INT64 = map(
    np.dtype, ("float16", "float32", "float64", "bool", "int8", "uint8", "int32", "int64")
)
BFLOAT16, STRING = np.dtype(ml_dtypes.bfloat16), np.dtype(object)
FLOATS = (*[FLOAT32] * 11, *[FLOAT16] * 4, *[FLOAT64] * 3, BFLOAT16)
INTEGERS = (
    *[INT32, INT64] * 3,
    *(INT8, UINT8, INT8, UINT8),
    *map(np.dtype, ("int16", "uint16", "uint32", "uint64")),
)
FLOAT8_DTYPES = tuple(
    np.dtype(getattr(ml_dtypes, f"float8_{name}"))
    for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
)
INT4, UINT4, FLOAT4 = map(np.dtype, (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn))
# Those of fewer than 8 bits and the 8-bit floats, which few operators accept.
NARROW_DTYPES = (
    *FLOAT8_DTYPES,
    *(INT4, UINT4, FLOAT4),
    *map(np.dtype, (ml_dtypes.int2, ml_dtypes.uint2)),
)
# Sizes next to the widths of the vector registers and tiles for which runtimes pack a weight.
TILE_SIZES = tuple(width + offset for width in (4, 8, 16, 32, 64, 128) for offset in (-1, 0, 1))
# C++ stores a string of up to 15 bytes inline, so only a longer one exposes a bytewise copy.
WORDS = (
    "a",
    "b",
    "Ab",
    "cat",
    "Cat",
    "x y",
    "7",
    "naïve",
    "日本語",
    "a string of over 15 bytes",
    "",
)
_RANKS = (0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5)
_SIZES = (*[1, 2, 3, 4] * 6, 2, 3, 5, 5, 6, 7, 8, 9, 16, 17, 33)
_MAX_ELEMENTS = 400
_POOL_SIZE = 1 << 12
_COMMON_DISTRIBUTIONS = (
    *["quarters"] * 9,
    *["integer"] * 4,
    *["normal"] * 3,
    "positive",
    "positive",
    "rare",
)
_RARE_DISTRIBUTIONS = (
    "zeros",
    "ones",
    "ties",
    "large",
    "large",
    "masked",
    "negative_infinity",
    "special",
    "wide",
)


def draw_shape(random: Random, rank: int | None = None, may_be_empty: bool = True) -> list[int]:
    """Return a random shape of `rank` (default: random), with a 0 only if `may_be_empty`."""
    rank = random.choice(_RANKS) if rank is None else rank
    # With equal dimensions, swapped axes give wrong values instead of a shape error.
    is_square = random.random() < 0.2
    while True:
        shape = [random.choice(_SIZES)] * rank if is_square else random.choices(_SIZES, k=rank)
        if math.prod(shape) <= _MAX_ELEMENTS:
            break
    if shape and may_be_empty and random.random() < 0.04:
        shape[random.randrange(rank)] = 0
    return shape


def draw_array(random: Random, shape: Any, dtype: Any, distribution: str = "") -> Array:
    """Return an array from `distribution`, a name that `_make_pool` takes (default: random)."""
    distribution = distribution or random.choice(_COMMON_DISTRIBUTIONS)
    pool = _make_pool(
        random.choice(_RARE_DISTRIBUTIONS) if distribution == "rare" else distribution, dtype
    )
    count, start = math.prod(shape), random.randrange(_POOL_SIZE // 2)
    flat = (
        pool[start : start + count]
        if count <= _POOL_SIZE // 2
        else np.resize(pool[start | 1 :], count)
    )
    return flat.reshape(shape)


@functools.cache
def _make_pool(distribution: str, dtype: Any) -> Array:
    """Return a fixed array of _POOL_SIZE samples of `dtype` from the named `distribution`.

    Slicing a cached pool takes a tenth of the time of drawing new samples.
    """
    generator, limits = np.random.default_rng(0), get_format(dtype)

    def sample_from(*values: Any) -> Array:
        """Return _POOL_SIZE samples drawn uniformly from `values`."""
        return np.array(values, float if limits.is_float else object)[
            generator.integers(0, len(values), _POOL_SIZE)
        ]

    if dtype == BOOL:
        return generator.random(_POOL_SIZE) < {"zeros": 0, "ones": 1}.get(distribution, 0.5)
    if dtype == STRING:
        return sample_from(*WORDS)
    if distribution in ("zeros", "ones"):
        return np.full(_POOL_SIZE, distribution == "ones").astype(dtype)
    if not limits.is_float:
        low, high = int(limits.low), int(limits.high)
        near_powers_of_two = [
            sign * (2**bits + offset)
            for bits in (7, 15, 24, 31, 32, 53)
            for offset in (-1, 1, 3)
            for sign in (1, -1)
        ]
        choices = {
            "positive": range(1, 6),
            "ties": (1, 2),
            "large": (*near_powers_of_two, 3 * 2**30 + 5, 1, 0),
            "special": (low, low + 1, high - 1, high, 0, 1, -1),
            "wide": range(-128, 256),
        }.get(distribution, range(-6, 7))
        return (
            sample_from(*(n for n in choices if low <= n <= high))
            .astype(limits.storage_dtype)
            .astype(dtype)
        )
    quarters = generator.integers(-12, 13, _POOL_SIZE) / 4
    pools: dict[str, Callable[[], Array]] = {
        "quarters": lambda: quarters,
        "integer": lambda: np.rint(quarters),
        "normal": lambda: generator.standard_normal(_POOL_SIZE),
        "positive": lambda: np.abs(quarters) + 0.25,
        "unit": lambda: generator.integers(-7, 8, _POOL_SIZE) / 8,
        "small": lambda: generator.integers(-7, 8, _POOL_SIZE) / 32,
        "above_one": lambda: np.abs(quarters) + 1.25,
        "ties": lambda: sample_from(0.5, 1.5, -2.5),
        "large": lambda: quarters + (64 if dtype.itemsize <= 2 else 3000),
        "wide": lambda: quarters * 32,
        "masked": lambda: np.where(generator.random(_POOL_SIZE) < 0.3, -np.inf, quarters),
        "negative_infinity": lambda: np.full(_POOL_SIZE, -np.inf),
        "special": lambda: sample_from(np.nan, np.inf, -np.inf, 0, -0.0, 1, -1.5, limits.high),
    }
    return pools[distribution]().astype(dtype)
