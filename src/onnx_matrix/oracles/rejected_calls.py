"""Leaves out the calls of a sequence that the model itself does not take."""

from collections.abc import Callable

from msgspec.structs import replace

from onnx_matrix.cases.case import Case, Omission, OmissionReason
from onnx_matrix.cases.content import CaseData
from onnx_matrix.cases.decoders.calls import get_links, split_sequences
from onnx_matrix.execution.session import ExecutionResult
from onnx_matrix.oracles.input_validity import InputValidator
from onnx_matrix.records.result import Outcome, Stage

type _CaseRun = tuple[Case, CaseData, ExecutionResult]


def omit_rejected_calls(
    first: _CaseRun, run_case: Callable[[Case, CaseData], _CaseRun]
) -> _CaseRun:
    """Return the run `first` without each call on which the backend and the reference both fail.

    The rest of its sequence goes too, and the coverage names it. If the reference computes a call
    on which the backend fails, the failure stands, and the case has valid inputs. The first failure
    also stands if no call with a fed input remains.
    """
    case, content, execution = first
    validator = InputValidator(case, content)
    while (failure := execution.failure) and failure.stage is Stage.RUN:
        data_sets, index = content.data_sets, execution.finished_count
        if index >= len(data_sets) or not (call := data_sets[index].call):
            break
        sequence = next(item for item in split_sequences(data_sets) if index in item)
        if validator.can_compute_all(data_sets[sequence.start : index + 1]):
            return replace(case, has_valid_inputs=True), content, execution
        omitted = range(index, sequence.stop)
        remaining = [*data_sets[:index], *data_sets[sequence.stop :]]
        # A recurrent model has single calls too, but a decoder needs a step on its own cache.
        is_testable = any(not data.call or get_links(data).fed_inputs for data in remaining)
        if not is_testable or failure.outcome is not Outcome.ERROR:
            return first
        assert case.notes and case.notes.coverage
        coverage = case.notes.coverage
        subject = call.label + " and the later calls" * (len(omitted) > 1)
        coverage = replace(
            coverage.omit_data_sets([*omitted], OmissionReason.REJECTED),
            omissions=(*coverage.omissions, Omission(subject, OmissionReason.REJECTED)),
        )
        case = replace(case, notes=replace(case.notes, coverage=coverage))
        case, content, execution = run_case(case, content._replace(data_sets=remaining))
    # A reference that cannot compute this model at all shows nothing about those calls.
    is_usable = content is not first[1] and validator.can_compute(content.data_sets[0])
    return (case, content, execution) if is_usable else first
