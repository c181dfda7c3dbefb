"""Operators that draw random numbers. Each run of a simulation has draws of its own."""

from typing import Any

import numpy as np

from .conditions import UndefinedError, is_bounding, leave_open, require
from .movement import to_shape
from .registry import get_dtype, get_element_type, operator
from .simulation import get_simulation
from .tensor import Tensor, to_scalar


def _make_generator() -> np.random.Generator:
    """Return a source of draws. ONNX specifies no generator, so `seed` cannot select them."""
    if not (simulation := get_simulation()):
        raise UndefinedError
    return simulation.make_generator()


@operator("RandomUniform")
def random_uniform(
    shape: Any, dtype: int = 1, low: float = 0, high: float = 1, seed: float = 0
) -> Tensor:
    draws = low + (high - low) * _make_generator().random(to_shape(shape))
    return Tensor.from_array(draws, get_dtype(dtype))


@operator("RandomNormal")
def random_normal(
    shape: Any, dtype: int = 1, mean: float = 0, scale: float = 1, seed: float = 0
) -> Tensor:
    draws = mean + scale * _make_generator().standard_normal(to_shape(shape))
    return Tensor.from_array(draws, get_dtype(dtype))


@operator("RandomUniformLike")
def random_uniform_like(
    x: Tensor, dtype: int = 0, low: float = 0, high: float = 1, seed: float = 0
) -> Tensor:
    return random_uniform(x.shape, dtype or get_element_type(x.dtype), low, high)


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float = 0
) -> Tensor:
    return random_normal(x.shape, dtype or get_element_type(x.dtype), mean, scale)


@operator("Bernoulli")
def bernoulli(x: Tensor, dtype: int = 0, seed: float = 0) -> Tensor:
    draws = _make_generator().random(x.shape) < x.data
    leave_open(
        not np.all((x.data >= 0) & (x.data <= 1)),
        "ONNX does not say what Bernoulli gives for a probability outside [0, 1].",
    )
    return Tensor.from_array(draws, get_dtype(dtype) if dtype else x.dtype)


@operator("Multinomial")
def multinomial(x: Tensor, dtype: int = 6, sample_size: int = 1, seed: float = 0) -> Tensor:
    require(x.rank == 2)
    draws = _make_generator().random(to_shape([x.shape[0], sample_size]))
    totals = np.exp(x.data - x.data.max(1, keepdims=True)).cumsum(1)
    leave_open(
        np.isnan(totals).any(),
        "ONNX does not say what Multinomial gives for logits that are no distribution.",
    )
    classes = [
        np.searchsorted(row[:-1], row_draws * row[-1], "right")
        for row, row_draws in zip(totals, draws, strict=True)
    ]
    return Tensor.from_array(np.reshape(classes, draws.shape), get_dtype(dtype))


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: Any = 0.5,
    training: Any = False,
    *,
    output_count: int,
    version: int,
    seed: int = 0,
) -> list[Tensor]:
    ratio = 0.5 if ratio is None else to_scalar(ratio)
    is_training = to_scalar(training)
    require(0 <= ratio < 1 or not (is_training or is_bounding()))
    mask_dtype = bool if version >= 10 else x.dtype
    if is_training and ratio:
        mask = _make_generator().random(x.shape) >= ratio
        y = x * Tensor.from_array(mask, x.dtype) / (x.coerce_operand(1) - ratio)
        return [y, Tensor.from_array(mask, mask_dtype)]
    if output_count == 1:
        return [x]
    is_open = version < 12 and not is_training
    reason = "Before opset 12, ONNX does not specify the mask of a Dropout that is not training."
    is_kept = leave_open(is_open, reason, 2) or not is_open
    return [x, Tensor.from_array(np.full(x.shape, bool(is_kept)), mask_dtype)]
