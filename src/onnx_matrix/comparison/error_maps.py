"""Makes the `ErrorMap` of a wrong tensor, whose size does not grow with the tensor's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.content import Array
from onnx_matrix.comparison import error_patterns
from onnx_matrix.comparison.tensors import (
    ComparedTensors,
    align_tensors,
    describe_value,
    format_element,
    measure_errors,
    round_error,
    unravel_index,
)
from onnx_matrix.comparison.tolerance import Tolerance, measure_distance, widen_tensor
from onnx_matrix.records.evidence import (
    INFINITE_LEVEL,
    LEVELS_PER_OCTAVE,
    TOLERANCE_LEVEL,
    ErrorMap,
    ValueWindow,
)

MAX_CELL_COUNT = 4096
_MAX_PANEL_COUNT, _MAX_SIDE_LENGTH, _MAX_PROFILE_LENGTH = 32, 128, 64
_WINDOW_ROW_COUNT, _WINDOW_COLUMN_COUNT = 6, 6


def make_error_map(tensors: ComparedTensors, redact_text: Callable[[str], str]) -> ErrorMap:
    """Return the map of `tensors`. `redact_text` is applied to each string that it quotes."""
    error_map = ErrorMap(
        output=tensors.output,
        part=tensors.part,
        data_set=tensors.data_set,
        actual_type=describe_value(tensors.actual),
        expected_type=describe_value(tensors.expected),
    )
    actual, expected = align_tensors(tensors.actual, tensors.expected)
    if not expected.size:
        return error_map
    with np.errstate(all="ignore"):
        ratios = _compute_ratios(actual, expected, tensors).reshape(expected.shape)
        is_wrong = (ratios > 1) & (tensors.options is not None)
        plane = _choose_plane(is_wrong)
        if is_wrong.any():
            # The last index or the border of an overlap is not that of the tensor.
            if is_wrong.size == tensors.expected.size == tensors.actual.size:
                locations = tuple(error_patterns.describe_locations(is_wrong))
            else:
                locations = ("Every value of the overlap is wrong.",) * bool(is_wrong.all())
            relations = (
                *error_patterns.describe_transposition(tensors.actual, tensors.expected),
                *error_patterns.describe_values(actual, expected, is_wrong),
            )[:1]
        else:
            has_same_form = error_map.actual_type == error_map.expected_type
            locations = tuple(error_patterns.describe_worst_slice(ratios)) * has_same_form
            relations = ()
    steps = _choose_steps(expected.shape, plane)
    cells = ratios
    for axis, step in enumerate(steps):
        if step > 1:
            cells = np.maximum.reduceat(cells, np.arange(0, cells.shape[axis], step), axis)
    return replace(
        error_map,
        shape=expected.shape,
        steps=steps,
        plane=plane,
        levels=_encode_levels(cells),
        max_ratio=round_error(float(ratios.max(initial=0, where=np.isfinite(ratios)))),
        has_tolerance=tensors.options is not None,
        profiles=tuple(_compute_profile(is_wrong, axis) for axis in range(is_wrong.ndim))
        if is_wrong.any()
        else (),
        location_patterns=locations,
        value_patterns=relations,
        window=_cut_window(actual, expected, ratios, plane, redact_text),
    )


def _compute_ratios(actual: Array, expected: Array, tensors: ComparedTensors) -> Array:
    """Return each error as a multiple of its tolerance, or else of the root mean square."""
    if tensors.options:
        return measure_errors(actual, expected, tensors.options)[0].elements
    scale = measure_distance(actual, expected).expected_rms or 1
    return Tolerance(0, scale).measure_errors(actual, widen_tensor(expected)).elements


def _encode_levels(ratios: Array) -> bytes:
    """Return the level of each of `ratios`, as `records.evidence` defines it."""
    with np.errstate(divide="ignore"):
        levels = np.ceil(LEVELS_PER_OCTAVE * np.log2(ratios)) + TOLERANCE_LEVEL
    levels = np.where(np.isinf(ratios), INFINITE_LEVEL, np.clip(levels, 1, INFINITE_LEVEL - 1))
    return bytes(np.where(ratios == 0, 0, levels).astype(np.uint8).tobytes())


def _choose_plane(is_wrong: Array) -> tuple[int, ...]:
    """Return the axes to draw as rows and columns: those of a wrong border, or of the image."""
    if border := error_patterns.find_border(is_wrong):
        return border[0]
    shape = is_wrong.shape
    if _is_channels_last(shape):
        return 1, 2
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    return tuple(long_axes[-2:] or range(len(shape))[-1:])


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is nearer to a square image in NHWC than in NCHW.

    This is a guess, so it chooses only what is drawn, and no text names a layout.
    """
    if len(shape) != 4 or min(shape[1:3]) < 2:
        return False
    return max(shape[1:3]) / min(shape[1:3]) < max(shape[2:]) / min(shape[2:])


def _choose_steps(shape: tuple[int, ...], plane: tuple[int, ...]) -> tuple[int, ...]:
    """Return how many indices of each axis one cell covers, to keep within the limits on cells."""
    steps = [1] * len(shape)

    def count_cells(axis: int) -> int:
        return math.ceil(shape[axis] / steps[axis])

    def coarsen_axes(axes: list[int], max_count: int) -> None:
        while math.prod(map(count_cells, axes)) > max_count:
            steps[max(axes, key=count_cells)] *= 2

    coarsen_axes([axis for axis in range(len(shape)) if axis not in plane], _MAX_PANEL_COUNT)
    for axis in plane:
        coarsen_axes([axis], _MAX_SIDE_LENGTH if len(plane) > 1 else MAX_CELL_COUNT // 4)
    coarsen_axes(list(range(len(shape))), MAX_CELL_COUNT)
    return tuple(steps)


def _compute_profile(is_wrong: Array, axis: int) -> bytes:
    """Return the wrong fraction of each group of slices of `axis`, in 255ths and rounded up."""
    fractions = is_wrong.mean(tuple(x for x in range(is_wrong.ndim) if x != axis))
    starts = np.arange(0, fractions.size, math.ceil(fractions.size / _MAX_PROFILE_LENGTH))
    means = np.add.reduceat(fractions, starts) / np.diff(starts, append=fractions.size)
    return bytes(np.ceil(255 * means).clip(0, 255).astype(np.uint8))


def _cut_window(
    actual: Array,
    expected: Array,
    ratios: Array,
    plane: tuple[int, ...],
    redact_text: Callable[[str], str],
) -> ValueWindow:
    """Return the values in `plane` around the largest of `ratios`."""
    start, lengths = list(unravel_index(int(ratios.argmax()), ratios)), [1] * ratios.ndim
    for axis, length in zip(plane[::-1], (_WINDOW_COLUMN_COUNT, _WINDOW_ROW_COUNT), strict=False):
        lengths[axis] = length = min(length, ratios.shape[axis])
        start[axis] = max(0, min(start[axis] - length // 2, ratios.shape[axis] - length))
    slices: Any = tuple(slice(first, first + n) for first, n in zip(start, lengths, strict=True))
    column_count = lengths[plane[-1]] if plane else 1
    blocks = [np.asarray(x[slices], x.dtype) for x in (actual, expected)]
    levels = _encode_levels(np.asarray(ratios[slices]))
    # The fewest digits at which each wrong value differs from the expected one.
    for digits in (4, 6, 9, 17):
        texts = [[format_element(x, index, digits) for index in range(x.size)] for x in blocks]
        if all(a != b or n <= TOLERANCE_LEVEL for a, b, n in zip(*texts, levels, strict=True)):
            break
    actual_rows, expected_rows = (
        tuple(
            tuple(map(redact_text, side[first : first + column_count]))
            for first in range(0, len(side), column_count)
        )
        for side in texts
    )
    return ValueWindow(tuple(start), actual_rows, expected_rows, levels)
