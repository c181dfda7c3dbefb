"""The distribution of each output's error over the samples of a case, and how many of them fail."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import Array, CaseData, DataSet, Outputs
from onnx_matrix.comparison.tensors import describe_value, round_error
from onnx_matrix.comparison.tolerance import is_inexact, widen_tensor
from onnx_matrix.records.result import UNBOUNDED, Difference
from onnx_matrix.records.scores import Quantiles, SampleErrors

MIN_SAMPLE_COUNT = 20  # Fewer have no 95th percentile.


def count_samples(data: DataSet) -> int:
    """Return the batch size of `data`: the first dimension that its inputs share, or else 1."""
    sizes = {len(x) for x in data.inputs if isinstance(x, np.ndarray) and x.ndim > 1}
    return sizes.pop() if len(sizes) == 1 else 1


def compute_quantiles(values: Array) -> Quantiles:
    """Return the distribution of the finite `values`."""
    quantiles = np.quantile(values, [0, 0.5, 0.95, 1], method="inverted_cdf")
    return Quantiles(values.size, *map(float, quantiles))


def measure_sample_errors(
    outputs: Outputs,
    expected: Outputs,
    differences: Sequence[Difference],
    case: Case,
    content: CaseData,
) -> Iterator[SampleErrors]:
    """Yield the errors of each float output in `outputs` that has enough samples.

    `differences` are those of the case's verdict.
    """
    for index, name in enumerate(content.output_names):
        rule, rows = (
            case.outputs[name],
            list(zip(outputs, expected, content.data_sets, strict=True)),
        )
        if rule.overrides.ignore or not all(
            isinstance(value := values[index], np.ndarray)
            and is_inexact(value)
            and np.shape(actual[index]) == value.shape
            and describe_value(actual[index]) == describe_value(value)
            and index not in data.allowed
            for actual, values, data in rows
        ):
            continue
        errors = [
            _measure_rows(actual[index], values[index], data, rule.mask_input)
            for actual, values, data in rows
        ]
        if (joined := np.concatenate(errors)).size >= MIN_SAMPLE_COUNT:
            tensors = [values[index] for values in expected]
            failed = _count_failures([x for x in differences if x.output == name], tensors, errors)
            rounded = np.array(list(map(round_error, joined)))
            yield SampleErrors(name, compute_quantiles(rounded), int(joined.argmax()), failed)


def _measure_rows(actual: Array, expected: Array, data: DataSet, mask_input: int | None) -> Array:
    """Return the relative L2 error of each sample in `actual`, without any padding."""
    count = count_samples(data)
    count = count if count and expected.shape[:1] == (count,) else 1
    actual, expected = widen_tensor(actual), widen_tensor(expected)
    is_compared = np.ones(expected.shape, bool)
    if mask_input is not None:
        mask = np.asarray(data.inputs[mask_input]) != 0
        if expected.shape[: mask.ndim] == mask.shape:
            is_compared[~mask] = False
    with np.errstate(all="ignore"):
        is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors, norms = (
            np.linalg.norm(np.where(is_used, values, 0).reshape(count, -1), axis=1)
            for values, is_used in (
                (actual - expected, is_compared & ~is_equal),
                (expected, is_compared & np.isfinite(expected)),
            )
        )
        ratios = errors / np.where(norms > 0, norms, 1)
    return np.asarray(np.nan_to_num(ratios, nan=UNBOUNDED).clip(max=UNBOUNDED))


def _count_failures(
    differences: list[Difference], tensors: list[Array], errors: list[Array]
) -> int | None:
    """Return how many samples of one output have `differences`, or None if that is unknown.

    `tensors` and `errors` have its expected value and its samples' errors for each data set.
    """
    counts: dict[int, int] = {}
    for item in differences:
        tensor, sample_count = tensors[item.data_set], errors[item.data_set].size
        if sample_count == 1 and item.size <= tensor.size:  # A larger one pools the data sets.
            count = 1
        elif item.row_count and item.want == describe_value(tensor):
            count = item.row_count
        else:
            return None
        counts[item.data_set] = max(count, counts.get(item.data_set, 0))
    return sum(counts.values())
