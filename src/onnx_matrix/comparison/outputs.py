"""Compare all outputs of a backend for a case with the expected ones, each by its rule."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.case import Case, InMemorySource, OutputOverrides, OutputRule
from onnx_matrix.cases.content import AllowedValues, CaseData, DataSet, Outputs
from onnx_matrix.comparison.call_order import order_by_call
from onnx_matrix.comparison.degenerate_outputs import iterate_leaves
from onnx_matrix.comparison.noise import Noise
from onnx_matrix.comparison.noise_estimation import (
    Quantization,
    assume_noise,
    estimate_noise,
    exclude_open_elements,
    get_assumed_deviation,
    map_noise,
)
from onnx_matrix.comparison.rows import compare_rows, has_row_rule
from onnx_matrix.comparison.rule import Array
from onnx_matrix.comparison.tensors import ComparisonOptions, ComparisonResult, describe_value
from onnx_matrix.comparison.ties import Ties, revert_ties
from onnx_matrix.comparison.tolerance import Tolerance, is_inexact, widen_tensor
from onnx_matrix.comparison.values import (
    compare_output,
    convert_map_values,
    label_differences,
    make_form_mismatch,
    merge_comparisons,
)
from onnx_matrix.records.result import UnverifiedReason

_DEFAULT_RULE = OutputRule()
_UNVERIFIED_BY_TIES = ComparisonResult(unverified_reason=UnverifiedReason.TIES)
# For these, an output may be wrong, though its simulated rounding could explain it.
UNEXPLAINED_REASONS = (UnverifiedReason.NOISE, UnverifiedReason.TIES)
_BOUND_DEVIATIONS = 32  # By how many assumed deviations a random output may exceed its bounds.


def compare_outputs(
    outputs: Outputs, case: Case, content: CaseData, is_brief: bool = False, data_set_count: int = 0
) -> ComparisonResult:
    """Compare `outputs` with the expected outputs of each data set of `content`.

    With `is_brief`, the result of a mismatch says only that there is one. If `content` has only
    some data sets of the case, `data_set_count` is the number that share the false-alarm rate.
    """
    names, comparisons = content.output_names, []
    for index, (actual, data_set) in enumerate(zip(outputs, content.data_sets, strict=True)):
        count = data_set_count or len(outputs)
        comparison = _make_comparison(case, names, data_set, actual, count, is_brief)
        comparisons.append(label_differences(comparison.compare_outputs(), data_set=index))
        if is_brief and comparisons[-1].differences:
            return comparisons[-1]
    below_floor = UnverifiedReason.BELOW_NOISE_FLOOR
    if any(item.unverified_reason is not below_floor for item in comparisons):
        # One data set above the noise floor is enough.
        comparisons = [
            item._replace(unverified_reason=None) if item.unverified_reason is below_floor else item
            for item in comparisons
        ]
    merged = merge_comparisons(comparisons)
    if merged.differences and any(data.call for data in content.data_sets):
        return merged._replace(differences=order_by_call(merged.differences, content))
    return merged


def list_unexplained_outputs(
    actual: list[Any], case: Case, names: list[str], data_set: DataSet, data_set_count: int
) -> list[str]:
    """Return the `names` whose `actual` value has one of UNEXPLAINED_REASONS.

    `data_set` is one of `data_set_count` that share the false-alarm rate.
    """
    comparison = _make_comparison(case, names, data_set, actual, data_set_count, is_brief=True)
    return [
        names[index]
        for index in comparison.list_compared_indices()
        if comparison.compare_output(index).unverified_reason in UNEXPLAINED_REASONS
    ]


def derive_noise(
    case: Case,
    names: list[str],
    data_set: DataSet,
    samples: Sequence[list[Any]] = (),
    quantizations: Sequence[Quantization] = (),
    arbitrary: list[Any] | None = None,
    fixed_samples: Sequence[list[Any]] = (),
) -> list[Any]:
    """Return the `noise` of `data_set`, whose outputs `names` are exact, from `samples` of them.

    `quantizations` has one item for each output. `arbitrary` are the outputs with other values in
    the elements that ONNX leaves open, if there are any. `estimate_noise` describes
    `fixed_samples`.
    """
    assert data_set.outputs is not None
    rows = (data_set.outputs, arbitrary or data_set.outputs, *samples, *fixed_samples)
    sorted_rows, noise = [_sort_top_k_outputs(row, case, names) for row in rows], []
    for index, name in enumerate(names):
        rule = case.outputs.get(name, _DEFAULT_RULE)
        exact, other, *values = (
            normalize_output(row[index], sorted_rows[0][index], rule, data_set)
            for row in sorted_rows
        )
        quantization = quantizations[index] if quantizations else Quantization.NONE
        values, fixed_values = values[: len(samples)], values[len(samples) :]
        item = estimate_noise(exact, values, rule.precision, quantization, fixed_values)
        noise.append(exclude_open_elements(item, exact, other) if arbitrary else item)
    return noise


def choose_tolerance(case: Case, output_name: str) -> Tolerance | None:
    """Return an output's tolerance from its owner or its suite, or None if it is derived."""
    overrides = case.outputs.get(output_name, _DEFAULT_RULE).overrides
    if _has_tolerance(overrides):
        return Tolerance(overrides.rtol or 0, overrides.atol or 0)
    return None if case.has_derived_tolerance else Tolerance(case.rtol, case.atol)


def has_owner_rule(case: Case, output_name: str) -> bool:
    """Return whether a rule of the owner's replaces the derived tolerance of an output."""
    overrides = case.outputs.get(output_name, OutputRule()).overrides
    return (
        bool(choose_tolerance(case, output_name))
        or replace(overrides, mask="") != OutputOverrides()
    )


def choose_rule(case: Case, name: str, expected: Any, noise: Any, tensor_count: int = 1) -> Any:
    """Return the `Rule` of the output `name`, or one for each tensor in its `expected` value.

    `noise` is its derived noise, or None. `tensor_count` is the number of the case's tensors.
    """
    if tolerance := choose_tolerance(case, name):
        return tolerance
    if noise is None or case.precision:
        noise = assume_noise(expected, case.get_assumed_precision(name), noise)
    return map_noise(noise, lambda item, _: item._replace(tensor_count=tensor_count), expected)


def normalize_output(value: Any, expected: Any, rule: OutputRule, data_set: DataSet) -> Any:
    """Return `value` as it is compared with `expected`: maps as a matrix, and without padding."""
    value = _convert_maps_to_matrix(value, expected)
    if rule.mask_input is None or not isinstance(value, np.ndarray):
        return value
    mask = np.asarray(data_set.inputs[rule.mask_input]) != 0
    return value[mask] if value.shape[: mask.ndim] == mask.shape else value


def _make_comparison(
    case: Case,
    names: list[str],
    data_set: DataSet,
    actual: list[Any],
    data_set_count: int,
    is_brief: bool,
) -> _DataSetComparison:
    """Return the comparison of `actual` with `data_set`, each with its unsorted TopKs sorted."""
    if any(rule.is_unordered for rule in case.outputs.values()):
        sort = functools.partial(_sort_top_k_outputs, case=case, names=names)
        actual = sort(actual)
        data_set = data_set._replace(outputs=data_set.outputs and sort(data_set.outputs))
    return _DataSetComparison(case, names, data_set, actual, data_set_count * len(names), is_brief)


def _sort_top_k_outputs(outputs: list[Any], case: Case, names: list[str]) -> list[Any]:
    """Return `outputs` with those of each unsorted TopK sorted, keeping each value at its index."""
    values_by_name, sorted_outputs = dict(zip(names, outputs, strict=False)), list(outputs)
    for index, (name, value) in enumerate(values_by_name.items()):
        rule = case.outputs.get(name, _DEFAULT_RULE)
        axis, key = rule.unordered_axis, values_by_name.get(rule.ordered_by)
        if axis is not None and isinstance(value, np.ndarray) and -value.ndim <= axis < value.ndim:
            key = key if isinstance(key, np.ndarray) and key.shape == value.shape else value
            sorted_outputs[index] = np.take_along_axis(value, np.argsort(key, axis), axis)
    return sorted_outputs


def _has_tolerance(overrides: OutputOverrides) -> bool:
    """Return whether `overrides` set `rtol` or `atol`."""
    return (overrides.rtol, overrides.atol) != (None, None)


class _DataSetComparison(NamedTuple):
    """A backend's outputs for one data set, and everything that they are compared with."""

    case: Case
    output_names: list[str]
    data_set: DataSet
    actual_outputs: list[Any]
    tensor_count: int  # In all data sets.
    is_brief: bool

    def compare_outputs(self) -> ComparisonResult:
        """Compare the number of outputs, and each one that is not ignored or unknown."""
        names, output_count = self.output_names, len(self.actual_outputs)
        comparisons, allowed = [], self.data_set.allowed
        if output_count != len(names):
            comparisons.append(make_form_mismatch(f"{output_count} outputs", str(len(names))))
        indices = self.list_compared_indices()
        if self.data_set.outputs is None or (names and output_count and not indices):
            is_random = any(item.get("random") for item in allowed.values())
            reason = UnverifiedReason.RANDOM if is_random else UnverifiedReason.NO_EXPECTED_OUTPUT
            return merge_comparisons([*comparisons, ComparisonResult(unverified_reason=reason)])
        comparisons += (
            label_differences(self.compare_output(index), output=names[index]) for index in indices
        )
        return merge_comparisons(comparisons)

    def list_compared_indices(self) -> list[int]:
        """Return the indices of the backend's outputs that are neither ignored nor unknown."""
        return [
            index
            for index, name in enumerate(self.output_names[: len(self.actual_outputs)])
            if not self.case.outputs.get(name, _DEFAULT_RULE).overrides.ignore
            and not self.data_set.allowed.get(index, {}).get("is_unknown")
        ]

    def compare_output(self, index: int) -> ComparisonResult:
        """Compare the output at `index`, allowing for the padding, ties and order in its rule."""
        assert self.data_set.outputs
        raw_actual, raw_expected = self.actual_outputs[index], self.data_set.outputs[index]
        case, name, noise = self.case, self.output_names[index], self.data_set.noise
        rule = case.outputs.get(name, _DEFAULT_RULE)
        allowed = self._get_allowed_values(index) if index in self.data_set.allowed else {}
        needs_metrics = case.needs_metrics or case.has_derived_tolerance
        if not case.has_derived_tolerance and not case.outputs:
            tolerance = Tolerance(case.rtol, case.atol)
            options = ComparisonOptions(tolerance, allowed, needs_metrics=needs_metrics)
            return compare_output(raw_actual, raw_expected, options)
        actual, expected = (
            normalize_output(x, raw_expected, rule, self.data_set)
            for x in (raw_actual, raw_expected)
        )
        is_tensor = isinstance(expected, np.ndarray) and describe_value(actual) == describe_value(
            expected
        )
        if is_tensor and rule.mask_input is not None and np.size(raw_expected) > expected.size == 0:
            return ComparisonResult(unverified_reason=UnverifiedReason.NO_EXPECTED_OUTPUT)
        if is_tensor and has_row_rule(expected, rule.overrides):
            comparison = compare_rows(actual, expected, rule.overrides)
            if comparison.differences or not _has_tolerance(rule.overrides):
                return comparison
        tensor_rule = choose_rule(case, name, expected, noise and noise[index], self.tensor_count)
        if allowed.get("random") and not isinstance(tensor_rule, Tolerance):
            deviation = get_assumed_deviation(case.get_assumed_precision(name))
            tensor_rule = Tolerance(_BOUND_DEVIATIONS * deviation, 0)
        options = ComparisonOptions(
            tensor_rule,
            allowed,
            needs_metrics=needs_metrics,
            needs_ulps=not isinstance(case.source, InMemorySource),  # No record has such a pass.
            is_brief=self.is_brief,
        )
        if isinstance(tensor_rule, Noise) and is_tensor:
            if tensor_rule.deviations is None:
                options = self._add_label_ties(options, actual, expected, tensor_rule.is_unstable)
            elif (
                np.shape(is_open := np.isinf(tensor_rule.deviations)) == expected.shape
                and is_open.any()
            ):
                actual = np.where(is_open, expected, actual)  # So that no reported error has them.
        comparison = compare_output(actual, expected, options)
        has_ties = is_tensor and isinstance(tensor_rule, Noise) and tensor_rule.ties
        if has_ties and comparison.is_match and not options.has_scores:
            is_explained = self._is_explained_by_ties(name, actual, expected, tensor_rule.ties)
            return (
                comparison
                if is_explained
                else comparison._replace(unverified_reason=UnverifiedReason.TIES)
            )
        if not comparison.differences:
            return comparison
        if _is_size_within_noise(actual, tensor_rule):
            return _UNVERIFIED_BY_TIES  # Rounding adds or drops detections, and shifts the rest.
        if not is_tensor:
            return comparison
        if rule.is_unordered and rule.unordered_axis is None:
            sorted_values = np.sort(actual, None), np.sort(expected, None)
            if not compare_output(*sorted_values, ComparisonOptions(options.rule)).differences:
                return ComparisonResult(unverified_reason=UnverifiedReason.UNDEFINED)
        return comparison

    def _is_explained_by_ties(self, name: str, actual: Array, expected: Array, ties: Ties) -> bool:
        """Return whether the output `name` is right, given some outcome of each of its `ties`."""
        if not ties.fixed_noise:
            is_right = revert_ties(actual, expected, ties, None) == expected
            return bool(np.ravel(is_right)[ties.indices].all())
        noise = choose_rule(self.case, name, expected, ties.fixed_noise, self.tensor_count)
        errors = noise.measure_errors(revert_ties(actual, expected, ties, noise), expected)
        return bool(max(errors.worst, errors.pass_ratio) <= 1)

    def _get_allowed_values(self, index: int) -> AllowedValues:
        """Return the values allowed for the output at `index`, given the backend's other outputs.

        A Dropout's output must follow its mask, and an unseeded draw must be independent of the
        earlier outputs' draws.
        """
        all_allowed, outputs = self.data_set.allowed, self.actual_outputs
        allowed = all_allowed[index]
        if allowed.get("kept_by", len(outputs)) < len(outputs):
            mask, (dropped, retained) = outputs[allowed["kept_by"]], allowed["choices"]
            # An invalid mask is reported by its own comparison.
            if isinstance(mask, np.ndarray) and mask.shape == retained.shape and mask.dtype == bool:
                allowed = {**allowed, "choices": [np.where(mask, retained, dropped)]}
        if (node_index := allowed.get("unseeded_node")) is not None:
            earlier_draws = {
                f"the output {self.output_names[other_index]}": outputs[other_index]
                for other_index, other in all_allowed.items()
                if other_index < index and other.get("unseeded_node", node_index) != node_index
            }
            allowed = {**allowed, "other_draws": allowed.get("other_draws", {}) | earlier_draws}
        return allowed

    def _add_label_ties(
        self, options: ComparisonOptions, actual: Array, expected: Array, is_tie: Array | None
    ) -> ComparisonOptions:
        """Return `options` with the labels that may differ from `expected` marked as ties.

        Those are the labels that follow from the backend's scores, if another output has scores
        that are compared too. Otherwise they are those of `is_tie`.
        """
        assert self.data_set.outputs
        for name, actual_scores, expected_scores in zip(
            self.output_names, self.actual_outputs, self.data_set.outputs, strict=False
        ):
            actual_labels = _find_top_labels(actual_scores, expected_scores)
            expected_labels = _find_top_labels(expected_scores, expected_scores)
            if (
                self.case.outputs.get(name, _DEFAULT_RULE).overrides == OutputOverrides()
                and actual_labels is not None
                and expected_labels is not None
                and actual_labels.size == expected_labels.size == expected.size
                and (expected_labels.ravel() == expected.ravel()).all()
            ):
                ties = actual_labels.ravel() == actual.ravel()
                return options._replace(ties=ties, has_scores=True)
        return options._replace(ties=is_tie)


def _is_size_within_noise(actual: Any, rule: Any) -> bool:
    """Return whether rounding changes an output's size, and that of `actual` is near the range.

    It may lie outside the range by the range's width.
    """
    noise = next(iterate_leaves(rule), None)
    if not isinstance(noise, Noise) or not noise.size_range:
        return False
    low, high = noise.size_range
    return bool(2 * low - high <= sum(map(np.size, iterate_leaves(actual))) <= 2 * high - low)


def _convert_maps_to_matrix(value: Any, expected: Any) -> Any:
    """Return ZipMap's sequence of maps as the matrix it came from, whose values share a scale.

    Return `value` unchanged unless it has the length and keys of `expected`, and float32 scalars.
    """
    if not (
        isinstance(expected, list)
        and expected
        and isinstance(expected[0], dict)
        and isinstance(value, list)
        and len(value) == len(expected)
    ):
        return value
    keys, rows = expected[0].keys(), convert_map_values(value)
    if not all(isinstance(row, dict) and row.keys() == keys for row in (*rows, *expected)):
        return value
    cells = [row[key] for row in rows for key in keys]
    if not all(describe_value(cell) == "float32[]" for cell in cells):
        return value
    return np.array(cells, np.float32).reshape(len(rows), len(keys))


def _find_top_labels(value: Any, expected: Any) -> Array | None:
    """Return the index or map key of each row's top score, or None if `value` is not scores."""
    scores = _convert_maps_to_matrix(value, expected)
    if (
        not isinstance(scores, np.ndarray)
        or not is_inexact(scores)
        or not scores.ndim
        or scores.shape[-1] < 2
    ):
        return None
    indices = np.asarray(widen_tensor(scores).real.argmax(-1))
    return indices if scores is value else np.array(list(expected[0]), object)[indices]
