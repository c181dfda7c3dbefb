"""Computes one node in all runs of a model: the exact ones, and their samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .boundary import export_value, import_value
from .conditions import UndefinedError
from .evaluation import call_operator
from .graph import Node
from .registry import DISCONTINUOUS_OPERATORS
from .simulation import Array, Simulation
from .tensor import Tensor, compute_max_abs

Row = list[Any]  # The outputs of a node in one run.
# Before a discontinuous operator, errors are multiplied by this. Those of quantization are
# overestimated already, and get the second factor.
_TIE_FACTOR, _QUANTIZED_TIE_FACTOR = 32, 4
# Every runtime rounds these correctly, so it computes the same sizes and positions with them.
_IEEE_OPERATORS = {"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Cast", "CastLike"}
_MAX_SHAPE_ELEMENTS = 16
_WEIGHT_CONVERSIONS = {"DequantizeLinear", "Cast", "CastLike"}
_CASTS = ("Cast", "CastLike")
# These discontinuous operators move a value by a step. The others decide among unrelated values.
_STEP_OPERATORS = {
    *("Floor", "Ceil", "Round", "Mod", "ThresholdedRelu", "Shrink", "Range", "Unique"),
    *_CASTS,
}


class NodeError(UndefinedError):
    """The reference cannot compute `node`."""

    def __init__(self, node: Node, is_implemented: bool, cause: object = "") -> None:
        problem = "rejects the inputs of" if is_implemented else "lacks"
        name = next(filter(None, node.outputs), "")
        super().__init__(
            f"{problem} {node.qualified_op}, at {name}" + f": {cause}" * bool(str(cause))
        )


class Run(NamedTuple):
    """One run on one data set. The samples of a data set follow its exact run, in pairs."""

    simulation: Simulation
    data_set_index: int = 0


class Value(NamedTuple):
    """One value of a graph in each run, and how it came about."""

    items: list[Any]  # Runs that agree share one object.
    is_constant: bool = False
    has_float_source: bool = False  # Whether it depends on the values of a float input.
    is_quantized: bool = False  # Whether runs may differ by quantization steps.
    is_dequantized: bool = False  # Whether it lies on the grid of a DequantizeLinear.
    # Whether it is the result of the first quantization on its path that differs between runs. The
    # samples then show each element that a runtime may round to another step.
    is_first_quantization: bool = False
    has_ties: bool = False  # Whether it depends on a decision that rounding may turn.
    is_open: bool = False  # Whether it depends on a result that ONNX does not restrict.


class NodeResult(NamedTuple):
    """The outputs of a node in each run, and the properties of `Value` that it adds to them."""

    rows: list[Row]
    is_quantized: bool = False
    has_ties: bool = False
    is_open: bool = False


def compute_rows(
    node: Node, function: Callable[..., Any], runs: list[Run], inputs: list[Value], is_final: bool
) -> NodeResult:
    """Return the outputs of `node` in each run.

    `is_final` is true if they only leave the model. Raise NodeError if an exact run fails.
    """
    result = _call_in_each_run(node, function, runs, inputs)
    rows = result.rows
    if len(runs) > 1 and _is_discontinuous(node, inputs, rows[0][0]):
        is_decision = node.op not in _STEP_OPERATORS
        moved = [_magnify_errors(value, runs, is_decision) for value in inputs]
        moved_rows = _call_in_each_run(node, function, runs, moved).rows
        result = result._replace(has_ties=is_decision and _has_turned(moved_rows, runs))
        keeps_values = node.op in ("TopK", "MaxPool")  # Only their indices jump.
        rows = [
            [row[0] if keeps_values else moved_row[0], *moved_row[1:]]
            for row, moved_row in zip(rows, moved_rows, strict=True)
        ]
    if is_final and node.op in _CASTS and all(x.is_exact for x in inputs[0].items):
        rows = [[_round_item(row[0])] for row in rows]  # No runtime can skip this rounding.
    return result._replace(rows=rows)


def _has_turned(rows: list[Row], runs: list[Run]) -> bool:
    """Return whether the last output in `rows` differs between a sample and its exact run."""
    return any(
        index is not None and not np.array_equal(row[-1].data, rows[index][-1].data)
        for row, index in zip(rows, find_exact_indices(runs), strict=True)
        if isinstance(row[-1], Tensor)
    )


def find_exact_indices(runs: list[Run]) -> list[int | None]:
    """Return the index of each sample's exact run. It is None for a run without one."""
    indices, latest = list[int | None](), dict[int, int]()
    for index, (simulation, data_set_index) in enumerate(runs):
        if simulation.sample_index is None:
            latest[data_set_index] = index
        indices.append(None if simulation.sample_index is None else latest.get(data_set_index))
    return indices


class _Result(NamedTuple):
    """The outputs of a node in one run, and what that run met."""

    row: Row
    open_points: dict[str, int]
    is_quantized: bool
    has_ties: bool
    is_reusable: bool  # Whether each sample with the same inputs has these outputs too.


def _call_in_each_run(
    node: Node, function: Callable[..., Any], runs: list[Run], inputs: list[Value]
) -> NodeResult:
    """Return the result of `compute_rows`, without searching for ties."""
    is_weight = node.op in _WEIGHT_CONVERSIONS and all(value.is_constant for value in inputs)
    is_structural = node.op in _IEEE_OPERATORS and not any(x.has_float_source for x in inputs)

    def compute_result(arguments: list[Any], simulation: Simulation) -> _Result:
        """Return the result in `simulation`, or the rounded one that every runtime gets."""
        if (is_weight or (is_structural and all(map(_is_small, arguments)))) and all(
            x is None or x.is_exact for x in arguments
        ):
            result = _call_once(node, function, arguments, Simulation(reading=simulation.reading))
            y = result.row[0]
            if is_weight or (_is_float(y) and _is_small(y) and y.dtype.itemsize >= 4):
                return result._replace(row=[_round_item(y)], is_reusable=True)
        simulation.node_cache = node_caches.setdefault(simulation.reading, {})
        try:
            return _call_once(node, function, arguments, simulation)
        finally:
            simulation.node_cache = {}

    rows, is_quantized, has_ties, is_open = list[Row](), False, False, False
    node_caches: dict[int, dict[Any, Any]] = {}
    shared: dict[tuple[Any, ...], _Result] = {}  # By the inputs, and the reading if it matters.
    for index, exact_index in enumerate(find_exact_indices(runs)):
        arguments, simulation = [x.items[index] for x in inputs], runs[index].simulation
        identities = tuple(map(id, arguments))
        result = shared.get((None, *identities)) or shared.get((simulation.reading, *identities))
        if not result:
            try:
                result = compute_result(arguments, simulation)
            except UndefinedError as error:
                if exact_index is None:
                    raise NodeError(node, True, error) from error
                rows.append(make_unknown_row(rows[exact_index]))
                continue
            if result.is_reusable:
                shared[simulation.reading if result.open_points else None, *identities] = result
            elif simulation.is_sample:
                result.row[:] = map(_apply_overflow, result.row)
        simulation.open_points |= result.open_points
        is_quantized |= result.is_quantized
        has_ties |= result.has_ties
        is_open |= 1 in result.open_points.values()
        rows.append(result.row)
    return NodeResult(rows, is_quantized, has_ties, is_open)


def _call_once(
    node: Node, function: Callable[..., Any], arguments: Sequence[Any], simulation: Simulation
) -> _Result:
    """Return the result of `function` in `simulation`, whose open points are left unchanged."""
    earlier_points, simulation.open_points = simulation.open_points, {}
    simulation.has_rounded = simulation.has_quantized = simulation.has_masked_row = False
    try:
        with simulation.activate():
            row = call_operator(node, function, arguments)
        flags = simulation.has_quantized, simulation.has_masked_row, not simulation.has_rounded
        return _Result(row, simulation.open_points, *flags)
    finally:
        simulation.open_points = earlier_points


def _round_item(item: Any) -> Any:
    """Return `item` rounded to its dtype, as an exact tensor."""
    return import_value(export_value(item))


def derive_value(items: list[Any], sources: list[Value], result: NodeResult | None = None) -> Value:
    """Return `items` as a value that a node with `result` computes from `sources`."""
    causes: list[Value | NodeResult] = [*sources, result] if result else [*sources]
    is_shared = all(item is items[0] for item in items)
    return Value(
        items,
        is_shared and all(value.is_constant for value in sources),
        any(value.has_float_source for value in sources),
        any(cause.is_quantized for cause in causes),
        has_ties=any(cause.has_ties for cause in causes),
        is_open=any(cause.is_open for cause in causes),
    )


def map_items(function: Callable[[Any], Any], value: Value) -> Value:
    """Return `value` with `function` applied once to each distinct item."""
    results = {key: function(item) for key, item in {id(x): x for x in value.items}.items()}
    return value._replace(items=[results[id(item)] for item in value.items])


def share_equal_integers(items: list[Any]) -> list[Any]:
    """Replace each small integer tensor in `items` that equals the previous one with that one."""
    for index in range(1, len(items)):
        previous, item = items[index - 1 : index + 1]
        if (
            _is_small(item)
            and isinstance(previous, Tensor)
            and not item.format.is_float
            and item.is_exact == previous.is_exact
            and np.array_equal(previous.data, item.data)
        ):
            items[index] = previous
    return items


def _is_float(item: Any) -> bool:
    return isinstance(item, Tensor) and item.format.is_float


def _is_small(item: Any) -> bool:
    """Return whether `item` is a tensor with no more elements than a shape has."""
    return isinstance(item, Tensor) and item.data.size <= _MAX_SHAPE_ELEMENTS


def _is_discontinuous(node: Node, inputs: list[Value], output: Any) -> bool:
    """Return whether a tie in a float input of `node` could change its first `output`."""
    if node.op in _CASTS:
        has_jumps = output.dtype.itemsize == 1 or output.dtype.kind in "iu"
    else:
        has_indices = node.op == "MaxPool" and len(node.outputs) > 1
        has_jumps = has_indices or node.qualified_op in DISCONTINUOUS_OPERATORS
    return has_jumps and any(
        _is_float(item) and not item.is_exact for x in inputs for item in x.items
    )


def _magnify_errors(value: Value, runs: list[Run], is_decision: bool) -> Value:
    """Return `value` with the error of each even sample magnified, and its opposite in the next.

    Before a decision, a sample with fixed decisions gets the exact value instead.
    """
    factor = _QUANTIZED_TIE_FACTOR if value.is_quantized else _TIE_FACTOR
    items, exact_items, errors = list(value.items), {}, dict[tuple[int, int], Any]()
    for index, ((simulation, data_set_index), item) in enumerate(zip(runs, items, strict=True)):
        if simulation.sample_index is None:
            exact_items[data_set_index] = item
        elif _is_float(exact := exact_items.get(data_set_index)) and exact is not item:
            assert exact
            if is_decision and simulation.has_fixed_decisions:
                items[index] = exact
            elif exact.shape == item.shape:
                pair, is_second = divmod(simulation.sample_index, 2)
                with np.errstate(all="ignore"):
                    errors.setdefault((data_set_index, pair), item.data - exact.data)
                    error = errors[data_set_index, pair]
                    moved = exact.data + (-factor if is_second else factor) * error
                items[index] = item.with_data(np.where(np.isfinite(error), moved, item.data))
    return value._replace(items=items)


def quantize_activations(value: Value, runs: list[Run]) -> Value:
    """Return `value`, which a runtime may quantize to multiply it by quantized weights."""
    items = []
    for run, item in zip(runs, value.items, strict=True):
        with run.simulation.activate():
            items.append(item.allow_quantization() if item.format.is_float else item)
    return value._replace(items=items, is_quantized=True, is_constant=False)


def quantize_weights(value: Value, runs: list[Run]) -> Value:
    """Return the float weights `value`, which a runtime may quantize to int8 with one scale."""
    step = compute_max_abs(value.items[0].data) / 127
    items = [
        Tensor(run.simulation.add_quantization_error(item.data, step), item.dtype, 0, False)
        for run, item in zip(runs, value.items, strict=True)
    ]
    return value._replace(items=items, is_quantized=True, is_constant=False)


def add_step_error(value: Value, scale: Value, runs: list[Run]) -> Value:
    """Return `value`, dequantized with `scale`, as it may be if a runtime does not round it."""
    items = []
    for run, item, step in zip(runs, value.items, scale.items, strict=True):
        data = run.simulation.add_quantization_error(item.data, step.data.item())
        items.append(Tensor(data.reshape(item.shape), item.dtype, 0, False))
    return value._replace(items=items, is_constant=False)


def add_table_gain(value: Value, runs: list[Run]) -> Value:
    """Return `value`, the result of a Softmax that a runtime may compute on quantized values."""
    items = [
        Tensor(run.simulation.add_table_gain(item.data), item.dtype, 0, False)
        for run, item in zip(runs, value.items, strict=True)
    ]
    return value._replace(items=items, is_quantized=True, is_constant=False)


def _apply_overflow(item: Any) -> Any:
    """Return `item` with an infinity for each float that its dtype cannot hold."""
    if not _is_float(item) or item.dtype.itemsize == 1:
        return item
    limit = item.format.high * (1 + item.format.simulated_roundoff / 2)
    data: Array = item.data
    # The sum of squares takes one pass, and bounds each magnitude.
    flat = data.ravel("K")
    if math.sqrt(np.vdot(flat, flat)) < limit / 2:
        return item
    if not (is_beyond := np.abs(data) > limit).any():
        return item
    return item.with_data(np.where(is_beyond, np.copysign(np.inf, data), data))


def make_unknown_row(exact_row: Row) -> Row:
    """Return the outputs of a sample in which rounding has made a shape or an index invalid.

    They could be anything, so each float tensor is NaN.
    """
    return [y.with_data(np.full(y.shape, np.nan)) if _is_float(y) else y for y in exact_row]


def add_assumed_error(item: Any, simulation: Simulation) -> Any:
    """Return `item` with the error that a correct result of an unknown operator may have."""
    if not _is_float(item):
        return item
    # That of a sum of about a thousand terms.
    deviation = max(8 * min(item.format.simulated_roundoff, 2**-24), item.format.simulated_roundoff)
    magnitude = compute_max_abs(np.nan_to_num(item.data, posinf=0, neginf=0))
    scale = magnitude / math.sqrt(2 * math.log(item.data.size + 1) or 1)
    return Tensor(
        simulation.add_error(item.data, deviation, deviation * scale), item.dtype, 0, False
    )
