"""A model on one data set in the reference, and the regions of it that compute one tensor."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.comparison.tensors import round_error
from onnx_matrix.comparison.tolerance import measure_strict_distance
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.reference.graph import Node
from onnx_matrix.reference.interpreter import Run, Value
from onnx_matrix.reference.schedule import schedule_nodes
from onnx_matrix.reference.simulation import Simulation

_MAX_BATCH_BYTES = 256 << 20

Tensors = dict[str, Any]  # By name.
ValueHook = Callable[[str, Value], Value]


class TensorInfo(NamedTuple):
    """The properties of a tensor in the exact run."""

    dtype: Any
    shape: tuple[int, ...]
    byte_count: int
    is_exact: bool  # Whether no rounding has affected it.
    flags: Value  # Without items.


class Region(NamedTuple):
    """Nodes in topological order, and the tensors other than initializers that they read."""

    nodes: list[Node]
    inputs: list[str]


class TracedModel:
    """The model of `reference` on `inputs`. Raise UndefinedError if it cannot be computed.

    `tensors` has each numeric tensor of the main graph that is not constant, in execution order.
    """

    def __init__(self, reference: Reference, inputs: Tensors) -> None:
        self.reference, self.interpreter, self.inputs = reference, reference.interpreter, inputs
        graph = reference.graph_model.graph
        self.node_protos = {name: node for node in graph.node for name in node.output if name}
        self.nodes = [step.node for step in schedule_nodes(self.interpreter.graph)]
        self._node_indices = {x: i for i, node in enumerate(self.nodes) for x in node.outputs}
        self.readers = defaultdict[str, list[Node]](list)
        for node in self.nodes:
            for name in node.referenced_names:
                self.readers[name].append(node)
        self.tensors: dict[str, TensorInfo] = {}
        self.evaluate_runs(make_runs(), self._record_tensor)

    def evaluate_runs(
        self, runs: list[Run], on_value: ValueHook, inputs: Tensors | None = None
    ) -> dict[str, Value]:
        """Return the outputs of `runs`, on other `inputs` if there are any.

        `on_value` sees each tensor of the main graph that is not constant, and may replace it.
        """
        return self.interpreter.evaluate_runs(
            [inputs or self.inputs],
            runs,
            lambda name, value: on_value(name, value) if name in self.node_protos else value,
        )

    def find_region(self, name: str, boundary: Container[str]) -> Region:
        """Return the nodes that compute the tensor `name` from the inputs and from `boundary`."""
        indices, inputs = {self._node_indices[name]}, dict[str, None]()
        pending = list(indices)
        while pending:
            for source in self.nodes[pending.pop()].referenced_names:
                if source in boundary or source in self.inputs:
                    inputs[source] = None
                elif (index := self._node_indices.get(source)) is not None and index not in indices:
                    indices.add(index)
                    pending.append(index)
        return Region([self.nodes[index] for index in sorted(indices)], list(inputs))

    def evaluate_region(
        self,
        region: Region,
        runs: list[Run],
        inputs: Mapping[str, Value],
        on_value: ValueHook = lambda _, value: value,
    ) -> dict[str, Value]:
        """Return the outputs of the last node of `region`, from the values of its `inputs`."""
        values = dict(inputs)
        for node in region.nodes:
            outputs = self.interpreter.evaluate_node(node, runs, values)
            values |= {x: on_value(x, y) for x, y in zip(node.outputs, outputs, strict=True)}
        return {name: values[name] for name in region.nodes[-1].outputs}

    def _record_tensor(self, name: str, value: Value) -> Value:
        item = value.items[0]
        if item.dtype.kind not in "Oc":
            byte_count = item.data.size * item.dtype.itemsize
            flags = value._replace(items=[], is_quantized=False, is_first_quantization=False)
            self.tensors[name] = TensorInfo(
                item.dtype, item.shape, byte_count, item.is_exact, flags
            )
        return value


class TensorBatches:
    """Calls `compute_tensors` for consecutive batches of `names`, and holds one batch at a time.

    `names` are tensors of `model`, in the order in which they will be requested.
    """

    def __init__(
        self,
        model: TracedModel,
        names: Iterable[str],
        compute_tensors: Callable[[list[str]], Tensors],
    ) -> None:
        self._compute_tensors, self._tensors = compute_tensors, Tensors()
        self._batches: dict[str, list[str]] = {}
        self._current: list[str] | None = None
        batch, batch_bytes = list[str](), 0
        for name in names:
            batch_bytes += (byte_count := model.tensors[name].byte_count)
            if batch_bytes > _MAX_BATCH_BYTES:
                batch, batch_bytes = [], byte_count
            batch.append(name)
            self._batches[name] = batch

    def load_batch(self, name: str) -> Tensors:
        """Return the result of `compute_tensors` for the batch that has `name`."""
        if (batch := self._batches[name]) is not self._current:
            self._tensors.clear()
            self._tensors, self._current = self._compute_tensors(batch), batch
        return self._tensors


def make_runs(sample_count: int = 0) -> list[Run]:
    """Return an exact run, followed by `sample_count` samples."""
    return [Run(Simulation(index)) for index in (None, *range(sample_count))]


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Return the relative L2 error, which is 1 for a wrong shape, NaN or infinity.

    For a sequence or a map, it is the largest among the items.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        actual, expected = [actual.get(key) for key in expected], list(expected.values())
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return 1
        return max(map(compute_relative_error, actual, expected, strict=True), default=0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or "O" in (actual.dtype.kind, expected.dtype.kind):
        return float(not np.array_equal(actual, expected))
    error = measure_strict_distance(actual, expected).l2_error
    return round_error(error) if np.isfinite(error) else 1
