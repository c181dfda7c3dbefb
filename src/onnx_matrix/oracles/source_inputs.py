"""Adds inputs that take the other side of a source model's data-dependent branches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.cases.content import Array, CaseData, DataSet

_SCALES = (-1, 1 / 64, 16, 1024)
_MAX_VARIANT_COUNT = 32
# Returns the branches and the size tests of each data set, or None if the source fails.
type TraceFunction = Callable[[CaseData], list[Any] | None]


class _Branch(NamedTuple):
    """A line at which the source's Python code depends on the values of its inputs."""

    location: str
    is_installed: bool  # Whether it is in an installed package.
    outcome: str  # "True" or "False" for a condition, and "" if a number was read.


class BranchCoverage:
    """The branches that a source takes for the inputs in `content`, as `traces` list them.

    `trace` returns those of other inputs.
    """

    def __init__(self, trace: TraceFunction, content: CaseData, traces: list[Any]) -> None:
        self._trace, self._content = trace, content
        self._branches = _collect_branches(traces)

    def add_traces(self, traces: list[Any]) -> None:
        """Count the branches in `traces` as taken."""
        self._branches |= _collect_branches(traces)

    def list_one_sided(self, includes_installed: bool = False) -> list[str]:
        """Return the locations of the conditions that have had only one outcome."""
        return sorted(
            item.location
            for item in self._branches
            if item.outcome and (includes_installed or not item.is_installed)
            if item._replace(outcome=str(item.outcome != "True")) not in self._branches
        )

    def find_data_sets(self, input_names: list[str], has_ranges: bool) -> list[DataSet]:
        """Return variants of the generated inputs that take other branches, and count those.

        With `has_ranges`, their values stay within the range of the generated ones.
        """
        # What the code does with a number that it reads is unknown, so every variant may matter.
        reads_numbers = any(not (x.outcome or x.is_installed) for x in self._branches)
        data_sets = []
        variants = _iterate_variants(self._content.data_sets[0], input_names, has_ranges)
        for _, data in zip(range(_MAX_VARIANT_COUNT), variants, strict=False):
            if not reads_numbers and not self.list_one_sided(includes_installed=True):
                break
            branches = self._trace_branches([data])
            if branches is not None and (reads_numbers or branches - self._branches):
                self._branches |= branches
                data_sets.append(data)
        return data_sets

    def _trace_branches(self, data_sets: list[DataSet]) -> set[_Branch] | None:
        """Return the branches that `data_sets` take, or None if the source rejects one."""
        traces = self._trace(self._content._replace(data_sets=data_sets))
        return None if traces is None else _collect_branches(traces)


def _collect_branches(traces: list[Any]) -> set[_Branch]:
    return {_Branch(*item) for branches, _ in traces for item in branches}


def _iterate_variants(data: DataSet, input_names: list[str], has_ranges: bool) -> Iterator[DataSet]:
    """Yield `data` with other values in one of its inputs at a time."""
    for index, (name, value) in enumerate(zip(input_names, data.inputs, strict=True)):
        if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "biuf":
            for variant in _vary_tensor(value, "mask" in name.casefold(), has_ranges):
                inputs = [*data.inputs[:index], variant, *data.inputs[index + 1 :]]
                yield DataSet(inputs, None, data.allowed)


def _vary_tensor(value: Array, is_mask: bool, has_ranges: bool) -> Iterator[Array]:
    """Yield tensors like `value` whose mean, extremes or magnitude differ."""
    low, high = value.min(), value.max()
    if is_mask or value.dtype.kind != "f":
        # A mask of zeros would leave nothing to attend to.
        yield from (np.full_like(value, x) for x in ([high] if is_mask else [high, low]))
        return
    middle = (low + high) / 2
    yield from (
        np.asarray(middle + sign * np.abs(value - middle)).clip(low, high) for sign in (1, -1)
    )
    for scale in () if has_ranges else _SCALES:
        yield np.asarray(value * scale, value.dtype)
