"""Find generated inputs that a model accepts, and save inputs."""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from onnx_matrix.cases.case import REQUIRED_DATA_SET_COUNT, Case, Omission, OmissionReason
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.cases.decoders.call_files import write_calls
from onnx_matrix.comparison.degenerate_outputs import (
    find_degenerate_outputs,
)
from onnx_matrix.comparison.values import convert_map_values
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.pipeline import execute_batch, execute_once
from onnx_matrix.execution.run_options import RunOptions
from onnx_matrix.execution.session import ExecutionResult
from onnx_matrix.oracles.valid_outputs import validate_outputs
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import Outcome, Stage


class InputSearchResult(NamedTuple):
    """A case with the inputs that were chosen for it, and the result of running it on them."""

    case: Case  # Its notes say which inputs these are, or which were tried.
    content: CaseData
    execution: ExecutionResult


def find_valid_inputs(
    worker: Worker,
    case: Case,
    content: CaseData,
    has_signal: Callable[[CaseData, Outputs], bool] | None = None,
    subject_options: RunOptions | None = None,
) -> InputSearchResult:
    """Run `case` on `worker`. If its inputs are generated, try other inputs until it runs.

    A failure on inputs that the float64 reference computes is returned, with `has_valid_inputs`.
    Sizes that the model rejects are left out, and named in the coverage.

    `has_signal` must also accept the inputs and their outputs. If no inputs qualify, return the
    first that ran and gave valid outputs, or else the first run. With
    `subject_options`, each data set is run as often as the case requires.
    """

    def run_case(case: Case, content: CaseData) -> InputSearchResult:
        if subject_options:
            execution = next(execute_batch(worker, [(case, content)], subject_options))
        else:
            execution = execute_once(worker, case, content)
        return InputSearchResult(case, content, execution)

    def is_informative(result: InputSearchResult) -> bool:
        outputs = result.execution.outputs
        return bool(outputs and (not has_signal or has_signal(result.content, outputs)))

    first_result = run_case(case, content)
    if not content.other_inputs or not case.notes or not case.notes.coverage:
        return first_result
    notes, descriptions, failed_sizes = case.notes, list[str](), list[str]()
    degenerate_result: InputSearchResult | None = None
    for data_sets, description, coverage in itertools.chain(
        [(content.data_sets, notes.generated, case.notes.coverage)], content.other_inputs()
    ):
        result = first_result
        if descriptions:
            result = run_case(
                replace(case, notes=replace(notes, generated=description, coverage=coverage)),
                content._replace(data_sets=data_sets),
            )
        descriptions.append(description)
        # The reference must compute every data set that is compared, even if the backend does.
        result = _omit_rejected_sizes(result, run_case, bool(has_signal) and is_informative(result))
        index, execution = _get_failed_index(result), result.execution
        if execution.outputs and failed_sizes:
            result = _add_failed_sizes(result, failed_sizes[0])
        if is_informative(result) or result.case.has_valid_inputs:
            return result
        if execution.outputs:
            if not validate_outputs(execution.outputs, content):
                degenerate_result = degenerate_result or result
        elif index is None and execution.finished_count:
            return result  # It fails only when it is called again.
        elif index is not None and index >= REQUIRED_DATA_SET_COUNT:
            return result
        elif index is None or not _is_error(execution):
            break  # Other inputs cannot fix a refusal, and a crash must be reported.
        elif sizes := coverage.list_descriptions()[index]:
            failed_sizes.append(sizes)
        del data_sets, result, execution  # Free them before generating the next inputs.
    notes = replace(notes, generated=" | ".join(dict.fromkeys(descriptions)))
    return degenerate_result or first_result._replace(case=replace(case, notes=notes))


def _add_failed_sizes(result: InputSearchResult, sizes: str) -> InputSearchResult:
    """Return `result` with an omission for `sizes`, on which earlier inputs failed."""
    from onnx_matrix.oracles.input_validity import InputValidator  # It imports onnx.

    case, content, _ = result
    assert case.notes and case.notes.coverage
    coverage = case.notes.coverage
    if sizes in coverage.list_descriptions():
        return result  # Their values were the cause.
    has_reference = InputValidator(case, content).can_compute(content.data_sets[0])
    omission = Omission(sizes, OmissionReason.REJECTED if has_reference else OmissionReason.NOT_RUN)
    coverage = replace(coverage, omissions=(*coverage.omissions, omission))
    return result._replace(case=replace(case, notes=replace(case.notes, coverage=coverage)))


def _omit_rejected_sizes(
    result: InputSearchResult,
    run_case: Callable[[Case, CaseData], InputSearchResult],
    checks_all: bool,
) -> InputSearchResult:
    """Return `result` without the optional data sets that the model rejects, run again.

    The reference tells them from the backend's failures, if there are any or if `checks_all`.
    """
    # These import onnx.
    from onnx_matrix.oracles.input_validity import InputValidator
    from onnx_matrix.oracles.rejected_calls import omit_rejected_calls

    validator = InputValidator(result.case, result.content)
    while (failed := _get_failed_index(result)) is not None or checks_all:
        case, content, execution = result
        if failed is not None and content.data_sets[failed].call:
            return InputSearchResult(*omit_rejected_calls(result, run_case))
        if failed is not None and validator.is_defined(content.data_sets[failed]):
            return result._replace(case=replace(case, has_valid_inputs=True))
        if failed is not None and failed < REQUIRED_DATA_SET_COUNT:
            break
        later_sets = [*enumerate(content.data_sets)][REQUIRED_DATA_SET_COUNT:]
        optional_sets = {index: data for index, data in later_sets if not data.call}
        if not optional_sets or (failed is None and validator.can_compute_all(content.data_sets)):
            break
        if validator.can_compute(content.data_sets[0]):
            reason = OmissionReason.REJECTED
            omitted = [
                index
                for index, data in optional_sets.items()
                if index == failed or not validator.can_compute(data)
            ]
        else:
            reason = OmissionReason.NOT_RUN
            omitted = [failed] if failed is not None and _is_error(execution) else []
        if not omitted:
            break
        assert case.notes and case.notes.coverage
        data_sets = [data for index, data in enumerate(content.data_sets) if index not in omitted]
        notes = replace(case.notes, coverage=case.notes.coverage.omit_data_sets(omitted, reason))
        result = run_case(replace(case, notes=notes), content._replace(data_sets=data_sets))
    return result


def has_varying_outputs(case: Case, content: CaseData, outputs: Outputs) -> bool:
    """Return whether `outputs`, for the inputs in `content`, are valid and not degenerate."""
    return not validate_outputs(outputs, content) and not find_degenerate_outputs(
        case, content.output_names, convert_map_values(outputs)
    )


def save_inputs(content: CaseData, directory: Path) -> Path:
    """Write the inputs of `content` for `--inputs` to `directory`/inputs/DIGEST. Return that."""
    # These imports keep onnx out of start-up.
    from onnx_matrix.cases.model_files import load_graph
    from onnx_matrix.protocol.data_files import write_data_set

    inputs = [data_set.inputs for data_set in content.data_sets]
    graph = load_graph(content.model).graph
    names = [value.name for value in graph.input]
    path = directory / "inputs" / wire.hash_frame(names, inputs).hexdigest()[:12]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".", dir=path.parent, ignore_cleanup_errors=True
        ) as temporary_directory:
            for index, values in enumerate(inputs):
                write_data_set(
                    Path(temporary_directory, f"test_data_set_{index}"), graph, values, None
                )
            write_calls(Path(temporary_directory), content.data_sets)
            Path(temporary_directory).chmod(path.parent.stat().st_mode)
            with suppress(OSError):  # Another CaseRunner has just written the same inputs.
                Path(temporary_directory).rename(path)
    return path


def _get_failed_index(result: InputSearchResult) -> int | None:
    """Return the index of the data set whose first call failed, or None if there is none."""
    failure, index = result.execution.failure, result.execution.finished_count
    is_first_call = index < len(result.content.data_sets)
    return index if failure and failure.stage is Stage.RUN and is_first_call else None


def _is_error(execution: ExecutionResult) -> bool:
    """Return whether `execution` raised an error, as invalid inputs would make it."""
    return bool(execution.failure and execution.failure.outcome is Outcome.ERROR)
