"""Finds the constants of a copy that differ from the original's by more than their rounding.

A quantizer may change a constant on purpose and compensate for it elsewhere, so these are only
suspects. `copy_loss` confirms them by their effect on the outputs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnx_matrix.comparison.tolerance import MASK_MAGNITUDE, is_inexact
from onnx_matrix.oracles.weights import Weight, WeightTable
from onnx_matrix.reference.simulation import Array

_FINGERPRINT_SIZE = 256
# Unrelated tensors of random signs have a distance of 0.72, and one and its 4-bit copy about 0.25.
_MAX_DISTANCE = 0.5
_FALSE_ALARM_RATE = 1e-3  # For a model in which every group exceeds half a step.
_ROUNDING_VARIANCE = 1 / 12  # In squared steps.
# Converters to float16 replace smaller magnitudes with 1e-7.
_MIN_FLOAT_ERROR = 2.0**-22
_SCALE_ROUNDOFF = 2.0**-10  # The relative error of a scale that was later rounded to float16.
_MAX_SPARSE_FRACTION = 1 / 4


class Suspect(NamedTuple):
    """A constant of the copy that has a systematic error."""

    original_name: str
    indices: Array  # Flat, into the original's constant.
    errors: Array  # The systematic part of the error at each of `indices`.
    description: str
    # Whether it is a wrong scale or a few wrong elements. Bias correction changes them all.
    is_local: bool
    is_int32: bool  # Such a bias has the scale of its weights, and is wrong whenever that is.


class _Candidate(NamedTuple):
    """A constant of the original, in one layout."""

    name: str
    is_transposed: bool
    fingerprint: Array


def find_suspects(copy: WeightTable, original: WeightTable) -> tuple[list[Suspect], int]:
    """Return the suspect constants of `copy`, and how many constants it shares with `original`."""
    candidates = defaultdict[tuple[int, ...], list[_Candidate]](list)
    for name, weight in original.iterate_weights():
        if is_inexact(weight.levels) and weight.levels.itemsize > 1:
            values = weight.levels.reshape(weight.grouping.shape).squeeze()
            for is_transposed in (False, True)[: 1 + (values.ndim == 2)]:
                view = values.T if is_transposed else values
                candidates[view.shape].append(_Candidate(name, is_transposed, _sample_values(view)))
    suspects, pair_count = [], 0
    with np.errstate(all="ignore"):
        for name, weight, source, is_transposed in _pair_weights(copy, original, candidates):
            pair_count += 1
            values = source[1].levels.reshape(source[1].grouping.shape).squeeze()
            values = (values.T if is_transposed else values).reshape(weight.grouping.shape)
            expected = weight.grouping.split_groups(
                values.astype(np.float32), constant_values=np.nan
            )
            is_matrix = values.squeeze().ndim > 1 and not is_inexact(weight.levels)
            if finding := (_fit_groups if is_matrix else _compare_elements)(weight, expected):
                errors = weight.grouping.merge_groups(finding[0]).squeeze()
                errors = (errors.T if is_transposed else errors).reshape(-1)
                indices = np.flatnonzero(errors)
                text = f"the copy's constant {name} {finding[1]}"
                is_int32 = weight.levels.dtype == np.int32
                suspects.append(
                    Suspect(source[0], indices, errors[indices], text, finding[2], is_int32)
                )
    return suspects, pair_count


def _pair_weights(
    copy: WeightTable, original: WeightTable, candidates: dict[tuple[int, ...], list[_Candidate]]
) -> Iterator[tuple[str, Weight, tuple[str, Weight], bool]]:
    """Yield each weight of `copy` with its source in `original`, and whether it is transposed."""
    for name, weight in copy.iterate_weights():
        values = weight.grouping.merge_groups(weight.center_levels() * weight.scales).squeeze()
        fingerprint, ranked = _sample_values(values), []
        for item in candidates.get(values.shape, ()):
            sums = np.abs(fingerprint) + np.abs(item.fingerprint) + _MIN_FLOAT_ERROR
            distance = float(np.mean(np.abs(fingerprint - item.fingerprint) / sums))
            suffix = name.removeprefix(item.name)
            has_same_name = suffix != name and (not suffix or "quant" in suffix or "_Q" in suffix)
            # The value of a scalar does not identify it.
            if has_same_name or (distance < _MAX_DISTANCE and values.size > 1):
                similarity = SequenceMatcher(None, name, item.name).quick_ratio()
                is_preferred = has_same_name and distance < _MAX_DISTANCE
                ranked.append(((not is_preferred, distance, -similarity), item))
        if ranked:
            best = min(ranked, key=lambda pair: pair[0])[1]
            source = original.read_weight(best.name)
            assert source
            yield name, weight, (best.name, source), best.is_transposed


def _sample_values(values: Array) -> Array:
    """Return the same random selection of the elements of any tensor of this shape."""
    if values.size <= _FINGERPRINT_SIZE:
        return values.reshape(-1).astype(float)
    indices = np.random.default_rng(0).integers(values.size, size=_FINGERPRINT_SIZE)
    return values[np.unravel_index(indices, values.shape)].astype(float)


def _compare_elements(weight: Weight, expected: Array) -> tuple[Array, str, bool] | None:
    """Return the errors of a bias or of floats that exceed a step, their text and `is_local`."""
    levels = weight.center_levels()
    actual, steps = levels * weight.scales, np.abs(weight.scales)
    if is_inexact(weight.levels):
        info = ml_dtypes.finfo(weight.levels.dtype)
        steps = steps * float(info.eps) * np.maximum(np.abs(levels), float(info.smallest_normal))
    limits = steps + _SCALE_ROUNDOFF * np.abs(expected) + _MIN_FLOAT_ERROR
    errors = actual - expected
    is_mask = np.minimum(np.abs(actual), np.abs(expected)) >= MASK_MAGNITUDE
    is_wrong = (np.abs(errors) > limits) & np.isfinite(errors) & ~is_mask
    if not (count := np.count_nonzero(is_wrong)):
        return None
    errors = np.where(is_wrong, errors, 0)
    index = np.abs(errors).argmax()
    text = (
        f"differs from the original's in {count:,} of {errors.size:,} values: "
        f"element {index} is {actual.flat[index]:.4g}, not {expected.flat[index]:.4g}"
    )
    return errors, text, bool(count <= max(1, _MAX_SPARSE_FRACTION * errors.size))


def _fit_groups(weight: Weight, expected: Array) -> tuple[Array, str, bool] | None:
    """Return the errors from a wrong gain or offset of a matrix's groups, their text and True."""
    levels, stored = weight.center_levels(), weight.levels
    targets = expected / weight.scales  # In steps.
    # A quantizer may clip the largest values on purpose.
    is_used = np.isfinite(targets) & (stored > stored.min()) & (stored < stored.max())
    errors = np.where(is_used, levels - targets, 0)
    # Rounding to nearest has no error beyond half a step, however many groups there are.
    limit = 0.5 + _SCALE_ROUNDOFF * float(np.abs(levels).max())
    rows = np.flatnonzero(np.abs(errors).max(1) > limit)
    if not rows.size:
        return None
    # Fit errors = offset + slope * targets in each group. Rounding errors correlate with `levels`.
    is_used, errors = is_used[rows], errors[rows].astype(float)
    x = np.nan_to_num(targets[rows].astype(float), posinf=0, neginf=0)
    counts = is_used.sum(1, keepdims=True)
    offsets = errors.sum(1, keepdims=True) / counts
    centered = x - (x * is_used).sum(1, keepdims=True) / counts
    spreads = (np.square(centered) * is_used).sum(1, keepdims=True)
    slopes = np.nan_to_num((errors * centered).sum(1, keepdims=True) / spreads)
    fitted = offsets + slopes * centered
    variances = (np.square(errors - fitted) * is_used).sum(1) / np.maximum(1, counts[:, 0] - 2)
    variances = np.maximum(variances, max(_ROUNDING_VARIANCE, float(np.median(variances))))
    # Under rounding alone, this is chi-squared with two degrees of freedom.
    statistics = (np.square(fitted) * is_used).sum(1) / variances
    is_wrong = statistics > 2 * math.log(rows.size / _FALSE_ALARM_RATE)
    is_wrong |= rows.size == 1 < len(levels)  # All other groups were rounded to nearest.
    if not is_wrong.any():
        return None
    result = np.zeros(levels.shape, np.float32)
    result[rows[is_wrong]] = fitted[is_wrong]
    worst = statistics.argmax()
    slope = slopes[worst, 0]
    offset = fitted[worst, 0] - slope * x[worst, 0]
    unit = "block" if weight.grouping.block_size else "channel"
    location = f" in {unit} {rows[worst]}" * (len(levels) > 1)
    location += f", the worst of {is_wrong.sum():,}" * bool(is_wrong.sum() > 1)
    text = f"has a gain of about {1 + slope:.3g} and an offset of {offset:.1f} steps{location}"
    return result * weight.scales, text, True
