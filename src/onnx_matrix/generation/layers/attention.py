"""Operator generators for attention and its rotary embedding."""

from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import BOOL


@register_generator("Attention")
def _generate_attention(builder: Builder, op: str) -> None:
    """Add an Attention node, at random with grouped heads, a mask and a key-value cache."""
    batch_size, kv_heads, query_length, kv_length = (builder.draw_int(1, 3) for _ in range(4))
    query_heads, head_size, dtype = (
        kv_heads * builder.draw_int(1, 2),
        builder.choose(2, 4, 8),
        builder.draw_dtype(op),
    )
    is_3d, past_length, value_head_size = (
        builder.draw_bool(0.4),
        builder.choose(0, 0, 2),
        builder.choose(head_size, 3),
    )
    inputs: list[Any] = [
        builder.make_random_value(
            [batch_size, length, head_count * size]
            if is_3d
            else [batch_size, head_count, length, size],
            dtype,
            "unit",
            0.1,
        )
        for head_count, length, size in (
            (query_heads, query_length, head_size),
            (kv_heads, kv_length, head_size),
            (kv_heads, kv_length, value_head_size),
        )
    ]
    mask_batch_dims = builder.choose(
        (), (1, 1), (batch_size, 1), (batch_size, query_heads), (query_heads,)
    )
    mask = builder.make_random_value(
        [*mask_batch_dims, query_length, past_length + kv_length],
        builder.choose(BOOL, dtype),
        builder.choose("quarters", "masked"),
        0.3,
    )
    inputs.append(builder.draw_optional(mask))
    inputs += [
        builder.make_random_value([batch_size, kv_heads, past_length, size], dtype, "unit", 0.1)
        for size in (head_size, value_head_size)
        if past_length
    ]
    attributes: dict[str, Any] = (
        {"q_num_heads": query_heads, "kv_num_heads": kv_heads} if is_3d else {}
    )
    builder.add_node(
        op,
        *inputs,
        outputs=3 if past_length else 1,
        softcap=builder.draw_optional(builder.choose(0.5, 2.0), 0.2),
        **attributes,
    )


@register_generator("RotaryEmbedding")
def _generate_rotary_embedding(builder: Builder, op: str) -> None:
    """Add a RotaryEmbedding node, at random with position ids and a partial rotation."""
    (batch_size, head_count, sequence_length), head_size = (
        (builder.draw_int(1, 3) for _ in range(3)),
        builder.choose(2, 4, 8, 18),
    )
    is_3d, rotary_dim = (
        builder.draw_bool(0.4),
        builder.draw_optional(builder.choose(2, head_size), 0.4),
    )
    x = builder.make_random_value(
        [batch_size, sequence_length, head_count * head_size]
        if is_3d
        else [batch_size, head_count, sequence_length, head_size],
        builder.draw_dtype(op),
        constant_probability=0.05,
    )
    positions = builder.draw_optional(
        np.reshape(
            [builder.draw_int(0, 4) for _ in range(batch_size * sequence_length)],
            (batch_size, sequence_length),
        )
    )
    cache_shape = [
        *([batch_size, sequence_length] if positions is None else [5]),
        (rotary_dim or head_size) // 2,
    ]
    cos_sin_caches = (builder.draw_value_like(x, cache_shape, "unit") for _ in range(2))
    builder.add_node(
        op,
        x,
        *cos_sin_caches,
        position_ids=positions,
        rotary_embedding_dim=rotary_dim,
        num_heads=head_count if is_3d else None,
    )
