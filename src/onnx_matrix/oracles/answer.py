"""The exact answer of a case, and comparisons with it."""

import functools
from typing import Any

from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.noise import Noise
from onnx_matrix.comparison.outputs import (
    compare_outputs,
    derive_noise,
    has_owner_rule,
)
from onnx_matrix.comparison.tensors import ComparisonResult, round_error
from onnx_matrix.oracles.computed import remove_steady_draws
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.records.result import (
    UNBOUNDED,
    SideError,
)
from onnx_matrix.reference.simulation import READING_PERIOD

_DRAW_COUNT = 3


class ExactAnswer:
    """The exact outputs of a case, and comparisons with them under its rules.

    The constructor raises UndefinedError if `reference` cannot compute them. `owner_outputs`
    replace them in each output that has a tolerance or a rule of its owner's.
    """

    def __init__(self, reference: Reference, owner_outputs: Outputs | None = None) -> None:
        self.reference, self._case = reference, reference.case
        content = reference.content
        self.outputs = reference.compute_outputs()
        data_sets, self.steady_output_names = remove_steady_draws(
            content,
            self.outputs,
            lambda: [reference.compute_outputs(READING_PERIOD * n) for n in range(1, _DRAW_COUNT)],
        )
        for data, given in zip(data_sets, owner_outputs or (), strict=False):
            for index, name in enumerate(content.output_names):
                if given[index] is not None and has_owner_rule(self._case, name):
                    data.outputs[index] = given[index]  # type: ignore[index]
        self._content = content._replace(data_sets=data_sets)

    @functools.cached_property
    def content(self) -> CaseData:
        """The case's content with the exact outputs and their simulated noise."""
        if not self._case.has_derived_tolerance:
            return self._content
        names = self._content.output_names
        data_sets = [
            data._replace(noise=run.list_noise(names))
            for data, run in zip(
                self._content.data_sets, self.reference.simulate_rounding(), strict=True
            )
        ]
        return self._content._replace(data_sets=data_sets)

    def compare(self, outputs: Outputs, expected: Outputs | None = None) -> ComparisonResult:
        """Compare `outputs` with the exact ones, or with `expected` under the same noise."""
        # Outputs within one rounding need no simulation.
        comparison = compare_outputs(
            outputs, self._case, replace_outputs(self._rounded_content, expected), is_brief=True
        )
        if comparison.is_match:
            return comparison
        return compare_outputs(outputs, self._case, replace_outputs(self.content, expected))

    def is_dominated_by_rounding(self, outputs: Outputs) -> bool:
        """Return whether `outputs` are tensors that rounding changes entirely, and by as much."""
        return all(
            isinstance(noise, Noise) and noise.is_dominant(actual, exact)
            for row, data in zip(outputs, self.content.data_sets, strict=True)
            for actual, exact, noise in zip(row, data.outputs or (), data.noise or (), strict=True)
        )

    def find_reading(self, outputs: Outputs) -> str:
        """Return what ONNX leaves open, if some reading of that gives `outputs`, or else ""."""
        choices = {text: n for text, n in self.reference.open_points.items() if n > 1}
        for reading in range(max(choices.values(), default=0)):
            expected = self.reference.compute_outputs(reading)
            has_same_form = not any(
                item.got
                for item in self.compare(expected).differences  # The noise fits it.
            )
            comparison = (
                self.compare(outputs, expected)
                if has_same_form
                else compare_outputs(outputs, self._case, replace_outputs(self._content, expected))
            )
            if comparison.is_match:
                return " ".join(choices)
        return ""

    def find_open_point(self, outputs: Outputs) -> str:
        """Return what ONNX leaves open, if that may be why `outputs` mismatch, or else ""."""
        if reading := self.find_reading(outputs):
            return reading
        points = [text for text, count in self.reference.open_points.items() if count == 1]
        open_outputs, rules = self.reference.open_outputs, self._case.outputs
        if len(points) == 1:  # The comparison has allowed for the order of an unsorted TopK.
            open_outputs -= {name for name, x in rules.items() if x.unordered_axis is not None}
        if any(x.got or x.output not in open_outputs for x in self.compare(outputs).differences):
            return ""
        return " ".join(points)

    def fill_missing(self, outputs: Outputs) -> Outputs:
        """Return `outputs` with the exact value for each that is None."""
        return [
            [exact if value is None else value for value, exact in zip(*pair, strict=True)]
            for pair in zip(outputs, self.outputs, strict=True)
        ]

    def measure_side(self, name: str, outputs: Outputs) -> SideError:
        """Return the error of `outputs`, which `name` gave."""
        comparison = self.compare(outputs)
        return SideError(name, get_l2_error(comparison), bool(comparison.differences))

    @functools.cached_property
    def _rounded_content(self) -> CaseData:
        """The content with the noise of one rounding of each output."""
        content = self._content
        data_sets = [
            data._replace(noise=derive_noise(self._case, content.output_names, data))
            for data in content.data_sets
        ]
        return content._replace(data_sets=data_sets)


def get_l2_error(comparison: ComparisonResult) -> float:
    """Return the relative L2 error of `comparison`, which is UNBOUNDED for another shape or NaN."""
    is_unmeasured = any(item.excess >= UNBOUNDED or item.got for item in comparison.differences)
    return UNBOUNDED if is_unmeasured else round_error(comparison.l2_error or 0)


def replace_outputs(content: CaseData, outputs: Outputs | None) -> CaseData:
    """Return `content` with `outputs`, if there are any, as the expected ones."""
    if outputs is None:
        return content
    pairs: Any = zip(content.data_sets, outputs, strict=True)
    return content._replace(data_sets=[data._replace(outputs=values) for data, values in pairs])
