"""Convolution and pooling operators."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .geometry import Window as Window
from .geometry import check_pads, split_padding
from .reductions import compute_root
from .registry import OPERATORS, operator
from .simulation import Array
from .tensor import Function, Tensor, sum_products, to_list

_MAX_PATCH_ELEMENTS = 1 << 20  # A convolution unfolds about this many elements at a time.


def _convolve(function: Function, term_count: int, x: Tensor, w: Tensor, bias: Any) -> Tensor:
    """Return `function` of `x` and `w` plus `bias`. Winograd's method makes floats inexact."""
    if x.format.is_float and not is_bounding():
        x = Tensor(x.data, x.dtype, 0, False)
    y = sum_products(function, term_count, x, w)
    if bias is not None:
        require(bias.shape == y.shape[1:2])
        y = y + bias.reshape(-1, *[1] * (y.rank - 2))
    return y.as_inexact() if y.format.is_float and is_bounding() else y


@operator("Conv")
def conv(x: Tensor, w: Tensor, bias: Any = None, group: int = 1, **attributes: Any) -> Tensor:
    window, term_count = Window(x.shape[2:], w.shape[2:], **attributes), math.prod(w.shape[1:])
    require(x.shape[1] == group * w.shape[1] and w.shape[0] % group == 0 and w.data.size)
    rank, (row_count, *row_shape) = window.rank, window.output_shape
    row_step = max(1, _MAX_PATCH_ELEMENTS // (group * term_count * math.prod(row_shape)))
    batch_step = max(1, row_step // row_count)

    def convolve_data(data: Array, filters: Array) -> Array:
        y = np.empty((len(data), len(filters), *window.output_shape), data.dtype)
        filters = filters.reshape(group, -1, term_count)
        for start in range(0, len(data), batch_step):
            batch = slice(start, start + batch_step)
            view = window.view_patches(window.pad_input(data[batch]))
            for row in range(0, row_count, row_step):
                rows = (batch, slice(None), slice(row, row + row_step))
                patches = np.moveaxis(view[:, *rows[1:]], range(-rank, 0), range(2, 2 + rank))
                columns = np.ascontiguousarray(patches).reshape(len(view), group, term_count, -1)
                y[rows] = (filters @ columns).reshape(y[rows].shape)
        return y

    return _convolve(convolve_data, term_count, x, w, bias)


def _add_patches(y: Array, patches: Array, strides: Any, dilations: Any) -> None:
    """Overlap-add `patches`, of shape [N, C, *kernel, *windows], into the image `y`."""
    rank = y.ndim - 2
    for tap in itertools.product(*map(range, patches.shape[2 : 2 + rank])):
        axes = zip(tap, dilations, strides, patches.shape[2 + rank :], strict=True)
        y[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))] += patches[
            :, :, *tap
        ]


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor, w: Tensor, bias: Any = None, *, version: int, group: int = 1, **attributes: Any
) -> Tensor:
    rank, kernel, padding = x.rank - 2, w.shape[2:], attributes.get("auto_pad", "NOTSET")
    strides, dilations = (attributes.get(key, [1] * rank) for key in ("strides", "dilations"))
    output_padding, pads = (
        attributes.get("output_padding", [0] * rank),
        attributes.get("pads", [0] * 2 * rank),
    )
    require(rank > 0 and x.shape[1] == w.shape[0] and x.shape[1] % group == 0)
    require(
        w.data.size and all(x.shape[1:]) and tuple(attributes.get("kernel_shape", kernel)) == kernel
    )
    require(len(pads) == 2 * rank and min(*pads, *output_padding) >= 0)
    pads, output_shape = check_pads(pads, padding, attributes), attributes.get("output_shape")
    uncropped_shape, crop_slices = [], []
    axes = zip(x.shape[2:], kernel, strides, dilations, output_padding, strict=True)
    for axis, (size, taps, stride, dilation, end_padding) in enumerate(axes):
        length = stride * (size - 1) + end_padding + (taps - 1) * dilation + 1
        low, high = pads[axis], pads[rank + axis]
        if output_shape or padding.startswith("SAME"):
            # Some exporters include the batch and the channels in output_shape.
            requested_size = output_shape[axis - rank] if output_shape else size * stride
            total = length - requested_size
            if is_bounding():
                require(requested_size >= size)  # ONNX's shape inference takes no smaller output.
                require(total >= 0 and not (end_padding and padding != "NOTSET"))
            leave_open(
                total < (-1 if output_shape else 0),
                "ONNX does not say how ConvTranspose reaches a size that needs negative pads.",
            )
            is_swapped = leave_open(
                version < 11 and total > 0 and total % 2,
                "Before opset 11, ONNX gives both sides for ConvTranspose's odd pad.",
                2,
            )
            low = split_padding(max(total, 0), (padding == "SAME_UPPER") != is_swapped)[0]
            high = total - low
        require(end_padding < max(stride, 1 if is_bounding() else dilation) and low + high < length)
        uncropped_shape.append(max(length, length - high))
        crop_slices.append(slice(low, length - high))
    batch, group_channels = x.shape[0], x.shape[1] // group
    image_shape = (batch, group * w.shape[1])
    tap_size = math.prod((*image_shape, *kernel[1:], *x.shape[2:]))
    tap_step = max(1, _MAX_PATCH_ELEMENTS // max(1, tap_size))

    def convolve_data(data: Array, filters: Array) -> Array:
        rows = data.reshape(batch, group, group_channels, math.prod(x.shape[2:]))
        y: Array = np.zeros((*image_shape, *uncropped_shape))
        for start in range(0, kernel[0], tap_step):
            taps = filters[:, :, start : start + tap_step]
            patches = taps.reshape(group, group_channels, -1).swapaxes(1, 2) @ rows
            patches = patches.reshape(*image_shape, *taps.shape[2:], *x.shape[2:])
            _add_patches(y[:, :, start * dilations[0] :], patches, strides, dilations)
        return y[(..., *crop_slices)]

    # With a stride, only some of the taps reach each output element.
    tap_count = math.prod(kernel) / (1 if is_bounding() else math.prod(strides))
    return _convolve(convolve_data, math.ceil(group_channels * tap_count), x, w, bias)


@operator("Col2Im")
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any) -> Tensor:
    window = Window(to_list(image_shape), to_list(block_shape), **attributes)
    taps = math.prod(window.kernel)
    require(x.rank == 3 and x.shape[2] == math.prod(window.output_shape))
    require(not is_bounding() or (x.data.size and x.format.is_float and window.rank >= 2))
    crop_slices = [
        slice(low, low + size) for (low, _), size in zip(window.pads, window.sizes, strict=True)
    ]

    def sum_columns(data: Array) -> Array:
        patches = data.reshape(len(data), x.shape[1] // taps, *window.kernel, *window.output_shape)
        y: Array = np.zeros((*patches.shape[:2], *window.padded_shape), data.dtype)
        _add_patches(y, patches, window.strides, window.dilations)
        return y[(..., *crop_slices)]

    return sum_products(sum_columns, taps, x)


def _make_pool_window(
    x: Tensor, kernel: Sequence[int], version: int, attributes: dict[str, Any], needs_input: bool
) -> Window:
    """Return a pool's Window. `needs_input` is false if a window of padding alone has a result."""
    window = Window(x.shape[2:], kernel, version=version, **attributes)
    has_large_pad = any(max(pads) >= taps for pads, taps in zip(window.pads, kernel, strict=True))
    require(not is_bounding() or (x.shape[1] and not has_large_pad))
    leave_open(
        (needs_input or is_bounding())
        and (has_large_pad or max(window.dilations) > 1)
        and not window.count_elements().all(),
        "ONNX does not give the result of pooling a window that holds only padding.",
    )
    return window


def _sum_windows(x: Tensor, window: Window) -> Tensor:
    """Return the sum of `x` in each window."""
    tap_count = math.prod(window.kernel)
    # `Tensor.sum` simulates the drift of a long sum of equal terms, but unfolds the input.
    is_long = tap_count >= math.prod(window.output_shape) and window.strides == list(window.kernel)
    if is_bounding() or is_long or max(window.output_shape) == 1:
        return x.with_data(window.extract_patches(x.data)).sum([-1], False)
    return sum_products(
        lambda data: window.reduce_patches(np.add, window.pad_input(data)), tap_count, x
    )


def _check_maxima(y: Tensor) -> Tensor:
    """Return the maxima `y`, which are open if one is NaN."""
    has_nan = y.format.is_float and np.isnan(y.data).any()
    leave_open(has_nan, "ONNX does not say whether max pooling propagates a NaN.")
    return y


@operator("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    output_count: int,
    storage_order: int = 0,
    version: int = 22,
    **attributes: Any,
) -> list[Tensor]:
    window = _make_pool_window(x, kernel_shape, version, attributes, True)
    padded = window.pad_input(x.data, -np.inf if x.format.is_float else x.format.low)
    y = _check_maxima(x.with_data(window.reduce_patches(np.maximum, padded)))
    if output_count == 1:
        return [y]
    require(not is_bounding() or y.max_abs < math.inf)
    plane_count, plane_size = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    leave_open(
        storage_order and plane_count != 1,
        "ONNX does not say whether MaxPool's storage_order applies to the batch and the channels.",
    )
    plane = np.arange(plane_size).reshape(1, 1, *x.shape[2:], order="F" if storage_order else "C")
    indices = window.extract_patches(plane, -1)
    is_maximum = window.extract_patches(x.data) >= y.data[..., None] - 2.0 * x.tolerance
    is_maximum &= indices >= 0
    if leave_open(
        (is_maximum.sum(-1) > 1).any(),
        "ONNX does not say which index MaxPool returns for equal maxima.",
        2,
    ):
        is_maximum, indices = is_maximum[..., ::-1], indices[..., ::-1]
    offsets = plane_size * np.arange(plane_count).reshape(*x.shape[:2], *[1] * window.rank)
    max_indices = np.take_along_axis(indices, is_maximum.argmax(-1)[..., None], -1)[..., 0]
    return [y, Tensor.from_array(max_indices + offsets, np.int64)]


@operator("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    version: int = 22,
    **attributes: Any,
) -> Tensor:
    window = _make_pool_window(x, kernel_shape, version, attributes, not count_include_pad)
    counts, tap_count = window.count_elements(count_include_pad), math.prod(kernel_shape)
    if leave_open(
        count_include_pad and (counts < tap_count).any(),
        "ONNX does not say whether count_include_pad counts what a ceil_mode window overhangs.",
        2,
    ):
        counts = np.full_like(counts, tap_count)
    return (_sum_windows(x, window) / Tensor(counts, x.dtype)).as_inexact()


def _compute_power(x: Tensor, p: float) -> Tensor:
    """Return |x| ** p."""
    return x.apply_smooth(lambda value: np.abs(value) ** p, 0)


@operator("LpPool")
def lp_pool(
    x: Tensor, kernel_shape: Sequence[int], p: int = 2, version: int = 22, **attributes: Any
) -> Tensor:
    window = _make_pool_window(x, kernel_shape, version, attributes, False)
    if is_bounding():
        patches = x.with_data(window.extract_patches(x.data))
        return compute_root(_compute_power(patches, p).sum([-1], False), p)
    return compute_root(_sum_windows(_compute_power(x, p), window), p)


def _get_spatial_axes(x: Tensor) -> tuple[int, ...]:
    """Return the axes of `x` from 2 on. Raise UndefinedError if it has none or an empty image."""
    require(x.rank >= 3 and all(x.shape[1:]))
    return tuple(range(2, x.rank))


OPERATORS.update(
    GlobalAveragePool=lambda x: x.mean(_get_spatial_axes(x)),
    GlobalMaxPool=lambda x: _check_maxima(
        x.with_data(x.data.max(_get_spatial_axes(x), keepdims=True))
    ),
    GlobalLpPool=lambda x, p=2: compute_root(_compute_power(x, p).sum(_get_spatial_axes(x)), p),
)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Any = None,
    *,
    kernel_shape: Sequence[int],
    **attributes: Any,
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = attributes.get("strides", [1] * rank), attributes.get("pads", [0] * 2 * rank)
    axes = zip(x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
    default_shape = (*x.shape[:2], *((n - 1) * s + k - low - high for n, s, k, low, high in axes))
    shape = tuple(to_list(output_shape)) if output_shape else default_shape
    require(indices.shape == x.shape and indices.data.min(initial=0) >= 0)
    require(
        not is_bounding() or (not output_shape and np.unique(indices.data).size == x.data.size > 0)
    )
    is_padded = leave_open(
        shape != default_shape
        and all(n >= m for n, m in zip(shape, default_shape, strict=True))
        and indices.data.max(initial=0) < math.prod(default_shape),
        "ONNX does not say whether MaxUnpool's indices refer to output_shape or to the default.",
        2,
    )
    y = np.zeros(default_shape if is_padded else shape)
    y.reshape(-1)[indices.data] = x.data
    leave_open(
        not np.array_equal(y.reshape(-1)[indices.data], x.data, True),
        "ONNX does not say which value MaxUnpool keeps for a repeated index.",
    )
    return x.with_data(np.pad(y, [(0, n - m) for n, m in zip(shape, y.shape, strict=True)]))
