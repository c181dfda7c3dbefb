"""Comparing every call of a prepared model by the same rule."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from onnx_matrix.cases.content import AllowedValues, DataSet, Outputs
from onnx_matrix.comparison.distributions import DeviationKind
from onnx_matrix.comparison.values import convert_map_values
from onnx_matrix.execution.client import BackendError
from onnx_matrix.oracles.valid_outputs import validate_outputs
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import Outcome, Result, UnverifiedReason
from onnx_matrix.runner import classifier
from onnx_matrix.runner.tasks import Task

_WITHOUT_EXPECTED_OUTPUT = (
    UnverifiedReason.NO_EXPECTED_OUTPUT,
    UnverifiedReason.ORACLE_REFUSED,
    UnverifiedReason.ORACLE_FAILED,
)


class RunComparer:
    """Gives each run of `task` its result, by calling `classify` on the run's outputs.

    If the task has no expected outputs, `first_outputs` serve as those of the later runs.
    """

    def __init__(
        self, task: Task, first_outputs: Outputs, classify: Callable[[Task, Outputs], Result]
    ) -> None:
        self.first_result = classify(task, first_outputs)
        self.task, self._classify, self._first_outputs = task, classify, first_outputs

    def compare_run(self, outputs: Outputs) -> Result:
        """Return the result of a later run that gave `outputs`."""
        task, first = self.task, self.first_result
        if repetition := self._find_repeated_draw(outputs):
            return repetition
        if wire.is_identical(outputs, self._first_outputs):
            return first
        if first.doubt not in _WITHOUT_EXPECTED_OUTPUT or validate_outputs(
            self._first_outputs, task.content
        ):
            return self._classify(task, outputs)
        pairs = zip(task.content.data_sets, convert_map_values(self._first_outputs), strict=True)
        data_sets = [data._replace(outputs=expected) for data, expected in pairs]
        result = self._classify(task.replace_data_sets(data_sets), outputs)
        if result.outcome is not Outcome.MISMATCH:
            return first
        return replace(result, message=f"compared with its own first run, {result.message}")

    def compare_runs(self, later_outputs: Sequence[Outputs]) -> Result:
        """Return the one result of the first run and of those that gave `later_outputs`."""
        results = [self.first_result, *map(self.compare_run, later_outputs)]
        if not all(result.outcome is Outcome.MISMATCH for result in results):
            names = self.task.oracle.steady_output_names
            results = [classifier.classify_rare_draw(result, names) for result in results]
        return classifier.classify_runs(results)

    def check_stale_outputs(
        self, result: Result, later_outputs: Iterable[Outputs | BackendError]
    ) -> Result | BackendError:
        """Return the first mismatch or failure in `later_outputs`, from calls after other inputs.

        Otherwise return `result`, or a later run's if only that needed a [[tolerance]] entry.
        """
        for outputs in later_outputs:
            if isinstance(outputs, BackendError):
                return outputs
            if (later := self.compare_run(outputs)).outcome is Outcome.MISMATCH:
                return replace(later, message=f"after a call on other inputs, {later.message}")
            if later.relaxed and not result.relaxed:
                result = later
        return result

    def _find_repeated_draw(self, outputs: Outputs) -> Result | None:
        """Return a mismatch if `outputs` repeat an unseeded draw of the first run."""
        content = self.task.content
        has_unseeded_draw = any(
            "unseeded_node" in item for data in content.data_sets for item in data.allowed.values()
        )
        if not has_unseeded_draw or validate_outputs(self._first_outputs, content):
            return None
        first_outputs = convert_map_values(self._first_outputs)
        data_sets = list(map(_expect_new_draws, content.data_sets, first_outputs, strict=True))
        result = self._classify(self.task.replace_data_sets(data_sets), outputs)
        signatures = (item.signature for item in result.differences)
        return result if (DeviationKind.REPETITION,) in signatures else None


def _expect_new_draws(data: DataSet, first_outputs: list[Any]) -> DataSet:
    """Return `data` with the rule that its unseeded draws differ from those in `first_outputs`."""
    allowed: dict[int, AllowedValues] = {
        index: {**rule, "other_draws": {"the first call": first_outputs[index]}}
        for index, rule in data.allowed.items()
        if "unseeded_node" in rule
    }
    return data._replace(outputs=first_outputs, allowed=data.allowed | allowed)
