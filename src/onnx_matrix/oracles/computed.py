"""The outputs that a trusted backend computes for a case, and comparisons with them."""

import functools
from collections.abc import Callable

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import AllowedValues, CaseData, DataSet, Outputs
from onnx_matrix.comparison.degenerate_outputs import find_degenerate_outputs
from onnx_matrix.comparison.outputs import compare_outputs
from onnx_matrix.comparison.tensors import ComparisonResult
from onnx_matrix.comparison.values import convert_map_values
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.inputs import (
    find_valid_inputs,
    has_varying_outputs,
)
from onnx_matrix.oracles.valid_outputs import compute_valid_outputs, validate_outputs
from onnx_matrix.protocol import wire
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.result import Outcome, UnverifiedReason
from onnx_matrix.system.text import format_truncated_list

# How often a model with random operators is run to see whether its outputs vary.
_INITIAL_RUN_COUNT, _RUN_COUNT_BEFORE_MISMATCH = 3, 8


class OracleOutputs:
    """Runs a case on `worker`, with other generated inputs if the first ones do not suit it.

    `stored` is the case's content with the chosen inputs, and `content` is the same with the
    computed outputs as the expected ones. If there are none, `outputs` is None, and
    `unverified_reason` and `detail` say why.
    """

    def __init__(self, worker: Worker, case: Case, content: CaseData) -> None:
        self._worker = worker
        has_signal = functools.partial(has_varying_outputs, case)
        self.case, self.stored, execution = find_valid_inputs(
            worker, case, content, has_signal if case.requires_verification else None
        )
        self.unverified_reason: UnverifiedReason | None = None
        if failure := execution.failure:
            is_refusal = failure.outcome is Outcome.UNSUPPORTED
            self.unverified_reason = (
                UnverifiedReason.ORACLE_REFUSED if is_refusal else UnverifiedReason.ORACLE_FAILED
            )
            self.detail = (
                f"{failure.outcome} at {failure.stage}: {summarize_message(failure.message)}"
            )
        else:
            self.detail = validate_outputs(execution.outputs, content)
            self.unverified_reason = UnverifiedReason.ORACLE_FAILED if self.detail else None
        self.outputs: Outputs | None = (
            None if self.detail else convert_map_values(execution.outputs)
        )
        data_sets, self.steady_output_names = remove_steady_draws(
            self.stored, self.outputs, lambda: self._run_again(_INITIAL_RUN_COUNT)
        )
        self.content = self.stored._replace(data_sets=data_sets)

    def compare(self, outputs: Outputs) -> ComparisonResult:
        """Compare another backend's `outputs` with these."""
        case, content = self.case, self.content
        if not self.outputs:
            return ComparisonResult(unverified_reason=self.unverified_reason)
        comparison = compare_outputs(outputs, case, content)
        if comparison.differences:
            return (
                ComparisonResult(unverified_reason=UnverifiedReason.RANDOM)
                if self._has_varying_outputs()
                else comparison
            )
        return (
            self.check_signal(comparison, self.outputs)
            if case.requires_verification
            else comparison
        )

    def check_signal(self, comparison: ComparisonResult, expected: Outputs) -> ComparisonResult:
        """Return `comparison`, as unverified if one of the `expected` outputs is degenerate."""
        if names := find_degenerate_outputs(self.case, self.content.output_names, expected):
            self.detail = format_truncated_list(names, 3)
            return comparison._replace(unverified_reason=UnverifiedReason.NO_SIGNAL)
        return comparison

    def _run_again(self, run_count: int) -> list[Outputs]:
        """Return the outputs of `run_count` runs over the data sets, from one prepared model."""
        count = len(self.stored.data_sets)
        repeated = self.stored._replace(data_sets=self.stored.data_sets * run_count)
        outputs = compute_valid_outputs(self._worker, self.case, repeated) or []
        return [outputs[start : start + count] for start in range(0, len(outputs), count)]

    def _has_varying_outputs(self) -> bool:
        """Return whether the trusted backend's later runs mismatch its first."""
        has_draws = any(data.allowed for data in self.stored.data_sets)
        runs = self._run_again(_RUN_COUNT_BEFORE_MISMATCH if has_draws else 1)
        return any(
            compare_outputs(outputs, self.case, self.content).differences for outputs in runs
        )


def remove_steady_draws(
    content: CaseData, outputs: Outputs | None, run_again: Callable[[], list[Outputs]]
) -> tuple[list[DataSet], set[str]]:
    """Return the data sets of `content` with `outputs`, and the names of the steady outputs.

    Those depend on a random draw, but are the same in each of the runs from `run_again`, so they
    are no longer marked as random.
    """
    has_draws = any(_may_be_steady(x) for data in content.data_sets for x in data.allowed.values())
    runs = [outputs, *run_again()] if has_draws and outputs else []
    data_sets, steady_names = [], set()
    for data_index, data in enumerate(content.data_sets):
        allowed_values = {}
        for index, allowed in data.allowed.items():
            answers = {wire.encode(None, run[data_index][index]) for run in runs}
            if _may_be_steady(allowed) and len(answers) == 1:
                steady_names.add(content.output_names[index])
            elif not allowed.get("is_unknown"):
                allowed_values[index] = allowed
        values = list(outputs[data_index]) if outputs else None
        data_sets.append(data._replace(outputs=values, allowed=allowed_values))
    return data_sets, steady_names


def _may_be_steady(allowed: AllowedValues) -> bool:
    """Return whether an output may not depend on its draw, as when noise is scaled by 0."""
    return "any_size" in allowed and not allowed.get("is_seeded")
