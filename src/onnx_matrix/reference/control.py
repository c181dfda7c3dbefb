"""Control flow. Each operator yields a subgraph with its inputs, and is sent the outputs.

So the interpreter can evaluate a subgraph in all of its runs together.
"""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from .conditions import UndefinedError, is_bounding, leave_open, require
from .graph import Graph
from .registry import operator
from .sequences import SequenceValue
from .tensor import Tensor, concatenate, normalize_axis, to_list, to_scalar

Coroutine = Generator[tuple[Graph, Sequence[Any]], list[Any], list[Any]]
_MAX_ITERATIONS = 50_000  # In float64, a loop that runs until rounding stops it may never end.
_MAX_BOUNDED_ITERATIONS = 1000


@operator("If")
def if_(condition: Tensor, then_branch: Graph, else_branch: Graph, version: int) -> Coroutine:
    if not is_bounding():
        return (yield then_branch if condition.data.item() else else_branch, ())
    # Both branches are evaluated, since a runtime may fold the one that is not taken.
    then_outputs = yield then_branch, ()
    else_outputs = yield else_branch, ()
    require(len(then_outputs) == len(else_outputs))
    require(
        all(
            # Branches may differ in their dimensions from opset 11.
            (a.dtype, a.rank) == (b.dtype, b.rank) and (version >= 11 or a.shape == b.shape)
            for a, b in zip(then_outputs, else_outputs, strict=True)
        )
    )
    return then_outputs if condition.data.item() else else_outputs


@operator("SequenceMap")
def sequence_map(sequence: SequenceValue, *others: Any, body: Graph) -> Coroutine:
    count, iteration_outputs = len(sequence.items), []
    require(not is_bounding() or (count and all(isinstance(x, Tensor) for x in others)))
    columns = [x.items if isinstance(x, SequenceValue) else [x] * count for x in others]
    for inputs in zip(sequence.items, *columns, strict=True):
        iteration_outputs.append((yield body, inputs))
    if not count:
        return [SequenceValue(body.outputs[name].dtype) for name in body.output_names]
    return [SequenceValue(items[0].dtype, items) for items in zip(*iteration_outputs, strict=True)]


def _get_next_state(state: list[Any], results: list[Any]) -> list[Any]:
    """Return the loop-carried prefix of `results`. A bound needs it to keep its type and shape."""
    if is_bounding():
        pairs = zip(state, results, strict=False)
        require(all((old.dtype, old.shape) == (new.dtype, new.shape) for old, new in pairs))
    return results[: len(state)]


def _make_empty_outputs(body: Graph, start: int, axes: Sequence[int] = ()) -> list[Tensor]:
    """Return the scan outputs of no iterations, for the outputs of `body` from index `start`."""
    outputs = []
    for index, name in enumerate(body.output_names[start:]):
        dtype, dims = body.outputs[name]
        require(dtype is not None and not is_bounding())
        leave_open(
            not dims or not all(isinstance(size, int) for size in dims),
            "ONNX does not specify the shape of a scan output after no iterations.",
        )
        shape = [size if isinstance(size, int) else 0 for size in dims]
        shape.insert(normalize_axis(axes[index], len(shape) + 1) if axes else 0, 0)
        outputs.append(Tensor.from_array(np.empty(shape, dtype)))
    return outputs


@operator("Loop", accepts_nan=True)
def loop(trip_count: Any = None, condition: Any = None, *initial: Any, body: Graph) -> Coroutine:
    state, iteration_outputs = list(initial), list[list[Tensor]]()
    should_continue = Tensor.from_array(True) if condition is None else condition
    limit = _MAX_BOUNDED_ITERATIONS if is_bounding() else _MAX_ITERATIONS
    end = limit + 1 if trip_count is None else to_scalar(trip_count)
    while (index := len(iteration_outputs)) < end:
        if not to_scalar(should_continue):
            reason = (
                "ONNX's text ignores the body's condition in a Loop that has no condition input, "
                "and runtimes obey it."
            )
            if not leave_open(condition is None and end <= limit, reason, 2):
                break
        if index == limit:
            raise UndefinedError(f"it exceeds the limit of {limit} iterations")
        counter = Tensor.from_array(index, np.int64)
        previous_data = should_continue.data
        should_continue, *results = yield body, (counter, should_continue, *state)
        if is_bounding():
            require(condition is not None or to_scalar(should_continue))
            # A body that passes its condition through would run until `limit`.
            require(trip_count is not None or should_continue.data is not previous_data)
        state = _get_next_state(state, results)
        iteration_outputs.append(results[len(state) :])
    if not iteration_outputs:
        if is_bounding():  # The body must still be valid.
            yield body, (Tensor.from_array(0, np.int64), should_continue, *state)
        require(len(body.output_names) > len(state))
        return state + _make_empty_outputs(body, 1 + len(state))
    return state + [
        concatenate(items, 0, np.stack) for items in zip(*iteration_outputs, strict=True)
    ]


@operator("Scan", accepts_nan=True)
def scan(
    *inputs: Any,
    body: Graph,
    num_scan_inputs: int,
    version: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Coroutine:
    def get_entry(attribute: Sequence[int], index: int) -> int:
        """Return element `index` of `attribute`, or 0 if that is omitted."""
        return attribute[index] if attribute else 0

    if version < 9:
        return (yield from _scan_batches(inputs[0], inputs[1:], body, num_scan_inputs, directions))
    state, columns, iteration_outputs = list(inputs[:-num_scan_inputs]), [], []
    for index, x in enumerate(inputs[-num_scan_inputs:]):
        data = np.moveaxis(x.data, get_entry(scan_input_axes, index), 0)
        rows = [x.with_data(data[position, ...]) for position in range(len(data))]
        columns.append(rows[:: 1 - 2 * get_entry(scan_input_directions, index)])
    for items in zip(*columns, strict=True):
        results = yield body, (*state, *items)
        state = _get_next_state(state, results)
        iteration_outputs.append(results[len(state) :])
    if not iteration_outputs:
        require(not is_bounding())
        return state + _make_empty_outputs(body, len(state), scan_output_axes)
    return state + [
        concatenate(
            items[:: 1 - 2 * get_entry(scan_output_directions, index)],
            get_entry(scan_output_axes, index),
            np.stack,
        )
        for index, items in enumerate(zip(*iteration_outputs, strict=True))
    ]


def _scan_batches(
    lengths: Any, inputs: Sequence[Tensor], body: Graph, scan_count: int, directions: Sequence[int]
) -> Coroutine:
    """Compute Scan of opset 8, whose axis 0 is a batch of sequences of `lengths`."""
    state_count, (batch_size, max_length) = len(inputs) - scan_count, inputs[-1].shape[:2]
    lengths = [max_length] * batch_size if lengths is None else to_list(lengths)
    require(not is_bounding() and len(lengths) == batch_size)
    require(min(lengths) > 0 and max(lengths) <= max_length)
    batch_outputs = []
    for index, length in enumerate(lengths):
        outputs = yield from scan(
            *(x[index, ...] for x in inputs[:state_count]),
            *(x[index, :length] for x in inputs[state_count:]),
            body=body,
            num_scan_inputs=scan_count,
            version=9,
            scan_input_directions=directions,
        )
        for position, y in enumerate(outputs[state_count:], state_count):
            leave_open(length < max_length, "ONNX does not specify the padding of a scan output.")
            padding = np.full((max_length - length, *y.shape[1:]), "" if y.dtype == object else 0)
            outputs[position] = concatenate([y, Tensor.from_array(padding, y.dtype)], 0)
        batch_outputs.append(outputs)
    return [concatenate(items, 0, np.stack) for items in zip(*batch_outputs, strict=True)]
