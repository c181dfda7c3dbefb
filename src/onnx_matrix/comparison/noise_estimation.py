"""Derive a tensor's `Noise` from samples of its rounding, or assume one where there are none."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np

from onnx_matrix.comparison.degenerate_outputs import iterate_leaves
from onnx_matrix.comparison.noise import (
    Noise,
    compute_gain_weights,
    compute_scores,
    compute_statistics,
    describe_independent_errors,
    list_slice_axes,
)
from onnx_matrix.comparison.rule import Array
from onnx_matrix.comparison.tensors import describe_value
from onnx_matrix.comparison.ties import find_ties
from onnx_matrix.comparison.tolerance import (
    MASK_MAGNITUDE,
    compute_rms,
    find_nonfinite_errors,
    is_inexact,
    widen_tensor,
)

UNIT_ROUNDOFFS = {
    "float32": 2.0**-24,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "quantized": 2.0**-6,
}
# By chance, eight samples give a quarter of the true deviation for one element in 10,000.
_MAX_UNDERESTIMATE = 4
# An element whose deviation is above this part of its value may have hit a bound, as in Relu.
_MAX_LINEAR_DEVIATION = 0.1
_MAX_BOUND_ROUNDOFFS = 64  # Such an element's deviation, relative to the tensor, is below this.
_MIN_SLICE_VALUES = 4  # Fewer do not show the scale of their slice.
_STEP_DEVIATION = 1 / 4  # In steps. It lets any one quantized value round to the adjacent step.
# The same for a value that is too far from a tie to do so. One such value is still no mismatch.
_SETTLED_STEP_DEVIATION = 1 / 24


class Quantization(IntEnum):
    """How the quantizations before a tensor make its samples differ."""

    NONE = 0
    FIRST = 1  # It is the result of the first, so only values near a tie differ, by one step.
    PROPAGATED = 2


def estimate_noise(
    exact: Any,
    samples: Sequence[Any],
    precision: str,
    quantization: Quantization,
    fixed_samples: Sequence[Any] = (),
) -> Any:
    """Return a `Noise` for each tensor of the value `exact`, in the same structure.

    `samples` are that value with rounding simulated. With none, the noise is that of one rounding.
    `precision` is the narrowest float type that computes it. `fixed_samples` are samples in which
    each decision is the exact run's, if some of `samples` have turned one.
    """
    similar = [sample for sample in samples if describe_value(sample) == describe_value(exact)]
    fixed_samples = [x for x in fixed_samples if describe_value(x) == describe_value(exact)]
    if len(similar) < len(samples):
        sizes = [sum(map(np.size, iterate_leaves(value))) for value in (exact, *samples)]
        noise = estimate_noise(
            exact, similar or fixed_samples, precision, quantization, fixed_samples
        )
        size_range = (min(sizes), max(sizes))
        return map_noise(noise, lambda item, _: item._replace(size_range=size_range), exact)
    if isinstance(exact, list | dict):
        parts = {
            key: estimate_noise(exact[key], [x[key] for x in samples], precision, quantization)
            for key in (exact if isinstance(exact, dict) else range(len(exact)))
        }
        return parts if isinstance(exact, dict) else list(parts.values())
    if not isinstance(exact, np.ndarray) or not exact.size:
        return Noise()
    has_steps = quantization and exact.dtype.name not in ("int64", "uint64", "bool", "object")
    if not has_steps and not (is_inexact(exact) and exact.dtype.itemsize > 1):
        is_tie = np.asarray(np.any([sample != exact for sample in samples], axis=0))
        return (
            Noise(is_unstable=is_tie, ties=find_ties(exact, samples)) if is_tie.any() else Noise()
        )
    roundoff = UNIT_ROUNDOFFS[precision]
    with np.errstate(all="ignore"):
        noise = _estimate_tensor_noise(exact, samples, roundoff, quantization)
        if not fixed_samples:
            return noise
        fixed_noise = _estimate_tensor_noise(exact, fixed_samples, roundoff, quantization)
    return noise._replace(ties=find_ties(exact, samples, fixed_noise))


def exclude_open_elements(noise: Any, exact: Any, arbitrary: Any) -> Any:
    """Return `noise` without the elements in which the tensors `exact` and `arbitrary` differ."""
    if not isinstance(noise, Noise) or describe_value(exact) != describe_value(arbitrary):
        return noise
    is_open = np.asarray((exact != arbitrary) & ((exact == exact) | (arbitrary == arbitrary)))
    if not is_open.any():
        return noise
    if noise.deviations is None:
        return noise._replace(
            is_unstable=is_open if noise.is_unstable is None else is_open | noise.is_unstable
        )
    return noise._replace(deviations=np.where(is_open, np.inf, noise.deviations))


def assume_noise(expected: Any, precision: str, derived: Any = None) -> Any:
    """Return, like `estimate_noise`, errors that cost a third of the digits of `precision`.

    Where the `derived` noise of the same value is larger, it is kept.
    """
    deviation, has_derived = get_assumed_deviation(precision), derived is not None

    def raise_deviations(noise: Noise, tensor: Any) -> Noise:
        if noise.deviations is None:
            has_steps = precision == "quantized" and np.asarray(tensor).dtype.name.endswith("int8")
            if not has_steps:
                return noise
        magnitudes = np.abs(np.nan_to_num(widen_tensor(tensor), posinf=0, neginf=0))
        unmasked = magnitudes[magnitudes < MASK_MAGNITUDE]
        rms: Any = compute_rms(unmasked) if unmasked.size else 0
        floor = _STEP_DEVIATION if noise.deviations is None else noise.deviations
        if has_derived and precision != "quantized" and noise.deviations is not None:
            # Scores that share a tensor with coordinates do not have the error of those.
            scaled = floor * UNIT_ROUNDOFFS[precision] / UNIT_ROUNDOFFS["float32"] / deviation
            local = _MAX_UNDERESTIMATE * _compute_least_slice_mean(magnitudes, magnitudes > 0)
            max_rms = np.maximum(local, scaled)
            rms = np.minimum(rms, max_rms)
        deviations = np.maximum(floor, deviation * (magnitudes + rms) / 2)
        return noise._replace(deviations=deviations)

    derived = (
        estimate_noise(expected, [], "float32", Quantization.NONE) if derived is None else derived
    )
    with np.errstate(all="ignore"):
        return map_noise(derived, raise_deviations, expected)


def get_assumed_deviation(precision: str) -> float:
    """Return the relative error that a whole model is assumed to have at `precision`."""
    return float(UNIT_ROUNDOFFS[precision] ** (2 / 3))


def map_noise(noise: Any, function: Any, value: Any) -> Any:
    """Return the structure `noise` with `function(item, tensor)` for each item, given `value`."""
    if isinstance(noise, list):
        return [map_noise(item, function, part) for item, part in zip(noise, value, strict=True)]
    if isinstance(noise, dict):
        return {key: map_noise(item, function, value[key]) for key, item in noise.items()}
    return function(noise, value)


def _estimate_tensor_noise(
    exact: Array, samples: Sequence[Array], roundoff: float, quantization: Quantization
) -> Noise:
    """Return the noise of the numeric tensor `exact`."""
    expected = widen_tensor(exact)
    magnitudes = np.abs(np.where(np.isfinite(expected), expected, 0))
    is_quantized, is_first = bool(quantization), quantization is Quantization.FIRST
    step_deviation = _SETTLED_STEP_DEVIATION if is_first else _STEP_DEVIATION
    floor: Any = step_deviation
    if is_inexact(exact):
        info = ml_dtypes.finfo(exact.dtype)
        # float32 may flush its subnormal numbers to zero. float16 has no use without them.
        smallest = min(float(info.smallest_normal), UNIT_ROUNDOFFS["float32"])
        floor = np.maximum(float(info.eps) / 2 * magnitudes, smallest)
    if not samples:
        return Noise(_compact_deviations(np.broadcast_to(floor, exact.shape), exact))
    unit = float(magnitudes.max()) or 1.0  # So that squares neither overflow nor underflow.
    variances, is_unstable, step = np.zeros(exact.shape), np.zeros(exact.shape, bool), math.inf
    for sample in map(widen_tensor, samples):
        errors = np.abs(compute_scores(sample, expected, np.asarray(unit)))
        variances += np.square(errors) / len(samples)
        is_unstable |= find_nonfinite_errors(sample, expected)
        step = min(step, errors.min(initial=math.inf, where=errors > 0)) if is_quantized else 0
    own = np.sqrt(variances)
    pooled = np.sqrt(_pool_variances(variances))
    deviations = np.clip(pooled, own, _MAX_UNDERESTIMATE * own)
    if is_quantized:
        typical = max(
            0 if is_first else compute_rms(own), step_deviation * step if step < math.inf else 0
        )
        deviations = np.maximum(deviations, typical)
    elif own.any():
        # Where errors have grown as large as the values, a few samples do not show their range.
        is_chaotic = pooled > _MAX_LINEAR_DEVIATION * compute_rms(magnitudes / unit)
        is_unstable |= is_chaotic & (pooled > deviations)
        bound_deviations = _estimate_bound_deviations(expected, own * unit, roundoff) / unit
        deviations = np.maximum(deviations, bound_deviations)
    deviations = _compact_deviations(np.maximum(deviations * unit, floor), exact)
    weights = compute_gain_weights(expected, deviations) if is_quantized else None
    statistics = np.array(list(_iterate_statistics(expected, samples, deviations, weights)))
    is_rms = describe_independent_errors(exact.shape, is_quantized)[1] == 1
    centers = statistics.mean(axis=0) * is_rms
    spreads = np.sqrt(np.square(statistics - centers).mean(axis=0))
    return Noise(
        deviations, is_unstable if is_unstable.any() else None, centers, spreads, is_quantized
    )


def _estimate_bound_deviations(expected: Array, deviations: Array, roundoff: float) -> Array:
    """Return the deviation of each element that a bound may have hidden from the samples, or 0.

    Such an element, like a 0 of Relu, may have the error of the others in its slices.
    """
    magnitudes = np.abs(np.where(np.isfinite(expected), expected, 0))
    may_be_bounded = (deviations == 0) | (deviations > _MAX_LINEAR_DEVIATION * magnitudes)
    # A mask is one large negative value, to which the others have been added.
    lowest = -magnitudes.max()
    is_unmasked = np.asarray(~(expected.real < lowest / 2) | (-lowest < MASK_MAGNITUDE / 2))
    is_noisy = (deviations > 0) & is_unmasked
    if not may_be_bounded.any() or not is_noisy.any():
        return np.zeros(())
    limit = _MAX_BOUND_ROUNDOFFS * roundoff * compute_rms(magnitudes[is_unmasked])
    typical = min(float(np.median(deviations[is_noisy])), limit or math.inf)
    local = _MAX_UNDERESTIMATE * _compute_least_slice_mean(deviations, is_noisy)
    for axes in _list_slice_complements(expected.shape):
        # A slice with no error, and with more values than two bounds, is exact.
        low, high = magnitudes.min(axes, keepdims=True), magnitudes.max(axes, keepdims=True)
        has_interior = ((low < magnitudes) & (magnitudes < high)).any(axes, keepdims=True)
        may_be_bounded &= ~has_interior | deviations.any(axes, keepdims=True)
    return np.asarray(np.minimum(typical, local) * may_be_bounded)


def _compute_least_slice_mean(values: Array, is_included: Array) -> Array:
    """Return for each element the least mean of the included `values` in one of its slices.

    It is infinite where no slice has enough of them.
    """
    least, values = np.asarray(np.inf), np.where(is_included, values, 0)
    for axes in _list_slice_complements(values.shape):
        counts = np.count_nonzero(is_included, axes, keepdims=True)
        means = values.sum(axes, keepdims=True) / counts
        means = np.where(counts >= _MIN_SLICE_VALUES, means, np.inf)
        least = np.minimum(least, means)
    return least


def _list_slice_complements(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return, for each axis that has slices, the other axes."""
    return [(*range(axis), *range(axis + 1, len(shape))) for axis in list_slice_axes(shape)]


def _iterate_statistics(
    expected: Array, samples: Sequence[Array], deviations: Array, weights: Array | None
) -> Iterator[Array]:
    """Yield the statistics of the scores of each of `samples`."""
    for sample in samples:
        yield compute_statistics(
            compute_scores(widen_tensor(sample), expected, deviations), weights
        )


def _pool_variances(variances: Array) -> Array:
    """Return the product of the slices' mean `variances`, scaled to the same mean."""
    mean = variances.mean()
    pooled = np.full(variances.shape, mean)
    for axes in _list_slice_complements(variances.shape) if mean else ():
        pooled *= variances.mean(axes, keepdims=True) / mean
    return pooled


def _compact_deviations(deviations: Array, exact: Array) -> Array:
    """Return `deviations` in float32, unless `exact` has a wider range."""
    is_wide = exact.dtype.name in ("float64", "complex128")
    return np.array(deviations, np.float64 if is_wide else np.float32)
