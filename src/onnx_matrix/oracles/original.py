"""A changed model's original ONNX model as its oracle."""

import functools

from msgspec.structs import replace

from onnx_matrix.cases.case import Case, OutputRule
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.changed_model import ChangedModelOracle
from onnx_matrix.oracles.computed import OracleOutputs
from onnx_matrix.oracles.copy_loss import CopyLoss, ignore_outputs
from onnx_matrix.oracles.model_pair import ModelPair
from onnx_matrix.oracles.original_loss import OriginalLoss, has_narrower_arithmetic
from onnx_matrix.oracles.variants import VariantReference
from onnx_matrix.reference.conditions import UndefinedError


class OriginalOracle(ChangedModelOracle):
    """Checks what the runtime adds to the copy in `case`, and what the copy loses of its original.

    `worker` runs the original, to choose generated inputs and in case the reference cannot.
    """

    def __init__(self, worker: Worker, case: Case, pair: ModelPair) -> None:
        rules = {
            name: replace(rule, overrides=case.outputs.get(name, OutputRule()).overrides)
            for name, rule in pair.original.outputs.items()
        }
        original = replace(pair.original, outputs=rules, has_derived_tolerance=True)
        self._computed = computed = OracleOutputs(
            worker, replace(original, precision=case.precision), pair.original_content
        )
        self._worker, self._pair, original, size_ratio = worker, pair, computed.case, None
        if case.notes and original.notes:
            size_ratio = case.notes.size / max(1, original.notes.size)
            generated, coverage = original.notes.generated, original.notes.coverage
            case = replace(case, notes=replace(case.notes, generated=generated, coverage=coverage))
        super().__init__(
            replace(case, has_generated_inputs=original.has_generated_inputs),
            pair.convert_to_copy(computed.content),
            worker,
            f"the original {original.id}",
        )
        self.has_run_inputs, self._size_ratio = bool(computed.outputs), size_ratio
        self.steady_output_names = computed.steady_output_names
        self._missing_reason, self._missing_detail = computed.unverified_reason, computed.detail

    @functools.cached_property
    def _loss(self) -> CopyLoss | UndefinedError:
        original = ignore_outputs(self._computed.case, self._owner_names)
        try:
            return OriginalLoss(
                self._pair,
                VariantReference(self._derived_case, self.content, self._worker),
                VariantReference(original, self._computed.stored, self._worker),
            )
        except UndefinedError as error:
            return error

    def _has_narrower_arithmetic(self) -> bool:
        return has_narrower_arithmetic(self.case, self._computed.case)
