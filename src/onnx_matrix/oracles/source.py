"""The source of an exported model, such as a PyTorch module, as its oracle."""

import functools
import itertools
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.case import (
    REQUIRED_DATA_SET_COUNT,
    Case,
    InputCoverage,
    Omission,
    OmissionReason,
)
from onnx_matrix.cases.content import BrokenCaseError, CaseData, DataSet, Outputs
from onnx_matrix.cases.decoders.calls import get_links, split_sequences
from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.cases.model_files import load_graph
from onnx_matrix.comparison.copies import Finding, blame_copy
from onnx_matrix.comparison.degenerate_outputs import find_degenerate_outputs
from onnx_matrix.comparison.tensors import ComparisonResult
from onnx_matrix.comparison.tolerance import measure_distance
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.execution.pipeline import execute_once
from onnx_matrix.execution.run_options import RunOptions
from onnx_matrix.execution.session import ExecutionResult
from onnx_matrix.execution.user_code import format_user_failure
from onnx_matrix.oracles.answer import ExactAnswer, replace_outputs
from onnx_matrix.oracles.changed_model import ChangedModelOracle
from onnx_matrix.oracles.copy_loss import CopyLoss
from onnx_matrix.oracles.model_pair import convert_values
from onnx_matrix.oracles.source_inputs import BranchCoverage
from onnx_matrix.oracles.source_sizes import SizeCoverage
from onnx_matrix.oracles.variants import VariantReference
from onnx_matrix.protocol import wire
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.records.result import (
    REFERENCE_NAME,
    SOURCE_PREFIX,
    Outcome,
    Stage,
    UnverifiedReason,
)
from onnx_matrix.records.rounding import ROUNDING_FACTOR
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import NodeError
from onnx_matrix.reference.simulation import READING_PERIOD
from onnx_matrix.system.text import format_truncated_list


class Source:
    """The source on `worker` of the export in `case`, which gets the export's inputs."""

    def __init__(self, worker: Worker, case: Case, content: CaseData) -> None:
        self.name = SOURCE_PREFIX + worker.backend.name
        self.graph: onnx.GraphProto = load_graph(content.model).graph
        self._worker, self._case = worker, replace(case, runs=1, is_repeated=False)
        # The source must return an ignored output that feeds its next call, such as its cache.
        kept_names = {
            content.output_names[index]
            for data in content.data_sets
            for index, _ in get_links(data).kept_outputs
        }
        self._ignored = [
            name
            for name, rule in case.outputs.items()
            if rule.overrides.ignore and name not in kept_names
        ]

    def choose_inputs(self, content: CaseData) -> tuple[Case, CaseData]:
        """Return the case and `content` with inputs that the source takes, and with its outputs.

        Raise BrokenCaseError if the source fails.
        """
        if any(data.overrides for data in content.data_sets):
            raise BrokenCaseError(f"{self.name} takes no input that overrides an initializer")
        # `find_valid_inputs` would also leave out what the export rejects, which is a fault here.
        notes, first_failure, degenerate = self._case.notes, None, None
        assert notes
        rejected_sizes = ""
        first = content.data_sets, notes.generated, notes.coverage or InputCoverage()
        alternatives = content.other_inputs() if content.other_inputs else ()
        for data_sets, description, coverage in itertools.chain([first], alternatives):
            candidate = content._replace(data_sets=data_sets)
            candidate, coverage, execution = self._run_accepted(candidate, coverage)
            if rejected_sizes not in ("", *coverage.list_descriptions()):
                omission = Omission(rejected_sizes, OmissionReason.SOURCE)
                coverage = replace(coverage, omissions=(*coverage.omissions, omission))
            case = replace(
                self._case, notes=replace(notes, generated=description, coverage=coverage)
            )
            if outputs := self._convert_outputs(execution):
                chosen = case, replace_outputs(_clear_outputs(candidate), outputs)
                if not find_degenerate_outputs(case, content.output_names, outputs):
                    return chosen
                degenerate = degenerate or chosen
                continue
            first_failure = first_failure or execution.failure
            if not _is_rejection(execution.failure):
                break
            if self._case.has_generated_inputs and not rejected_sizes:
                rejected_sizes = coverage.list_descriptions()[execution.finished_count]
        if degenerate:
            return degenerate
        assert first_failure
        message = f"{self.name}: {format_user_failure(first_failure)}"
        if self._case.has_generated_inputs and _is_rejection(first_failure):
            message += "\nThe inputs are generated. Give --shape, --range or --inputs."
        raise BrokenCaseError(message)

    def _run_accepted(
        self, content: CaseData, coverage: InputCoverage
    ) -> tuple[CaseData, InputCoverage, ExecutionResult]:
        """Run `content`. Return it and `coverage` without the optional sizes that fail."""
        while True:
            execution = self._execute(content)
            index, data_sets = execution.finished_count, content.data_sets
            is_optional = self._case.has_generated_inputs and index >= REQUIRED_DATA_SET_COUNT
            if not (is_optional and _is_rejection(execution.failure)):
                return content, coverage, execution
            stop = next(item.stop for item in split_sequences(data_sets) if index in item)
            coverage = coverage.omit_data_sets([*range(index, stop)], OmissionReason.SOURCE)
            content = content._replace(data_sets=[*data_sets[:index], *data_sets[stop:]])

    def compute_outputs(self, content: CaseData, mode: str = "") -> Outputs | None:
        """Return the outputs for the inputs in `content`, or None if the source fails."""
        return self._convert_outputs(self._execute(content, mode))

    def trace_branches(self, content: CaseData) -> list[Any] | None:
        """Return the branches and size tests of each data set, or None if the source fails."""
        outputs = self._execute(content, "branches").outputs
        return outputs and [values[-1] for values in outputs]

    def _execute(self, content: CaseData, mode: str = "") -> ExecutionResult:
        options = RunOptions(backend_options={"mode": mode, "ignored": self._ignored})
        return execute_once(self._worker, self._case, _clear_outputs(content), options)

    def _convert_outputs(self, execution: ExecutionResult) -> Outputs | None:
        """Return the outputs of `execution` in the export's types, where those can hold them."""
        declared = self.graph.output
        return execution.outputs and [
            convert_values(values, declared, declared, is_lossless=True)
            for values in execution.outputs
        ]


class SourceLoss(CopyLoss):
    """What `export` loses of `source`, whose outputs are the expected ones in its content.

    The outputs `steady_names` have a random operator in the export, and do not vary in the source.
    """

    noun = "export"

    def __init__(self, export: VariantReference, source: Source, steady_names: set[str]) -> None:
        self._source, self._steady_names = source, steady_names
        super().__init__(export, export.content, _is_narrow_export(export))

    def _check_outputs(self) -> Finding:
        if self._steady_names:
            second_draw = self._copy.compute_outputs(READING_PERIOD)
            for rows in zip(self.copy_outputs, second_draw, strict=True):
                for name, first, second in zip(self.content.output_names, *rows, strict=True):
                    if name in self._steady_names and not wire.is_identical(first, second):
                        cause = f"{name} is random only in the export, as in training mode"
                        return blame_copy(cause, name, np.asarray(first), 1)
        finding = super()._check_outputs()
        if finding.comparison.differences and not wire.is_identical(
            self._source.compute_outputs(self.content) or self.expected, self.expected
        ):
            cause = f"{self._source.name} gives other outputs in each call"
            return Finding(ComparisonResult(unverified_reason=UnverifiedReason.RANDOM), cause)
        return finding

    def _compare_same_arithmetic(self) -> Finding:
        """Compare the exact answer with the source's, which may be rounded like any runtime's."""
        answer, cause = ExactAnswer(self._copy), "the export computes another function"
        comparison = answer.compare(self.copy_outputs, self.expected)
        if comparison.is_match:
            return Finding(comparison)
        # The source may round more than the export's graph does, as by another formula.
        if precise := self._source.compute_outputs(self.content, "float64"):
            precise_comparison = answer.compare(self.copy_outputs, precise)
            if not precise_comparison.differences:
                return Finding(precise_comparison, cause * (not precise_comparison.is_match))
            if self._is_source_rounding(comparison, precise):
                reason = UnverifiedReason.NOISE
                return Finding(
                    ComparisonResult(unverified_reason=reason), "the source is imprecise"
                )
        if comparison.differences and (point := answer.find_open_point(self.expected)):
            cause = f"the export relies on what ONNX leaves open. {point}".removesuffix(".")
            return Finding(ComparisonResult(unverified_reason=UnverifiedReason.UNDEFINED), cause)
        return Finding(comparison, cause if comparison.differences else "against its source")

    def _is_source_rounding(self, comparison: ComparisonResult, precise: Outputs) -> bool:
        """Return whether the source is about as far from its `precise` outputs as the export is."""
        return all(
            item.has_only_wrong_floats
            and np.shape(precise[item.data_set][index]) == np.shape(rounded)
            and item.l2_error
            <= ROUNDING_FACTOR * measure_distance(rounded, precise[item.data_set][index]).l2_error
            for item in comparison.differences
            for index in [self.content.output_names.index(item.output)]
            for rounded in [self.expected[item.data_set][index]]
        )


class SourceOracle(ChangedModelOracle):
    """Checks what the runtime adds to the export in `case`, and how it differs from its source.

    `worker` runs the source. The constructor raises BrokenCaseError if that fails.
    """

    noun = "export"

    def __init__(self, worker: Worker, case: Case, content: CaseData) -> None:
        self._source = source = Source(worker, case, content)
        chosen, content = source.choose_inputs(content)
        case, content, untested = _cover_branches(
            source, replace(case, notes=chosen.notes), content
        )
        has_branches = any(x.op_type in ("If", "Loop") for x in iterate_nodes(source.graph.node))
        self._untested_branches = [] if has_branches else untested
        self.has_run_inputs = True
        super().__init__(case, content._replace(other_inputs=None), None, source.name)

    def explain_failure(self) -> str:
        """Return why the export is at fault for the backend's error, or "" if it may not be."""
        if isinstance(self._loss, NodeError) and str(self._loss).startswith("rejects"):
            return (
                f"the export fails on inputs that {self._source.name} accepts: {REFERENCE_NAME} "
                f"too {self._loss}"
            )
        return ""

    @functools.cached_property
    def _loss(self) -> CopyLoss | UndefinedError:
        # An output that the source computes without a draw is compared, even if the export draws.
        names = self.content.output_names
        data_sets = [
            data._replace(
                allowed={
                    i: x for i, x in data.allowed.items() if names[i] not in self._steady_names
                }
            )
            for data in self.content.data_sets
        ]
        content = self.content._replace(data_sets=data_sets)
        try:
            return SourceLoss(
                VariantReference(self._derived_case, content), self._source, self._steady_names
            )
        except UndefinedError as error:
            return error

    @functools.cached_property
    def _random_names(self) -> set[str]:
        """The outputs that depend on a random operator of the export."""
        return {
            name
            for data in self.content.data_sets
            for index, allowed in data.allowed.items()
            if allowed.get("random")
            and (name := self.content.output_names[index]) not in self._owner_names
        }

    @functools.cached_property
    def _steady_names(self) -> set[str]:
        """Those of `_random_names` that are the same in a second call of the source."""
        if not (outputs := self._random_names and self._source.compute_outputs(self.content)):
            return set()
        pairs = list(zip(outputs, self.content.data_sets, strict=True))
        return {
            name
            for index, name in enumerate(self.content.output_names)
            if name in self._random_names
            if all(
                data.outputs and wire.is_identical(x[index], data.outputs[index])
                for x, data in pairs
            )
        }

    def _has_narrower_arithmetic(self) -> bool:
        return _has_narrow_outputs(self.case)

    def _find_coverage_gap(self) -> Finding | None:
        compared_names = self._steady_names if isinstance(self._loss, CopyLoss) else set()
        if names := sorted(self._random_names - compared_names):
            cause = f"{format_truncated_list(names, 3)} cannot be held to {self._source.name}"
            return Finding(ComparisonResult(unverified_reason=UnverifiedReason.RANDOM), cause)
        if not self._untested_branches:
            return None
        return Finding(
            ComparisonResult(unverified_reason=UnverifiedReason.BRANCH),
            f"at {format_truncated_list(self._untested_branches, 3)}",
        )


def _cover_branches(
    source: Source, case: Case, content: CaseData
) -> tuple[Case, CaseData, list[str]]:
    """Return `case` and `content` with more generated data sets for the branches of `source`.

    The last result describes the branches that still have an untested side.
    """
    trace, notes = source.trace_branches, case.notes
    if (traces := trace(content)) is None:
        return case, content, ["lines that could not be traced, if any"]
    branches = BranchCoverage(trace, content, traces)
    if not case.has_generated_inputs or not notes:
        return case, content, branches.list_one_sided()
    inputs = notes.coverage or InputCoverage()
    dimensions = (x for name in case.shaped_names for x in inputs.shapes.get(name, [name]))
    bounded_names = {name for name in dimensions if isinstance(name, str)}
    sizes = SizeCoverage(trace, content, traces, inputs, bounded_names)
    untested = branches.list_one_sided() + sizes.list_one_sided()
    if content.data_sets[0].call:
        return case, content, untested
    names = [value.name for value in get_required_inputs(source.graph)]
    sizes.add_cropped_data_sets(names)
    branches.add_traces(sizes.traces)
    added = sizes.content.data_sets[len(content.data_sets) :]
    added += branches.find_data_sets(names, case.has_input_ranges)
    extra = content._replace(data_sets=added)
    if not added or not (outputs := source.compute_outputs(extra)):
        return case, content, untested
    note = f"{notes.generated}; {len(outputs)} more for the source's branches"
    return (
        replace(case, notes=replace(notes, generated=note, coverage=sizes.coverage)),
        content._replace(data_sets=content.data_sets + replace_outputs(extra, outputs).data_sets),
        branches.list_one_sided() + sizes.list_one_sided(),
    )


def _is_narrow_export(export: VariantReference) -> bool:
    """Return whether `export` is quantized, or has arithmetic or weights of less than 32 bits."""
    return _has_narrow_outputs(export.case) or bool(export.count_narrow_weights())


def _is_rejection(failure: BackendError | None) -> bool:
    """Return whether `failure` is an exception in a call of the source, as bad inputs cause."""
    if not failure or (failure.outcome, failure.stage) != (Outcome.ERROR, Stage.RUN):
        return False
    return format_user_failure(failure).startswith("it raised")


def _has_narrow_outputs(case: Case) -> bool:
    return any(x.is_quantized or x.precision != "float32" for x in case.outputs.values())


def _clear_outputs(content: CaseData) -> CaseData:
    """Return `content` without stored outputs. What is known of random outputs remains."""
    data_sets: list[DataSet] = [
        data._replace(
            outputs=None,
            allowed={index: x for index, x in data.allowed.items() if not x.get("is_unknown")},
        )
        for data in content.data_sets
    ]
    return content._replace(data_sets=data_sets)
