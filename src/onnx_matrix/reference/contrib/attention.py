"""Attention operators with a key-value cache, and the rotary position embedding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..attention import merge_heads, multiply_heads, split_heads
from ..conditions import is_bounding, leave_open, require
from ..reductions import compute_softmax
from ..registry import operator
from ..simulation import Array
from ..tensor import Tensor, check_broadcast, concatenate, to_scalar
from .integer_products import matmul_integer_to_float
from .normalization import simplified_layer_normalization
from .standard import call_standard, has_output

_MASK_FILTER_VALUE = -10_000.0
_QK_BEFORE_SOFTMAX, _QK_AFTER_SOFTMAX = 1, 2


def _compute_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """Return the scaled products of queries and keys. A `scale` of 0 selects the default."""
    return multiply_heads(q, k.transpose(0, 1, 3, 2)) * (scale or q.shape[3] ** -0.5)


def _fill_masked(x: Tensor, is_visible: Array, value: float) -> Tensor:
    """Return `x` with `value` wherever `is_visible` is false."""
    return x.with_data(np.where(is_visible, x.data, value))


def _rotate_heads(
    heads: Tensor, cos: Tensor, sin: Tensor, positions: Array, interleaved: int
) -> Any:
    """Return `heads` with the rotary embedding of `positions`, for as many columns as `cos` has."""
    if not heads.data.size:
        return heads
    positions = np.broadcast_to(positions, (heads.shape[0], heads.shape[2]))
    return call_standard(
        "RotaryEmbedding",
        *(heads, cos, sin, Tensor.from_array(positions, np.int64)),
        interleaved=interleaved,
        rotary_embedding_dim=2 * cos.shape[1],
    )


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    /,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Any:
    require(not is_packed_batching and scale == 1)  # The specification has no formula for these.
    if is_bounding():
        require(cos.shape == sin.shape and x.shape[-2] <= cos.shape[0])
        require(position_ids.shape in ((1,), (x.shape[0], x.shape[-2])))
        require(
            not rotary_embedding_dim or (num_heads and rotary_embedding_dim == 2 * cos.shape[1])
        )
        require(rotary_embedding_dim or x.rank == 3 or x.shape[3] == 2 * cos.shape[1])
    leave_open(
        x.rank == 4 and num_heads not in (0, x.shape[1]),
        "RotaryEmbedding does not say whether num_heads or a 4-D input gives the number of heads.",
    )
    if rotary_embedding_dim:
        cos, sin = (cache[:, : rotary_embedding_dim // 2] for cache in (cos, sin))
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    positions = position_ids.data
    if position_ids.rank < 2:  # It is the position of the first token.
        positions = to_scalar(position_ids) + np.arange(heads.shape[2])
    y = _rotate_heads(heads, cos, sin, positions, interleaved)
    return y if x.rank == 4 else merge_heads(y)


def _append_to_cache(past: Tensor | None, new: Tensor, offsets: Array, capacity: int) -> Tensor:
    """Return `capacity` rows for each batch entry: `offsets` rows of `past`, `new`, and zeros."""
    batch_size, head_count, length, head_size = new.shape
    require(not past or past.shape == (batch_size, head_count, past.shape[2], head_size))
    present = np.zeros((batch_size, head_count, capacity, head_size))
    for index, offset in enumerate(offsets):
        require(0 <= offset <= (past.shape[2] if past else 0) and offset + length <= capacity)
        if past:
            present[index, :, :offset] = past.data[index, :, :offset]
        present[index, :, offset : offset + length] = new.data[index]
    return new.with_data(present, past or new)


def _compute_sink_softmax(scores: Tensor, sinks: Array) -> Tensor:
    """Return the softmax of `scores`, with the exponential of each head's sink in its divisor."""
    column = np.broadcast_to(np.reshape(sinks, (-1, 1, 1)), (*scores.shape[:3], 1))
    return compute_softmax(scores.with_data(np.concatenate([scores.data, column], 3)), 3)[..., :-1]


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_indices: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    /,
    *,
    output_names: Sequence[str],
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Tensor]:
    """`last_indices` is the input seqlens_k. A quantized or windowed cache is not implemented."""
    require(k_quant_type == v_quant_type == "NONE" and not (k_scale or v_scale))
    require(not (sliding_window_cache or kv_cache_bit_width) and local_window_size != 0)
    require(bool(key) == bool(value) and bool(past_key) == bool(past_value))
    if key and value:
        q = split_heads(query, num_heads)
        k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = (
            packed[:, :num_heads],
            packed[:, num_heads:-kv_num_heads],
            packed[:, -kv_num_heads:],
        )
    if q_norm_weight:
        q = simplified_layer_normalization(q, q_norm_weight, epsilon=qk_norm_epsilon)[0]
    if k_norm_weight:
        k = simplified_layer_normalization(k, k_norm_weight, epsilon=qk_norm_epsilon)[0]

    batch_size, _, length, _ = q.shape
    max_length, lengths = to_scalar(total_length), last_indices.data.reshape(batch_size) + 1
    capacity = max(max_length, past_key.shape[2] if past_key else 0)
    # A first prompt is padded on the right, and ignores the cache.
    is_prompt = length == max_length
    past_lengths = np.zeros_like(lengths) if is_prompt else lengths - length
    if is_bounding():
        require(q.shape[3] % (16 if do_rotary else 8) == 0 and k.shape == v.shape)
        require((lengths == max_length).all() and (is_prompt or 1 in (batch_size, length)))
        require(not attention_bias or attention_bias.shape[2:] == (length, max_length))
        require(not head_sink or head_sink.shape == (num_heads,))
        require(bool(do_rotary) == bool(cos) and (cos and cos.shape) == (sin and sin.shape))
        require(not past_key or past_key.shape[2] == max_length - length)
    require(k.shape[2] in (0, length) and 0 < lengths.min() <= lengths.max() <= capacity)
    positions = past_lengths[:, None] + np.arange(length)
    if do_rotary:
        require(cos and sin)
        assert cos and sin
        rotary_positions = positions
        if position_ids:
            ids = position_ids.data
            rotary_positions = ids.flat[0] + positions if is_prompt else ids[:, :length]
        q, k = (_rotate_heads(x, cos, sin, rotary_positions, rotary_interleaved) for x in (q, k))
    # With no new keys, the node shares the complete cache of another layer.
    offsets = past_lengths if k.shape[2] else lengths
    k, v = (_append_to_cache(*x, offsets, capacity) for x in ((past_key, k), (past_value, v)))

    key_count = max(max_length, lengths.max())
    key_indices, ends = np.arange(key_count), lengths[:, None, None, None]
    is_valid = key_indices < ends
    if causal:
        ends = np.minimum(ends, positions[:, None, :, None] + 1)
    is_visible = key_indices < ends
    if local_window_size > 0:
        is_visible &= key_indices >= ends - local_window_size
    scores = _compute_scores(q, k[:, :, :key_count], scale)
    if softcap > 0:
        scores = (scores / softcap).apply_smooth(np.tanh) * softcap
    if attention_bias:
        scores = scores + check_broadcast(attention_bias[..., :key_count], scores.shape)
    masked_scores = _fill_masked(scores, is_visible, -np.inf)
    if head_sink or smooth_softmax > 0:
        weights = _compute_sink_softmax(masked_scores, head_sink.data if head_sink else 0)
    else:
        weights = compute_softmax(masked_scores, 3)
    y = multiply_heads(weights, _fill_masked(v[:, :, :key_count], is_valid.mT, 0))
    y = y.leave_elements_open(
        (positions >= lengths[:, None])[:, None, :, None],
        "GroupQueryAttention does not specify its output for the padding of a prompt.",
    )
    k, v = (
        x.leave_elements_open(
            (np.arange(x.shape[2]) >= lengths[:, None])[:, None, :, None],
            "GroupQueryAttention does not specify the rows of its cache beyond seqlens_k.",
        )
        for x in (k, v)
    )
    if not has_output(output_names, 3) or qk_output == _QK_AFTER_SOFTMAX:
        return [merge_heads(y), k, v, weights]
    require(qk_output == _QK_BEFORE_SOFTMAX)
    reason = "GroupQueryAttention does not specify the masked part of output_qk."
    scores = _fill_masked(scores, is_visible, 0).leave_elements_open(~is_visible, reason)
    return [merge_heads(y), k, v, scores]


def _decode_mask(mask: Array, batch_size: int, length: int, key_count: int) -> Array:
    """Return which keys a padding `mask` leaves visible, in a shape that broadcasts over scores."""
    if mask.ndim == 1:  # The end of each sequence, and then possibly the start of each.
        require(len(mask) in (batch_size, 2 * batch_size, 3 * batch_size + 2))
        bounds, key_indices = mask.reshape(-1, 1, 1, 1), np.arange(key_count)
        starts = bounds[batch_size:] if len(mask) == 2 * batch_size else 0
        return (key_indices >= starts) & (key_indices < bounds[:batch_size])
    if mask.ndim == 4:  # It covers the maximum sequence length.
        return mask[:, :, key_count - length : key_count, :key_count] > 0
    return (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0


def _apply_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    scale: float,
    unidirectional: int,
    mask_filter_value: float,
) -> tuple[Tensor, Tensor]:
    """Return the merged attention output and its scores. `k` and `v` include the past."""
    scores = _compute_scores(q, k, scale)
    batch_size, _, length, key_count = scores.shape
    if is_bounding():
        require(not attention_bias or attention_bias.shape[2:] == (length, key_count))
        mask_shapes = (batch_size,), (batch_size, key_count), (batch_size, length, key_count)
        require(k.shape[:3] == v.shape[:3] and (not mask or mask.shape in mask_shapes))
        require(
            not mask
            or 0 <= mask.data.min() <= mask.data.max() <= (key_count if mask.rank == 1 else 1)
        )
    if attention_bias:
        scores = scores + check_broadcast(attention_bias, scores.shape)
    is_causal = np.tri(length, key_count, key_count - length, bool) if unidirectional else np.True_
    if mask:
        is_visible = _decode_mask(mask.data, batch_size, length, key_count)
        leave_open(
            not (is_visible & is_causal).any(-1).all(),
            "The attention of a query for which every key is masked is unspecified.",
        )
        offsets = Tensor(np.where(is_visible, 0.0, mask_filter_value), scores.dtype)
        scores = scores + check_broadcast(offsets, scores.shape)
    weights = compute_softmax(_fill_masked(scores, is_causal, -np.inf), 3)
    return merge_heads(weights @ v), scores


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    /,
    *,
    output_names: Sequence[str],
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
) -> list[Tensor]:
    """A cache that is updated in place, with `past_length`, is not implemented."""
    require(not (past_length or cache_indirection) and bool(past_key) == bool(past_value))
    if not key:  # [batch, sequence, heads, 3, head size]
        q, k, v = (query.transpose(3, 0, 2, 1, 4)[index] for index in range(3))
    elif not value:
        q = split_heads(query, num_heads)
        k, v = (key.transpose(3, 0, 2, 1, 4)[index] for index in range(2))
    else:
        q, k, v = (x if x.rank == 4 else split_heads(x, num_heads) for x in (query, key, value))
    if bias:
        width = num_heads * q.shape[3]
        q = q + bias[:width].reshape(num_heads, 1, -1)
        is_cached = bool(key and key.rank == 4)
        reason = "MultiHeadAttention may or may not add its bias to keys and values of rank 4."
        if not is_cached or leave_open(bias.data[width:].any(), reason, 2):
            k = k + bias[width : 2 * width].reshape(num_heads, 1, -1)
            v = v + bias[2 * width :].reshape(num_heads, 1, -1)
    # The specification does not say how a causal mask aligns sequences of different lengths.
    require(not unidirectional or q.shape[2] in (1, k.shape[2]))
    if past_key and past_value:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    y, scores = _apply_attention(
        q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value
    )
    leave_open(
        has_output(output_names, 3) and (mask or attention_bias or unidirectional),
        "MultiHeadAttention does not specify whether its output qk includes masks and biases.",
    )
    return [y, k, v, scores]


def _apply_packed_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    widths: Sequence[int],
    *,
    num_heads: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    **unsupported: Any,
) -> list[Tensor]:
    """Return the outputs of Attention, for queries, keys and values of `widths` in `projected`."""
    require(not any(unsupported.values()))
    parts = np.split(projected.data, np.cumsum(widths[:2]) if widths else 3, 2)
    q, k, v = (split_heads(projected.with_data(part), num_heads) for part in parts)
    if past:
        require(past.shape[0] == 2)
        k, v = concatenate([past[0], k], 2), concatenate([past[1], v], 2)
    y, _ = _apply_attention(q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value)
    return [y, concatenate([k, v], 0, np.stack)] if k.shape == v.shape else [y]


@operator("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    /,
    *,
    output_names: Sequence[str],
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> list[Tensor]:
    """The attributes do_rotary and past_present_share_buffer are not implemented."""
    require(not past_length)
    require(not is_bounding() or (bias and bias.shape == weights.shape[1:]))
    projected = x @ weights + bias if bias else x @ weights
    outputs = _apply_packed_attention(
        projected, mask, past, attention_bias, qkv_hidden_sizes, **attributes
    )
    return outputs if has_output(output_names, 1) else [outputs[0]] * 2


@operator("com.microsoft.QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    /,
    **attributes: Any,
) -> list[Tensor]:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _apply_packed_attention(projected, mask, past, None, (), **attributes)
