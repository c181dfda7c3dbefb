"""Incremental construction of a random graph, with each node evaluated as it is added."""

import copy
import itertools
import math
from collections.abc import Callable, Container, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.generation.attributes import ATTRIBUTE_CHOICES
from onnx_matrix.generation.graph_case import can_be_output, find_required_nodes
from onnx_matrix.generation.values import (
    BOOL,
    FLOATS,
    INT64,
    INTEGERS,
    STRING,
    draw_array,
    draw_shape,
)
from onnx_matrix.reference.conditions import UndefinedError, require
from onnx_matrix.reference.evaluation import Values, evaluate_node
from onnx_matrix.reference.graph import Graph, Node, TensorType
from onnx_matrix.reference.registry import Schema, get_schema
from onnx_matrix.reference.simulation import Array
from onnx_matrix.reference.tensor import Tensor, get_format

# Qualified operator, version and input type names: the unit that a runtime supports or lacks.
Kernel = tuple[str, int, str]
_MAX_ELEMENTS, _MAX_ELEMENTS_WHEN_LARGE = 4000, 1 << 20
_MAX_WEIGHT_ELEMENTS = 40_000
_MAX_RARE_PROBABILITY = 0.21
# Runtimes implement these for some type pairs only, so their Kernel names two input types.
_TWO_TYPE_OPS = set(
    "Where Pow OneHot MatMulInteger ConvInteger DequantizeLinear ConstantOfShape".split()
)


class Value(NamedTuple):
    """A named tensor, sequence or optional in the graph. `tensor` is its evaluated content."""

    name: str
    tensor: Any
    shape: tuple[int, ...]
    dtype: Any

    @property
    def rank(self) -> int:
        return len(self.shape)


def get_kernel(node: Node, opset: int, values: Values) -> Kernel:
    """Return the kernel that `node` needs. Its version is 0 if `opset` lacks the operator."""
    schema = get_schema(op := node.qualified_op, opset)
    typed_inputs = node.inputs[: 1 + (op in _TWO_TYPE_OPS)]
    type_names = [get_format(values[name].dtype).name for name in typed_inputs if name]
    return op, schema.version if schema else 0, " ".join(type_names)


class Builder:
    """A graph under construction, with the values of its tensors and its random generator.

    A method raises UndefinedError if the node is invalid, has no single correct result, is too
    large, or needs one of `unsupported_kernels`. `try_step` rolls back such a failure. With
    `is_large`, operands are big enough for a runtime to use several threads.
    """

    def __init__(
        self,
        random: Random,
        opset: int,
        unsupported_kernels: Container[Kernel],
        is_large: bool = False,
    ) -> None:
        self.random, self.opset, self.is_large = random, opset, is_large
        self._unsupported_kernels = unsupported_kernels
        self._max_elements = _MAX_ELEMENTS_WHEN_LARGE if is_large else _MAX_ELEMENTS
        self.float_dtype = random.choice(FLOATS)
        self.preferred_dtype: Any = None  # If set, new operands have it wherever it is allowed.
        self.preferred_distribution = ""  # If set, most operands that take any values have it.
        self.rare_branch_factor = 1.0  # Scales the probability of an unlikely `draw_bool`.
        # If set, maps the shape of each new first operand to the shape to use instead.
        self.shape_hook: Callable[[list[int]], list[int]] | None = None
        self.exposed_names: set[str] = set()  # Intermediate values that must be outputs too.
        self.nodes: list[Node] = []
        self.feeds: dict[str, Array] = {}
        self.constants: dict[str, Array] = {}
        self.dynamic_axes: set[tuple[str, int]] = set()  # (input, axis), to declare symbolic.
        self.values: Values = {}
        self.operand_pool: list[Value] = []  # The values that later nodes may use as operands.
        self.kernels: list[Kernel] = []
        self.depth = 0
        # If set, maps the operator and inputs of each new node to the inputs to use instead.
        self.input_hook: Callable[[str, list[Any]], list[Any]] | None = None
        self._name_counter = itertools.count()

    def draw_bool(self, probability: float) -> bool:
        """Return True with `probability`."""
        if self.rare_branch_factor != 1:
            if probability < _MAX_RARE_PROBABILITY:
                probability *= self.rare_branch_factor
            elif probability > 1 - _MAX_RARE_PROBABILITY:
                probability = 1 - (1 - probability) * self.rare_branch_factor
        return self.random.random() < probability

    def choose[Item](self, *choices: Item) -> Item:
        """Return one of `choices`, uniformly at random."""
        return choices[int(self.random.random() * len(choices))]

    def draw_int(self, low: int, high: int) -> int:
        """Return an integer from `low` to `high` inclusive, or `low` if `high` is smaller."""
        return low + int(self.random.random() * (max(low, high) - low + 1))

    def draw_optional[Item](self, value: Item, probability: float = 0.5) -> Item | None:
        """Return `value` with `probability`, and None otherwise."""
        return value if self.draw_bool(probability) else None

    def draw_axis(self, rank: int) -> int:
        """Return a random axis, possibly negative. Raise UndefinedError if `rank` is 0."""
        require(rank)
        return self.draw_axis_sign(self.draw_int(0, rank - 1), rank)

    def draw_axis_sign(self, axis: int, rank: int) -> int:
        """Return `axis`, or at random its negative equivalent if the opset allows one."""
        return axis - rank if self.opset >= 11 and self.draw_bool(0.4) else axis

    def draw_axes(self, rank: int) -> list[int]:
        """Return one or more distinct random axes. Raise UndefinedError if `rank` is 0."""
        require(rank)
        return [
            self.draw_axis_sign(axis, rank)
            for axis in self.random.sample(range(rank), self.draw_int(1, rank))
        ]

    def get_schema(self, op: str) -> Schema:
        """Return the schema of `op`. Raise UndefinedError if the opset lacks it."""
        if not (schema := get_schema(op, self.opset)):
            raise UndefinedError
        return schema

    def draw_dtype(self, op: str, input_index: int = 0) -> Any:
        """Return a random dtype for input `input_index` of `op`, preferring supported kernels."""
        schema = self.get_schema(op)
        allowed_dtypes = schema.inputs[input_index].types
        if self.preferred_dtype in allowed_dtypes:
            return self.preferred_dtype
        for _ in range(8):
            dtype = (
                self.float_dtype
                if self.draw_bool(0.75)
                else self.choose(*INTEGERS, BOOL, STRING, FLOATS[0])
            )
            if (
                dtype in allowed_dtypes
                and (op, schema.version, get_format(dtype).name) not in self._unsupported_kernels
            ):
                return dtype
        return self.choose(
            *[t for t in (FLOATS[0], BOOL, *INTEGERS, STRING) if t in allowed_dtypes] or [FLOATS[0]]
        )

    def draw_operand(self, op: str, min_rank: int = 0, max_rank: int = 5) -> Value:
        """Return a first input for `op` within the rank range: usually an existing value."""
        allowed_dtypes = self.get_schema(op).inputs[0].types
        if self.operand_pool and self.draw_bool(0.75):
            for value in (
                self.operand_pool[-1],
                self.choose(*self.operand_pool),
                self.choose(*self.operand_pool),
            )[self.draw_bool(0.4) :]:
                if value.dtype in allowed_dtypes and min_rank <= len(value.shape) <= max_rank:
                    return value
        shape = draw_shape(
            self.random,
            None
            if (min_rank, max_rank) == (0, 5)
            else self.draw_int(min_rank, min(max_rank, max(min_rank, 4))),
        )
        if self.is_large and shape:
            shape[self.draw_int(0, len(shape) - 1)] *= max(
                1, self.draw_int(40_000, 160_000) // max(1, math.prod(shape))
            )
        return self.make_operand(op, shape, 0.08)

    def make_operand(self, op: str, shape: list[int], constant_probability: float) -> Value:
        """Create a first input for `op` of `shape`, unless `shape_hook` changes that."""
        shape = self.shape_hook(shape) if self.shape_hook else shape
        return self.make_random_value(shape, self.draw_dtype(op), "", constant_probability)

    def get_value(self, name: str) -> Value:
        """Return the tensor `name`. Raise UndefinedError if it is omitted or of another kind."""
        require(type(tensor := self.values.get(name)) is Tensor)
        return self._register_value(name, tensor)

    def make_random_value(
        self,
        shape: Sequence[int],
        dtype: Any,
        distribution: str = "",
        constant_probability: float = 0.6,
    ) -> Value:
        """Create a constant or graph input with random elements, and add it to `operand_pool`.

        `distribution` is as for `draw_array`.
        """
        require(min(shape, default=0) >= 0 and math.prod(shape) <= self._max_elements)
        if self.preferred_distribution and distribution in ("", "quarters") and self.draw_bool(0.7):
            distribution = self.preferred_distribution
        value = self.make_value(
            draw_array(self.random, shape, dtype, distribution),
            constant_probability=constant_probability,
        )
        self.operand_pool.insert(0, value)
        return value

    def make_weights(self, shape: Sequence[int], dtype: Any, distribution: str = "unit") -> Value:
        """Create a random value that is nearly always a constant, and that only its node uses."""
        require(min(shape, default=0) >= 0 and math.prod(shape) <= _MAX_WEIGHT_ELEMENTS)
        return self.make_value(draw_array(self.random, shape, dtype, distribution))

    def make_input(self, shape: Sequence[int], dtype: Any, distribution: str = "unit") -> Value:
        """Create a random value that is nearly always a graph input."""
        return self.make_random_value(shape, dtype, distribution, constant_probability=0.03)

    def draw_value_like(
        self, x: Value, shape: Sequence[int] | None = None, distribution: str = ""
    ) -> Value:
        """Return a new or existing value with the dtype of `x` and `shape` (default: that of `x`).

        The value is always new if `distribution` is specified.
        """
        shape = x.shape if shape is None else tuple(shape)
        if not distribution and self.draw_bool(0.3):
            matches = [
                value
                for value in self.operand_pool
                if value.shape == shape and value.dtype == x.dtype
            ]
            if matches:
                return self.choose(*matches)
        return self.make_random_value(shape, x.dtype, distribution)

    def make_value(
        self, values: Any, dtype: Any = None, constant_probability: float = 0.93
    ) -> Value:
        """Create a constant with `constant_probability`, or else a graph input, from `values`."""
        array, is_constant = np.asarray(values, dtype), self.draw_bool(constant_probability)
        if array.dtype == STRING:
            array = array.astype(str).astype(STRING)
        name = f"{'c' if is_constant else 'x'}{next(self._name_counter)}"
        (self.constants if is_constant else self.feeds)[name] = array
        return self._register_value(name, Tensor.from_array(array))

    def make_scalar(self, x: Value, number: float) -> Value:
        """Create a one-element value that holds `number` in the dtype of `x`.

        Its rank is usually 0, but may exceed that of `x`. Raise UndefinedError if the dtype cannot
        represent `number`.
        """
        dtype_format = get_format(x.dtype)
        require(
            dtype_format.is_float
            or (number % 1 == 0 and dtype_format.low <= number <= dtype_format.high)
        )
        rank = 0 if self.draw_bool(0.7) else self.choose(1, 1, x.rank, x.rank + 1)
        return self.make_value(np.full([1] * rank, number), x.dtype, 0.97)

    def draw_broadcast_shape(self, shape: Sequence[int], may_grow: bool = True) -> list[int]:
        """Return a shape that broadcasts with `shape`; unidirectionally unless `may_grow`."""
        if self.draw_bool(0.35):
            return list(shape)
        sizes = [n if self.draw_bool(0.6) else 1 for n in shape[self.draw_int(0, len(shape)) :]]
        if may_grow and self.draw_bool(0.2):
            sizes = [
                self.choose(1, 2, 3) if n == 1 else self.choose(1, n)
                for n in (1, *shape)[self.draw_int(0, 1) :]
            ]
        return sizes

    def add_node(self, op: str, *inputs: Any, outputs: Any = 1, **parameters: Any) -> Value:
        """Add a node as `add_multi_output_node` does, and return its first output."""
        return self.add_multi_output_node(op, *inputs, outputs=outputs, **parameters)[0]

    def add_multi_output_node(
        self, op: str, *inputs: Any, outputs: Any = 1, **parameters: Any
    ) -> list[Value]:
        """Add and evaluate an `op` node, and return its outputs.

        `op` is `domain.Op` outside the standard domain. `outputs` is the output count, or a list of
        flags in which False omits that output. Each of `parameters` becomes an attribute or an
        input, as the schema of this opset defines it, and None omits it. Other attributes are drawn
        from ATTRIBUTE_CHOICES.
        """
        schema, operands, attributes = self.get_schema(op), list(inputs), {}
        if self.input_hook:
            operands = self.input_hook(op, operands)
        for name, is_required in schema.attributes.items():
            if name in parameters:
                value = parameters.pop(name)
            else:
                choices = ATTRIBUTE_CHOICES.get(f"{op}.{name}") or ATTRIBUTE_CHOICES.get(name)
                value = (
                    self.choose(*choices)
                    if choices and (is_required or self.draw_bool(0.55))
                    else None
                )
            if value is not None:
                attributes[name] = value
        for index, formal in enumerate(schema.inputs if parameters else ()):
            if (value := parameters.get(formal.name)) is not None:
                operands += [None] * (index + 1 - len(operands))
                operands[index] = (
                    value if isinstance(value, Value) else self.make_value(value, INT64)
                )
        while operands and operands[-1] is None:
            operands.pop()
        for index, formal in enumerate(schema.inputs):
            if not (formal.is_optional or formal.is_variadic):
                require(index < len(operands) and operands[index])
        for name, is_required in schema.attributes.items():
            if is_required:
                require(name in attributes)
        output_mask = [True] * outputs if isinstance(outputs, int) else outputs
        output_names = ["y" * is_used for is_used in output_mask]
        domain, _, name = op.rpartition(".")
        input_names = [x.name if x else "" for x in operands]
        return self.append_node(Node(name, input_names, output_names, attributes, domain))

    def append_node(self, template: Node) -> list[Value]:
        """Add and evaluate a copy of `template`, and return its outputs.

        Each of its outputs that is not omitted gets a new name.
        """
        kernel = get_kernel(template, self.opset, self.values)
        require(kernel not in self._unsupported_kernels)
        names = [f"v{next(self._name_counter)}" if is_used else "" for is_used in template.outputs]
        node = Node(template.op, template.inputs, names, template.attributes, template.domain)
        results = [
            self._register_value(*pair)
            for pair in zip(names, evaluate_node(node, self.opset, self.values), strict=True)
            if pair[0]
        ]
        for value in results:
            if type(value.tensor) is Tensor:
                require(value.tensor.data.size <= self._max_elements and len(value.shape) <= 6)
                if can_be_output(value.tensor):
                    self.operand_pool.append(value)
                else:
                    # An inexact integer, from quantization, can still be dequantized.
                    require(not value.tensor.format.is_float)
        self.nodes.append(node)
        self.kernels.append(kernel)
        return results

    def try_step(self, step: Callable[..., object], *arguments: Any) -> bool:
        """Call `step(self, *arguments)`. On UndefinedError, roll back and return False.

        Unused constants and inputs that the step created remain.
        """
        node_count, kernel_count, operand_pool = (
            len(self.nodes),
            len(self.kernels),
            self.operand_pool[:],
        )
        try:
            step(self, *arguments)
        except UndefinedError:
            del self.nodes[node_count:], self.kernels[kernel_count:]
            self.operand_pool, self.input_hook = operand_pool, None
            return False
        return True

    def build_subgraph(
        self, input_tensors: Sequence[Tensor], build_body: Callable[..., Sequence[Value]]
    ) -> Graph:
        """Return a subgraph whose inputs are modelled on `input_tensors`.

        `build_body` receives the subgraph's builder and inputs, and returns its outputs. Each
        constant that it creates is at random an initializer of the subgraph, or of an outer graph.
        """
        outer_constant_count = len(self.constants)
        body_builder = copy.copy(self)
        body_builder.nodes, body_builder.depth, body_builder.input_hook = [], self.depth + 1, None
        inputs = [
            body_builder._register_value(f"b{next(self._name_counter)}", tensor)
            for tensor in input_tensors
        ]
        body_builder.operand_pool = [*self.operand_pool, *inputs]
        results = list(build_body(body_builder, *inputs))
        unclaimed_outputs = {name for node in body_builder.nodes for name in node.outputs}
        for index, value in enumerate(results):
            if value.name not in unclaimed_outputs:
                results[index] = body_builder.add_node("Identity", value)
            unclaimed_outputs.discard(value.name)
        declared_inputs, declared_outputs = (
            {value.name: TensorType(value.dtype, value.shape) for value in values}
            for values in (inputs, results)
        )
        nodes = find_required_nodes(body_builder.nodes, declared_outputs)
        consumed = {name for node in nodes for name in node.referenced_names}
        local_constants = {
            name: self.constants.pop(name)
            for name in list(self.constants)[outer_constant_count:]
            if name in consumed and self.draw_bool(0.5)
        }
        return Graph(nodes, declared_inputs, local_constants, declared_outputs)

    def _register_value(self, name: str, tensor: Any) -> Value:
        """Record `tensor` under `name`, and return it as a Value."""
        self.values[name] = tensor
        return Value(
            name, tensor, tensor.data.shape if type(tensor) is Tensor else (), tensor.dtype
        )
