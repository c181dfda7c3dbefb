"""Matrix products and determinants."""

import math
from typing import Any

import numpy as np

from .casts import round_to_integers
from .conditions import is_bounding, leave_open, require
from .registry import OPERATORS, operator
from .simulation import ROUNDING_DEVIATION, Array, get_simulation
from .tensor import Tensor, check_broadcast, make_rounded_tensor, sum_products

_MAX_EINSUM_TEMPORARY = 1 << 27  # In elements.

OPERATORS.update(MatMul=Tensor.__matmul__)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Any = None,
    *,
    version: int = 13,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,  # Before opset 7. It permits what later versions always do.
) -> Tensor:
    require(b.rank == 2 and (a.rank == 2 or (a.rank and version >= 29 and not is_bounding())))
    a = a.with_data(a.data.mT) if transA and a.rank > 1 else a
    y = a @ (b.with_data(b.data.T) if transB else b)
    if c is not None:
        check_broadcast(c, y.shape)
    if not is_bounding():
        if c is None or not beta:
            c, beta = None, 0
        is_integral = all(n % 1 == 0 and a.format.low <= n <= a.format.high for n in (alpha, beta))
        if not a.format.is_float and not is_integral:
            terms = [alpha * y.data.astype(float), 0 if c is None else beta * c.data.astype(float)]
            reason = "ONNX does not say how Gemm rounds integers that alpha or beta scales."
            leave_open(True, reason)
            return round_to_integers(np.trunc(terms[0] + terms[1]), a.dtype)
    y = y if alpha == 1 else y * alpha
    return y if c is None else y + (c if beta == 1 else c * beta)


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    equation, is_simulated = equation.replace(" ", ""), not is_bounding()
    left, arrow, kept = equation.partition("->")
    terms, sizes = left.split(","), dict[str, int]()
    for term, x in zip(terms, inputs, strict=True):
        before, _, after = term.partition("...")
        for letter, size in (*zip(before, x.shape), *zip(after[::-1], x.shape[::-1])):  # noqa: B905
            # In ONNX only the ellipsis broadcasts, but exporters rely on PyTorch's rule.
            require(sizes.setdefault(letter, size) == size or is_simulated)
            sizes[letter] = max(sizes[letter], size)
    ellipsis_ranks = {
        x.rank - len(term) for term, x in zip(terms, inputs, strict=True) if "..." in term
    }
    require(len(ellipsis_ranks) <= 1 or is_simulated)
    if is_simulated and not arrow:
        kept = "".join(letter for letter in sizes if left.count(letter) == 1)
    term_count = math.prod(n for letter, n in sizes.items() if letter not in kept)
    optimize: Any = is_simulated and ("greedy", _MAX_EINSUM_TEMPORARY)

    def contract(*operands: Array) -> Array:
        return np.einsum(equation, *operands, optimize=optimize).astype(
            operands[0].dtype, copy=False
        )

    if is_simulated and len(inputs) == 1 and term_count == 1:
        return inputs[0].with_data(contract(inputs[0].data))
    return sum_products(contract, term_count, *inputs)


@operator("Det")
def det(x: Tensor) -> Tensor:
    count = x.shape[-1]
    require(x.rank >= 2 and count == x.shape[-2])
    if simulation := get_simulation():
        # Elimination gives the determinant of a matrix that differs by its rounding errors.
        deviation = ROUNDING_DEVIATION * x.format.simulated_roundoff * math.sqrt(count)
        data = np.linalg.det(simulation.add_error(x.data, deviation))
        return make_rounded_tensor(data, x.dtype, 0, rounding_count=count)
    require(x.data.size)
    term_count = math.factorial(count)
    error = term_count * ((x.max_abs + x.error) ** count - x.max_abs**count)
    return make_rounded_tensor(
        np.linalg.det(x.data), x.dtype, error, 0, count, term_count * x.max_abs**count
    )
