"""Compare the rows of an output by the user's `top_k` and `cosine`."""

import numpy as np

from onnx_matrix.cases.case import OutputOverrides
from onnx_matrix.comparison.rule import Array
from onnx_matrix.comparison.tensors import (
    ComparisonResult,
    count_rows,
    describe_value,
    make_mismatch,
    round_error,
    unravel_index,
)
from onnx_matrix.comparison.tolerance import measure_distance, widen_tensor
from onnx_matrix.records.result import UNBOUNDED, WrongElement


def has_row_rule(expected: Array, overrides: OutputOverrides) -> bool:
    """Return whether `overrides` apply to the rows of `expected`. A top k of them all does not."""
    has_top_k = expected.ndim > 0 and 0 < (overrides.top_k or 0) < expected.shape[-1]
    is_numeric = bool(expected.size) and expected.dtype != object
    return is_numeric and (has_top_k or overrides.cosine is not None)


def compare_rows(actual: Array, expected: Array, overrides: OutputOverrides) -> ComparisonResult:
    """Compare two tensors of one shape along their last axis, by `top_k` and `cosine` alone."""
    width = expected.shape[-1] if expected.ndim else 1
    actual_rows, expected_rows = (
        widen_tensor(x).real.reshape(-1, width) for x in (actual, expected)
    )
    is_wrong, texts = np.zeros(len(expected_rows), bool), ("", "")
    with np.errstate(all="ignore"):
        if overrides.cosine is not None:
            norms = np.sqrt(np.square(actual_rows).sum(1) * np.square(expected_rows).sum(1))
            is_equal = (actual_rows == expected_rows).all(1)
            cosines = np.where(is_equal, 1, (actual_rows * expected_rows).sum(1) / norms)
            is_wrong = ~(cosines >= overrides.cosine - 1e-12)
            texts = f"cosine {cosines[is_wrong.argmax()]:.6g}", f"{overrides.cosine:g} or more"
        if overrides.top_k and not is_wrong.any():
            actual_top, expected_top = (
                np.argsort(-rows, kind="stable")[:, : overrides.top_k]
                for rows in (actual_rows, expected_rows)
            )
            # Classes with equal expected scores may stand for each other.
            min_score = np.take_along_axis(expected_rows, expected_top[:, -1:], 1)
            is_chosen = actual_rows >= np.take_along_axis(actual_rows, actual_top[:, -1:], 1)
            is_wrong = (is_chosen & (expected_rows < min_score) | np.isnan(actual_rows)).any(1)
            row = is_wrong.argmax()
            texts = f"top {actual_top[row].tolist()}", str(expected_top[row].tolist())
    errors = measure_distance(actual, expected)
    comparison = ComparisonResult(
        abs_error=min(errors.abs_error, UNBOUNDED), l2_error=min(errors.l2_error, UNBOUNDED)
    )
    if not is_wrong.any():
        return comparison
    return make_mismatch(
        comparison,
        want=describe_value(expected),
        count=int(is_wrong.sum()) * width,
        row_count=count_rows(np.flatnonzero(is_wrong) * width, expected),
        size=expected.size,
        worst=WrongElement(unravel_index(int(is_wrong.argmax()) * width, expected)[:-1], *texts, 0),
        l2_error=round_error(errors.l2_error),
    )
