"""Sentences on what the wrong values of a tensor have in common. Each states a checked fact."""

import itertools
from collections.abc import Iterator

import numpy as np

from onnx_matrix.cases.content import Array
from onnx_matrix.comparison.tensors import format_element
from onnx_matrix.comparison.tolerance import widen_tensor

_MAX_RANGE_COUNT = 4
_MIN_PATTERN_COUNT = 3  # Fewer wrong values fit some pattern by chance.
_MAX_EXAMINED_COUNT = 1 << 20
_MAX_PERMUTED_RANK = 5
_RELATIVE_TOLERANCE = 1e-2  # The part of an error that a pattern may leave unexplained.
_MAX_CHANCE = 1e-3  # The probability of a border that scattered errors may have.


def project_on_axes(is_wrong: Array, axes: tuple[int, ...]) -> Array:
    """Return whether any value is wrong at each index of `axes`."""
    return np.asarray(is_wrong.any(tuple(x for x in range(is_wrong.ndim) if x not in axes)))


def find_border(is_wrong: Array) -> tuple[tuple[int, int], int] | None:
    """Return two adjacent axes and the width of their border, if only that border is wrong."""
    for axis in reversed(range(is_wrong.ndim - 1)):
        plane = project_on_axes(is_wrong, (axis, axis + 1))
        height, width = plane.shape
        rows, columns = np.nonzero(plane)
        # One row or one column is described better as an index.
        if min(height, width) < 4 or min(np.unique(rows).size, np.unique(columns).size) < 2:
            continue
        distances = np.minimum.reduce([rows, columns, height - 1 - rows, width - 1 - columns])
        border_width = int(distances.max()) + 1
        is_dense = rows.size >= max(height, width) + 1
        has_two_directions = plane.any(0).all() and plane.any(1).all()
        if not (is_dense and has_two_directions and 4 * border_width <= min(height, width)):
            continue
        # Most of a small plane is border, so scattered errors can miss its interior.
        interior_fraction = (height - 2 * border_width) * (width - 2 * border_width) / plane.size
        has_whole_sides = plane.all(0).any() and plane.all(1).any()
        if has_whole_sides or (1 - interior_fraction) ** rows.size < _MAX_CHANCE:
            return (axis, axis + 1), border_width
    return None


def describe_locations(is_wrong: Array) -> Iterator[str]:
    """Yield sentences on the indices at which `is_wrong` is true, which it is somewhere."""
    count, size = np.count_nonzero(is_wrong), is_wrong.size
    if count == size:
        yield from ["Every value is wrong."] * (size > 1)
        return
    if border := find_border(is_wrong):
        (row_axis, column_axis), width = border
        yield (
            f"Only the border of axes {row_axis} and {column_axis} is wrong, to a depth of "
            f"{width}. The interior is right."
        )
    long_axes = [axis for axis, length in enumerate(is_wrong.shape) if length > 1]
    wrong_indices = {axis: np.flatnonzero(project_on_axes(is_wrong, (axis,))) for axis in long_axes}
    # If the wrong values fill the slices that the axes describe, the flat order adds nothing.
    is_box = count == np.prod([indices.size for indices in wrong_indices.values()])
    if not is_box and is_wrong.reshape(-1)[-count:].all():
        yield f"Only the tail is wrong: the last {count:,} of {size:,} values in row-major order."
        return
    for axis, indices in wrong_indices.items():
        length = is_wrong.shape[axis]
        is_concentrated = is_box or count >= 2 * indices.size
        if indices.size < length and is_concentrated and (text := _format_indices(indices, length)):
            yield f"On axis {axis}, of length {length:,}, only {text} wrong."


def _format_indices(indices: Array, length: int) -> str:
    """Return the sorted `indices` of an axis as a subject and its verb, or "" if scattered."""
    first, last, steps = int(indices[0]), int(indices[-1]), np.diff(indices)
    if indices.size == 1:
        return f"the last index, {first}, is" if last == length - 1 else f"index {first} is"
    if (steps == 1).all() and last == length - 1:
        return f"the last {indices.size:,} indices, {first} to {last}, are"
    if indices.size > 2 and (steps == steps[0]).all() and steps[0] > 1:
        return f"indices {first} to {last} in steps of {steps[0]} are"
    gap_count = np.count_nonzero(steps > 1)
    if gap_count >= _MAX_RANGE_COUNT or (gap_count and 2 * indices.size > length):
        return ""
    ranges = np.split(indices, np.flatnonzero(steps > 1) + 1)
    texts = (f"{x[0]} to {x[-1]}" if x.size > 1 else str(x[0]) for x in ranges)
    return f"indices {', '.join(texts)} are"


def describe_worst_slice(ratios: Array) -> Iterator[str]:
    """Yield a sentence on the slice of the finite `ratios` that exceeds its axis's others most."""
    squares, candidates = np.square(np.minimum(ratios, 1e100)), []
    for axis, length in enumerate(ratios.shape):
        if 2 < length < ratios.size:
            errors = np.sqrt(squares.mean(tuple(x for x in range(ratios.ndim) if x != axis)))
            if median := float(np.median(errors)):
                candidates.append((float(errors.max()) / median, axis, int(errors.argmax())))
    factor, axis, index = max(candidates, default=(0, 0, 0))
    if factor >= 3:
        yield (
            f"On axis {axis}, index {index} has the largest error, {factor:.2g} times that of the "
            "median index."
        )


def describe_values(actual: Array, expected: Array, is_wrong: Array) -> Iterator[str]:
    """Yield at most one sentence on how the wrong values relate to the expected ones."""
    count = np.count_nonzero(is_wrong)
    is_real = all(x.dtype != object and x.dtype.kind != "c" for x in (actual, expected))
    if not is_real or not _MIN_PATTERN_COUNT <= count <= _MAX_EXAMINED_COUNT:
        return
    wrong_values = actual[is_wrong]
    values, targets = widen_tensor(wrong_values), widen_tensor(expected[is_wrong])
    # float64 does not distinguish large int64 values.
    is_integer = wrong_values.dtype.kind in "iu"
    exact_values = wrong_values if is_integer else values
    if np.isnan(values).all() or (exact_values == exact_values[0]).all():
        yield f"Every wrong value is {format_element(wrong_values, 0)}."
        return
    if is_integer and max(np.abs(values).max(), np.abs(targets).max()) >= 2**53:
        return
    errors = values - targets
    if not np.isfinite(errors).all():
        if nan_count := np.count_nonzero(np.isnan(values)):
            yield f"{nan_count:,} of the {count:,} wrong values are NaN."
        return
    limits = _RELATIVE_TOLERANCE * np.abs(errors)
    gain, offset = float(np.median(errors / targets)), float(np.median(errors))
    # Without the second limit, any values near 0 would be a small multiple of the expected ones.
    factor_limits = np.minimum(limits, _RELATIVE_TOLERANCE * np.abs(values))
    if np.isfinite(gain) and (np.abs(errors - gain * targets) <= factor_limits).all():
        digits = 3 + max(0, int(-np.log10(abs(gain) or 1)))
        yield f"Each wrong value is about {1 + gain:.{digits}g} times the expected one."
    elif (np.abs(errors - offset) <= limits).all():
        yield f"Each wrong value is about {abs(offset):.3g} too {'high' if offset > 0 else 'low'}."
    elif _are_close(np.sort(values), np.sort(targets), float(np.median(limits))):
        yield "The wrong values are the expected ones, in another order."


def _are_close(values: Array, targets: Array, max_error: float) -> bool:
    """Return whether each of `values` is within `max_error` of its target, and relatively close.

    The relative limit keeps huge values, such as an attention mask's, from hiding the others.
    """
    magnitudes, errors = np.abs(targets), np.abs(values - targets)
    if not (errors < max_error).all():
        return False
    floor = np.quantile(magnitudes[magnitudes > 0], 0.1, method="lower") if magnitudes.any() else 0
    return bool((errors <= _RELATIVE_TOLERANCE * (magnitudes + floor)).all())


def describe_transposition(actual: Array, expected: Array) -> Iterator[str]:
    """Yield the permutation of axes that turns `expected` into `actual`, if there is one."""
    is_numeric = object not in (actual.dtype, expected.dtype)
    is_bounded = expected.ndim <= _MAX_PERMUTED_RANK and expected.size <= _MAX_EXAMINED_COUNT
    if not is_numeric or not is_bounded or sorted(actual.shape) != sorted(expected.shape):
        return
    values, targets = widen_tensor(actual), widen_tensor(expected)
    for axes in itertools.permutations(range(expected.ndim)):
        long_axes = [axis for axis in axes if expected.shape[axis] > 1]
        permuted = targets.transpose(axes)
        if long_axes != sorted(long_axes) and permuted.shape == values.shape:
            # The error must be negligible beside that of the order as it is.
            error = np.abs(values.reshape(-1) - targets.reshape(-1)).max(initial=0)
            if _are_close(values, permuted, _RELATIVE_TOLERANCE * error):
                yield f"It is the expected tensor, transposed with perm = {list(axes)}."
                return
