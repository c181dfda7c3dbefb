"""Converts the inputs and attributes that several ai.onnx.ml operators have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..conditions import require
from ..simulation import Array, compute_once
from ..tensor import Tensor

FLOAT32 = np.dtype(np.float32)
_MAX_BATCH_ELEMENTS = 1 << 20


def get_node_state() -> dict[Any, Any]:
    """Return a dictionary that all runs of the current node share."""
    return compute_once(dict)


def convert_once[Result](convert: Callable[..., Result], *attributes: Any) -> Result:
    """Return `convert(*attributes)`, computed once for all runs of the current node.

    Attributes are not hashable, so the cache key is their identity.
    """
    state, key = get_node_state(), (convert, *map(id, attributes))
    if key not in state:
        # The reference to `attributes` prevents the reuse of their ids.
        state[key] = convert(*attributes), attributes
    return state[key][0]  # type: ignore[no-any-return]


def read_floats(values: Sequence[float]) -> Tensor:
    """Return the attribute `values` as a float32 vector."""
    return convert_once(Tensor.from_array, values, FLOAT32)


def select_attribute(*alternatives: tuple[Any, Any]) -> Array:
    """Return as an array the one non-empty attribute among the (values, dtype) `alternatives`."""
    present = [(values, dtype) for values, dtype in alternatives if len(values)]
    require(len(present) == 1)
    return convert_once(np.asarray, *present[0])


def select_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    """Return whichever of the attributes `integers` and `strings` is set, as an array."""
    return select_attribute((integers, np.int64), (strings, object))


def to_matrix(x: Tensor) -> Tensor:
    """Return `x` with the shape [N, C]. A vector is one row."""
    require(x.rank in (1, 2))
    return x if x.rank == 2 else x[np.newaxis]


def iterate_batches(row_count: int, row_size: int) -> Iterator[slice]:
    """Yield at least one slice of rows, each with a bounded number of temporary elements."""
    step = max(1, _MAX_BATCH_ELEMENTS // max(1, row_size))
    for start in range(0, max(1, row_count), step):
        yield slice(start, start + step)
