"""General tensor operators, most of which later became standard."""

from typing import Any

import numpy as np

from ..conditions import require
from ..reductions import compute_root
from ..registry import operator
from ..tensor import Tensor, normalize_axis, to_scalar
from .standard import call_standard


@operator("com.microsoft.ExpandDims", accepts_nan=True)
def expand_dims(x: Tensor, axis: Tensor, /) -> Tensor:
    return x.with_data(np.expand_dims(x.data, normalize_axis(to_scalar(axis), x.rank + 1)))


@operator("com.microsoft.UnfoldTensor", accepts_nan=True)
def unfold_tensor(x: Tensor, /, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    axis = normalize_axis(dim, x.rank)
    require(size > 0 and step > 0)
    windows = np.lib.stride_tricks.sliding_window_view(x.data, size, axis)
    return x.with_data(windows.take(range(0, windows.shape[axis], step), axis))


@operator("com.microsoft.GatherND", accepts_nan=True)
def gather_nd(x: Tensor, indices: Tensor, /) -> Any:
    return call_standard("GatherND", x, indices)


@operator("com.microsoft.Trilu", accepts_nan=True)
def trilu(x: Tensor, k: Tensor | None = None, /, *, upper: int = 1) -> Any:
    return call_standard("Trilu", x, *([k] if k else []), upper=upper)


@operator("com.microsoft.Range", is_discontinuous=True)
def range_(start: Tensor, limit: Tensor, delta: Tensor | None = None, /) -> Any:
    return call_standard("Range", start, limit, delta or Tensor.from_array(1, start.dtype))


@operator("com.microsoft.GridSample")
def grid_sample(x: Tensor, grid: Tensor, /, **attributes: Any) -> Any:
    require(attributes.keys() <= {"align_corners", "mode", "padding_mode"})
    return call_standard("GridSample", x, grid, version=16, **attributes)


@operator("com.microsoft.MatMulInteger16")
def matmul_integer_16(a: Tensor, b: Tensor, /) -> Tensor:
    require(a.dtype == b.dtype == np.int16)
    return Tensor.from_array(a.data, np.int32) @ Tensor.from_array(b.data, np.int32)


@operator("com.microsoft.CDist")
def pairwise_distance(a: Tensor, b: Tensor, /, *, metric: str = "sqeuclidean") -> Tensor:
    require(metric in ("sqeuclidean", "euclidean") and a.rank == b.rank == 2)
    # Runtimes expand the square, and so have its cancellation.
    columns = b.transpose(1, 0)
    squares = (a * a).sum((1,)) + (columns * columns).sum((0,)) - (a @ columns) * 2
    return squares if metric == "sqeuclidean" else compute_root(squares)
