"""Operator generators for the attention operators and the rotary embedding."""

from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.contrib.registry import register_contrib
from onnx_matrix.generation.values import FLOAT32, INT8, INT32, INT64, UINT8

_MAX_POSITIONS = 12


class _Sizes(NamedTuple):
    """The dimensions of an attention node."""

    batch: int
    heads: int
    length: int
    past_length: int
    head_size: int

    @property
    def total_length(self) -> int:
        return self.past_length + self.length

    @property
    def width(self) -> int:
        return self.heads * self.head_size


def _draw_sizes(builder: Builder, head_sizes: tuple[int, ...] = (2, 4, 8)) -> _Sizes:
    """Return small dimensions, with one of `head_sizes`."""
    batch, heads, length = (builder.draw_int(1, limit) for limit in (2, 3, 4))
    return _Sizes(batch, heads, length, builder.choose(0, 0, 1, 3), builder.choose(*head_sizes))


def _draw_padding_mask(builder: Builder, sizes: _Sizes, max_rank: int = 3) -> Value | None:
    """Return None, or a mask that is each sequence's length or has an element for each key."""
    lengths = np.array([builder.draw_int(1, sizes.total_length) for _ in range(sizes.batch)])
    is_visible = np.arange(sizes.total_length) < lengths[:, np.newaxis]
    masks = (lengths, is_visible, is_visible[:, np.newaxis].repeat(sizes.length, 1))
    return builder.draw_optional(builder.make_value(builder.choose(*masks[:max_rank]), INT32, 0.05))


def _draw_score_bias(builder: Builder, sizes: _Sizes, dtype: Any) -> Value | None:
    """Return None, or a bias for the scores whose first two axes may be broadcast."""
    batch_dims = [builder.choose(1, size, size) for size in (sizes.batch, sizes.heads)]
    shape = [*batch_dims, sizes.length, sizes.total_length]
    return builder.make_input(shape, dtype) if builder.draw_bool(0.3) else None


@register_contrib("Attention QAttention")
def _generate_projected_attention(builder: Builder, op: str) -> None:
    """Add an attention node that projects its input with float or 8-bit weights."""
    sizes, depth = _draw_sizes(builder), builder.choose(3, 4, 8)
    is_quantized = op.endswith("QAttention")
    dtype = FLOAT32 if is_quantized else builder.draw_dtype(op)
    input_shape, weight_shape = [sizes.batch, sizes.length, depth], [depth, 3 * sizes.width]
    bias, mask = (
        builder.make_weights(weight_shape[1:], dtype),
        _draw_padding_mask(builder, sizes, 3 - is_quantized),
    )
    past_shape = [2, sizes.batch, sizes.heads, sizes.past_length, sizes.head_size]
    past = builder.make_input(past_shape, dtype) if sizes.past_length else None
    if is_quantized:
        weight_dtype = builder.choose(INT8, UINT8)
        scale_shape = builder.choose((), weight_shape[1:])
        inputs = [
            builder.make_input(input_shape, UINT8, "integer"),
            builder.make_weights(weight_shape, weight_dtype, "integer"),
            bias,
            builder.make_value(0.125, dtype),
            builder.make_value(np.resize([0.0625, 0.125, 0.03125], scale_shape), dtype),
            mask,
            builder.make_value(3, UINT8),
            builder.make_value(np.resize([2, 1], scale_shape), weight_dtype),
            past,
        ]
    else:
        x, weights = (
            builder.make_input(input_shape, dtype),
            builder.make_weights(weight_shape, dtype),
        )
        inputs = [
            x,
            weights,
            bias,
            mask,
            past,
            None if past else _draw_score_bias(builder, sizes, dtype),
        ]
    scale = builder.draw_optional(0.25, 0.3)
    builder.add_node(op, *inputs, num_heads=sizes.heads, scale=scale, outputs=1 + bool(past))


@register_contrib("MultiHeadAttention")
def _generate_multi_head_attention(builder: Builder, op: str) -> None:
    """Add a MultiHeadAttention node, at random with biases, a mask and a cache."""
    sizes, dtype = _draw_sizes(builder), builder.draw_dtype(op)
    past_shape = [sizes.batch, sizes.heads, sizes.past_length, sizes.head_size]
    builder.add_node(
        op,
        *(builder.make_input([sizes.batch, sizes.length, sizes.width], dtype) for _ in range(3)),
        builder.draw_optional(builder.make_weights([3 * sizes.width], dtype)),
        _draw_padding_mask(builder, sizes),
        _draw_score_bias(builder, sizes, dtype),
        *(builder.make_input(past_shape, dtype) for _ in range(2) if sizes.past_length),
        num_heads=sizes.heads,
        scale=builder.draw_optional(0.25, 0.3),
        outputs=3 if sizes.past_length else builder.choose(1, 3),
    )


def _make_rotary_caches(builder: Builder, rotary_size: int, dtype: Any) -> list[Value]:
    """Create the cosine and sine tables for `rotary_size` features of each head."""
    return [builder.make_weights([_MAX_POSITIONS, rotary_size // 2], dtype) for _ in range(2)]


@register_contrib("GroupQueryAttention")
def _generate_group_query_attention(builder: Builder, op: str) -> None:
    """Add a GroupQueryAttention node for a first prompt, a further prompt or one token."""
    is_rotary, dtype = builder.draw_bool(0.4), builder.draw_dtype(op)
    sizes, group_size = (
        _draw_sizes(builder, (16,) if is_rotary else (8, 16)),
        builder.draw_int(1, 2),
    )
    if sizes.past_length:  # Only a batch of one may have a further prompt.
        sizes = sizes._replace(**{builder.choose("batch", "length"): 1})
    widths = [group_size * sizes.width, sizes.width, sizes.width]
    inputs: list[Any] = [
        builder.make_input([sizes.batch, sizes.length, width], dtype) if width else None
        for width in builder.choose(widths, widths, [sum(widths), 0, 0])
    ]
    past_shape = [sizes.batch, sizes.heads, sizes.past_length, sizes.head_size]
    builder.add_node(
        op,
        *inputs,
        *(builder.make_input(past_shape, dtype) if sizes.past_length else None for _ in range(2)),
        builder.make_value([sizes.total_length - 1] * sizes.batch, INT32, 0),
        builder.make_value(sizes.total_length, INT32, 0),
        *(_make_rotary_caches(builder, sizes.head_size, dtype) if is_rotary else (None, None)),
        None,
        _draw_score_bias(builder, sizes._replace(heads=group_size * sizes.heads), dtype),
        builder.draw_optional(builder.make_weights([group_size * sizes.heads], dtype), 0.15),
        num_heads=group_size * sizes.heads,
        kv_num_heads=sizes.heads,
        do_rotary=int(is_rotary) or None,
        scale=builder.draw_optional(0.125, 0.3),
        softcap=builder.draw_optional(2.0, 0.2),
        local_window_size=builder.draw_optional(builder.draw_int(1, 3), 0.3),
        smooth_softmax=builder.draw_optional(1, 0.15),
        outputs=3,
    )


@register_contrib("RotaryEmbedding")
def _generate_rotary_embedding(builder: Builder, op: str) -> None:
    """Add a RotaryEmbedding node, with each token's position or only that of the first."""
    sizes, dtype = _draw_sizes(builder, (4, 8, 16, 18, 34)), builder.draw_dtype(op)
    rotary_size = builder.draw_optional(builder.choose(2, sizes.head_size), 0.4)
    shape = builder.choose(
        [sizes.batch, sizes.length, sizes.width],
        [sizes.batch, sizes.heads, sizes.length, sizes.head_size],
    )
    positions = np.resize(
        builder.random.sample(range(_MAX_POSITIONS), 8), (sizes.batch, sizes.length)
    )
    builder.add_node(
        op,
        builder.make_input(shape, dtype),
        builder.make_value(builder.choose(positions, [sizes.past_length]), INT64, 0.1),
        *_make_rotary_caches(builder, rotary_size or sizes.head_size, dtype),
        num_heads=sizes.heads if rotary_size else None,
        rotary_embedding_dim=rotary_size,
    )
