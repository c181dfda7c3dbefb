"""Operators that sample images at computed coordinates."""

import math
from typing import Any

import numpy as np

from . import resizing
from .conditions import is_bounding, leave_open, require
from .geometry import Window
from .interpolation import (
    Taps,
    compute_cubic_weights,
    compute_linear_taps,
    interpolate_points,
    mask_outside,
    shift_ties,
    sum_weighted,
)
from .quantization import truncate_and_saturate
from .registry import operator
from .simulation import FLOAT32_ROUNDOFF, Array
from .tensor import Tensor, concatenate, make_rounded_tensor, to_list

# A nearest sample may come from either side of a tie that is this near, relative to the axis.
_GRID_TIE_ERROR = 16 * FLOAT32_ROUNDOFF


def _reflect_coordinates(coordinates: Array, low: float, high: float) -> Array:
    """Return `coordinates` reflected into the interval from `low` to `high`."""
    span = high - low
    return (
        low + span - np.abs(np.mod(coordinates - low, 2 * span) - span) if span else 0 * coordinates
    )


def _denormalize_grid(grid: Tensor, size: int, align_corners: int, dtype: Any) -> Tensor:
    """Return the pixel coordinates of `grid` on an axis of `size`, for an image of `dtype`."""
    if is_bounding():  # The caller bounds the error.
        shifted = grid.data + 1
        return grid.with_data(
            shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        )
    if grid.dtype == np.float64 != dtype:
        grid = grid.as_type(np.dtype(np.float32))
    return (grid + 1) * ((size - 1) / 2) if align_corners else (grid + 1) * (size / 2) - 0.5


def _compute_grid_taps(
    coordinates: Array, size: int, mode: str, padding_mode: str, align_corners: int
) -> Taps:
    """Return the taps of GridSample at `coordinates`, on an axis of `size`."""
    low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    is_outside = (coordinates < low) | (coordinates > high)
    if mode == "nearest":
        if leave_open(
            padding_mode == "reflection"
            and not align_corners
            and (is_outside & (coordinates % 1 == 0.5)).any(),
            "ONNX does not say whether GridSample rounds a tie before or after reflecting it.",
            2,
        ):
            coordinates = _reflect_coordinates(coordinates, low, high)
        indices, weights = np.rint(coordinates)[None], np.ones((1, *coordinates.shape))
    elif mode == "cubic":
        if reading := leave_open(
            padding_mode == "border" and is_outside.any(),
            "ONNX does not say whether a cubic GridSample clamps the point or each of its taps.",
            3,
        ):
            is_clamped = is_outside | (reading == 2)
            coordinates = np.where(is_clamped, np.clip(coordinates, 0, size - 1), coordinates)
        indices = np.add.outer([-1, 0, 1, 2], np.floor(coordinates))
        weights = compute_cubic_weights(indices - coordinates, -0.75)
    else:
        indices, weights = compute_linear_taps(coordinates)
    if padding_mode == "reflection":
        return _reflect_coordinates(indices, low, high), weights
    return mask_outside((indices, weights), size) if padding_mode == "zeros" else (indices, weights)


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    version: int,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    rank, mode = x.rank - 2, mode.removeprefix("bi")
    require(rank > 0 and grid.rank == x.rank and grid.shape[:: rank + 1] == (x.shape[0], rank))
    require(mode in ("nearest", "linear", "cubic") and x.dtype.kind != "O")
    require(padding_mode in ("zeros", "border", "reflection"))
    if is_bounding():
        require(grid.max_abs < 100 and (rank == 2 or version >= 20))
        require(x.data.size and grid.data.size and x.format.is_float)
        require(mode != "cubic" or padding_mode != "border" or grid.max_abs <= 1)
    leave_open(
        not np.isfinite(grid.data).all(),
        "ONNX does not say what GridSample gives at a coordinate that is NaN or infinite.",
    )
    axes, coordinate_error = [], 0.0
    for axis, size in enumerate(x.shape[2:]):
        pixels = _denormalize_grid(grid[..., rank - 1 - axis], size, align_corners, x.dtype)
        coordinates = pixels.data
        if is_bounding():
            coordinate_error += size * (
                grid.error
                + 4 * max(grid.format.unit_roundoff, x.format.unit_roundoff) * (1 + grid.max_abs)
            )
            margin = 3 * coordinate_error + resizing.BOUNDARY_MARGIN
            require(mode != "nearest" or (np.abs(coordinates % 1 - 0.5) > margin).all())
        elif mode == "nearest" and not pixels.is_exact:
            coordinates = shift_ties(coordinates, _GRID_TIE_ERROR * size, axis)
        axes.append(_compute_grid_taps(coordinates, size, mode, padding_mode, align_corners))
    if is_bounding():
        gain = 1.5**rank if mode == "cubic" else 1
        error = gain * (x.error + 2 * coordinate_error * x.max_abs)
        data = interpolate_points(x.data, axes)
        return make_rounded_tensor(data, x.dtype, error, 0, 8, gain * x.max_abs)
    if mode == "nearest":
        data = interpolate_points(x.data, axes).astype(x.data.dtype)
        return Tensor(data, x.dtype, 0, x.is_exact and grid.is_exact)
    y = sum_weighted(lambda data: interpolate_points(data, axes), len(axes[0][0]) ** rank, x)
    return y if x.format.is_float else truncate_and_saturate(y, x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, align_corners: int = 0) -> Tensor:
    batch, _, *sizes = to_list(size)
    require(theta.shape == (batch, len(sizes), len(sizes) + 1) and len(sizes) in (2, 3))
    require(min(sizes) > 0 and (batch or not is_bounding()))
    leave_open(
        align_corners and min(sizes) == 1,
        "ONNX does not give AffineGrid's coordinate on an axis of length 1 with align_corners.",
    )
    lines = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in sizes]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1)
    points = points.reshape(-1, len(sizes) + 1)
    if is_bounding():
        base = make_rounded_tensor(points, theta.dtype, 0, rounding_count=max(sizes) + 2)
    else:  # The function body adds multiples of a float32 step to -1.
        dtype = np.dtype(np.float32) if theta.dtype == np.float64 else theta.dtype
        base = make_rounded_tensor(points, dtype, 0, 0, 4, 1).as_type(theta.dtype)
    return (base @ theta.transpose(0, 2, 1)).reshape(batch, *sizes, len(sizes))


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Any = None,
    mask: Any = None,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Tensor:
    require(not is_bounding() and x.shape[1] == group * w.shape[1] and x.shape[0])
    window = Window(x.shape[2:], w.shape[2:], **attributes)
    rank, tap_count, output_shape = window.rank, math.prod(window.kernel), window.output_shape
    require(offset.shape == (x.shape[0], offset_group * tap_count * rank, *output_shape))
    # The undeformed coordinates, as [taps, spatial axes, windows].
    taps = np.indices(window.kernel).reshape(rank, -1).T * window.dilations
    starts = np.indices(output_shape).reshape(rank, -1).T * window.strides
    origins = Tensor((taps[:, :, None] + (starts - np.array(window.pads)[:, 0]).T) * 1.0, x.dtype)
    filters, images = w.reshape(group, w.shape[0] // group, -1), []
    for index in range(x.shape[0]):
        points = (offset[index].reshape(offset_group, *origins.shape) + origins).data
        axes = [
            mask_outside(compute_linear_taps(points[:, :, axis]), size)
            for axis, size in enumerate(window.sizes)
        ]
        image = x[index].reshape(offset_group, -1, *window.sizes)
        columns = sum_weighted(
            lambda data, axes=axes: interpolate_points(data, axes), 2**rank, image
        )
        if mask:
            columns = columns * mask[index].reshape(offset_group, 1, tap_count, len(starts))
        images.append(filters @ columns.reshape(group, -1, len(starts)))
    y = concatenate(images, 0).reshape(x.shape[0], w.shape[0], *output_shape)
    return y + bias.reshape(w.shape[0], *[1] * rank) if bias else y
