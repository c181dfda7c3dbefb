"""What the oracles of a changed model share: the two parts of its error, and its retention."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.cases.model_files import load_graph
from onnx_matrix.comparison.copies import (
    Finding,
    check_retention,
    measure_output_errors,
    stack_output,
)
from onnx_matrix.comparison.degenerate_outputs import find_degenerate_outputs
from onnx_matrix.comparison.outputs import compare_outputs, has_owner_rule
from onnx_matrix.comparison.tensors import ComparisonResult
from onnx_matrix.comparison.values import merge_comparisons
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.copy_loss import (
    CopyLoss,
    ignore_outputs,
    list_derived_outputs,
)
from onnx_matrix.oracles.model_pair import exclude_padding
from onnx_matrix.oracles.oracle import Oracle, OracleComparison, Probe
from onnx_matrix.oracles.reference import ReferenceOracle, restrict_assumed_match
from onnx_matrix.oracles.stored import StoredOracle
from onnx_matrix.records.result import UnverifiedReason
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.system.text import format_truncated_list

_MAX_CAUSE_COUNT = 3  # The runtime's, the copy's, and the first output that is largely lost.


class ChangedModelOracle(Oracle):
    """Checks what the runtime adds to the model in `case`, and what that model loses of `name`.

    `content` has the outputs of `name`. `worker` computes the nodes that the reference lacks.
    """

    noun = "copy"  # What messages call the changed model.

    def __init__(self, case: Case, content: CaseData, worker: Worker | None, name: str) -> None:
        self.case, self.content, self._name = case, content, name
        self._size_ratio: float | None = None
        # Why `content` has no expected outputs, if it has none.
        self._missing_reason: UnverifiedReason | None = None
        self._missing_detail = ""
        self._owner_names = [x for x in self.content.output_names if has_owner_rule(case, x)]
        self._has_derived_outputs = len(self._owner_names) < len(content.output_names)
        self._derived_case = ignore_outputs(self.case, self._owner_names)
        self._runtime = ReferenceOracle(
            StoredOracle(self._derived_case, self.content), worker, False
        )

    def compare(self, outputs: Outputs) -> OracleComparison:
        """Compare the copy's `outputs` with both exact answers, and measure each output's error."""
        loss, runtime = self._loss, OracleComparison(ComparisonResult())
        content = loss.content if isinstance(loss, CopyLoss) else self.content
        if self._has_derived_outputs:
            runtime = self._runtime.compare(outputs)
        findings = list(self._iterate_findings(outputs, runtime, content))
        exact = loss.copy_outputs if isinstance(loss, CopyLoss) else None
        errors = tuple(measure_output_errors(outputs, exact, self.case, content))
        if self._has_derived_outputs and (gap := self._find_coverage_gap()):
            findings.append(gap)
        comparison = merge_comparisons([item.comparison for item in findings])._replace(
            abs_error=max((item.abs_error for item in errors), default=None),
            l2_error=max((item.l2_error for item in errors), default=None),
        )
        detail = runtime.detail or self._missing_detail
        has_expected = all(data.outputs is not None for data in content.data_sets)
        if comparison.is_match and has_expected:
            expected = [data.outputs or [] for data in content.data_sets]
            if names := find_degenerate_outputs(self.case, content.output_names, expected):
                comparison = comparison._replace(unverified_reason=UnverifiedReason.NO_SIGNAL)
                detail = format_truncated_list(names, 3)
        failed = [item for item in findings if item.comparison.differences] or [
            item for item in findings if item.comparison.unverified_reason
        ]
        return OracleComparison(
            comparison,
            comparison if has_expected else None,
            self._name,
            has_expected,
            detail,
            errors,
            self._size_ratio,
            "; ".join([item.cause for item in failed if item.cause][:_MAX_CAUSE_COUNT]),
            exact_content=(lambda: content) if exact else None,
            reference_error=runtime.reference_error if exact else str(loss),
            delegated_ops=runtime.delegated_ops,
        )

    def iterate_probes(
        self, outputs: Outputs, get_directory: Callable[[], Path]
    ) -> Iterator[Iterator[Probe]]:
        """Yield the copy's probes, which hold the runtime to a tighter bound."""
        return self._runtime.iterate_probes(outputs, get_directory)

    @functools.cached_property
    def _loss(self) -> CopyLoss | UndefinedError:
        """What the changed model loses, or why the reference cannot tell."""
        raise NotImplementedError

    def _has_narrower_arithmetic(self) -> bool:
        """Return whether the types of the changed model's nodes show that it loses something."""
        raise NotImplementedError

    def _find_coverage_gap(self) -> Finding | None:
        """Return why agreement on these inputs is not enough for a pass, or None if it is."""
        return None

    def _iterate_findings(
        self, outputs: Outputs, runtime: OracleComparison, content: CaseData
    ) -> Iterator[Finding]:
        """Yield each verdict on `outputs`. `content` has the original's outputs."""
        loss, case, names = self._loss, self.case, content.output_names
        if runtime.exact_content:
            is_wrong = runtime.deciding.differences
            state = "at fault" if is_wrong else "not verified"
            cause = f"by the {self.noun}'s exact answer, the runtime is {state}"
            yield Finding(runtime.deciding, cause)
        if not isinstance(loss, CopyLoss) and self._missing_reason:
            yield Finding(ComparisonResult(unverified_reason=self._missing_reason))
            return
        derived_names = list_derived_outputs(case, content)
        if any(not case.outputs[name].overrides.ignore for name in self._owner_names):
            owner_case = ignore_outputs(case, [x for x in names if x not in self._owner_names])
            yield Finding(compare_outputs(outputs, owner_case, content))
        if self._has_derived_outputs and not (isinstance(loss, CopyLoss) and runtime.exact_content):
            comparison = compare_outputs(outputs, self._derived_case, content)
            yield Finding(restrict_assumed_match(self._derived_case, comparison))
        if isinstance(loss, CopyLoss):
            yield loss.finding
            if not loss.is_lossy or runtime.deciding.differences:
                return
        elif not self._has_narrower_arithmetic():
            return
        case = exclude_padding(
            case, load_graph(content.model).graph
        )  # No user needs a padded position retained.
        for name in derived_names if {*map(len, outputs)} == {len(names)} else ():
            actual, expected = (
                stack_output(values, name, case, content)
                for values in (outputs, [data.outputs or [] for data in content.data_sets])
            )
            yield check_retention(name, actual, expected, case.outputs[name].is_scores, self.noun)
