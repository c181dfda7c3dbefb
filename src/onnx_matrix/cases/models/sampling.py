"""Random tensors, drawn in chunks, since numpy draws 8 bytes for an element of any type.

A generator gives the same values in chunks as in one call. Records hold digests of these values,
so the order of the draws must not change.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from onnx_matrix.cases.content import Array

_CHUNK_SIZE = 1 << 16
type _DType = np.dtype[Any]


def fill_tensor(shape: list[int], dtype: _DType, compute: Callable[[range], Array]) -> Array:
    """Return a tensor of what `compute` gives for each consecutive range of flat indices."""
    tensor = np.empty(shape, dtype)
    for indices in _split_range(tensor.size):
        tensor.reshape(-1)[indices.start : indices.stop] = compute(indices).astype(dtype)
    return tensor


def draw_uniform(
    shape: list[int], dtype: _DType, low: float, high: float, random: Generator
) -> Array:
    """Return a tensor of uniform random values between `low` and `high`."""
    return fill_tensor(shape, dtype, lambda indices: random.uniform(low, high, len(indices)))


def draw_integers(shape: list[int], dtype: _DType, low: int, high: int, random: Generator) -> Array:
    """Return a tensor of random integers from `low` to `high`, both inclusive."""
    return fill_tensor(
        shape, dtype, lambda indices: random.integers(low, high, len(indices), endpoint=True)
    )


def draw_mask(shape: list[int], dtype: _DType, random: Generator, pads_single_row: bool) -> Array:
    """Return an attention mask whose first row is all ones and whose other rows are padded.

    With `pads_single_row`, a mask of one row is padded, as a tokenizer does for a fixed length.
    """
    width = shape[-1]
    row_count, length_type = math.prod(shape[:-1]), np.min_scalar_type(width)
    lengths = draw_integers([row_count], length_type, 1, max(1, width - 1), random)
    if row_count > 1 or not pads_single_row:
        lengths[:1] = width

    def compute(indices: range) -> Array:
        rows, columns = np.divmod(np.arange(indices.start, indices.stop), width)
        return np.asarray(columns < lengths[rows])

    return fill_tensor(shape, dtype, compute)


def draw_token_types(mask: Array, dtype: _DType, max_type: int, random: Generator) -> Array:
    """Return the segment of each token: 0, then a higher one, and 0 again where `mask` is."""
    is_token = mask != 0
    starts = random.integers(1, np.maximum(2, is_token.sum(1)))
    types = random.integers(min(1, max_type), max_type, len(mask), endpoint=True)
    is_second = is_token & (is_token.cumsum(1) > starts[:, None])
    return np.asarray(is_second * types[:, None], dtype)


def draw_floats(shape: list[int], dtype: _DType, kind: str, random: Generator) -> Array:
    """Return a tensor of the `kind` "normal", "large", "tones", "blocks" or "pixels".

    Real networks often give a constant output for white noise, so most kinds have structure.
    """
    draw_pattern = None
    if kind == "tones" and shape:
        draw_pattern = _draw_tones
    elif kind in ("blocks", "pixels") and len(shape) > 1:
        draw_pattern = _draw_blocks
    noise_source, add_pattern = random, None
    if draw_pattern:
        # The pattern is drawn after all the noise, so a copy of `random` repeats the noise.
        noise_source = copy.deepcopy(random)
        for indices in _split_range(math.prod(shape)):
            random.standard_normal(len(indices))
        add_pattern = draw_pattern(shape, random)

    def compute(indices: range) -> Array:
        values = noise_source.standard_normal(len(indices))
        if add_pattern:
            values = add_pattern(np.arange(indices.start, indices.stop), values)
        if kind == "pixels":
            return np.clip(128 + 128 * values, 0, 255)
        return 8 * values if kind == "large" else values

    return fill_tensor(shape, dtype, compute)


def _draw_tones(shape: list[int], random: Generator) -> Callable[[Array, Array], Array]:
    """Return a function of flat indices and noise that gives each row a pitch and its harmonics."""
    pitches = random.uniform(0.03, 0.1, math.prod(shape[:-1]))

    def add_tones(indices: Array, noise: Array) -> Array:
        rows, columns = np.divmod(indices, shape[-1])
        phases = pitches[rows] * columns
        return np.asarray(sum(np.sin(phases * n) / n for n in range(1, 9)) / 4 + noise / 50)

    return add_tones


def _draw_blocks(shape: list[int], random: Generator) -> Callable[[Array, Array], Array]:
    """Return a function of flat indices and noise that gives an image resembling printed text."""
    *leading, height, width = shape
    mark_shape = [math.prod(leading), height // 3 + 1, width // 2 + 1]
    marks = fill_tensor(
        mark_shape, np.dtype(bool), lambda indices: random.random(len(indices)) < 0.45
    )

    def add_blocks(indices: Array, noise: Array) -> Array:
        planes, rows, columns = np.unravel_index(indices, (len(marks), height, width))
        if len(shape) == 4:  # Each channel of an image has the marks of the first.
            planes = planes - planes % shape[1]
        is_dark = marks[planes, rows // 3, columns // 2] & (rows % 32 // 8 % 3 != 0)
        return np.asarray(np.where(is_dark, -0.9, 0.9) + noise / 20)

    return add_blocks


def _split_range(size: int) -> Iterator[range]:
    """Yield consecutive ranges of at most _CHUNK_SIZE that cover `range(size)`."""
    return (range(start, min(start + _CHUNK_SIZE, size)) for start in range(0, size, _CHUNK_SIZE))
