"""Layer normalisations, alone or fused with a residual connection or an embedding lookup."""

from collections.abc import Sequence

import numpy as np

from ..conditions import is_bounding, leave_open, require
from ..reductions import compute_root
from ..registry import operator
from ..tensor import Tensor, check_broadcast, normalize_axis
from .standard import call_standard, has_output

_FLOAT32 = np.dtype(np.float32)
_DEFAULT_EPSILON = 1e-12


# Models use it in the default domain, where onnxruntime defines it.
@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    wide = x if x.dtype == np.float64 and stash_type != 1 else x.as_type(_FLOAT32)
    inverse = wide.coerce_operand(1) / compute_root((wide * wide).mean(axes) + epsilon)
    return [(wide * inverse).as_type(scale.dtype) * check_broadcast(scale, x.shape), inverse]


def _check_feature_weights(x: Tensor, *weights: Tensor | None) -> None:
    """In a generated graph, require each of `weights` to have a value for each feature of `x`."""
    require(not is_bounding() or all(item.shape == x.shape[-1:] for item in weights if item))


def _add_residual(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x` plus `skip` and the optional `bias`, both of which broadcast to it."""
    require(
        not is_bounding() or skip.shape in (x.shape, x.shape[-2:], (1, *x.shape[-2:])[-x.rank :])
    )
    _check_feature_weights(x, bias)
    total = x + check_broadcast(skip, x.shape)
    return total + check_broadcast(bias, x.shape) if bias else total


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    /,
    *,
    epsilon: float = _DEFAULT_EPSILON,
) -> list[Tensor]:
    total = _add_residual(x, skip, bias)
    _check_feature_weights(x, gamma, beta)
    return [*call_standard("LayerNormalization", total, gamma, beta, epsilon=epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    output_names: Sequence[str],
    epsilon: float = _DEFAULT_EPSILON,
) -> list[Tensor]:
    leave_open(
        has_output(output_names, 1),
        "SkipSimplifiedLayerNormalization subtracts no mean, so its output `mean` is unspecified.",
    )
    total = _add_residual(x, skip, bias)
    _check_feature_weights(x, gamma)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return [y, Tensor(np.zeros(inverse.shape), inverse.dtype), inverse, total]


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return the rows `indices` of `table`. Raise UndefinedError for a negative index."""
    require(table.rank == indices.rank == 2 and indices.data.min(initial=0) >= 0)
    return table[indices.data]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    /,
    *,
    output_names: Sequence[str],
    epsilon: float = _DEFAULT_EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    batch_size, length = input_ids.shape
    _check_feature_weights(word_embedding, gamma, beta)
    if is_bounding():
        require(all(x.shape == input_ids.shape for x in (segment_ids, mask, position_ids) if x))
        require(not mask or np.isin(mask.data, (0, 1)).all())
    position_ids = position_ids or Tensor.from_array(np.arange(length)[None])
    total = _gather_rows(word_embedding, input_ids) + _gather_rows(position_embedding, position_ids)
    require(bool(segment_ids) == bool(segment_embedding))
    if segment_ids and segment_embedding:
        total = total + _gather_rows(segment_embedding, segment_ids)
    mask_index = np.zeros(batch_size)
    if mask and has_output(output_names, 1):
        is_word = mask.data != 0
        readings = is_word.sum(1), np.logical_and.accumulate(is_word, 1).sum(1)
        reason = "EmbedLayerNormalization's mask_index may count the words, or locate the first 0."
        mask_index = readings[leave_open(not np.array_equal(*readings), reason, 2)]
    y = call_standard("LayerNormalization", total, gamma, beta, epsilon=epsilon)[0]
    return [y, Tensor.from_array(mask_index, np.int32), total]
