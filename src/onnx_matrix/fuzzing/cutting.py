"""Cuts seeds out of a user's model: connected subgraphs, with the values that they really get."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from random import Random

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.loading import open_case
from onnx_matrix.fuzzing.mutation.editor import rename_values
from onnx_matrix.fuzzing.seeds import Seed
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.graphs import OPSETS
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.reduction.extraction import find_boundary, find_constant_values
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.graph import Graph, Node
from onnx_matrix.reference.interpreter import Run, Value
from onnx_matrix.reference.simulation import Array, Simulation
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.text import escape_control_characters, format_count, print_notice

_NODE_COUNTS = (2, 3, 4, 6, 9, 14, 24, 40)  # Besides constants and quantization nodes.
_MAX_SEEDS_PER_MODEL, _MAX_SEED_ELEMENTS, _MAX_TOTAL_BYTES = 64, 1 << 20, 128 << 20
_MAX_SHAPE_LENGTH = 8


def cut_seeds(cases: Sequence[Case], random: Random, ops: Collection[str]) -> list[Seed]:
    """Return seeds from the models of `cases`, each with one of any `ops`.

    Print a notice for a model that gives none, and raise UsageError if none does.
    """
    seeds: list[Seed] = []
    for case in cases:
        try:
            with np.errstate(all="ignore"):
                seeds += _cut_model(case, random, ops, _MAX_TOTAL_BYTES // len(cases))
        except (BrokenCaseError, UndefinedError) as error:
            print_notice(escape_control_characters(f"{case.id} gives no seed: {error}"))
    if not seeds:
        raise UsageError("no model of --cases gives a seed")
    model_count = len({seed.model for seed in seeds})
    print_notice(
        f"cut {format_count(len(seeds), 'seed')} from {format_count(model_count, 'model')}"
    )
    return seeds


def _cut_model(case: Case, random: Random, ops: Collection[str], max_bytes: int) -> list[Seed]:
    """Return seeds of `case` with about `max_bytes` of arrays, or raise UndefinedError."""
    with open_case(case) as (case, content):
        interpreter = Reference(case, content).interpreter
        graph, opsets, data = interpreter.graph, dict(interpreter.opsets), content.data_sets[0]
        if opsets.get("", min(OPSETS)) < min(OPSETS):
            raise UndefinedError(f"its opset is older than {min(OPSETS)}")
        subsets = list(
            itertools.islice(_draw_subsets(graph, random, ops), 2 * _MAX_SEEDS_PER_MODEL)
        )
        names = [name for name in graph.inputs if name not in graph.constants]
        inputs = data.overrides or dict(zip(names, data.inputs, strict=True))
        values = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
        needed = {name for nodes in subsets for name in find_boundary(nodes, ())[0]}

        element_counts: dict[str, int] = {}

        def keep_value(name: str, value: Value) -> Value:
            element_counts[name] = value.items[0].data.size
            if name in needed and element_counts[name] <= _MAX_SEED_ELEMENTS:
                values[name] = value.items[0].array
            return value

        with suppress(UndefinedError):  # The values before the failing node are still of use.
            interpreter.evaluate_runs([inputs], [Run(Simulation())], keep_value)
        seeds, sizes = list[Seed](), dict[int, int]()
        weights = _WeightCache(graph.constants)
        for nodes in subsets:
            if graph_case := _make_graph_case(nodes, values, weights, opsets.get("", 13)):
                count = sum(element_counts.get(name, 0) for node in nodes for name in node.outputs)
                count += sum(x.size for x in graph_case.arrays.values())
                seeds.append(Seed(case.id, graph_case, opsets, count))
                sizes |= {id(x): x.nbytes for x in graph_case.arrays.values()}
            if len(seeds) == _MAX_SEEDS_PER_MODEL or sum(sizes.values()) > max_bytes:
                break
    if not seeds:
        condition = f"has {' or '.join(ops)}, " if ops else ""
        raise UndefinedError(
            f"no subgraph {condition}can be computed and is within {_MAX_SEED_ELEMENTS:,} elements"
        )
    return seeds


def _draw_subsets(graph: Graph, random: Random, ops: Collection[str]) -> Iterator[list[Node]]:
    """Yield connected subsets of the nodes with distinct operators, around each one in turn."""
    nodes = graph.nodes
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    constant_names = find_constant_values(nodes, graph.constants)
    neighbours, anchors = defaultdict[int, list[int]](list), defaultdict[str, list[int]](list)
    for index, node in enumerate(nodes):
        # A seed's outputs must be tensors.
        if constant_names.isdisjoint(node.outputs) and node.op != "ZipMap":
            anchors[node.qualified_op].append(index)
            for name in node.referenced_names:
                if name in producers and name not in constant_names:
                    neighbours[index].append(producers[name])
                    neighbours[producers[name]].append(index)

    def add_with_operands(index: int, subset: set[int]) -> None:
        """Add a node with its constant operands, and with its quantization nodes."""
        pending = [index]
        while pending:
            if (index := pending.pop()) in subset:
                continue
            subset.add(index)
            for name in nodes[index].referenced_names:
                if name in producers and (
                    name in constant_names or nodes[producers[name]].op == "DequantizeLinear"
                ):
                    pending.append(producers[name])
            pending += (
                x for x in neighbours[index] if x > index and nodes[x].op == "QuantizeLinear"
            )

    groups = [indices for op, indices in anchors.items() if not ops or op in ops]
    signatures = set()
    for indices in groups * 2 * _MAX_SEEDS_PER_MODEL:
        subset, frontier = set[int](), [random.choice(indices)]
        for _ in range(random.choice(_NODE_COUNTS)):
            if frontier:
                add_with_operands(random.choice(frontier), subset)
                frontier = [x for y in sorted(subset) for x in neighbours[y] if x not in subset]
        selected = [nodes[index] for index in sorted(subset)]
        if (signature := tuple(node.op for node in selected)) not in signatures:
            signatures.add(signature)
            yield selected


class _WeightCache:
    """Reads each of `constants` once, so that seeds share it."""

    def __init__(self, constants: Mapping[str, Array]) -> None:
        self._constants, self._arrays = constants, dict[str, Array | None]()

    def read_array(self, name: str) -> Array | None:
        """Return a copy of the constant `name`, or None if it is absent or too large."""
        if name not in self._arrays:
            x = self._constants.get(name)
            self._arrays[name] = None if x is None or x.size > _MAX_SEED_ELEMENTS else x.copy()
        return self._arrays[name]


def _make_graph_case(
    nodes: list[Node], values: Mapping[str, Array], weights: _WeightCache, opset: int
) -> GraphCase | None:
    """Return `nodes` with short names, or None if an input is unknown or they are too large."""
    input_names, output_names = find_boundary(nodes, ())
    counter, constants, feed = itertools.count(), dict[str, Array](), dict[str, Array]()
    prefixes = {name: "x" if name in values else "c" for name in input_names}
    get_name = functools.cache(lambda name: f"{prefixes.get(name, 'v')}{next(counter)}")
    for name in input_names:
        if (x := values[name] if name in values else weights.read_array(name)) is None:
            return None
        # A runtime folds a shape that the model computes, once the inputs' shapes are static.
        is_shape = x.dtype == np.int64 and x.ndim <= 1 and x.size <= _MAX_SHAPE_LENGTH
        (constants if name not in values or is_shape else feed)[get_name(name)] = x
    if sum(x.size for x in (*constants.values(), *feed.values())) > _MAX_SEED_ELEMENTS:
        return None
    nodes = [rename_values(node, get_name) for node in nodes]
    return GraphCase(nodes, constants, [feed], [*map(get_name, output_names)], opset)
