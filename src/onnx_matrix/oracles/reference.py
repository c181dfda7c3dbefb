"""The float64 reference as a case's oracle."""

import math
from collections.abc import Callable, Iterator, Set
from pathlib import Path

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.degenerate_outputs import (
    find_degenerate_outputs,
    has_only_constant_outputs,
)
from onnx_matrix.comparison.noise_estimation import get_assumed_deviation
from onnx_matrix.comparison.outputs import has_owner_rule
from onnx_matrix.comparison.stepping import find_stepping_error
from onnx_matrix.comparison.tensors import ComparisonResult
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.answer import ExactAnswer, replace_outputs
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.oracles.oracle import Oracle, OracleComparison, Probe
from onnx_matrix.oracles.probes import iterate_probes
from onnx_matrix.records.result import (
    REFERENCE_NAME,
    STORED_NAME,
    UnverifiedReason,
)
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.system.text import format_truncated_list

# Stored outputs within this relative L2 error, ONNX's default rtol, were only computed or saved in
# a lower precision.
_MAX_IMPRECISE_ERROR = 1e-3


class ReferenceOracle(Oracle):
    """Compares with the exact answer, and says how far the outputs of `fallback` are from it.

    `fallback` has the stored outputs or those of `worker`, and decides if the reference cannot.
    `worker` also computes the nodes that the reference lacks.
    """

    def __init__(self, fallback: Oracle, worker: Worker | None, checks_stored: bool) -> None:
        self._fallback, self._worker, self._checks_stored = fallback, worker, checks_stored
        self.has_run_inputs, self.has_run_model = fallback.has_run_inputs, fallback.has_run_model
        self.steady_output_names: Set[str] = frozenset(fallback.steady_output_names)
        self.other_outputs = fallback.other_outputs
        self._select_inputs(fallback.case, fallback.content)

    def _select_inputs(self, case: Case, content: CaseData) -> None:
        self.case, self.content = case, content
        self._reference = Reference(case, content, self._worker)
        self._answer: ExactAnswer | UndefinedError | None = None

    def replace_inputs(self, case: Case, content: CaseData) -> Oracle:
        """Return this oracle, for the other generated inputs in `content`."""
        self._fallback = self._fallback.replace_inputs(case, content)
        if content.data_sets is not self.content.data_sets:
            self._select_inputs(case, content)
        self.case = case
        return self

    def has_signal(self, content: CaseData) -> bool:
        """Return whether the exact outputs for the inputs in `content` could show a fault."""
        if content.data_sets is not self.content.data_sets:
            self._select_inputs(self.case, content)
        answer = self._get_answer()
        return not isinstance(answer, ExactAnswer) or not find_degenerate_outputs(
            self.case, content.output_names, answer.outputs
        )

    def compare(self, outputs: Outputs) -> OracleComparison:
        """Compare `outputs` with the exact answer, or else as the fallback does."""
        has_suite_tolerance = self._checks_stored and not self.case.requires_verification
        if (
            has_suite_tolerance
            and self.case.precision
            and (fixed := self._fallback.compare(outputs)).deciding.is_match
        ):
            return fixed
        answer = self._get_answer()
        try:
            if isinstance(answer, ExactAnswer):
                return self._compare_with_answer(outputs, answer)
        except UndefinedError as error:
            answer = self._answer = error
        fallback = self._fallback.compare(outputs)
        deciding = restrict_assumed_match(self.case, fallback.deciding)
        return fallback._replace(deciding=deciding, reference_error=str(answer))

    def iterate_probes(
        self, outputs: Outputs, get_directory: Callable[[], Path]
    ) -> Iterator[Iterator[Probe]]:
        """Yield the probes of a quantized model that has more than one segment."""
        is_complete = {*map(len, outputs)} == {len(self.content.output_names)}
        if is_complete and isinstance(self._answer, ExactAnswer):
            yield from iterate_probes(self._answer, outputs, get_directory)

    def _get_answer(self) -> ExactAnswer | UndefinedError:
        """Return the exact answer, or why there is none."""
        if self._answer is None:
            try:
                self._answer = ExactAnswer(self._reference, self._list_owner_outputs())
                self.has_run_model = True
                self.steady_output_names |= self._answer.steady_output_names
            except UndefinedError as error:
                self._answer = error
        return self._answer

    def _list_owner_outputs(self) -> Outputs | None:
        """Return the outputs that an owner's rule refers to: the stored ones, or the backend's."""
        sides = [outputs for _, outputs in self._iterate_sides()]
        return [
            [
                next((value for value in values if value is not None), None)
                for values in zip(*rows, strict=True)
            ]
            for rows in zip(*sides, strict=True)
        ] or None

    def _iterate_sides(self) -> Iterator[tuple[str, Outputs]]:
        """Yield the stored outputs and the oracle backend's, if any. A missing output is None."""
        data_sets, count = self.content.data_sets, len(self.content.output_names)
        if self._checks_stored and any(data.outputs for data in data_sets):
            yield (
                STORED_NAME,
                [
                    [
                        None if data.allowed.get(index, {}).get("is_unknown") else value
                        for index, value in enumerate(data.outputs or [None] * count)
                    ]
                    for data in data_sets
                ],
            )
        if self._worker and self.other_outputs:
            yield self._worker.backend.name, self.other_outputs

    def _compare_with_answer(self, outputs: Outputs, answer: ExactAnswer) -> OracleComparison:
        """Return the comparison of `outputs` with `answer`, given what the other sides show."""
        comparison, detail, stored_error = answer.compare(outputs), "", None
        side_outputs = {name: answer.fill_missing(side) for name, side in self._iterate_sides()}
        sides = {name: answer.measure_side(name, side) for name, side in side_outputs.items()}
        stored = sides.get(STORED_NAME)
        wrong_stored = side_outputs[STORED_NAME] if stored and stored.is_wrong else None
        drift = answer.compare(outputs, self.other_outputs) if self.other_outputs else None
        reason = None
        if comparison.differences:
            matches_stored = wrong_stored and not answer.compare(outputs, wrong_stored).differences
            if detail := answer.find_open_point(outputs):
                if matches_stored or (not stored and drift and drift.is_match):
                    # The owner's data or trusted backend settles what ONNX does not.
                    return self._fallback.compare(outputs)
                reason = UnverifiedReason.UNDEFINED
            elif matches_stored:
                reason = UnverifiedReason.CONTRADICTED
        elif stored and wrong_stored and stored.l2_error > _MAX_IMPRECISE_ERROR:
            if detail := answer.find_open_point(wrong_stored):
                reason, sides = UnverifiedReason.UNDEFINED, {}
            elif comparison.is_match:
                stored_error = answer.compare(wrong_stored).differences[0]
        elif comparison.is_match and (names := self._find_degenerate_outputs(answer, bool(stored))):
            reason, detail = UnverifiedReason.NO_SIGNAL, format_truncated_list(names, 3)
        elif comparison.is_match and any(data.call for data in self.content.data_sets):
            detail = find_stepping_error(self.case, answer.content)
            reason = UnverifiedReason.STEPPING if detail else None
        return OracleComparison(
            comparison._replace(differences=(), unverified_reason=reason) if reason else comparison,
            drift,
            REFERENCE_NAME,
            self.case.requires_verification or not self._checks_stored,
            detail,
            sides=tuple(sides.values()),
            delegated_ops=tuple(sorted(answer.reference.delegated_ops)),
            stored_error=stored_error,
            exact_content=lambda: answer.content,
        )

    def _find_degenerate_outputs(self, answer: ExactAnswer, has_stored: bool) -> list[str]:
        """Return the outputs that could show no fault. Stored data needs only one that could."""
        if not self.case.requires_verification:
            return []
        if has_stored:
            is_constant = has_only_constant_outputs(
                self.case, replace_outputs(self.content, answer.outputs)
            )
            return self.content.output_names * is_constant
        return find_degenerate_outputs(self.case, self.content.output_names, answer.outputs, True)


def restrict_assumed_match(case: Case, comparison: ComparisonResult) -> ComparisonResult:
    """Return `comparison`, as unverified if it matches only under an assumed quantization noise.

    That noise hides faults, and without the reference no segment can be checked.
    """
    rules = [rule for name, rule in case.outputs.items() if not has_owner_rule(case, name)]
    if not (comparison.is_match and case.requires_verification) or case.precision:
        return comparison
    limits = [get_assumed_deviation(rule.precision) for rule in rules if rule.is_quantized]
    if (comparison.l2_error or 0) <= max(limits, default=math.inf):
        return comparison
    return comparison._replace(unverified_reason=UnverifiedReason.NOISE)
