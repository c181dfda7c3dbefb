"""Neural network layers without state: normalisations, grouped products and losses."""

import math
from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .reductions import compute_log_softmax, compute_root
from .registry import OPERATORS, get_dtype, operator
from .tensor import (
    Tensor,
    check_broadcast,
    get_format,
    make_rounded_tensor,
    normalize_axes,
    normalize_axis,
)

_FLOAT32 = np.dtype(np.float32)


def _get_stash_dtype(x: Tensor, stash_type: int | None) -> Any:
    """Return the dtype in which a runtime may compute the statistics of `x`."""
    require(stash_type is None or not is_bounding())
    dtype = _FLOAT32 if stash_type is None else get_dtype(stash_type)
    require(get_format(dtype).is_float)
    # Runtimes do not widen narrower data to float64.
    return _FLOAT32 if dtype == np.float64 and x.dtype != dtype else dtype


def _standardize_axes(
    x: Tensor, axes: Any, epsilon: float, allows_one_pass: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` standardised over `axes`, its mean and its standard deviation."""
    require(x.data.size or not is_bounding())
    mean = x.mean(axes)
    centered = x - mean
    variance = (centered * centered).mean(axes)
    if allows_one_pass and not is_bounding():
        variance = _add_cancellation_error(variance, mean, math.prod(x.shape[a] for a in axes))
    deviation = compute_root(variance + epsilon)
    return centered / deviation, mean, deviation


def _add_cancellation_error(variance: Tensor, mean: Tensor, term_count: int) -> Tensor:
    """Return `variance` with the error that E[x²] - E[x]² has in a simulation.

    Its value still comes from two passes, since the cancellation would cost float64 digits too.
    """
    # Runtimes accumulate the 16-bit types in float32.
    rounding_count = 4 + term_count * (variance.dtype.itemsize > 2)
    square = make_rounded_tensor(mean.data**2, mean.dtype, 0, rounding_count=rounding_count)
    return variance.with_data(variance.data + (square.data - mean.data**2), square)


def _compute_one_pass_variance(x: Tensor, axes: Any) -> Tensor:
    """Return the variance, with the large error of the formula E[x²] - E[x]².

    Some ONNX function bodies use it, so a runtime may too.
    """
    mean = x.mean(axes)
    if is_bounding():
        return (x * x).mean(axes) - mean * mean
    centered, term_count = x - mean, math.prod(x.shape[axis] for axis in axes)
    return _add_cancellation_error((centered * centered).mean(axes), mean, term_count)


def _reshape_per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """Return the per-channel `vectors` in the dtype of `x`, shaped to broadcast over it."""
    require(x.rank >= 2 and all(vector.shape == x.shape[1:2] for vector in vectors))
    return [vector.as_type(x.dtype).reshape(x.shape[1], *[1] * (x.rank - 2)) for vector in vectors]


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    *vectors: Tensor,
    output_count: int,
    version: int = 15,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int | None = None,
    is_test: int | None = None,
    consumed_inputs: Any = None,
) -> list[Tensor]:
    shape = x.shape
    if is_bounding():
        require(spatial is is_test is consumed_inputs is None and x.rank >= 2 and x.shape[1])
        require(output_count == (3 if training_mode else 1) and (vectors[3].data >= 0).all())
    elif x.rank == 1:
        x = x.reshape(-1, 1)
    elif spatial == 0 and vectors[0].data.size != shape[1]:
        x = x.reshape(shape[0], math.prod(shape[1:]))
    is_legacy_training = version < 14 and output_count > 1 and not is_test
    leave_open(
        is_legacy_training,
        "Before opset 14, ONNX does not define the statistics that BatchNormalization outputs.",
    )
    scale, bias, mean, variance = _reshape_per_channel(
        x, *(vector.reshape(-1) if spatial == 0 else vector for vector in vectors)
    )
    statistics = []
    if training_mode or is_legacy_training:
        require(x.data.size)
        axes = (0, *range(2, x.rank))
        mean = x.mean(axes)
        variance = ((x - mean) * (x - mean)).mean(axes)
        statistics = [
            old * momentum + new.reshape(*old.shape).as_type(old.dtype) * (1 - momentum)
            for old, new in zip(vectors[2:], (mean, variance), strict=True)
        ]
    variance = variance + epsilon
    deviation = compute_root(variance) if is_bounding() else variance.apply_smooth(np.sqrt, 0)
    if is_legacy_training:
        saved = (mean, deviation.coerce_operand(1) / deviation)
        statistics += [item.reshape(*vectors[2].shape) for item in saved]
    # Runtimes fold it into one factor and one offset, which rounds at the mean's magnitude.
    factor = scale / deviation
    return [(x * factor + (bias - mean * factor)).reshape(*shape), *statistics]


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5, consumed_inputs: Any = None
) -> Tensor:
    require(x.rank >= 3)
    scale, bias = _reshape_per_channel(x, scale, bias)
    return _standardize_axes(x, range(2, x.rank), epsilon)[0] * scale + bias


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    num_groups: int,
    version: int,
    epsilon: float = 1e-5,
    stash_type: int | None = None,
) -> Tensor:
    require(x.rank >= 2 and x.shape[1] % num_groups == 0)
    require(not is_bounding() or (version >= 21 and x.rank >= 3 and x.data.size))
    if version < 21 and scale.shape == bias.shape == (num_groups,):
        group_indices = np.arange(x.shape[1]) // (x.shape[1] // num_groups)
        scale, bias = scale[group_indices], bias[group_indices]
    scale, bias = _reshape_per_channel(x, scale, bias)
    groups = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    stash_dtype = _get_stash_dtype(x, stash_type)
    if is_bounding():
        groups = (groups - groups.mean([2])) / compute_root(
            _compute_one_pass_variance(groups, [2]) + epsilon
        )
    else:
        groups = groups.as_type(stash_dtype) if version >= 21 else groups
        groups = _standardize_axes(groups, [2], epsilon, True)[0].as_type(x.dtype)
    return groups.reshape(*x.shape) * scale + bias


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Any = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int | None = None,
) -> list[Tensor]:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    y, mean, deviation = _standardize_axes(
        x.as_type(_get_stash_dtype(x, stash_type)), axes, epsilon, True
    )
    y = y.as_type(x.dtype) * check_broadcast(scale, x.shape)
    statistics_dtype = get_dtype(stash_type) if stash_type else _FLOAT32
    return [
        y if bias is None else y + check_broadcast(bias, x.shape),
        mean.as_type(statistics_dtype),
        (mean.coerce_operand(1) / deviation).as_type(statistics_dtype),
    ]


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int | None = None
) -> Tensor:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    if is_bounding():
        require(x.data.size and scale.dtype == x.dtype)
        check_broadcast(scale, x.shape[axes[0] :])
    stashed = x.as_type(_get_stash_dtype(x, stash_type))
    y = stashed / compute_root((stashed * stashed).mean(axes) + epsilon)
    # The function body converts to the dtype of `x`, and the text to that of `scale`.
    return y.as_type(x.dtype).as_type(scale.dtype) * check_broadcast(scale, x.shape)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, axes: Any = (0, 2, 3), version: int = 13, epsilon: float | None = None
) -> Tensor:
    require(not is_bounding() or (x.data.size and axes and epsilon is None))
    axes = normalize_axes(axes or range(x.rank), x.rank)
    if is_bounding():
        variance = _compute_one_pass_variance(x, axes)
        require(variance.data.min() > 1e-4)  # Runtimes omit the epsilon.
        return (x - x.mean(axes)) / compute_root(variance)
    wide = x.as_type(_FLOAT32) if version >= 29 and x.dtype.itemsize == 2 else x
    centered = wide - wide.mean(axes)
    variance = (
        (centered * centered).mean(axes) if version >= 29 else _compute_one_pass_variance(x, axes)
    )
    deviation = compute_root(variance) + (1e-9 if epsilon is None else epsilon)
    return (centered / deviation).as_type(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    require((x.data.size or not is_bounding()) and p in (1, 2))
    axes = [normalize_axis(axis, x.rank)]
    norm = OPERATORS["Abs"](x).sum(axes) if p == 1 else compute_root((x * x).sum(axes))
    if not is_bounding():  # A zero vector stays zero.
        norm = norm.with_data(np.where(norm.data == 0, 1, norm.data))
    return (x / norm).as_inexact()


@operator("LRN")
def lrn(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    require(x.rank >= 3 and (x.data.size or not is_bounding()))
    offsets = np.arange(x.shape[1])[:, None] - np.arange(x.shape[1])
    band = Tensor.from_array((offsets >= -((size - 1) // 2)) & (offsets <= size // 2), x.dtype)
    squares = (x * x).with_data(np.moveaxis(x.data * x.data, 1, -1)) @ band
    divisor = (squares * (alpha / size) + bias).apply_smooth(lambda value: value**beta, 0)
    return x / divisor.with_data(np.moveaxis(divisor.data, -1, 1))


@operator("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, group_indices: Tensor, bias: Any = None, transB: int = 0
) -> Tensor:
    require(not is_bounding() and (x.rank, weights.rank, group_indices.rank) == (2, 3, 2))
    weights, indices = weights.transpose(0, 2, 1) if transB else weights, group_indices.data
    require(x.shape == (len(indices), weights.shape[1]))
    require(((indices >= 0) & (indices < weights.shape[0])).all())
    require(bias is None or bias.shape == weights.shape[::2])
    y = x.with_data(np.empty((*indices.shape, weights.shape[2])))
    for group in np.unique(indices):
        rows, selections = np.nonzero(indices == group)
        product = x[rows] @ weights[group]
        product = product if bias is None else product + bias[group]
        y.data[rows, selections] = product.data
        y = y.with_data(y.data, product)
    return y


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Any = None, reduction: str = "mean", ignore_index: Any = None
) -> Tensor:
    require(x.rank >= 2 and target.shape == (x.shape[0], *x.shape[2:]))
    require((x.data.size or not is_bounding()) and reduction in ("none", "sum", "mean"))
    is_included = target.data != ignore_index
    classes, weight = (
        np.where(is_included, target.data, 0),
        weight or Tensor(np.ones(x.shape[1]), x.dtype),
    )
    require(classes.min(initial=0) >= 0 and weight.shape == x.shape[1:2])
    weights: Tensor = weight.with_data(weight.data[classes] * is_included)
    selected = np.take_along_axis(x.data, classes[:, None], 1)[:, 0]
    if not is_bounding():  # An ignored infinity must not become a NaN.
        selected = np.where(is_included, selected, 0)
    losses: Tensor = -x.with_data(selected) * weights
    if reduction == "none":
        return losses
    total = losses.sum(axes := range(losses.rank), False)
    if reduction == "sum":
        return total
    total_weight = weights.sum(axes, False)
    leave_open(total_weight.data == 0, "ONNX does not give the mean loss for a total weight of 0.")
    return (total / total_weight).as_inexact()


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(x: Tensor, *other_inputs: Any, **attributes: Any) -> list[Tensor]:
    require(x.rank >= 2 and (x.data.size or not is_bounding()))
    log_probabilities = compute_log_softmax(x, 1)
    return [
        negative_log_likelihood(log_probabilities, *other_inputs, **attributes),
        log_probabilities,
    ]
