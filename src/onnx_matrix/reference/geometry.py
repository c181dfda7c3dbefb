"""The geometry of a window that slides over an image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .simulation import Array


class Window:
    """The geometry of `kernel` sliding over the spatial `sizes`, from a node's `attributes`.

    `attributes` may include the `version` of a pool's schema. The constructor raises UndefinedError
    if the geometry is invalid, and outside a simulation if it is unspecified.
    """

    def __init__(self, sizes: Sequence[int], kernel: Sequence[int], **attributes: Any) -> None:
        rank = self.rank = len(sizes)
        self.sizes, self.kernel = sizes, kernel
        self.strides = attributes.get("strides", [1] * rank)
        self.dilations = attributes.get("dilations", [1] * rank)
        pads, padding = attributes.get("pads", [0] * 2 * rank), attributes.get("auto_pad", "NOTSET")
        require(rank and len(kernel) == len(self.strides) == len(self.dilations) == rank)
        require(len(pads) == 2 * rank and min(*sizes, *kernel) > 0 and min(pads) >= 0)
        require(list(attributes.get("kernel_shape", kernel)) == list(kernel))
        is_ceil = attributes.get("ceil_mode")
        require(padding == "NOTSET" or not is_bounding() or not is_ceil)
        pads = check_pads(pads, padding, attributes)
        self.pads, self.output_shape, self.padded_shape = [], [], []
        for axis, (size, stride) in enumerate(zip(sizes, self.strides, strict=True)):
            dilated_size = (kernel[axis] - 1) * self.dilations[axis] + 1
            low, high = pads[axis], pads[rank + axis]
            if padding.startswith("SAME"):
                total = (math.ceil(size / stride) - 1) * stride + dilated_size - size
                # Half of -1 is no padding in every runtime.
                leave_open(
                    total < (0 if is_bounding() else -1),
                    "ONNX does not say whether auto_pad crops the input if the stride is large.",
                )
                low, high = split_padding(max(total, 0), padding == "SAME_UPPER")
            steps = (size + low + high - dilated_size) / stride
            count = math.floor(steps) + 1
            if is_ceil and steps % 1 and not padding.startswith("SAME"):
                count += 1 - leave_open(
                    padding == "VALID",
                    "ONNX's text ignores ceil_mode if auto_pad is VALID, and its shape inference "
                    "does not.",
                    2,
                )
            if is_ceil and (count - 1) * stride >= size + low:
                leave_open(
                    is_bounding() or attributes.get("version", 22) < 22,
                    "Before opset 22, ONNX does not say whether ceil_mode keeps a window that "
                    "starts beyond the input.",
                )
                count -= 1
            require(count > 0 and (steps >= 0 or not is_bounding()))
            self.pads.append((low, high))
            self.output_shape.append(count)
            self.padded_shape.append(max(size + low + high, (count - 1) * stride + dilated_size))

    def pad_input(self, x: Array, padding: float = 0, ceil_padding: float | None = None) -> Array:
        """Return `x` with `padding` in the pads, and `ceil_padding` in what ceil_mode adds."""
        if list(x.shape[2:]) == self.padded_shape:
            return x
        padded: Array = np.full((*x.shape[:2], *self.padded_shape), padding, x.dtype)
        padded[
            (..., *(slice(low, low + n) for (low, _), n in zip(self.pads, self.sizes, strict=True)))
        ] = x
        for axis, (size, pads) in enumerate(zip(self.sizes, self.pads, strict=True), 2):
            if ceil_padding is not None:
                padded.swapaxes(0, axis)[size + sum(pads) :] = ceil_padding
        return padded

    def view_patches(self, padded: Array) -> Array:
        """Return a view of the result of `pad_input`, as [N, C, *output_shape, *kernel]."""
        steps = zip(padded.strides[2:] * 2, (*self.strides, *self.dilations), strict=True)
        strides = (*padded.strides[:2], *map(math.prod, steps))
        shape = (*padded.shape[:2], *self.output_shape, *self.kernel)
        return np.lib.stride_tricks.as_strided(padded, shape, strides, writeable=False)

    def extract_patches(
        self, x: Array, padding: float = 0, ceil_padding: float | None = None
    ) -> Array:
        """Return the elements of `x` in each window, as [N, C, *output_shape, taps].

        `padding` fills the pads, and `ceil_padding` what ceil_mode adds beyond them.
        """
        view = self.view_patches(self.pad_input(x, padding, ceil_padding))
        return view.reshape(*view.shape[: 2 + self.rank], math.prod(self.kernel))

    def reduce_patches(self, function: np.ufunc, padded: Array) -> Array:
        """Reduce each window of the result of `pad_input` with `function`, one axis at a time."""
        axes = zip(self.kernel, self.dilations, self.strides, self.output_shape, strict=True)
        for axis, (tap_count, dilation, stride, count) in enumerate(axes, 2):
            first, *others = (
                padded[(slice(None),) * axis + (slice(start, start + count * stride, stride),)]
                for start in range(0, tap_count * dilation, dilation)
            )
            padded = first.copy()
            for other in others:
                function(padded, other, out=padded)
        return padded

    def count_elements(self, count_include_pad: int = 0) -> Array:
        """Return the number of input elements in each window, optionally counting the pads."""
        ones = np.ones((1, 1, *self.sizes))
        return self.reduce_patches(np.add, self.pad_input(ones, count_include_pad, 0))


def check_pads(pads: Sequence[int], padding: str, attributes: dict[str, Any]) -> Sequence[int]:
    """Return `pads`, or zeros if the auto_pad value `padding` replaces them."""
    if padding == "NOTSET":
        return pads
    require(padding in ("VALID", "SAME_UPPER", "SAME_LOWER"))
    # Exporters write pads of zero beside auto_pad.
    leave_open(
        "pads" in attributes and (is_bounding() or any(pads)),
        "ONNX does not say whether pads or auto_pad applies if a node has both.",
    )
    return [0] * len(pads)


def split_padding(total: int, is_upper: bool) -> tuple[int, int]:
    """Return the pads at both ends, with the odd element of `total` last if `is_upper`."""
    low = total // 2 if is_upper else total - total // 2
    return low, total - low
