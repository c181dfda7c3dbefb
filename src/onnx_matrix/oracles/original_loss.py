"""What a copy loses of an original ONNX model, whose constants can be compared with its own."""

import functools
import hashlib
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.copies import Finding, blame_copy, stack_output
from onnx_matrix.comparison.tensors import (
    round_error,
)
from onnx_matrix.comparison.tolerance import compute_rms, measure_distance, widen_tensor
from onnx_matrix.oracles.answer import ExactAnswer, replace_outputs
from onnx_matrix.oracles.constant_audit import Suspect, find_suspects
from onnx_matrix.oracles.copy_loss import CopyLoss, StackedOutput, score_errors
from onnx_matrix.oracles.model_pair import ModelPair
from onnx_matrix.oracles.variants import VariantReference
from onnx_matrix.reference.simulation import SAMPLE_COUNT

_MAX_TESTED_SUSPECTS = 16  # Each costs one run of the original.
# A quantizer that changes constants on purpose changes more than this fraction of them.
_MAX_ISOLATED_FRACTION = 1 / 10
# Student's t with 8 degrees of freedom exceeds these at the rates 1e-2 and 1e-4.
_PLAUSIBLE_SCORE, _SIGNIFICANT_SCORE = 2.9, 6.4
_MIN_EFFECT = 2.0**-20  # A smaller relative change of an output is float32 rounding.


class _Effect(NamedTuple):
    """What the error of one suspect constant does to the outputs."""

    # The regression coefficient of the copy's errors on this effect: 1 for a fault, and 0 for a
    # change that is compensated. Above 1/2, a repair brings the outputs nearer to the original's.
    coefficient: float
    deviation: float  # Of the coefficient, under the copy's simulated loss.
    finding: Finding


class OriginalLoss(CopyLoss):
    """What `copy` loses of `original`, which `pair` relates it to, on the same inputs."""

    def __init__(self, pair: ModelPair, copy: VariantReference, original: VariantReference) -> None:
        self._pair, self._original = pair, original
        self._original_answer = ExactAnswer(original)
        is_lossy = has_narrower_arithmetic(copy.case, original.case) or bool(
            copy.count_narrow_weights() - original.count_narrow_weights()
        )
        content = self._convert_to_copy(self._original_answer.outputs)
        super().__init__(copy, content, is_lossy, pair.list_narrowed_inputs())

    def _convert_to_copy(self, outputs: Outputs) -> CaseData:
        """Return the copy's content with the original's `outputs` as the expected ones."""
        return self._pair.convert_to_copy(replace_outputs(self._original.content, outputs))

    def _compare_same_arithmetic(self) -> Finding:
        """Compare the two exact answers within the simulated rounding of either model."""
        converted = list(map(self._pair.convert_to_original, self.copy_outputs))
        comparison = self._original_answer.compare(converted)
        if not comparison.is_match:
            reverse = ExactAnswer(self._copy).compare(self.copy_outputs, self.expected)
            comparison = comparison if reverse.differences else reverse
        return Finding(comparison, "the copy computes another function")

    def _find_wrong_constant(self, outputs: list[StackedOutput]) -> Finding | None:
        """Return a mismatch for a constant whose error reaches `outputs` uncompensated, if any."""
        suspects, pair_count = find_suspects(self._copy.weights, self._original.weights)
        max_count = max(1, _MAX_ISOLATED_FRACTION * pair_count)
        is_isolated = all(item.is_local for item in suspects) and (
            max(Counter(item.is_int32 for item in suspects).values(), default=0) <= max_count
        )
        outputs = [
            item
            for item in outputs
            if item.noise.deviations is not None and item.original.shape == item.copy.shape
        ]
        suspects.sort(key=lambda item: (not item.is_local, item.is_int32, item.indices.size))
        effects = []
        for suspect in suspects[:_MAX_TESTED_SUSPECTS] if outputs else ():
            if effect := self._measure_effect(suspect, outputs):
                if effect.coefficient > max(0.5, _SIGNIFICANT_SCORE * effect.deviation):
                    return effect.finding
                effects.append(effect)
        # An effect that noise hides counts too, unless any suspect is shown to be compensated.
        is_plausible = all(
            item.coefficient > min(0.5, 1 - _PLAUSIBLE_SCORE * item.deviation) for item in effects
        )
        return effects[0].finding if effects and is_isolated and is_plausible else None

    def _measure_effect(self, suspect: Suspect, outputs: list[StackedOutput]) -> _Effect | None:
        """Return what the error of `suspect` does to the original's `outputs`, or None if nothing.

        Planting it in the original needs no requantization, whose noise would hide a small effect.
        """
        key = hashlib.sha256(suspect.indices.tobytes() + suspect.errors.tobytes()).hexdigest()
        planted = self._original.compute_variant(
            f"{suspect.original_name} {key}", functools.partial(_add_errors, suspect)
        )
        planted = [data.outputs or [] for data in self._convert_to_copy(planted).data_sets]
        products, l2_error, worst = np.zeros(2 + SAMPLE_COUNT), 0.0, outputs[0]
        for item in outputs:
            changed = stack_output(planted, item.name, self._case, self.content)
            if changed.shape != item.original.shape:
                continue
            pairs = [(changed, item.original), (item.copy, item.original)]
            pairs += [
                (x if x.shape == changed.shape else item.copy, item.copy) for x in item.samples
            ]
            direction = score_errors(*pairs[0], item)
            products += [(direction * score_errors(*pair, item)).sum() for pair in pairs]
            if (error := measure_distance(changed, item.original).l2_error) > l2_error:
                l2_error, worst = round_error(error), item
        if l2_error < _MIN_EFFECT or not 0 < products[0] < math.inf:
            return None
        cause = f"{suspect.description}. That moves {worst.name} by a relative {l2_error:.2g}"
        finding = blame_copy(cause, worst.name, worst.copy, l2_error)
        coefficients = products[1:] / products[0]
        return _Effect(coefficients[0], compute_rms(coefficients[1:]), finding)


def has_narrower_arithmetic(case: Case, original: Case) -> bool:
    """Return whether an output of `case` is quantized or in 16 bits, unlike that of `original`."""
    return any(
        rule.is_quantized > source.is_quantized
        or rule.precision not in ("float32", source.precision)
        for name, rule in case.outputs.items()
        for source in [original.outputs.get(name, rule)]
    )


def _add_errors(suspect: Suspect, name: str, value: Any) -> Any:
    """Return the original's constant `name` with the errors of `suspect`, if they are its own."""
    if name != suspect.original_name:
        return value
    changed = widen_tensor(value)
    changed.flat[suspect.indices] += suspect.errors
    return changed.astype(value.dtype)
