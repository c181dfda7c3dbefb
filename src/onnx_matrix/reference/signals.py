"""Fourier transforms and their windows."""

import math
from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .interpolation import shift_ties
from .registry import get_dtype, operator
from .simulation import FLOAT32_ROUNDOFF, Array, get_simulation
from .tensor import Tensor, get_format, make_rounded_tensor, sum_products, to_scalar

_FLOAT32 = np.dtype(np.float32)


def _compute_dft(x: Tensor, length: int, is_inverse: bool, is_onesided: bool) -> Tensor:
    """Return the `length`-point DFT along the second-last axis.

    The last axis holds the real part and optionally the imaginary part.
    """
    require(x.shape[-1] in (1, 2) and length > 0)
    signal = x.data[..., 0] + (1j * x.data[..., 1] if x.shape[-1] == 2 else 0)
    if is_inverse and is_onesided:
        y = spectrum = np.fft.irfft(signal, length)
        data = y[..., None]
    else:
        spectrum = (np.fft.ifft if is_inverse else np.fft.fft)(signal, length)
        y = spectrum[..., : length // 2 + 1] if is_onesided else spectrum
        data = np.stack([y.real, y.imag], -1)
    if simulation := get_simulation():
        # Each bin sums the whole row, so its error is relative to the row's root mean square.
        magnitude = np.linalg.norm(spectrum, axis=-1)[..., None, None] / math.sqrt(length)
        deviation = min(x.format.simulated_roundoff, FLOAT32_ROUNDOFF) * _estimate_growth(length)
        data = simulation.add_error(data, deviation, deviation * magnitude)
        return make_rounded_tensor(data, x.dtype, 0)
    require(x.data.size and length <= 4096)
    gain = 2 * (1 if is_inverse else length)
    # Bluestein's method, for a length that is not a power of two, squares the angles.
    return make_rounded_tensor(data, x.dtype, gain * x.error, 0, 16 + 4 * length, gain * x.max_abs)


def _estimate_growth(length: int) -> float:
    """Return the relative error of a transform of `length`, in unit roundoffs."""
    if length.bit_count() == 1:
        return 1 + math.log2(length) / 2
    # Bluestein's method and the direct sum round angles of up to `length` half turns.
    return 4 + length


@operator("DFT")
def dft(
    x: Tensor,
    length: Any = None,
    axis: Any = None,
    *,
    version: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    signal_axis = (1 if version < 20 else -2) if axis is None else to_scalar(axis)
    require(-x.rank <= signal_axis < x.rank - 1 and signal_axis != -1)
    require(not is_bounding() or (signal_axis % x.rank and not (onesided and inverse)))
    require(not onesided or x.shape[-1] == (2 if inverse else 1))
    size = x.shape[signal_axis]
    default_length = 2 * (size - 1) if onesided and inverse else size
    length = default_length if length is None else to_scalar(length)
    rows = x.with_data(np.moveaxis(x.data, signal_axis, -2))
    y = _compute_dft(rows, length, bool(inverse), bool(onesided))
    return y.with_data(np.moveaxis(y.data, -2, signal_axis))


@operator("STFT")
def stft(
    x: Tensor, step: Tensor, window: Any = None, length: Any = None, onesided: int = 1
) -> Tensor:
    require(not is_bounding() or (x.rank == 3 and (window or length)))
    x = x[..., None] if x.rank == 2 else x  # PyTorch exports a real signal without the last axis.
    require(x.rank == 3 and (not onesided or x.shape[-1] == 1))
    length = to_scalar(length) if length else window.shape[0] if window else x.shape[1]
    require(0 < length <= x.shape[1] and to_scalar(step) > 0)
    frames = x[
        :, np.arange(0, x.shape[1] - length + 1, to_scalar(step))[:, None] + np.arange(length)
    ]
    if window is not None:
        require(window.shape == (length,))
        frames = sum_products(np.multiply, 1, frames, window.reshape(length, 1))
    return _compute_dft(frames, length, False, bool(onesided))


def _convert_coefficients(data: Array, output_datatype: int, magnitude: float) -> Tensor:
    """Return `data` in `output_datatype`, after float32 arithmetic on terms of `magnitude`."""
    dtype, y = get_dtype(output_datatype), make_rounded_tensor(data, _FLOAT32, 0, 0, 2, magnitude)
    if get_format(dtype).is_float:
        return y.as_type(dtype)
    return Tensor(np.trunc(y.data).astype(dtype), dtype, 0, False)


def _compute_cosine_window(
    size: Tensor, weights: tuple[float, ...], periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    """Return the window of `size` that sums cosines with the coefficients `weights`."""
    count, dtype = to_scalar(size), get_dtype(output_datatype)
    require(1 < count < 4096 and get_format(dtype).is_float if is_bounding() else count >= 0)
    leave_open(
        count == 1 and not periodic, "ONNX's formula divides by zero for a symmetric window of 1."
    )
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    if simulation := get_simulation():
        angles = simulation.add_error(angles, FLOAT32_ROUNDOFF)
    data = sum(weight * np.cos(harmonic * angles) for harmonic, weight in enumerate(weights))
    if simulation:
        return _convert_coefficients(data, output_datatype, 1)
    return make_rounded_tensor(data, dtype, 1e-5)


@operator("HannWindow")
def hann_window(size: Tensor, **attributes: int) -> Tensor:
    return _compute_cosine_window(size, (0.5, -0.5), **attributes)


@operator("BlackmanWindow")
def blackman_window(size: Tensor, **attributes: int) -> Tensor:
    return _compute_cosine_window(size, (0.42, -0.5, 0.08), **attributes)


@operator("HammingWindow")
def hamming_window(
    size: Tensor, version: int, alpha: float = 0.54, beta: float = 0.46, **attributes: int
) -> Tensor:
    require(version < 29 or not is_bounding())
    weights = (25 / 46, -21 / 46) if version < 29 else (alpha, -beta)
    return _compute_cosine_window(size, weights, **attributes)


@operator("MelWeightMatrix")
def mel_weight_matrix(*inputs: Tensor, output_datatype: int = 1) -> Tensor:
    band_count, dft_length, sample_rate, low_hertz, high_hertz = map(to_scalar, inputs)
    require(band_count >= 0 and dft_length > 0 and sample_rate > 0 and 0 <= low_hertz <= high_hertz)
    leave_open(True, "ONNX does not give the bins at which MelWeightMatrix's triangles lie.")
    # As in ONNX's test case, the edges stop one step short of `high_hertz`, and lie on whole bins.
    edges = np.geomspace(700 + low_hertz, 700 + high_hertz, band_count + 2, endpoint=False)
    bins_per_hertz = (dft_length + 1) / sample_rate
    margin = 16 * FLOAT32_ROUNDOFF * edges
    bins = np.floor(np.maximum(shift_ties(edges, margin) - 700, 0) * bins_per_hertz)
    left, center, right = bins[:-2], bins[1:-1], bins[2:]
    indices = np.arange(dft_length // 2 + 1)[:, None]
    rising = (indices - left) / np.maximum(center - left, 1)
    falling = (right - indices) / np.maximum(right - center, 1)
    weights = np.where(indices == center, 1, np.where(indices < center, rising, falling))
    return _convert_coefficients(np.maximum(weights, 0), output_datatype, 0)
