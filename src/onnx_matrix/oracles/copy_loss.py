"""Checks what a changed model loses: its exact answer against that of its original."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.case import Case, OutputOverrides
from onnx_matrix.cases.content import Array, CaseData, Outputs
from onnx_matrix.comparison.copies import Finding, stack_output
from onnx_matrix.comparison.noise import compute_scores
from onnx_matrix.comparison.noise_estimation import Quantization, estimate_noise
from onnx_matrix.comparison.outputs import choose_rule, has_owner_rule
from onnx_matrix.comparison.tensors import (
    ComparisonOptions,
    ComparisonResult,
)
from onnx_matrix.comparison.tolerance import widen_tensor
from onnx_matrix.comparison.values import compare_output, label_differences, merge_comparisons
from onnx_matrix.oracles.variants import VariantReference
from onnx_matrix.records.result import UnverifiedReason

_MIN_NORMAL_FLOAT16 = 2.0**-14
_MAX_SATURATION_SCORE = 4  # The factor of the mismatch limit in `comparison.noise`.


class StackedOutput(NamedTuple):
    """The rows of one output in all data sets."""

    name: str
    original: Array
    copy: Array
    samples: list[Array]  # The copy's, with its loss simulated.
    noise: Any


class CopyLoss:
    """What `copy` loses of its original, whose outputs are the expected ones in `content`.

    With `is_lossy`, its weights or its arithmetic are narrower, and so are `rounded_inputs`. The
    constructor raises UndefinedError if the reference cannot compute a model.
    """

    noun = "copy"  # What messages call it.

    def __init__(
        self,
        copy: VariantReference,
        content: CaseData,
        is_lossy: bool,
        rounded_inputs: Sequence[str] = (),
    ) -> None:
        self._copy, self._case, self._rounded_inputs = copy, copy.case, list(rounded_inputs)
        self.copy_outputs, self.content, self.is_lossy = copy.compute_outputs(), content, is_lossy
        self.expected = [data.outputs or [] for data in content.data_sets]
        self.finding = self._check_outputs()

    def _compare_same_arithmetic(self) -> Finding:
        """Return the verdict on a copy that should differ from its original only by rounding."""
        raise NotImplementedError

    def _find_wrong_constant(self, outputs: list[StackedOutput]) -> Finding | None:
        """Return a mismatch for a constant whose error reaches `outputs` uncompensated, if any."""
        return None

    def _check_outputs(self) -> Finding:
        """Return the verdict on the outputs that have no rule of their owner's."""
        if not (names := list_derived_outputs(self._case, self.content)):
            return Finding(ComparisonResult())
        if not self.is_lossy:
            return self._compare_same_arithmetic()
        samples = self._copy.simulate_loss(self._rounded_inputs)
        outputs = [self._stack_output(name, samples) for name in names]
        # An owner who states a precision accepts every error within it.
        if not self._case.precision and (finding := self._find_wrong_constant(outputs)):
            return finding
        comparison = self._compare_with_noise(self.copy_outputs, outputs)
        if comparison.is_match or not any(x.is_quantized for x in self._case.outputs.values()):
            return Finding(comparison, f"the {self.noun} loses more than its arithmetic should")
        if not self._compare_with_noise(self._copy.compute_unsaturated(), outputs).is_match:
            return Finding(
                comparison, f"the {self.noun} loses more than its quantization steps should"
            )
        # Calibration trades some saturation for finer steps, so it is limited only on the whole.
        if all(map(_is_within_rms_limit, outputs)):
            return Finding(ComparisonResult())
        if self._case.has_generated_inputs:
            comparison = ComparisonResult(unverified_reason=UnverifiedReason.NOISE)
        return Finding(comparison, f"the {self.noun}'s activations exceed their calibrated ranges")

    def _stack_output(self, name: str, samples: list[Outputs]) -> StackedOutput:
        """Return the output `name` of both models and of `samples`, with the noise of those."""
        original, copy, *stacked = (
            stack_output(outputs, name, self._case, self.content)
            for outputs in (self.expected, self.copy_outputs, *samples)
        )
        rule = self._case.outputs[name]
        quantization = Quantization.PROPAGATED if rule.is_quantized else Quantization.NONE
        noise = estimate_noise(copy, stacked, rule.precision, quantization)
        if not rule.is_quantized and np.size(noise.deviations) > 1:
            # Converters flush or clamp weights below float16's normal range.
            floor = min(float(np.median(noise.deviations)), _MIN_NORMAL_FLOAT16)
            noise = noise._replace(deviations=np.maximum(noise.deviations, floor))
        noise = choose_rule(self._case, name, copy, noise, len(self.content.output_names))
        return StackedOutput(name, original, copy, stacked, noise)

    def _compare_with_noise(
        self, copy_outputs: Outputs, outputs: list[StackedOutput]
    ) -> ComparisonResult:
        """Compare `copy_outputs` with the original's, within the noise of each of `outputs`."""
        comparisons = []
        for name, original, _, _, noise in outputs:
            actual = stack_output(copy_outputs, name, self._case, self.content)
            if actual.shape != original.shape and noise.size_range:
                comparisons.append(ComparisonResult(unverified_reason=UnverifiedReason.TIES))
            elif actual.shape != original.shape or noise.deviations is not None:  # Not labels.
                options = ComparisonOptions(noise, needs_metrics=True)
                comparison = compare_output(actual, original, options)
                comparisons.append(label_differences(comparison, output=name))
        return merge_comparisons(comparisons)


def list_derived_outputs(case: Case, content: CaseData) -> list[str]:
    """Return the outputs that are not random, and have no rule of their owner's."""
    return [
        name
        for index, name in enumerate(content.output_names)
        if not has_owner_rule(case, name)
        if not any(data.allowed.get(index, {}).get("random") for data in content.data_sets)
    ]


def ignore_outputs(case: Case, names: list[str]) -> Case:
    """Return `case` with the outputs `names` left out of every comparison."""
    ignored = OutputOverrides(ignore=True)
    rules = {x: replace(rule, overrides=ignored) for x, rule in case.outputs.items() if x in names}
    return replace(case, outputs=case.outputs | rules)


def score_errors(actual: Array, expected: Array, output: StackedOutput) -> Array:
    """Return the errors of `actual` in units of the noise of `output`."""
    with np.errstate(all="ignore"):
        return compute_scores(widen_tensor(actual), widen_tensor(expected), output.noise.deviations)


def _is_within_rms_limit(output: StackedOutput) -> bool:
    """Return whether the copy's error in `output` is, on the whole, within the mismatch limit."""
    if output.noise.deviations is None:
        return True
    scores = score_errors(output.copy, output.original, output)
    return bool(np.square(scores).mean() <= _MAX_SATURATION_SCORE**2)
