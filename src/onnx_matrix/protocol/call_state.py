"""The values that one call of a model passes to later calls, such as a decoder's cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class StateLinks(NamedTuple):
    """How one call reads and writes the state of its sequence. Both fields hold indices."""

    fed_inputs: Sequence[int] = ()  # The inputs that come from the state.
    kept_outputs: Sequence[tuple[int, int]] = ()  # Each output that is kept, and for which input.

    def fill_inputs(self, inputs: Sequence[Any], state: dict[int, Any]) -> list[Any]:
        """Return `inputs`, with each fed one replaced by its value in `state`, if there is one."""
        fed = set(self.fed_inputs)
        return [state.get(index, x) if index in fed else x for index, x in enumerate(inputs)]

    def advance_state(self, outputs: Sequence[Any], state: dict[int, Any]) -> dict[int, Any]:
        """Return the state after this call, which gave `outputs`. Its keys are input indices."""
        kept = {
            target: outputs[index] for index, target in self.kept_outputs if index < len(outputs)
        }
        return {**state, **kept} if self.fed_inputs else kept
