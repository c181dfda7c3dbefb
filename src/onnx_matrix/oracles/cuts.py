"""What the reference does at the cut tensors of a quantized model: measure them, or replace them.

A cut in a subgraph has a value in each evaluation of that subgraph. A probe returns all of them as
one *stream*: a tensor that has their elements in the order in which they are computed.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnx_matrix.cases.content import Array
from onnx_matrix.comparison.tensors import describe_value
from onnx_matrix.reference.boundary import export_value, import_value
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import Run, Value
from onnx_matrix.reference.runs import derive_value

# Every runtime can output these. Sizes are computed, and not cut.
_CUT_DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int16", "uint16")


class CutForm(NamedTuple):
    """The type and the size of a cut tensor in one data set."""

    dtype: Any
    shape: tuple[int, ...]  # Of its first value.
    element_count: int  # Of all its values.
    is_ragged: bool = False  # Whether its values differ in shape.


def merge_forms(data_sets: Sequence[Mapping[str, CutForm]]) -> dict[str, CutForm]:
    """Return the form of each cut in all of `data_sets` together."""
    merged: dict[str, CutForm] = {}
    for name, form in (item for forms in data_sets for item in forms.items()):
        previous = merged.get(name) or form._replace(element_count=0)
        merged[name] = previous._replace(
            element_count=previous.element_count + form.element_count,
            is_ragged=previous.is_ragged or form.is_ragged,
        )
    return merged


class CutObserver(Protocol):
    """Sees the values of one evaluation of a model, in all its runs."""

    def visit_value(self, name: str, value: Value) -> Value:
        """Return the value to continue from, given `value` of the main graph."""

    def visit_body_value(self, name: str, value: Value, runs: list[Run]) -> Value:
        """Return the value to continue from, given `value` of a subgraph that `runs` evaluate."""

    def collect_results(self) -> dict[str, Value]:
        """Return the result of each cut by name, in the order in which they are first computed."""


class CutMeter:
    """Finds the `CutForm` of the tensors `names` in `runs`. It is None in a run that lacks one."""

    def __init__(self, runs: list[Run], names: Collection[str]) -> None:
        self._runs, self._names = runs, names
        self._forms: dict[str, list[CutForm | None]] = {}

    def visit_value(self, name: str, value: Value) -> Value:
        return self.visit_body_value(name, value, self._runs)

    def visit_body_value(self, name: str, value: Value, runs: list[Run]) -> Value:
        if name in self._names and value.items[0].dtype.name in _CUT_DTYPES:
            forms = self._forms.setdefault(name, [None] * len(self._runs))
            for (_, index), item in zip(runs, value.items, strict=True):
                form = forms[index] or CutForm(item.dtype, item.shape, 0)
                forms[index] = form._replace(
                    element_count=form.element_count + item.data.size,
                    is_ragged=form.is_ragged or item.shape != form.shape,
                )
        return value

    def collect_results(self) -> dict[str, Value]:
        return {name: Value(forms) for name, forms in self._forms.items()}


class CutReplacer:
    """Records each cut tensor of `runs`, and continues from its data set's value in `cuts`.

    Those of `stream_names` are streams. Its methods raise UndefinedError if a stream has more or
    fewer elements than the exact run computes.
    """

    def __init__(
        self, runs: list[Run], cuts: Sequence[Mapping[str, Any]], stream_names: Collection[str]
    ) -> None:
        self._runs, self._cuts, self._stream_names = runs, cuts, stream_names
        # For each cut, its properties. Each item is a list of the exported values in one run.
        self._records: dict[str, Value] = {}
        self._offsets = defaultdict[tuple[str, int], int](int)  # By a stream and its data set.
        self._indices = defaultdict[int, list[int]](list)  # Of each data set's runs.
        for index, run in enumerate(runs):
            self._indices[run.data_set_index].append(index)

    def visit_value(self, name: str, value: Value) -> Value:
        return self.visit_body_value(name, value, self._runs)

    def visit_body_value(self, name: str, value: Value, runs: list[Run]) -> Value:
        if name not in self._cuts[0]:
            return value
        exported = dict(zip(map(_get_key, runs), map(export_value, value.items), strict=True))
        # A sample that outlasts its exact run, or takes another branch, has nothing to be cut at.
        exact_values = {key[0]: x for key, x in exported.items() if key[1:] == (None, 0)}
        if not exact_values:
            return value
        columns = self._merge_properties(name, value).items
        starts = {}
        for data_set_index, exact in exact_values.items():
            starts[data_set_index] = import_value(self._read_start(name, data_set_index, exact))
            for index in self._indices[data_set_index]:
                columns[index].append(exported.get(_get_key(self._runs[index]), exact))
        items = [starts.get(x.data_set_index, y) for x, y in zip(runs, value.items, strict=True)]
        if items[0].dtype == np.float16:  # A runtime may go on with the value before its rounding.
            for index, run in enumerate(runs):
                with run.simulation.activate():
                    items[index] = items[index].as_inexact()
        return Value(items, has_float_source=True)

    def collect_results(self) -> dict[str, Value]:
        for (name, index), offset in self._offsets.items():
            if offset != np.size(self._cuts[index][name]):
                raise _make_length_error(name)
        results = {}
        for name in dict.fromkeys([*self._records, *self._stream_names]):
            record = self._records.pop(name, None) or Value([[] for _ in self._runs])
            is_stream = name in self._stream_names
            items = [_join_values(x) if is_stream else x[0] for x in record.items]
            results[name] = record._replace(items=items)
        return results

    def _merge_properties(self, name: str, value: Value) -> Value:
        """Return the record of the cut `name`, with properties that hold for `value` too."""
        record = self._records.get(name) or value._replace(items=[[] for _ in self._runs])
        quantized = [x for x in (record, value) if x.is_quantized]
        is_first = bool(quantized) and all(x.is_first_quantization for x in quantized)
        merged = derive_value(record.items, [record, value])
        self._records[name] = merged._replace(is_first_quantization=is_first)
        return self._records[name]

    def _read_start(self, name: str, data_set_index: int, exact: Array) -> Array:
        """Return the next value of the cut `name`, or `exact` if its type or shape differs."""
        given = self._cuts[data_set_index][name]
        if name in self._stream_names:
            start = self._offsets[name, data_set_index]
            self._offsets[name, data_set_index] = end = start + exact.size
            if end > np.size(given):
                raise _make_length_error(name)
            given = np.ravel(given)[start:end].reshape(exact.shape)
        return given if describe_value(given) == describe_value(exact) else exact


def _get_key(run: Run) -> tuple[int, int | None, int]:
    """Return what tells `run` from the others of one evaluation."""
    return run.data_set_index, run.simulation.sample_index, run.simulation.reading


def _make_length_error(name: str) -> UndefinedError:
    return UndefinedError(f"and the backend differ in the iterations or the shape of {name}")


def _join_values(values: list[Array]) -> Array:
    """Return the stream of `values`. It keeps the last axes on which they agree."""
    if not values:
        return np.empty(0, np.float32)
    shapes = {x.shape for x in values}
    if len(shapes) == 1:
        return np.stack(values)
    tail = list[int]()
    for sizes in zip(*map(reversed, shapes), strict=False):
        if len(set(sizes)) > 1 or not sizes[0]:
            break
        tail.insert(0, sizes[0])
    return np.concatenate([x.reshape(-1, *tail) for x in values])
