"""Finds the sizes that take the other side of a source model's branches, and adds data sets."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.case import InputCoverage
from onnx_matrix.cases.content import Array, CaseData, DataSet
from onnx_matrix.oracles.source_inputs import TraceFunction

_MAX_CROP_COUNT = 8
_MAX_DENSE_SIZE, _MAX_SIZE = 1 << 16, 1 << 40  # Every size up to the first is a candidate.


class _SizeTest(NamedTuple):
    """One evaluation of a condition, as a `BranchRecorder` describes it."""

    size: int
    steps: tuple[tuple[str, float | None], ...]

    def compute_outcomes(self, sizes: Any) -> Array:
        """Return the outcome that the condition has for each of `sizes`."""
        values = np.array(sizes, float, ndmin=1)
        with np.errstate(all="ignore"):
            for name, operand in self.steps:
                if operand is None:
                    values = getattr(np, name)(values)
                else:
                    values = getattr(values, name)(float(operand))
        return values

    @property
    def outcome(self) -> bool:
        return bool(self.compute_outcomes(self.size)[0])


class _Gap(NamedTuple):
    """A condition at `location` with only one outcome, whose other one needs `size`."""

    location: str
    size: int
    dimension: str  # The dynamic dimension that it tests, or "" for a size that is computed.
    indices: list[int]  # Of the data sets that reach it.


class SizeCoverage:
    """The conditions on sizes in `traces`, which `trace` has returned for `content`.

    `coverage` has the sizes of its generated data sets. The owner has limited the dimensions
    `bounded_names` to the range of those.
    """

    def __init__(
        self,
        trace: TraceFunction,
        content: CaseData,
        traces: list[Any],
        coverage: InputCoverage,
        bounded_names: Collection[str],
    ) -> None:
        self.content, self.traces, self.coverage = content, traces, coverage
        self._trace, self._bounded_names = trace, bounded_names

    def list_one_sided(self) -> list[str]:
        """Describe each condition that has had one outcome, with a size that has the other."""
        return sorted({f"{x.location} (a size of {x.size:,})" for x in self._iterate_gaps()})

    def add_cropped_data_sets(self, input_names: list[str]) -> None:
        """Extend `content`, `traces` and `coverage` by data sets that take other branches."""
        attempts = list[dict[str, int]]()
        while len(attempts) < _MAX_CROP_COUNT:
            if not (crop := next((x for x in self._iterate_crops() if x[1] not in attempts), None)):
                return
            data, sizes = crop
            attempts.append(sizes)
            shapes = [self.coverage.shapes.get(name, ()) for name in input_names]
            inputs = [_crop_input(x, y, sizes) for x, y in zip(data.inputs, shapes, strict=True)]
            data = DataSet(inputs, None, {})
            if traces := self._trace(self.content._replace(data_sets=[data])):
                self.content = self.content._replace(data_sets=[*self.content.data_sets, data])
                self.traces = self.traces + traces
                self.coverage = replace(self.coverage, sizes=(*self.coverage.sizes, sizes))

    def _iterate_crops(self) -> Iterator[tuple[DataSet, dict[str, int]]]:
        """Yield for each gap the smallest data set that can be cropped to it, and the new sizes."""
        rows, data_sets = self.coverage.sizes, self.content.data_sets
        for _, size, name, indices in self._iterate_gaps():
            larger = [(rows[x][name], x) for x in indices if name and rows[x][name] > size]
            # The values that are allowed for a random output depend on its shape.
            if larger and not ((data := data_sets[index := min(larger)[1]]).allowed or data.call):
                yield data, rows[index] | {name: size}

    def _iterate_gaps(self) -> Iterator[_Gap]:
        """Yield each condition on a dynamic size that has had only one outcome."""
        conditions = defaultdict[tuple[str, str], dict[int, _SizeTest]](dict)
        for index, (_, size_tests) in enumerate(self.traces):
            for location, evaluation, size, steps in size_tests:
                conditions[location, evaluation][index] = _SizeTest(size, (*map(tuple, steps),))
        dimensions = self._collect_dimensions()
        for (location, _), tests in conditions.items():
            name = next(
                (
                    name
                    for name, sizes in dimensions.items()
                    if all(sizes[index] == test.size for index, test in tests.items())
                ),
                "",
            )
            sizes = dimensions.get(name) or [test.size for test in tests.values()]
            if len(set(sizes)) == 1 or len({test.outcome for test in tests.values()}) > 1:
                continue
            test = max(tests.values())
            if (test.compute_outcomes(sizes) != test.outcome).any():
                continue  # An earlier branch has diverted the data sets with those sizes.
            is_bounded = name in self._bounded_names if name else bool(self._bounded_names)
            bounds = (min(sizes), max(sizes)) if is_bounded else (1, _MAX_SIZE)
            if size := _find_other_size(test, *bounds):
                yield _Gap(location, size, name, list(tests))

    def _collect_dimensions(self) -> dict[str, list[int]]:
        """Return the size in each data set of each dimension that varies between them."""
        rows = self.coverage.sizes if len(self.coverage.sizes) == len(self.traces) else ()
        columns = {name: [row.get(name, 0) for row in rows] for row in rows[:1] for name in row}
        return {name: sizes for name, sizes in columns.items() if len(set(sizes)) > 1}


@functools.lru_cache
def _find_other_size(test: _SizeTest, low: int, high: int) -> int:
    """Return the least size from `low` to `high` for which `test` has the other outcome, or 0."""
    constants = np.floor(np.abs([float(operand or 0) for _, operand in test.steps]))
    sparse = np.geomspace(_MAX_DENSE_SIZE, _MAX_SIZE, 25).round()
    sizes = np.concatenate([np.arange(_MAX_DENSE_SIZE), sparse, constants, constants + 1, [high]])
    sizes = sizes[(low <= sizes) & (sizes <= high)]
    others = sizes[test.compute_outcomes(sizes) != test.outcome]
    return int(others.min()) if others.size else 0


def _crop_input(value: Any, shape: tuple[int | str, ...], sizes: dict[str, int]) -> Any:
    """Return the start of the input `value`, whose declared `shape` names the keys of `sizes`."""
    if not isinstance(value, np.ndarray):
        return value
    return np.array(value[tuple(slice(sizes[x] if isinstance(x, str) else x) for x in shape)])
