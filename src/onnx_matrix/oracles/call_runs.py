"""Carries the state of each run of the reference from one call of a sequence to the next.

A sample is fed its own state, as a backend is, so its rounding accumulates over the calls.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx_matrix.cases.content import CaseData
from onnx_matrix.cases.decoders.calls import clear_padding, get_links
from onnx_matrix.reference.boundary import export_value, import_value
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.interpreter import BodyVisitor, Interpreter, Run, Value
from onnx_matrix.reference.simulation import Simulation

type _RunKey = tuple[int | None, int, bool]
_EXACT_KEY = (None, 0, False)


class _RunState(NamedTuple):
    """What one run has after a call."""

    simulation: Simulation
    values: dict[int, Value]  # By the input's index. Each has one exported item.


class CallRuns:
    """Evaluates the data sets of `content`. A call must come after the one that precedes it."""

    def __init__(self, interpreter: Interpreter, content: CaseData) -> None:
        self._interpreter, self._content = interpreter, content
        self._states: dict[int, dict[_RunKey, _RunState]] = {}  # By the index of the next call.

    def evaluate_runs(
        self,
        indices: Sequence[int],
        inputs: Sequence[Mapping[str, Any]],
        runs: list[Run],
        on_value: Callable[[str, Value], Value] | None = None,
        on_body_value: BodyVisitor | None = None,
    ) -> dict[str, Value]:
        """Return the rounded outputs of `runs` on the data sets at `indices`, with `inputs`."""
        for index in indices:
            if get_links(self._content.data_sets[index]).fed_inputs:
                self._states.pop(index - 1, None)  # The previous call has had all its runs.
        states = [self._find_state(indices[run.data_set_index], run.simulation) for run in runs]
        # A sample keeps its source of errors, or else each call would repeat the same ones.
        resumed = [
            run if run.simulation.sample_index is None else run._replace(simulation=x.simulation)
            for run, x in zip(runs, states, strict=True)
        ]
        fed_values = self._import_fed_values(indices, inputs, runs, states)
        outputs = self._interpreter.evaluate_runs(
            inputs, resumed, on_value, fed_values, on_body_value
        )
        require(outputs.keys() >= set(self._content.output_names))
        for name, value in outputs.items():  # Its float64 data is freed before the next's is read.
            outputs[name] = value._replace(items=list(map(export_value, value.items)))
        for run_index, (run, state) in enumerate(zip(resumed, states, strict=True)):
            self._finish_call(indices[run.data_set_index], run_index, run, state, outputs)
        return outputs

    def _find_state(self, index: int, simulation: Simulation) -> _RunState:
        """Return the state of `simulation` before the call `index`, or else the exact run's."""
        if not (states := self._states.get(index)):
            return _RunState(simulation, {})
        return states.get(_get_key(simulation)) or _RunState(simulation, states[_EXACT_KEY].values)

    def _import_fed_values(
        self,
        indices: Sequence[int],
        inputs: Sequence[Mapping[str, Any]],
        runs: list[Run],
        states: list[_RunState],
    ) -> dict[str, Value]:
        """Return each input that is fed in some of `runs`, by name."""
        fed_inputs = [get_links(self._content.data_sets[index]).fed_inputs for index in indices]
        values = {}
        for input_index in sorted(set().union(*fed_inputs)):
            name = list(inputs[0])[input_index]
            sources = [
                state.values[input_index]
                if input_index in fed_inputs[run.data_set_index]
                else Value([inputs[run.data_set_index][name]])
                for run, state in zip(runs, states, strict=True)
            ]
            values[name] = Value(
                [import_value(source.items[0]) for source in sources],
                has_float_source=True,
                is_quantized=any(source.is_quantized for source in sources),
                has_ties=any(source.has_ties for source in sources),
                is_open=any(source.is_open for source in sources),
            )
        return values

    def _finish_call(
        self, index: int, run_index: int, run: Run, state: _RunState, outputs: dict[str, Value]
    ) -> None:
        """Store the state of `run` after the call `index`, and clear its padding in `outputs`."""
        data_sets, names = self._content.data_sets, self._content.output_names
        if not (call := data_sets[index].call):
            return
        row = [outputs[name].items[run_index] for name in names]
        if index + 1 < len(data_sets) and get_links(data_sets[index + 1]).fed_inputs:
            values = [outputs[name]._replace(items=[x]) for name, x in zip(names, row, strict=True)]
            self._states.setdefault(index + 1, {})[_get_key(run.simulation)] = _RunState(
                run.simulation, call.links.advance_state(values, state.values)
            )
        for name, item in zip(names, clear_padding(row, call), strict=True):
            outputs[name].items[run_index] = item


def _get_key(simulation: Simulation) -> _RunKey:
    return simulation.sample_index, simulation.reading, simulation.has_fixed_decisions
