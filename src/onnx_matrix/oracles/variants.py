"""Computes variants of a model in float64: with other constants, or with its loss simulated."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_matrix.cases.content import Outputs
from onnx_matrix.comparison.tolerance import is_inexact
from onnx_matrix.oracles.call_runs import CallRuns
from onnx_matrix.oracles.exact import ExactRun, Reference
from onnx_matrix.oracles.weights import Weight, WeightTable
from onnx_matrix.reference.graph import Graph, Node
from onnx_matrix.reference.interpreter import Interpreter, Run
from onnx_matrix.reference.simulation import SAMPLE_COUNT, TABLE_LENGTH, Array, Simulation

# Takes the name and the value of a constant or an input, and returns the value to use.
Transform = Callable[[str, Any], Any]
_MAX_GROUP_BYTES = 1 << 28  # Of the largest value of all runs that advance together.
_SHORT_FRACTION_BITS = 3  # A float with so few, such as the exponent 0.5, was not rounded.


class _LossSimulation(Simulation):
    """A sample in which each quantization in the model has its full error, and no other is made."""

    def add_quantization_error(self, data: Array, step: Array) -> Array:
        return data

    def dither_steps(self, steps: Array, is_requantized: bool) -> Array:
        # One value in 12 then moves by a step, which has the variance of rounding.
        return steps + self.make_generator().uniform(-1 / 6, 1 / 6, np.shape(steps))


class _UnsaturatedSimulation(Simulation):
    saturates = False


class _TransformedConstants(Mapping[str, Array]):
    """The constants that `readers` return by name, each passed through `transform`."""

    def __init__(self, readers: Mapping[str, Callable[[], Array]], transform: Transform) -> None:
        self._readers, self._transform = readers, transform

    def __getitem__(self, name: str) -> Array:
        return self._transform(name, self._readers[name]())

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class VariantReference(Reference):
    """A `Reference` that also computes variants of its model."""

    _transform: Transform | None = None

    @functools.cached_property
    def weights(self) -> WeightTable:
        """The model's constants, except those whose name several subgraphs define."""
        graph = self.interpreter.graph
        return WeightTable(graph, {name: read for name, read in self._readers.items() if read})

    def simulate_loss(self, rounded_inputs: Sequence[str]) -> list[Outputs]:
        """Return samples of the outputs, which differ from the exact ones as the original's should.

        In them, each narrow weight, each of `rounded_inputs` and each activation has a random error
        of the size that rounding to its type causes.
        """

        def perturb_value(sample_index: int, name: str, value: Any) -> Any:
            if name in rounded_inputs:
                return _perturb_floats(value, _select_moves(name, value.shape, sample_index))
            if self._readers.get(name) and (weight := self.weights.read_weight(name)):
                return _perturb_weight(weight, value, name, sample_index)
            return value

        return [
            self.compute_variant(
                f"loss {index} {rounded_inputs}",
                functools.partial(perturb_value, index),
                functools.partial(_LossSimulation, index),
            )
            for index in range(SAMPLE_COUNT)
        ]

    def compute_unsaturated(self) -> Outputs:
        """Return the outputs as they would be if no quantized activation left its range."""
        return self.compute_variant("unsaturated", lambda _, value: value, _UnsaturatedSimulation)

    def compute_variant(
        self, key: str, transform: Transform, make_simulation: Callable[[], Simulation] = Simulation
    ) -> Outputs:
        """Return the outputs with `transform` applied. `key` names the variant in the cache."""

        exact_runs = self._get_runs("exact", self._indices, self._compute_exact)
        size = max(1, _MAX_GROUP_BYTES // max(1, *(run.peak_bytes for run in exact_runs)))

        def compute_runs(indices: list[int], calls: CallRuns) -> Iterator[tuple[int, ExactRun]]:
            for start in range(0, len(indices), size):
                group = indices[start : start + size]
                inputs = [
                    {name: transform(name, value) for name, value in named.items()}
                    for index in group
                    for named in [self.name_inputs(self.content.data_sets[index])]
                ]
                runs = [Run(make_simulation(), position) for position in range(len(group))]
                values = calls.evaluate_runs(group, inputs, runs)
                for position, index in enumerate(group):
                    outputs = {name: x.items[position] for name, x in values.items()}
                    yield index, ExactRun(outputs, {}, 0)

        self._transform = transform
        try:
            runs = self._get_runs(key, self._indices, compute_runs)
        finally:
            self._transform = None
        return [[run.values[name] for name in self.content.output_names] for run in runs]

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        """An interpreter that passes each constant through the current transform."""
        interpreter = super().interpreter
        self._readers: dict[str, Callable[[], Array] | None] = {}
        interpreter.graph = self._wrap_constants(interpreter.graph)
        return interpreter

    def _wrap_constants(self, graph: Graph) -> Graph:
        """Return `graph` with its initializers and Constant nodes read through the transform."""
        readers = {x: functools.partial(graph.constants.__getitem__, x) for x in graph.constants}
        nodes = list[Node]()
        for node in graph.nodes:
            if node.qualified_op == "Constant" and "value" in node.attributes:
                readers[node.outputs[0]] = functools.partial(np.asarray, node.attributes["value"])
                continue
            attributes = {
                key: self._wrap_constants(value) if isinstance(value, Graph) else value
                for key, value in node.attributes.items()
            }
            nodes.append(node._replace(attributes=attributes))
        self._readers |= {x: None if x in self._readers else read for x, read in readers.items()}

        def transform_constant(name: str, value: Array) -> Array:
            return (
                self._transform(name, value) if self._transform and self._readers[name] else value
            )

        constants = _TransformedConstants(readers, transform_constant)
        return graph._replace(nodes=nodes, constants=constants)

    def count_narrow_weights(self) -> Counter[str]:
        """Count the elements of the model's weights by type, except float32 and float64."""
        counts = Counter[str]()
        for _, weight in self.weights.iterate_weights():
            if weight.levels.itemsize < 4:
                counts[f"{weight.levels.dtype} {weight.packed_bits}"] += weight.levels.size
        return counts


def _select_moves(name: str, shape: tuple[int, ...], sample_index: int) -> Array:
    """Return -1, 0 or 1 for each element of the tensor `name`. It is not 0 in exactly one sample.

    The variance, 1/8 of a squared step, is the nearest to the 1/12 of rounding that this allows.
    """
    size = int(np.prod(shape))
    generator = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    slots = generator.integers(2 * SAMPLE_COUNT, size=min(size, TABLE_LENGTH))
    moves = (slots == 2 * sample_index).astype(np.int8) - (slots == 2 * sample_index + 1)
    return np.resize(moves, shape)


def _perturb_weight(weight: Weight, stored: Array, name: str, sample_index: int) -> Array:
    """Return the constant `stored`, which is `weight`, with some levels moved to adjacent ones."""
    levels = weight.levels
    if is_inexact(levels) and levels.itemsize > 2:
        return stored
    moves = _select_moves(name, levels.shape, sample_index)
    if is_inexact(levels):
        return weight.encode_levels(_perturb_floats(levels, moves), stored)
    low, high = levels.min(1, keepdims=True), levels.max(1, keepdims=True)
    # A dead or constant group loses nothing, whatever its scale.
    moved = np.clip(levels + moves, low, high).astype(levels.dtype)
    return weight.encode_levels(moved, stored)


def _perturb_floats(array: Array, moves: Array) -> Array:
    """Return the floats `array`, each moved by `moves` units in the last place if it is inexact."""
    bits = np.asarray(array, order="C").view(f"i{array.itemsize}")
    moved = np.asarray(bits + moves, bits.dtype).view(array.dtype)
    with np.errstate(all="ignore"):
        values = array.astype(np.float32)
        is_kept = (values == 0) | ~np.isfinite(values + moved.astype(np.float32))
        if array.itemsize > 1:
            is_short = np.frexp(values)[0] * 2 ** (_SHORT_FRACTION_BITS + 1) % 1 == 0
            is_kept |= is_short | (values % 1 == 0) & (array.size <= SAMPLE_COUNT)  # Or a size.
    return np.where(is_kept, array, moved)
