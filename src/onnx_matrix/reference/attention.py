"""Attention and rotary embeddings."""

from typing import Any

import numpy as np

from .conditions import is_bounding, leave_open, require
from .reductions import compute_softmax
from .registry import get_dtype, operator
from .simulation import Array
from .tensor import Tensor, check_broadcast, concatenate, get_format

# With more attention scores than this, one key head is computed at a time.
_MAX_SCORE_ELEMENTS = 1 << 22


def split_heads(x: Tensor, head_count: int) -> Tensor:
    """Return `x`, of shape [batch, sequence, hidden], as [batch, heads, sequence, head size]."""
    batch_size, length, width = x.shape
    return x.reshape(batch_size, length, head_count, width // head_count).transpose(0, 2, 1, 3)


def merge_heads(y: Tensor) -> Tensor:
    """Return the inverse of `split_heads`."""
    batch_size, head_count, length, head_size = y.shape
    return y.transpose(0, 2, 1, 3).reshape(batch_size, length, head_count * head_size)


def multiply_heads(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, where each head of `b` is shared by consecutive heads of `a`."""
    batch_size, head_count, length, width = a.shape
    require(b.shape[0] == batch_size and head_count % b.shape[1] == 0)
    grouped = a.reshape(batch_size, b.shape[1], head_count // b.shape[1] * length, width)
    return (grouped @ b).reshape(batch_size, head_count, length, b.shape[3])


def _ensure_heads(x: Tensor, head_count: int | None) -> Tensor:
    """Return `x` as [batch, heads, sequence, head size], which it is already at rank 4."""
    require(not is_bounding() or (x.data.size and x.rank == (3 if head_count else 4)))
    if x.rank == 4:
        return x
    require(x.rank == 3 and head_count)
    assert head_count
    return split_heads(x, head_count)


def _restore_rank(y: Tensor, original: Tensor) -> Tensor:
    """Return `y` with its heads merged if `original` has rank 3, undoing `_ensure_heads`."""
    return y if original.rank == 4 else merge_heads(y)


def _split_mask(
    mask: Tensor, shape: tuple[int, ...], dtype: Any, version: int
) -> tuple[Array, Tensor | None]:
    """Return where `mask` admits a key, and the finite bias that it adds to scores of `shape`."""
    require(not is_bounding() or (mask.shape[-2:] == shape[-2:] and mask.dtype in (bool, dtype)))
    is_boolean = mask.dtype == bool
    data = mask.data if is_boolean else mask.data.astype(float, copy=False)
    if version >= 24 and mask.rank and mask.shape[-1] < shape[-1]:
        is_broadcast = leave_open(
            mask.shape[-1] == 1,
            "ONNX both pads and broadcasts an Attention mask whose last dimension is 1.",
            2,
        )
        widths = [(0, 0)] * (mask.rank - 1) + [
            (0, 0 if is_broadcast else shape[-1] - mask.shape[-1])
        ]
        data = np.pad(data, widths, constant_values=False if is_boolean else -np.inf)
    check_broadcast(mask.with_data(data), shape)
    if is_boolean:
        return data, None
    is_unmasked = ~np.isneginf(data)
    return is_unmasked, mask.with_data(np.where(is_unmasked, data, 0)).as_type(dtype)


def _select_heads(data: Array, heads: slice) -> Array:
    """Return the `heads` of `data`, which broadcasts to [batch, heads, queries, keys]."""
    return data[..., heads, :, :] if data.ndim >= 3 and data.shape[-3] > 1 else data


def _compute_weights(scores: Tensor, is_unmasked: Array, precision: int | None) -> Tensor:
    """Return the softmax of `scores` where `is_unmasked`, with zeros for a fully masked row."""
    if not scores.data.size:
        return scores
    has_key = is_unmasked.any(-1, keepdims=True)
    require(has_key.all() or not is_bounding())
    logits = scores.with_data(np.where(is_unmasked | ~has_key, scores.data, -np.inf))
    # A runtime may store the scores in their own dtype first, so only a narrower one matters.
    dtype = get_dtype(precision) if precision else scores.dtype
    if get_format(dtype).simulated_roundoff > scores.format.simulated_roundoff:
        logits = logits.as_type(dtype)
    weights = compute_softmax(logits, 3).as_type(scores.dtype)
    return weights if has_key.all() else weights.with_data(np.where(has_key, weights.data, 0))


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    key_lengths: Any = None,
    *,
    version: int = 25,
    output_count: int = 3,
    q_num_heads: Any = None,
    kv_num_heads: Any = None,
    scale: Any = None,
    is_causal: int = 0,
    softcap: float = 0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int | None = None,
    left_window_size: int | None = None,
    right_window_size: int | None = None,
) -> list[Tensor]:
    q, k, v = (
        _ensure_heads(query, q_num_heads),
        _ensure_heads(key, kv_num_heads),
        _ensure_heads(value, kv_num_heads),
    )
    if is_bounding():
        require(key_lengths is softmax_precision is qk_matmul_output_mode is None)
        require(left_window_size is right_window_size is None and output_count <= 3)
        # Runtimes follow earlier releases of ONNX, which differ on these.
        require(not softcap or not (mask or is_causal))
        require(not (is_causal and past_key and past_key.shape[2]) or k.shape[2] == q.shape[2])
        require(v.dtype == q.dtype)
    require(bool(past_key) == bool(past_value) and not (past_key and key_lengths))
    require(qk_matmul_output_mode in (None, 0, 1, 2, 3))
    leave_open(scale == 0, "ONNX does not say whether an Attention scale of 0 is the default.")
    offset: Array = 0
    if past_key:
        offset = past_key.shape[2]
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    require(
        k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0
    )
    shape, key_indices = (*q.shape[:3], k.shape[2]), np.arange(k.shape[2])
    is_unmasked, bias = np.ones(shape[2:], bool), None
    if key_lengths:
        lengths = key_lengths.data.reshape(shape[0], 1, 1, 1)
        offset, is_unmasked = lengths - shape[2], is_unmasked & (key_indices < lengths)
    distances = key_indices - (offset + np.arange(shape[2])[:, None])
    for sign, limit in ((-1, left_window_size), (1, 0 if is_causal else right_window_size)):
        if limit is not None and limit >= 0:
            is_unmasked = is_unmasked & (sign * distances <= limit)
    if mask:
        is_admitted, bias = _split_mask(mask, shape, q.dtype, version)
        is_unmasked = is_unmasked & is_admitted
    group_size, outputs, score_outputs = q.shape[1] // k.shape[1], [], []
    step = k.shape[1] if is_bounding() or np.prod(shape) <= _MAX_SCORE_ELEMENTS else 1
    for start in range(0, k.shape[1], step):
        key_heads = slice(start, start + step)
        heads = slice(start * group_size, (start + step) * group_size)
        product = multiply_heads(q[:, heads], k[:, key_heads].transpose(0, 1, 3, 2))
        raw = capped = product.as_inexact() * (scale or q.shape[3] ** -0.5)
        if softcap:
            capped = (raw / softcap).apply_smooth(np.tanh) * softcap
        scores = capped + bias.with_data(_select_heads(bias.data, heads)) if bias else capped
        is_visible = _select_heads(is_unmasked, heads)
        weights = _compute_weights(scores, is_visible, softmax_precision)
        outputs.append(multiply_heads(weights.as_type(v.dtype), v[:, key_heads]))
        if output_count > 3:
            masked = scores.with_data(np.where(is_visible, scores.data, -np.inf))
            score_outputs.append((raw, capped, masked, weights)[qk_matmul_output_mode or 0])
    y = _restore_rank(concatenate(outputs, 1).as_type(q.dtype), query)
    return [y, k, v, *([concatenate(score_outputs, 1)] if score_outputs else [])]


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Any = None,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: Any = None,
) -> Tensor:
    heads = _ensure_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if positions:
        require(cos.rank == 2 and positions.data.min(initial=0) >= 0)
        cos, sin = cos[positions.data], sin[positions.data]
    require(width % 2 == 0 and width <= heads.shape[3] and cos.shape == sin.shape)
    require(cos.shape[1:] == (heads.shape[2], width // 2) and cos.shape[0] in (1, heads.shape[0]))
    require(not is_bounding() or (heads.shape[3] % 2 == 0 and cos.shape[0] == heads.shape[0]))
    halves = np.arange(width).reshape(-1, 2).T if interleaved else np.arange(width).reshape(2, -1)
    a, b, cos, sin = heads[..., halves[0]], heads[..., halves[1]], cos[:, None], sin[:, None]
    real, imaginary, data = cos * a - sin * b, sin * a + cos * b, np.array(heads.data)
    data[..., halves[0]], data[..., halves[1]] = real.data, imaginary.data
    return _restore_rank(heads.with_data(data, real, imaginary), x)
