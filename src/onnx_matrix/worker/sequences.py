"""Feeds a prepared model its own outputs, in the later calls of a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ..protocol.call_state import StateLinks


class SequenceRunner:
    """Holds the state of one model's current sequence, and the duration of its last call."""

    def __init__(self) -> None:
        self._state: dict[int, Any] = {}
        self.last_seconds = 0.0

    def run_call(
        self, run_model: Callable[[list[Any]], list[Any]], inputs: list[Any], links: StateLinks
    ) -> list[Any]:
        """Return `run_model` of `inputs`, with those that `links` feed taken from the state."""
        inputs = links.fill_inputs(inputs, self._state)
        # A backend may write to its inputs, and a value of the state may serve several calls.
        inputs = [_copy_tensor(value) for value in inputs]
        start_time = perf_counter()
        outputs = run_model(inputs)
        self.last_seconds = perf_counter() - start_time
        outputs = [_copy_tensor(value) for value in outputs]  # It may also reuse its buffers.
        self._state = links.advance_state(outputs, self._state)
        return outputs


class TimedSequence:
    """Runs all calls of a sequence as one, and keeps the duration of each in `durations`."""

    def __init__(
        self, run_model: Callable[[list[Any]], list[Any]], links: Sequence[StateLinks]
    ) -> None:
        self._run_model, self._links = run_model, links
        self.durations: list[list[float]] = []

    def run_calls(self, inputs: list[list[Any]]) -> list[list[Any]]:
        """Return the outputs of each call, given the `inputs` of each."""
        runner, outputs, durations = SequenceRunner(), [], []
        for call_inputs, links in zip(inputs, self._links):
            outputs.append(runner.run_call(self._run_model, call_inputs, links))
            durations.append(runner.last_seconds)
        self.durations.append(durations)
        return outputs


def _copy_tensor(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
