"""Runs a whole model in float64: exactly, and in samples with its rounding simulated.

All runs advance together, node by node. So each weight is read once and then freed, and runs share
each value that rounding has not touched.
"""

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from .boundary import export_value, import_value, read_weight
from .conditions import UndefinedError
from .evaluation import check_schema, find_operator, resume_operator
from .functions import make_function_call
from .graph import Graph, Node, TensorType, from_proto, read_opsets
from .large_products import has_large_matrix, multiply_in_blocks, read_large_matrix
from .registry import get_schema
from .runs import (
    NodeError,
    NodeResult,
    Row,
    Run,
    Value,
    add_assumed_error,
    add_step_error,
    add_table_gain,
    compute_rows,
    derive_value,
    find_exact_indices,
    make_unknown_row,
    map_items,
    quantize_activations,
    quantize_weights,
    share_equal_integers,
)
from .schedule import Step, schedule_nodes
from .simulation import Simulation
from .tensor import Tensor

__all__ = ["BodyVisitor", "Interpreter", "NodeComputer", "NodeError", "Run", "Value"]

# Computes a node for each of several lists of inputs, or raises UndefinedError.
NodeComputer = Callable[[Node, list[list[Any]]], list[list[Any]]]
# Sees a result of a subgraph in the runs that evaluate it, and returns the value to continue from.
BodyVisitor = Callable[[str, Value, list[Run]], Value]
_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
_GRID_PRESERVING_OPERATORS = {"Transpose", "Reshape", "Cast", "Flatten", "Identity"}
_LOOPS = {"Loop", "Scan", "SequenceMap"}
# Rounding can keep a sample from ever leaving a loop. It may outlast its exact run by this count.
_MAX_EXTRA_ITERATIONS = 1000


@dataclass
class _Scope:
    """One evaluation of `graph` in `runs`, which are those at `outer_indices` in `outer`."""

    graph: Graph
    runs: list[Run]
    opsets: Mapping[str, int]
    values: dict[str, Value]
    outer: _Scope | None = None
    outer_indices: Sequence[int] = ()
    # Inside a loop, the initializers that have been read, by the id of their graph and their name.
    loop_weights: dict[tuple[int, str], Tensor] | None = None
    on_body_value: BodyVisitor | None = None  # None in a function, whose names are its own.

    def find_owner(self, name: str) -> Graph | None:
        """Return the graph of which `name` is an initializer, unless its value is held already."""
        if name in self.values:
            return None
        if name in self.graph.constants:
            return self.graph
        return self.outer.find_owner(name) if self.outer else None

    def get_value(self, name: str) -> Value:
        """Return the value `name`, reading it if it is an initializer."""
        if owner := self.find_owner(name):
            weights = {} if self.loop_weights is None else self.loop_weights
            if (id(owner), name) not in weights:
                weights[id(owner), name] = import_value(owner.constants[name])
            self.values[name] = Value([weights[id(owner), name]] * len(self.runs), True)
        if name in self.values:
            return self.values[name]
        if not self.outer:
            raise UndefinedError(f"finds no node that computes {name}")
        value = self.outer.get_value(name)
        return value._replace(items=[value.items[index] for index in self.outer_indices])


class Interpreter:
    """Evaluates `model`, whose external data is in `directory`.

    `compute_missing` computes the nodes that this package cannot, and `delegated_ops` lists them.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        directory: Path = Path(),
        compute_missing: NodeComputer | None = None,
    ) -> None:
        self.opsets = read_opsets(*model.functions, model)
        imports = [read_opsets(item).items() for item in model.functions]
        # The inliner rejects differing opsets, and drops the defaults of attributes.
        if imports and all(items <= self.opsets.items() for items in imports):
            kept = [(item.domain, item.name) for item in model.functions if item.attribute_proto]
            model = onnx.inliner.inline_selected_functions(model, kept, exclude=True)
        self.model = model
        # The functions that are left are called. A Node cannot select among overloads.
        names = [(item.domain, item.name) for item in model.functions]
        self._functions = {
            name: item
            for name, item in zip(names, model.functions, strict=True)
            if names.count(name) == 1
        }
        self._read_tensor = functools.partial(read_weight, directory)
        self.graph = from_proto(model.graph, self._read_tensor)
        self.delegated_ops: set[str] = set()
        self.peak_bytes = 0  # Of one run's largest intermediate value.
        self._compute_missing = compute_missing
        # By the id of a graph and of a node, each of which lives as long as the interpreter.
        self._schedules: dict[int, list[Step]] = {}
        self._operators: dict[int, Callable[..., Any]] = {}

    def compute_outputs(self, inputs: Mapping[str, Any], simulation: Simulation) -> list[Any]:
        """Return the model's outputs for `inputs` in one run. Raise UndefinedError on failure."""
        values = self.evaluate_runs([inputs], [Run(simulation)])
        return [export_value(values[name].items[0]) for name in self.graph.output_names]

    def compute_value(self, name: str, inputs: Mapping[str, Any]) -> Any:
        """Return the exact value `name` for `inputs`, from only the nodes that it depends on."""
        partial = copy.copy(self)
        partial.graph = self.graph._replace(
            outputs={name: TensorType(None, ())}, repeated_outputs=()
        )
        partial._schedules = {}
        return partial.compute_outputs(inputs, Simulation())[0]

    def evaluate_runs(
        self,
        data_sets: Sequence[Mapping[str, Any]],
        runs: list[Run],
        on_value: Callable[[str, Value], Value] | None = None,
        fed_values: Mapping[str, Value] | None = None,
        on_body_value: BodyVisitor | None = None,
    ) -> dict[str, Value]:
        """Return the outputs of `runs` by name. Each of `data_sets` has the inputs by name.

        `on_value` sees each result of the main graph that is not constant, and may replace it.
        `fed_values` replace the inputs that differ between the runs of a data set.
        `on_body_value` sees each tensor that a subgraph computes, in each of its evaluations.
        """
        values = dict(fed_values or {})
        for name in dict.fromkeys(x for inputs in data_sets for x in inputs if x not in values):
            items = [
                import_value(inputs[name] if name in inputs else self.graph.constants[name])
                for inputs in data_sets
            ]
            is_float = not isinstance(items[0], Tensor) or items[0].format.is_float
            values[name] = Value([items[run.data_set_index] for run in runs], False, is_float)
        scope = _Scope(self.graph, runs, self.opsets, values, on_body_value=on_body_value)
        return self._evaluate_graph(scope, on_value)

    def evaluate_node(self, node: Node, runs: list[Run], values: dict[str, Value]) -> list[Value]:
        """Return the outputs of the main graph's `node`, which reads `values` and initializers."""
        return self._evaluate_node(node, _Scope(self.graph, runs, self.opsets, values), False)

    def _evaluate_graph(
        self, scope: _Scope, on_value: Callable[[str, Value], Value] | None = None
    ) -> dict[str, Value]:
        """Return the outputs of the graph of `scope`, whose values are consumed."""
        if id(graph := scope.graph) not in self._schedules:
            self._schedules[id(graph)] = list(schedule_nodes(graph))
        for node, dead_names, is_final in self._schedules[id(graph)]:
            outputs = self._evaluate_node(node, scope, is_final and graph is self.graph)
            for name, value in zip(node.outputs, outputs, strict=True):
                if name and not value.is_constant and isinstance(item := value.items[0], Tensor):
                    self.peak_bytes = max(self.peak_bytes, 8 * item.data.size)
                    value = on_value(name, value) if on_value else value
                if scope.on_body_value and scope.outer and isinstance(value.items[0], Tensor):
                    value = scope.on_body_value(name, value, scope.runs)
                scope.values[name] = value
            for name in dead_names:
                scope.values.pop(name, None)
        return {name: scope.get_value(name) for name in graph.outputs}

    def _evaluate_node(self, node: Node, scope: _Scope, is_final: bool) -> list[Value]:
        """Return the outputs of `node`. `is_final` is true if they only leave the model."""
        runs, sources = scope.runs, list[Value]()
        inputs = _read_inputs(node, scope)
        try:
            function = self._find_operator(node, scope.opsets)
            if inspect.isgeneratorfunction(function):
                rows = self._run_coroutines(node, function, scope, inputs, sources)
                is_open = any(1 in run.simulation.open_points.values() for run in runs)
                result = NodeResult(rows, is_open=is_open)
            elif has_large_matrix(node, inputs):
                result = multiply_in_blocks(node, function, runs, inputs)
            else:
                result = compute_rows(node, function, runs, inputs, is_final)
        except NodeError:
            # A function's body has opsets of its own, so its caller is delegated instead.
            if not self._compute_missing or node.subgraphs or scope.opsets is not self.opsets:
                raise
            result = NodeResult(self._delegate_node(node, runs, inputs))
        outputs = [
            derive_value(share_equal_integers(list(items)), inputs + sources, result)
            for items in zip(*result.rows, strict=True)
        ]
        if node.qualified_op in ("Shape", "Size"):
            return [Value(outputs[0].items, is_open=outputs[0].is_open)]
        if node.qualified_op == "Gather":  # Its table may not have been converted.
            outputs = [map_items(_convert_storage, outputs[0])]
        if node.op == "Softmax" and inputs[0].is_dequantized and _is_requantized(node, scope.graph):
            outputs = [add_table_gain(outputs[0], runs)]
        is_summed = node.op == "DequantizeLinear" and _is_summed(node, inputs, scope.graph)
        if is_summed:
            outputs = [add_step_error(outputs[0], inputs[1], runs)]
        is_dequantized = node.op == "DequantizeLinear" or (
            node.op in _GRID_PRESERVING_OPERATORS and inputs[0].is_dequantized
        )
        first = outputs[0]._replace(is_dequantized=is_dequantized)
        if (
            result.is_quantized
            and not first.items[0].format.is_float
            and node.op != "QLinearSoftmax"
        ):
            first = first._replace(is_first_quantization=not any(x.is_quantized for x in inputs))
        elif not is_summed and node.op in ("DequantizeLinear", *_GRID_PRESERVING_OPERATORS):
            first = first._replace(is_first_quantization=inputs[0].is_first_quantization)
        return [first, *outputs[1:]]

    def _find_operator(self, node: Node, opsets: Mapping[str, int]) -> Callable[..., Any]:
        """Return the function of the inputs of `node`. Raise NodeError if there is none."""
        if id(node) not in self._operators:
            opset = opsets.get(node.domain, 1)
            if schema := get_schema(node.op, opset, node.domain):
                try:
                    check_schema(node, schema)
                except UndefinedError as error:
                    raise NodeError(node, False, "its schema does not have this form") from error
            local_function = self._functions.get((node.domain, node.op))
            function = None if local_function else find_operator(node, opset)
            function = function or make_function_call(
                node, opsets, local_function, self._read_tensor
            )
            if not function:
                raise NodeError(node, False)
            self._operators[id(node)] = function
        return self._operators[id(node)]

    def _run_coroutines(
        self,
        node: Node,
        function: Callable[..., Any],
        scope: _Scope,
        inputs: list[Value],
        sources: list[Value],
    ) -> list[Row]:
        """Return the outputs in each run of `node`, whose `function` yields subgraphs.

        A sample evaluates a subgraph together with its exact run, for as long as they agree on it.
        `sources` gets a value with the properties of all that the subgraphs return.
        """
        runs, exact_indices = scope.runs, find_exact_indices(scope.runs)
        coroutines = [function(*(x.items[index] for x in inputs)) for index in range(len(runs))]
        weights = {} if scope.loop_weights is None and node.op in _LOOPS else scope.loop_weights
        rows: dict[int, Row] = {}
        results: dict[int, Any] = dict.fromkeys(range(len(runs)))
        extra_counts = [0] * len(runs)
        while results:
            requests: dict[int, tuple[Graph, Sequence[Any]]] = {}
            groups = defaultdict[tuple[int, int | None], list[int]](list)
            for index, sent in results.items():
                exact_index = exact_indices[index]
                try:
                    with runs[index].simulation.activate():
                        step = resume_operator(node, coroutines[index], sent)
                except UndefinedError as error:
                    if exact_index is None:
                        raise NodeError(node, True, error) from error
                    continue
                if isinstance(step, list):
                    rows[index] = step
                    continue
                requests[index] = step
                is_alone = exact_index is not None and (
                    exact_index not in requests or requests[exact_index][0] is not step[0]
                )
                extra_counts[index] += is_alone
                if extra_counts[index] <= _MAX_EXTRA_ITERATIONS:
                    groups[id(step[0]), index if is_alone else None].append(index)
            results = {}
            for (_, lone_index), indices in groups.items():
                body = requests[indices[0]][0]
                arguments = [requests[index][1] for index in indices]
                try:
                    values = _bind_arguments(node, body, arguments, indices, inputs, sources)
                    selected, opsets = (
                        [runs[index] for index in indices],
                        body.opsets or scope.opsets,
                    )
                    visitor = scope.on_body_value if body.opsets is None else None
                    outputs = self._evaluate_graph(
                        _Scope(body, selected, opsets, values, scope, indices, weights, visitor)
                    )
                except UndefinedError:
                    if lone_index is None:
                        raise
                    continue
                sources[:] = [derive_value([None], [*sources, *outputs.values()])]
                for position, index in enumerate(indices):
                    results[index] = [outputs[name].items[position] for name in body.output_names]
        return [
            rows[index] if index in rows else make_unknown_row(rows[exact_index or 0])
            for index, exact_index in enumerate(exact_indices)
        ]

    def _delegate_node(self, node: Node, runs: list[Run], inputs: list[Value]) -> list[list[Any]]:
        """Return the outputs of `node` in each run from `compute_missing`, with an error."""
        assert self._compute_missing
        present = [value for name, value in zip(node.inputs, inputs, strict=True) if name]
        rows = self._compute_missing(
            node, [[export_value(x.items[index]) for x in present] for index in range(len(runs))]
        )
        self.delegated_ops.add(node.qualified_op)
        return [
            [add_assumed_error(import_value(output), run.simulation) for output in row]
            for run, row in zip(runs, rows, strict=True)
        ]


def _read_inputs(node: Node, scope: _Scope) -> list[Value]:
    """Return the inputs of `node`, as its operator takes them."""
    op, run_count = node.qualified_op, len(scope.runs)
    if (
        op == "Gather"
        and scope.loop_weights is None
        and (owner := scope.find_owner(node.inputs[0]))
    ):
        # Only the selected rows of an embedding table are converted to float64.
        table = owner.constants[node.inputs[0]]
        return [
            Value([Tensor(table, table.dtype)] * run_count, True),
            *map(scope.get_value, node.inputs[1:]),
        ]
    matrix = None
    if (
        op in ("MatMul", "Gemm")
        and len(node.inputs) > 1
        and scope.loop_weights is None
        and (owner := scope.find_owner(node.inputs[1]))
    ):
        matrix = read_large_matrix(owner, node.inputs[1])
    inputs = [
        scope.get_value(name)
        if name and not (matrix and index == 1)
        else Value([matrix if name else None] * run_count, True)
        for index, name in enumerate(node.inputs)
    ]
    if op == "CastLike" and len(inputs) == 2:  # The result does not depend on the target's values.
        inputs[1] = Value(
            [Tensor.from_array(np.empty(0, inputs[1].items[0].dtype))] * run_count, True
        )
    elif op in _PRODUCTS and len(inputs) > 1 and inputs[1].is_constant:
        activations, weights = inputs[:2]
        if weights.is_dequantized and not activations.is_dequantized and "Conv" not in op:
            inputs[0] = quantize_activations(activations, scope.runs)
        elif (
            activations.is_dequantized
            and not weights.is_dequantized
            and _is_requantized(node, scope.graph)
        ):
            inputs[1] = quantize_weights(weights, scope.runs)
    return inputs


def _is_requantized(node: Node, graph: Graph) -> bool:
    """Return whether a QuantizeLinear reads the output of `node`, directly or after a clamp."""
    return any(
        reader.op == "QuantizeLinear"
        or (reader.op in ("Relu", "Clip") and _is_requantized(reader, graph))
        for reader in graph.nodes
        if node.outputs[0] in reader.inputs[:1]
    )


def _is_summed(node: Node, inputs: list[Value], graph: Graph) -> bool:
    """Return whether only Add reads the DequantizeLinear `node`, of a tensor that was rounded.

    A runtime may fuse that sum with the node before the rounding, and then skip the rounding.
    """
    if not inputs[0].is_quantized or inputs[1].items[0].data.size != 1:
        return False
    return {reader.op for reader in graph.nodes if node.outputs[0] in reader.inputs} == {"Add"}


def _convert_storage(x: Tensor) -> Tensor:
    """Return `x` with its data in the dtype that operators compute in."""
    return x.with_data(x.data.astype(x.format.storage_dtype, copy=False))


def _bind_arguments(
    node: Node,
    body: Graph,
    arguments: list[Sequence[Any]],
    indices: list[int],
    inputs: list[Value],
    sources: list[Value],
) -> dict[str, Value]:
    """Return the inputs of `body` by name, from the `arguments` of the runs at `indices`.

    An argument that is one of the `inputs` of `node` keeps its properties.
    """
    # Before IR version 4, initializers are listed as inputs too.
    names = list(body.inputs)
    count = len(arguments[0])
    if count > len(names) or any(name not in body.constants for name in names[count:]):
        raise NodeError(node, True, f"its subgraph has {len(names)} inputs, and gets {count}")
    is_quantized = any(value.is_quantized for value in (*inputs, *sources))
    values = {}
    for name, items in zip(names, map(list, zip(*arguments, strict=True)), strict=False):
        for value in inputs:
            if all(value.items[index] is x for index, x in zip(indices, items, strict=True)):
                values[name] = value._replace(items=items)
                break
        else:
            is_float = not isinstance(items[0], Tensor) or items[0].format.is_float
            values[name] = Value(share_equal_integers(items), False, is_float, is_quantized)
    return values
