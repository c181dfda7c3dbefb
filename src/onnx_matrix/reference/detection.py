"""Operators on boxes and regions."""

import itertools
import math
from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .interpolation import Taps, compute_linear_taps, shift_ties, sum_weighted
from .registry import operator
from .simulation import FLOAT32_ROUNDOFF, Array, find_inexact
from .tensor import Tensor, make_rounded_tensor, to_scalar

_TIE_ERROR = 16 * FLOAT32_ROUNDOFF  # The largest relative error of a few float32 operations.


def _compute_bin_taps(
    start: float, extent: float, bin_count: int, sample_count: int, size: int, dtype: Any
) -> Taps:
    """Return RoiAlign's taps on an axis of `size`, as [2, bin_count, sample_count]."""
    fractions = (np.arange(bin_count * sample_count) + 0.5) / (bin_count * sample_count)
    points = make_rounded_tensor(start + extent * fractions, dtype, 0, 0, 4, abs(extent) / 4).data
    points = points.reshape(bin_count, sample_count)
    indices, weights = compute_linear_taps(np.clip(points, 0, size - 1))
    # A point more than one pixel outside the image counts as zero.
    return np.minimum(indices, size - 1).astype(int), weights * ((points >= -1) & (points <= size))


def _average_bins(image: Array, rows: Taps, columns: Taps) -> Array:
    """Return the mean of the samples in each bin of `image`, which is [C, H, W]."""
    matrices, slices = [], []
    for indices, weights in (rows, columns):
        low, bin_indices = indices.min(), np.arange(indices.shape[1])[:, None]
        matrix = np.zeros((len(bin_indices), indices.max() + 1 - low))
        np.add.at(matrix, (bin_indices, indices - low), weights / indices.shape[2])
        matrices.append(matrix)
        slices.append(slice(low, low + matrix.shape[1]))
    return matrices[0] @ image[:, *slices] @ matrices[1].T


def _maximize_bins(image: Array, rows: Taps, columns: Taps, is_interpolated: bool) -> Array:
    """Return the largest sample in each bin of `image`, or else the largest weighted tap."""
    terms = image[:, rows[0]][..., columns[0]] * np.multiply.outer(rows[1], columns[1])
    samples = terms.sum((1, 4)) if is_interpolated else terms.max((1, 4))
    return samples.max((2, 4))


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    version: int,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    require(not is_bounding() and x.rank == 4 and rois.shape == (*batch_indices.shape, 4))
    require(mode in ("avg", "max") and batch_indices.data.min(initial=0) >= 0)
    require(coordinate_transformation_mode in ("half_pixel", "output_half_pixel"))
    is_shifted = version >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois[:, [1, 0, 3, 2]] * spatial_scale - 0.5 * is_shifted
    starts, sizes = corners.data[:, :2], corners[:, 2:] - corners[:, :2]
    extents = sizes.data if is_shifted else np.maximum(sizes.data, 1)
    bin_counts, sample_counts = (output_height, output_width), np.full(starts.shape, sampling_ratio)
    if sampling_ratio <= 0:
        margin = 0 if sizes.is_exact else _TIE_ERROR * np.abs(corners.data[:, 2:]) * (extents != 1)
        sample_counts = np.ceil(shift_ties(extents, margin * (extents != 0)) / bin_counts).astype(
            int
        )
    is_interpolated = leave_open(
        mode == "max",
        "ONNX's text takes RoiAlign's maximum of interpolated values, and its test case that of "
        "their weighted terms.",
        2,
    )

    def pool_regions(data: Array) -> Array:
        y = np.zeros((len(starts), x.shape[1], *bin_counts))
        for index in np.flatnonzero((sample_counts > 0).all(1)):
            axes = (starts[index], extents[index], bin_counts, sample_counts[index], x.shape[2:])
            rows, columns = map(_compute_bin_taps, *axes, [x.dtype] * 2, strict=True)
            image = data[batch_indices.data[index]]
            if mode == "avg":
                y[index] = _average_bins(image, rows, columns)
            else:
                y[index] = _maximize_bins(image, rows, columns, bool(is_interpolated))
        return y

    return sum_weighted(pool_regions, 16 if mode == "avg" else 4, x)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, pooled_shape: list[int], spatial_scale: float = 1
) -> Tensor:
    require(x.rank == 4 and rois.shape[1:] == (5,) and len(pooled_shape) == 2)
    require(rois.data[:, 0].min(initial=0) >= 0)
    leave_open(True, "ONNX does not say how MaxRoiPool rounds its regions and their bins.")
    scaled = rois[:, [2, 1, 4, 3]] * spatial_scale
    corners = shift_ties(scaled.data, 0 if scaled.is_exact else _TIE_ERROR * scaled.data)
    corners = np.trunc(corners + np.copysign(0.5, corners))
    y = np.zeros((len(corners), x.shape[1], *pooled_shape))
    for index, batch_index in enumerate(np.rint(rois.data[:, 0]).astype(int)):
        bins = []
        for axis, count in enumerate(pooled_shape):
            start, end = corners[index, axis::2]
            extent = max(end - start + 1, 1)
            edges = np.arange(count + 1) * extent / count
            edges = shift_ties(
                edges, _TIE_ERROR * edges * find_inexact(extent / count, 11), axis + 1
            )
            limits = np.clip(start + np.array([np.floor(edges[:-1]), np.ceil(edges[1:])]), 0, None)
            bins.append(list(enumerate(map(slice, *limits.astype(int), strict=True))))
        for (row, rows), (column, columns) in itertools.product(*bins):
            if (region := x.data[batch_index, :, rows, columns]).size:
                y[index, :, row, column] = region.max((1, 2))
    return x.with_data(y)


def _select_boxes(
    low: Array, high: Array, scores: Array, indices: Array, max_count: int, threshold: float
) -> list[int]:
    """Return those of `indices` that survive suppression, by descending score.

    `low` and `high` are the opposite corners of the boxes.
    """
    indices, selected = indices[np.argsort(-scores[indices], stable=True)], list[int]()
    areas = (high - low).prod(1)
    while indices.size and len(selected) < max_count:
        tie_count = np.count_nonzero(scores[indices] == scores[indices[0]])
        is_reversed = bool(
            leave_open(
                tie_count > 1,
                "ONNX does not say in which order NonMaxSuppression takes equal scores.",
                2,
            )
        )
        position = tie_count - 1 if is_reversed else 0
        best, indices = indices[position], np.delete(indices, position)
        selected.append(best)
        sides = np.minimum(high[indices], high[best]) - np.maximum(low[indices], low[best])
        overlaps = np.maximum(sides, 0).prod(1)
        ratios = (overlaps / (areas[indices] + areas[best] - overlaps)).astype(np.float32)
        indices = indices[~(ratios > threshold)]
    return selected


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_count: Any = None,
    iou_threshold: Any = None,
    score_threshold: Any = None,
    center_point_box: int = 0,
) -> Tensor:
    require(not is_bounding() and scores.rank == 3 and boxes.shape == (*scores.shape[::2], 4))
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second * 0.5, first + second * 0.5
    low, high = np.minimum(first.data, second.data), np.maximum(first.data, second.data)
    threshold = to_scalar(iou_threshold or 0)
    if not boxes.is_exact or find_inexact(boxes.data, 11).any():
        threshold = shift_ties(threshold, _TIE_ERROR * threshold)
    leave_open(np.isnan(scores.data).any(), "ONNX does not say how a score of NaN is ordered.")
    min_score = to_scalar(score_threshold or -math.inf)
    keeps_equal = not score_threshold or leave_open(
        (scores.data == min_score).any(),
        "ONNX's text keeps a box whose score equals score_threshold, and its reference does not.",
        2,
    )
    is_candidate = scores.data >= min_score if keeps_equal else scores.data > min_score
    rows = [
        (batch, class_index, index)
        for batch, class_index in np.argwhere(is_candidate.any(2))
        for index in _select_boxes(
            low[batch],
            high[batch],
            scores.data[batch, class_index],
            np.flatnonzero(is_candidate[batch, class_index]),
            to_scalar(max_count or 0),
            threshold,
        )
    ]
    return Tensor.from_array(np.array(rows).reshape(-1, 3), np.int64)
