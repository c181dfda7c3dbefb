"""The embedding, attention and MLP blocks of transformers, node for node as exporters write them.

Optimisers fuse such a block only if it has this exact form. The sizes and weights are small, so
that the error bound stays tight through several products.
"""

import math
from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.patterns.decompositions import add_gelu
from onnx_matrix.generation.patterns.parts import add_binary, add_cast
from onnx_matrix.generation.values import BOOL, FLOAT32, INT32, INT64, draw_array

_HEAD_COUNT, _HEAD_SIZE = 2, 4
_WIDTH = _HEAD_COUNT * _HEAD_SIZE
_VOCABULARY_SIZE = 5


def _make_constant(builder: Builder, values: Any, dtype: Any = INT64) -> Value:
    """Create an initializer that holds `values`."""
    return builder.make_value(values, dtype, 1)


def _make_weights(builder: Builder, shape: Any, dtype: Any, distribution: str = "unit") -> Value:
    """Create an initializer with random values."""
    return _make_constant(builder, draw_array(builder.random, shape, dtype, distribution), dtype)


def _make_token_input(builder: Builder, values: Any, dtype: Any, is_dynamic: bool) -> Value:
    """Create an input whose batch and sequence axes are symbolic if `is_dynamic`."""
    x = builder.make_value(values, dtype, 0)
    builder.dynamic_axes.update((x.name, axis) for axis in (0, 1) if is_dynamic)
    return x


def _draw_hidden_states(builder: Builder, is_dynamic: bool) -> Value:
    """Create an input of the shape [batch, sequence, _WIDTH]."""
    shape = [builder.choose(1, 2), builder.choose(3, 5), _WIDTH]
    values = draw_array(builder.random, shape, builder.float_dtype, "quarters")
    return _make_token_input(builder, values, builder.float_dtype, is_dynamic)


def _add_linear(builder: Builder, x: Value, width: int = _WIDTH, has_bias: bool = True) -> Value:
    """Add a linear layer with `width` outputs."""
    y = builder.add_node(
        "MatMul", x, _make_weights(builder, [x.shape[-1], width], x.dtype, "small")
    )
    return builder.add_node("Add", y, _make_weights(builder, [width], x.dtype)) if has_bias else y


def _add_normalization(builder: Builder, x: Value, is_centered: bool = True) -> Value:
    """Add a layer or RMS normalisation, from primitive operators if the opset has no other."""
    scale, bias = (_make_weights(builder, x.shape[-1:], x.dtype) for _ in range(2))
    if is_centered and builder.opset >= 17:
        return builder.add_node("LayerNormalization", x, scale, bias, axis=-1)

    def add_mean(value: Value) -> Value:
        axes = [-1 if builder.opset >= 11 else x.rank - 1]
        return builder.add_node(
            "ReduceMean", value, axes=axes, keepdims=1, noop_with_empty_axes=None
        )

    x = builder.add_node("Sub", x, add_mean(x)) if is_centered else x
    variance = add_mean(builder.add_node("Pow", x, _make_constant(builder, 2, x.dtype)))
    variance = builder.add_node("Add", variance, _make_constant(builder, 1e-5, x.dtype))
    y = builder.add_node("Div", x, builder.add_node("Sqrt", variance))
    y = builder.add_node("Mul", y, scale)
    return builder.add_node("Add", y, bias) if is_centered else y


def _add_dimension(builder: Builder, x: Value, axis: int) -> Value:
    """Add the nodes for `x.size(axis)`."""
    shape = builder.add_node("Shape", x, start=None, end=None)
    return builder.add_node("Gather", shape, _make_constant(builder, axis), axis=0)


def _add_view(builder: Builder, x: Value, sizes: list[int], is_traced: bool) -> Value:
    """Reshape all but the first two axes of `x` to `sizes`. With `is_traced`, read those two."""
    shape = _make_constant(builder, [0, 0, *sizes])
    if is_traced:
        parts = [
            builder.add_node("Unsqueeze", _add_dimension(builder, x, i), axes=[0]) for i in (0, 1)
        ]
        parts += [_make_constant(builder, [size]) for size in sizes]
        shape = builder.add_node("Concat", *parts, axis=0)
    return builder.add_node("Reshape", x, shape)


def _split_heads(builder: Builder, x: Value, perm: list[int], is_traced: bool = False) -> Value:
    """Add the nodes that give each head of `x` an axis, and put the axes in the order `perm`."""
    heads = _add_view(builder, x, [x.shape[2] // _HEAD_SIZE, _HEAD_SIZE], is_traced)
    return builder.add_node("Transpose", heads, perm=perm)


def _add_attention_output(builder: Builder, scores: Value, values: Value, is_traced: bool) -> Value:
    """Add the Softmax of `scores`, its product with `values`, and the output projection."""
    axis = 3 if builder.opset < 13 else builder.choose(3, 3, -1)
    context = builder.add_node("MatMul", builder.add_node("Softmax", scores, axis=axis), values)
    context = builder.add_node("Transpose", context, perm=[0, 2, 1, 3])
    return _add_linear(builder, _add_view(builder, context, [_WIDTH], is_traced))


def _add_embedding(builder: Builder, is_dynamic: bool) -> Value:
    """Add the sum of word, position and optional segment embeddings."""
    shape, index_dtype = [builder.choose(1, 2), builder.choose(3, 5)], builder.choose(INT64, INT32)

    def add_lookup(indices: Value) -> Value:
        table = _make_weights(builder, [_VOCABULARY_SIZE, _WIDTH], builder.float_dtype, "quarters")
        return builder.add_node("Gather", table, indices)

    word_ids, segment_ids = (
        _make_token_input(
            builder,
            np.resize(builder.random.choices(range(count), k=10), shape),
            index_dtype,
            is_dynamic,
        )
        for count in (_VOCABULARY_SIZE, 2)
    )
    if is_dynamic:
        length = add_cast(builder, _add_dimension(builder, word_ids, 1), INT64)
        start, delta = _make_constant(builder, 0), _make_constant(builder, 1)
        positions = builder.add_node("Range", start, length, delta)
        positions = builder.add_node("Unsqueeze", positions, axes=[0])
        ids_shape = builder.add_node("Shape", word_ids, start=None, end=None)
        positions = builder.add_node("Expand", positions, ids_shape)
    else:
        positions = _make_constant(builder, np.resize(range(shape[1]), shape))
    total = builder.add_node("Add", add_lookup(word_ids), add_lookup(positions))
    return (
        builder.add_node("Add", total, add_lookup(segment_ids)) if builder.draw_bool(0.6) else total
    )


def _add_padding_bias(builder: Builder, x: Value, is_dynamic: bool) -> Value:
    """Add the nodes that turn a new mask of the tokens of `x` into a bias for attention scores."""
    batch_size, length, _ = x.shape
    lengths = np.array([builder.draw_int(1, length) for _ in range(batch_size)])
    is_token = (np.arange(length) < lengths[:, np.newaxis])[:, :: builder.choose(1, 1, -1)]
    mask = _make_token_input(
        builder, is_token, builder.choose(INT64, INT64, INT32, x.dtype), is_dynamic
    )
    for axis in (1, 2):
        mask = builder.add_node("Unsqueeze", mask, axes=[axis])
    mask = mask if mask.dtype == x.dtype else add_cast(builder, mask, x.dtype)
    is_padding = builder.add_node("Sub", _make_constant(builder, 1, x.dtype), mask)
    filter_value = _make_constant(builder, builder.choose(-10000, -10000, -64), x.dtype)
    return builder.add_node("Mul", is_padding, filter_value)


def _add_encoder_attention(builder: Builder) -> None:
    """Add BERT's attention with a padding mask, after its embedding or on hidden states."""
    builder.float_dtype = FLOAT32  # The bound on a mask's bias is too wide in 16 bits.
    has_embedding, is_traced = builder.draw_bool(0.5), builder.draw_bool(0.3)
    is_dynamic = builder.draw_bool(0.75)
    x = (_add_embedding if has_embedding else _draw_hidden_states)(builder, is_dynamic)
    x = _add_normalization(builder, x)
    queries, keys, values = (
        _split_heads(builder, _add_linear(builder, x), perm, is_traced)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    divisor = _make_constant(builder, builder.choose(*[math.sqrt(_HEAD_SIZE)] * 4, 1), x.dtype)
    scores = builder.add_node("Div", builder.add_node("MatMul", queries, keys), divisor)
    scores = builder.add_node("Add", scores, _add_padding_bias(builder, x, is_dynamic))
    builder.add_node("Add", _add_attention_output(builder, scores, values, is_traced), x)


def _add_rotation(builder: Builder, heads: Value, cos: Value, sin: Value) -> Value:
    """Add a rotary embedding of `heads`, as `heads * cos + rotate_half(heads) * sin`."""
    first, second = (
        builder.add_node("Slice", heads, starts=[start], ends=[start + _HEAD_SIZE // 2], axes=[3])
        for start in (0, _HEAD_SIZE // 2)
    )
    rotated = builder.add_node("Concat", builder.add_node("Neg", second), first, axis=3)
    terms = builder.add_node("Mul", heads, cos), builder.add_node("Mul", rotated, sin)
    return builder.add_node("Add", *terms)


def _add_decoder_attention(builder: Builder) -> None:
    """Add causal attention with a cache: GPT-2's, or Llama's with rotation and one shared head."""
    x, is_llama = _draw_hidden_states(builder, is_dynamic=False), builder.draw_bool(0.5)
    (batch_size, length, _), past_length = x.shape, builder.choose(0, 2)
    if is_llama:
        widths = (_WIDTH, _HEAD_SIZE, _HEAD_SIZE)
        projections = [_add_linear(builder, x, width, has_bias=False) for width in widths]
    else:
        packed = _add_linear(builder, x, 3 * _WIDTH)
        projections = builder.add_multi_output_node(
            "Split", packed, split=[_WIDTH] * 3, axis=2, outputs=3
        )
    queries, *cached = (_split_heads(builder, y, [0, 2, 1, 3]) for y in projections)
    if is_llama:
        cos, sin = (_make_weights(builder, [1, 1, length, _HEAD_SIZE], x.dtype) for _ in range(2))
        queries, cached[0] = (_add_rotation(builder, y, cos, sin) for y in (queries, cached[0]))
    for index, new in enumerate(cached):
        if past_length:
            past = builder.make_input([*new.shape[:2], past_length, _HEAD_SIZE], x.dtype)
            new = builder.add_node("Concat", past, new, axis=2)
        shape = [batch_size, _HEAD_COUNT, *new.shape[2:]]
        cached[index] = builder.add_node("Expand", new, shape=shape) if is_llama else new
    keys = builder.add_node("Transpose", cached[0], perm=[0, 1, 3, 2])
    if is_llama:  # scaled_dot_product_attention scales both factors.
        queries, keys = (add_binary(builder, "Mul", y, _HEAD_SIZE**-0.25) for y in (queries, keys))
    scores = builder.add_node("MatMul", queries, keys)
    scores = scores if is_llama else add_binary(builder, "Div", scores, math.sqrt(_HEAD_SIZE))
    is_visible = _make_constant(builder, np.tri(length, past_length + length, past_length), BOOL)
    scores = builder.add_node("Where", is_visible, scores, _make_constant(builder, -64, x.dtype))
    builder.add_node(
        "Add", x, _add_attention_output(builder, scores, cached[1], builder.draw_bool(0.3))
    )


def _add_mlp(builder: Builder) -> None:
    """Add a residual MLP: GELU and then a layer normalisation, or SwiGLU after an RMS one."""
    x = _draw_hidden_states(builder, is_dynamic=builder.draw_bool(0.6))
    if builder.draw_bool(0.4):
        normalized = _add_normalization(builder, x, is_centered=False)
        gate, up = (_add_linear(builder, normalized, 12, has_bias=False) for _ in range(2))
        gate = builder.add_node("Mul", gate, builder.add_node("Sigmoid", gate))
        y = _add_linear(builder, builder.add_node("Mul", gate, up), has_bias=False)
        builder.add_node("Add", x, y)
        return
    y = _add_linear(builder, x, 12)
    y = builder.add_node("Gelu", y) if builder.opset >= 20 else add_gelu(builder, y)
    _add_normalization(builder, add_binary(builder, "Add", _add_linear(builder, y), x))


BLOCKS = (_add_encoder_attention, _add_decoder_attention, _add_mlp)
