"""Interpolation at fractional coordinates, and the ties that their rounding errors decide."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .simulation import FLOAT32_ROUNDOFF, Array, get_simulation
from .tensor import Tensor, sum_products

# The indices and the weights of one axis, each with the taps along its first dimension.
Taps = tuple[Array, Array]

_SAMPLE_INDEX_BITS = 3


def shift_ties(values: Array, margin: Array, axis: int = 0) -> Array:
    """Return `values`, about to be rounded or compared, in a sample moved by `margin`.

    Half of the samples move each way, in every combination for three consecutive `axis` values.
    """
    simulation = get_simulation()
    if not simulation or not np.any(margin):
        return values
    simulation.has_rounded = True
    if (index := simulation.sample_index) is None:
        return values
    return values + (margin if index >> axis % _SAMPLE_INDEX_BITS & 1 else -margin)


def compute_cubic_weights(distance: Array, a: float) -> Array:
    """Return the cubic convolution kernel with coefficient `a` at each `distance`."""
    d = np.abs(distance)
    outer = np.where(d < 2, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, 0)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, outer)
    if simulation := get_simulation():
        # Runtimes evaluate the polynomials in float32, where their terms cancel.
        return simulation.add_error(weights, 0, 2 * FLOAT32_ROUNDOFF, 16)
    return weights


def compute_linear_taps(coordinates: Array) -> Taps:
    """Return the two indices around each of `coordinates`, as floats, and their weights."""
    indices = np.add.outer([0, 1], np.floor(coordinates))
    return indices, 1 - np.abs(indices - coordinates)


def mask_outside(taps: Taps, size: int) -> Taps:
    """Return `taps` with a weight of 0 for each index outside an axis of length `size`."""
    indices, weights = taps
    return indices, weights * ((indices >= 0) & (indices < size))


def interpolate_points(x: Array, axes: Sequence[Taps]) -> Array:
    """Return the images `x` at points, as [N, C, *points], with each index clamped to its axis.

    `axes` has the taps of each spatial axis, as [taps, N, *points].
    """
    channels_last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    batch, y = np.arange(len(x)).reshape(-1, *[1] * (axes[0][0].ndim - 2)), np.zeros(())
    clamped = [
        zip(np.clip(np.nan_to_num(indices), 0, size - 1).astype(int), weights, strict=True)
        for (indices, weights), size in zip(axes, x.shape[2:], strict=True)
    ]
    for corner in itertools.product(*clamped):
        weight: Array = math.prod(weights for _, weights in corner)
        y = y + channels_last[batch, *(indices for indices, _ in corner)] * weight[..., None]
    return np.moveaxis(y, -1, 1)


def sum_weighted(function: Any, tap_count: int, x: Tensor) -> Tensor:
    """Return `function` of `x`, which sums `tap_count` weighted elements, in a simulation.

    The result has the dtype float32 if `x` holds integers.
    """
    dtype = x.dtype if x.format.is_float else np.dtype(np.float32)
    # A weight is a rounded product, which counts as two more terms.
    return sum_products(function, tap_count + 2, Tensor(np.asarray(x.data, float), dtype, 0, False))
