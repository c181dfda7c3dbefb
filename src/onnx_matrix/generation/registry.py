"""The registry of operator generators.

An operator generator takes a Builder and an operator name, chooses operands and attributes that
suit the operator, and adds the node. It may try what ONNX forbids or leaves undefined: the
reference evaluator then raises UndefinedError.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.values import INT32, INT64

OperatorGenerator = Callable[[Builder, str], object]
OPERATOR_GENERATORS: dict[str, OperatorGenerator] = {}


def register_generator(op_names: str) -> Callable[[OperatorGenerator], OperatorGenerator]:
    """Return a decorator that registers a generator for the space-separated `op_names`."""

    def add_to_registry(generator: OperatorGenerator) -> OperatorGenerator:
        OPERATOR_GENERATORS.update(dict.fromkeys(op_names.split(), generator))
        return generator

    return add_to_registry


def make_indices(builder: Builder, shape: Any, axis_size: int, dtype: Any = None) -> Value:
    """Create a value of `shape` with random indices, possibly negative, into `axis_size`."""
    min_index = -axis_size if builder.opset >= 11 and builder.draw_bool(0.5) else 0
    indices = [
        builder.draw_int(min_index, axis_size - 1) for _ in range(min(math.prod(shape), 997))
    ]
    return builder.make_value(
        np.resize(indices, shape), dtype or builder.choose(INT64, INT64, INT32), 0.6
    )
