"""Resize and Upsample."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .conditions import is_bounding, leave_open, require
from .interpolation import compute_cubic_weights, shift_ties, sum_weighted
from .quantization import round_and_saturate, truncate_and_saturate
from .registry import operator
from .simulation import FLOAT32_ROUNDOFF, Array, find_inexact, get_simulation
from .tensor import Tensor, make_rounded_tensor, normalize_axes, to_list

# A coordinate within this distance of a rounding boundary may round either way in float32.
BOUNDARY_MARGIN = 1e-3
_TIE_ERROR = 4 * FLOAT32_ROUNDOFF  # The largest relative error of a float32 coordinate.
_NEAREST_MODES: dict[str, Any] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATE_MODES = {
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners", "tf_crop_and_resize"),
}


class _Target(NamedTuple):
    """One axis of a Resize."""

    axis: int
    size: int  # The input length.
    length: int  # The output length.
    scale: float
    roi: list[float]  # The start and the end, for tf_crop_and_resize alone.

    @property
    def is_fractional(self) -> bool:
        """Whether `length` was rounded from `size * scale`."""
        tolerance = 1e-6 if is_bounding() else _TIE_ERROR * self.length
        return abs(self.size * self.scale - self.length) >= tolerance


def _scale_length(size: int, scale: float, roi: list[float]) -> int:
    """Return the output length of an axis of `size` for an element of the input `scales`."""
    require(scale > 0)
    exact_length, length = size * scale, int(np.float32(size) * np.float32(scale))
    if is_bounding():
        require(
            not roi
            and (exact_length % 1 == 0 or abs(exact_length % 1 - 0.5) < 0.5 - BOUNDARY_MARGIN)
        )
    leave_open(
        length != int(exact_length),
        "ONNX does not say in which precision Resize multiplies a length by its scale.",
    )
    leave_open(
        roi and length != int(exact_length * (roi[1] - roi[0])),
        "ONNX's text scales the roi of Resize, and its shape inference scales the whole axis.",
    )
    return length


def _find_targets(x: Tensor, inputs: Any, attributes: dict[str, Any]) -> Iterator[_Target]:
    """Yield each axis of `x` that the `inputs` roi, scales and sizes refer to."""
    # Before opset 13, an empty tensor stands for an omitted input.
    roi, scales, sizes = ([] if item is None else to_list(item) for item in inputs)
    axes = normalize_axes(attributes.get("axes", range(x.rank)), x.rank)
    old_lengths = [x.shape[axis] for axis in axes]
    policy = attributes.get("keep_aspect_ratio_policy", "stretch")
    require(bool(scales) != bool(sizes) and policy in ("stretch", "not_larger", "not_smaller"))
    is_cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    require(not is_cropped or len(roi) == 2 * len(axes))
    regions = [roi[index :: len(axes)] if is_cropped else [] for index in range(len(axes))]
    if scales:
        require(policy == "stretch" or not is_bounding())
        lengths = [_scale_length(*item) for item in zip(old_lengths, scales, regions, strict=True)]
    else:
        lengths, scales = (
            sizes,
            [n / m if m else 1 for n, m in zip(sizes, old_lengths, strict=True)],
        )
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            leave_open(
                any(abs(n * scales[0] % 1 - 0.5) <= BOUNDARY_MARGIN for n in old_lengths)
                and (is_bounding() or find_inexact(scales[0], 11)),
                "Rounding errors decide a length that keep_aspect_ratio_policy puts at a tie.",
            )
            lengths = [math.floor(n * scales[0] + 0.5 + 1e-9) for n in old_lengths]
    yield from map(_Target, axes, old_lengths, lengths, scales, regions, strict=True)


def _resolve_scale(target: _Target, mode: str) -> _Target:
    """Return `target` with the scale that its coordinates use in the coordinate `mode`."""
    if not target.is_fractional:
        return target
    if mode in ("align_corners", "tf_crop_and_resize") or (
        mode == "pytorch_half_pixel" and target.length == 1
    ):
        require(not is_bounding())  # Earlier releases of ONNX tested the fractional length.
        return target
    uses_lengths = leave_open(
        True,
        "ONNX's text defines Resize's scale as the ratio of the lengths, and its test cases use "
        "the scale that the output length was rounded from.",
        2,
    )
    return target._replace(scale=target.length / target.size) if uses_lengths else target


def _compute_coordinates(target: _Target, mode: str) -> tuple[Array, Array]:
    """Return the input coordinate of each output element, and where float32 gives it exactly."""
    _, size, length, scale, roi = target
    indices = np.arange(length)
    if mode in ("align_corners", "tf_crop_and_resize"):
        leave_open(
            length == 1 < size and not roi,
            "Resize's formula for align_corners divides by zero for an output length of 1.",
        )
        start, end = roi or (0, 1)
        fraction = indices / (length - 1) if length > 1 else np.full(1, 0.5 * bool(roi))
        coordinates = (start + fraction * (end - start)) * (size - 1)
        is_simple = not find_inexact(np.array([start, end]), 8).any()
        is_exact = (fraction == 0) | (fraction == 1) | (size == 1)
        if not roi and size > 1 < length:
            is_exact |= _find_exact_quotients(indices, (length - 1) / (size - 1))
        return coordinates, (coordinates == 0) | (is_exact & is_simple)
    if mode == "asymmetric":
        return indices / scale, _find_exact_quotients(indices, scale) | (indices == 0)
    if mode == "pytorch_half_pixel" and length == 1:
        return np.zeros(1), np.ones(1, bool)
    is_exact = _find_exact_quotients(indices + 0.5, scale)
    if mode == "tf_half_pixel_for_nn":
        require(not is_bounding())
        return (indices + 0.5) / scale, is_exact
    offset = size / 2 * (1 - length / (size * scale)) if mode == "half_pixel_symmetric" else 0
    return offset + (indices + 0.5) / scale - 0.5, is_exact & (offset == 0)


def _find_exact_quotients(dividends: Array, divisor: float) -> Array:
    """Return where float32 gives `dividends / divisor` exactly, even through the reciprocal."""
    products = dividends.astype(np.float32) * (np.float32(1) / np.float32(divisor))
    return (products == dividends / divisor) & ~find_inexact(divisor, 11)


def _shift_coordinates(coordinates: Array, is_exact: Array, target: _Target) -> Array:
    """Return `coordinates` with each near-tie made a tie, which a sample moves to either side."""
    if is_bounding():
        return coordinates
    ties = np.rint(2 * coordinates) / 2
    is_tie = np.abs(coordinates - ties) <= _TIE_ERROR * target.size
    margin = BOUNDARY_MARGIN * (is_tie & ~is_exact)
    return shift_ties(np.where(is_tie, ties, coordinates), margin, target.axis)


def _select_nearest(
    x: Tensor, target: _Target, coordinates: Array, is_exact: Array, mode: str, nearest_mode: str
) -> Tensor:
    """Return the elements of `x` nearest to `coordinates` along the axis of `target`."""
    shifted = _shift_coordinates(coordinates, is_exact, target)
    low, nearest, high = (
        np.clip(_NEAREST_MODES[nearest_mode](shifted + offset), 0, target.size - 1)
        for offset in (-BOUNDARY_MARGIN, 0, BOUNDARY_MARGIN)
    )
    if is_bounding():
        is_dyadic = math.frexp(target.scale)[0] == 0.5 and ("half" in mode or mode == "asymmetric")
        require(is_dyadic or ((low == high) | (coordinates == 0)).all())
    return x.with_data(x.data.take(nearest.astype(int), target.axis))


def _interpolate_axis(
    x: Tensor, target: _Target, coordinates: Array, is_exact: Array, mode: str, attributes: Any
) -> Tensor:
    """Return `x` sampled at `coordinates` along the axis of `target`, in linear or cubic `mode`."""
    axis, size = target.axis, target.size
    filter_scale = min(1, target.scale) if attributes.get("antialias") else 1
    leave_open(
        target.roi and attributes.get("antialias") and (is_bounding() or target.roi != [0, 1]),
        "ONNX does not say whether Resize's antialiasing filter depends on the roi.",
    )
    is_beyond = (coordinates < 0) | (coordinates > size - 1)
    if (simulation := get_simulation()) and not is_exact.all():
        # The error of the scale is common to all coordinates.
        gain = simulation.add_error(np.ones(1), FLOAT32_ROUNDOFF / 2)
        deviation = FLOAT32_ROUNDOFF * (np.abs(coordinates) + 1 + size * bool(target.roi) / 2)
        perturbed = simulation.add_error(coordinates * gain, 0, deviation)
        coordinates = np.where(is_exact, coordinates, perturbed)
    radius = math.ceil((2 if mode == "cubic" else 1) / filter_scale)
    taps = np.floor(coordinates)[:, None] + np.arange(1 - radius, radius + 1)
    distance = (taps - coordinates[:, None]) * filter_scale
    if mode == "cubic":
        weights = compute_cubic_weights(distance, attributes.get("cubic_coeff_a", -0.75))
    else:
        weights = np.maximum(0, 1 - np.abs(distance))
    if attributes.get("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < size))
    total = weights.sum(1)
    if target.roi:
        total = np.where(is_beyond if is_bounding() else total == 0, 1, total)
    require(not is_bounding() or (np.abs(total) > 0.1).all())
    weights, indices = weights / total[:, None], np.clip(taps, 0, size - 1).astype(int)

    def sum_taps(data: Array) -> Array:
        columns = weights.T.reshape(2 * radius, -1, *[1] * (x.rank - 1 - axis))
        return sum(data.take(i, axis) * w for i, w in zip(indices.T, columns, strict=True))

    if simulation:
        return sum_weighted(sum_taps, 2 * radius, x)
    require(x.format.is_float)
    gain = float(np.abs(weights).sum(1).max())
    # A coordinate is rounded at the magnitude of the axis length.
    return make_rounded_tensor(
        sum_taps(x.data), x.dtype, gain * x.error, 0, 8 + 4 * size, gain * x.max_abs
    )


def _round_to_integers(y: Tensor, dtype: Any) -> Tensor:
    """Return the interpolated values `y` in the integer `dtype`."""
    is_rounded = leave_open(True, "ONNX does not say how Resize rounds interpolated integers.", 2)
    return round_and_saturate(y, 0, dtype) if is_rounded else truncate_and_saturate(y, dtype)


def _choose_legacy_modes(mode: str, scales: list[float]) -> tuple[str, list[str]]:
    """Return the coordinate mode and each axis's nearest mode, for a version before 11."""
    is_repetition = mode == "nearest" and all(scale % 1 == 0 for scale in scales)
    reading = leave_open(
        not is_repetition and set(scales) != {1},
        "Before opset 11, ONNX does not give the coordinates at which Resize and Upsample sample.",
        3,
    )
    if reading == 2:
        return "half_pixel", ["round_prefer_floor"] * len(scales)
    if reading == 1:
        return "asymmetric" if mode == "nearest" else "align_corners", ["floor"] * len(scales)
    return "asymmetric", ["ceil" if scale < 1 else "floor" for scale in scales]


@operator("Resize", "Upsample")
def resize(
    x: Tensor, *inputs: Any, version: int, mode: str = "nearest", **attributes: Any
) -> Tensor:
    require(
        not is_bounding()
        or (x.data.size and (mode != "nearest" or not attributes.get("antialias")))
    )
    mode = mode.removeprefix("bi") if version < 11 else mode
    coordinate_mode = attributes.get("coordinate_transformation_mode", "half_pixel")
    require(
        x.rank and mode in ("nearest", "linear", "cubic") and coordinate_mode in _COORDINATE_MODES
    )
    nearest_modes = [attributes.get("nearest_mode", "round_prefer_floor")] * x.rank
    if version < 11:
        scales = to_list(inputs[0]) if inputs else attributes.get("scales")
        scales = scales or [1, 1, attributes["height_scale"], attributes["width_scale"]]
        require(mode == "nearest" or not is_bounding())
        coordinate_mode, nearest_modes = _choose_legacy_modes(mode, scales)
        inputs = (None, scales)
    targets = list(_find_targets(x, (*inputs, None, None, None)[:3], attributes))
    if not all(target.length for target in targets):
        require(not is_bounding())
        lengths = {target.axis: target.length for target in targets}
        return x.with_data(
            np.zeros([lengths.get(i, n) for i, n in enumerate(x.shape)], x.data.dtype)
        )
    y, is_outside = x, np.zeros([1] * x.rank, bool)
    for target in targets:
        require(target.length > 0 and (target.length < 4096 or not is_bounding()))
        if version >= 11:
            target = _resolve_scale(target, coordinate_mode)
        if target.scale == 1 and target.roi in ([], [0, 1]):
            continue
        coordinates, is_exact = _compute_coordinates(target, coordinate_mode)
        if target.roi:
            if is_bounding():
                inner = coordinates[1:-1] if target.length > 1 else coordinates
                distances = np.minimum(np.abs(inner), np.abs(inner - target.size + 1))
                require((distances > BOUNDARY_MARGIN).all() and target.size > 1)
            shifted = _shift_coordinates(coordinates, is_exact, target)
            is_beyond = (shifted < 0) | (shifted > target.size - 1)
            is_outside = is_outside | is_beyond.reshape(-1, *[1] * (x.rank - 1 - target.axis))
        if mode != "nearest":
            y = _interpolate_axis(y, target, coordinates, is_exact, mode, attributes)
        elif version < 11 and target.scale % 1 == 0:
            y = y.with_data(y.data.repeat(int(target.scale), target.axis))
        else:
            nearest_mode = nearest_modes[target.axis]
            y = _select_nearest(y, target, coordinates, is_exact, coordinate_mode, nearest_mode)
    y = y if y.dtype == x.dtype else _round_to_integers(y, x.dtype)
    if coordinate_mode != "tf_crop_and_resize":
        return y
    require(x.format.is_float or not is_bounding())
    fill = x.coerce_operand(attributes.get("extrapolation_value", 0))
    return y.with_data(np.where(is_outside, fill.data, y.data), fill)
