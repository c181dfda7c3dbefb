"""Computes a product with a large matrix of weights in blocks of its columns.

Only one block at a time is converted to float64, and all runs use it before the next.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .graph import Graph, Node, count_constant_elements
from .runs import NodeResult, Row, Run, Value, compute_rows, map_items
from .simulation import Array
from .tensor import Tensor, concatenate

_MAX_CONVERTED_ELEMENTS, _BLOCK_ELEMENTS = 1 << 24, 1 << 21


def read_large_matrix(graph: Graph, name: str) -> Tensor | None:
    """Return the initializer `name` in its own dtype, if it is a matrix too large to convert."""
    if count_constant_elements(graph, name) <= _MAX_CONVERTED_ELEMENTS:
        return None
    matrix = graph.constants[name]
    return Tensor(matrix, matrix.dtype) if _is_large_matrix(matrix) else None


def has_large_matrix(node: Node, inputs: list[Value]) -> bool:
    """Return whether `node` is a product whose second input is from `read_large_matrix`."""
    if node.qualified_op not in ("MatMul", "Gemm") or len(inputs) < 2:
        return False
    matrix = inputs[1].items[0]
    return isinstance(matrix, Tensor) and _is_large_matrix(matrix.data)


def _is_large_matrix(data: Array) -> bool:
    """Return whether `data` is a large matrix of floats that have not been converted."""
    is_unconverted = data.dtype in (np.float32, np.float16)
    return is_unconverted and data.ndim == 2 and data.size > _MAX_CONVERTED_ELEMENTS


def multiply_in_blocks(
    node: Node, function: Callable[..., Any], runs: list[Run], inputs: list[Value]
) -> NodeResult:
    """Return what `compute_rows` does, for a `node` of which `has_large_matrix` is true."""
    shape, is_transposed = inputs[1].items[0].shape, bool(node.attributes.get("transB"))
    row_count, column_count = shape[::-1] if is_transposed else shape
    width, blocks = max(1, _BLOCK_ELEMENTS // row_count), list[list[Row]]()
    random_states = [run.simulation.random.getstate() for run in runs]
    for start in range(0, column_count, width):
        columns = slice(start, start + width)

        def select_weights(x: Tensor, columns: slice = columns) -> Tensor:
            block = x.data[columns] if is_transposed else x.data[:, columns]
            return x.with_data(block.astype(float))

        def select_bias(x: Tensor | None, columns: slice = columns) -> Tensor | None:
            return x[..., columns] if x and x.shape[-1:] == (column_count,) else x

        # The first factor gets the same error in each block, as in one product.
        for run, state in zip(runs, random_states, strict=True):
            run.simulation.random.setstate(state)
        biases = (map_items(select_bias, value) for value in inputs[2:])
        arguments = [inputs[0], map_items(select_weights, inputs[1]), *biases]
        blocks.append(compute_rows(node, function, runs, arguments, False).rows)
    joined: dict[tuple[int, ...], Row] = {}  # Runs that share every block share the result.
    rows = []
    for parts in zip(*blocks, strict=True):
        if (key := tuple(map(id, parts))) not in joined:
            joined[key] = [concatenate((row[0] for row in parts), -1)]
        rows.append(joined[key])
    return NodeResult(rows)
