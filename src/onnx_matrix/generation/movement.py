"""Operator generators for operators that reshape, concatenate, slice and index."""

import math
from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.registry import make_indices, register_generator
from onnx_matrix.generation.values import BOOL, FLOAT32, INT32, INT64, draw_shape
from onnx_matrix.reference.conditions import require

_INT64_MAX = 2**63 - 1


def add_reshape(builder: Builder, x: Value) -> Value:
    """Add a Reshape of `x` that merges, swaps, inserts or splits axes, at random with 0 and -1."""
    sizes = list(x.shape)
    for _ in range(builder.draw_int(1, 2)):
        index, change = (
            builder.draw_int(0, len(sizes)),
            builder.choose("merge", "merge", "swap", "insert", "split"),
        )
        adjacent_sizes = sizes[index : index + 2]
        if change == "split" and adjacent_sizes and adjacent_sizes[0] % 2 == 0:
            sizes[index : index + 1] = [2, adjacent_sizes[0] // 2]
        else:
            sizes[index : index + 2] = {
                "merge": [math.prod(adjacent_sizes)],
                "swap": adjacent_sizes[::-1],
            }.get(change, [1, *adjacent_sizes])
    allowzero = (
        builder.draw_optional(1, 0.9 if 0 in sizes else 0.2) if builder.opset >= 14 else None
    )
    if not allowzero:
        sizes = [
            0 if x.shape[index : index + 1] == (size,) and builder.draw_bool(0.3) else size
            for index, size in enumerate(sizes)
        ]
    if sizes and builder.draw_bool(0.4) and 0 not in x.shape:
        sizes[builder.draw_int(0, len(sizes) - 1)] = -1
    return builder.add_node("Reshape", x, shape=sizes, allowzero=allowzero)


def add_transpose(builder: Builder, x: Value) -> Value:
    """Add a Transpose of `x` with the default, the identity, a common or a random permutation."""
    require(x.rank)
    order = list(range(x.rank))
    perm = builder.choose(
        *(
            None,
            order,
            [*order[:-2], *order[-2:][::-1]],
            [*order[1:], 0],
            [0, *order[2:], 1][: x.rank],
        ),
        *[builder.random.sample(order, x.rank)] * 3,
    )
    return builder.add_node("Transpose", x, perm=perm)


register_generator("Reshape")(lambda builder, op: add_reshape(builder, builder.draw_operand(op)))
register_generator("Transpose")(
    lambda builder, op: add_transpose(builder, builder.draw_operand(op, 1))
)


@register_generator("Flatten Softmax LogSoftmax Hardmax ArgMax ArgMin LpNormalization Unique")
def _generate_axis_operator(builder: Builder, op: str) -> None:
    """Add an `op` node with one input and an optional `axis` attribute."""
    x = builder.draw_operand(op, 1)
    axis = (
        x.rank
        if op == "Flatten" and builder.draw_bool(0.2)
        else builder.draw_optional(builder.draw_axis(x.rank), 0.8)
    )
    builder.add_node(op, x, axis=axis, outputs=builder.draw_int(1, 4) if op == "Unique" else 1)


@register_generator("Squeeze")
def _generate_squeeze(builder: Builder, op: str) -> None:
    """Add a Squeeze node for some axes of size 1, or without `axes` for all of them."""
    x = builder.draw_operand(op, 1)
    unit_axes = [
        builder.draw_axis_sign(axis, x.rank)
        for axis, size in enumerate(x.shape)
        if size == 1 and builder.draw_bool(0.8)
    ]
    builder.add_node(op, x, axes=unit_axes or None)


@register_generator("Unsqueeze")
def _generate_unsqueeze(builder: Builder, op: str) -> None:
    """Add an Unsqueeze node that inserts one or two axes."""
    x = builder.draw_operand(op, 0, 4)
    rank = x.rank + (count := builder.draw_int(1, 2))
    builder.add_node(
        op,
        x,
        axes=[
            builder.draw_axis_sign(axis, rank) for axis in builder.random.sample(range(rank), count)
        ],
    )


@register_generator("Expand")
def _generate_expand(builder: Builder, op: str) -> None:
    """Add an Expand node, whose shape may have a higher or lower rank than its input."""
    x = builder.draw_operand(op, 0, 4)
    target_shape = [
        builder.choose(1, 3, 2, 2, 0) if size == 1 else builder.choose(1, size)
        for size in (1, *x.shape)
    ]
    builder.add_node(op, x, shape=target_shape[builder.choose(0, 0, 1, 1, 2) :])


@register_generator("Tile")
def _generate_tile(builder: Builder, op: str) -> None:
    """Add a Tile node, occasionally with a repeat count of 0."""
    x = builder.draw_operand(op, 1)
    builder.add_node(
        op,
        x,
        repeats=[
            builder.choose(1, 1, 1, 2, 2, 3, 0 if builder.draw_bool(0.2) else 1) for _ in x.shape
        ],
    )


def replace_dim(shape: tuple[int, ...], axis: int, size: int) -> list[int]:
    """Return a copy of `shape` with `size` at `axis`."""
    sizes = list(shape)
    sizes[axis] = size
    return sizes


@register_generator("Concat")
def _generate_concat(builder: Builder, op: str) -> None:
    """Add a Concat node with one to three inputs, which may be empty."""
    x = builder.draw_operand(op, 1)
    axis = builder.draw_axis(x.rank)
    others = [
        builder.draw_value_like(
            x, replace_dim(x.shape, axis, builder.choose(0, 1, 2, x.shape[axis]))
        )
        for _ in range(builder.draw_int(0, 2))
    ]
    builder.add_node(op, *builder.random.sample([x, *others], 1 + len(others)), axis=axis)


@register_generator("Split")
def _generate_split(builder: Builder, op: str) -> None:
    """Add a Split node with one to three outputs, of explicit or equal sizes."""
    x, output_count = builder.draw_operand(op, 1), builder.draw_int(1, 3)
    axis = builder.draw_axis(x.rank)
    split_points = sorted(builder.draw_int(0, x.shape[axis]) for _ in range(output_count - 1))
    sizes = builder.draw_optional(np.diff([0, *split_points, x.shape[axis]]).tolist(), 0.6)
    builder.add_node(
        op,
        x,
        split=sizes,
        axis=axis,
        outputs=output_count,
        num_outputs=None if sizes else output_count,
    )


def add_slice(builder: Builder, x: Value) -> Value:
    """Add a Slice of `x` with random axes, steps and bounds, which may be out of range."""
    axes, starts, ends, steps = builder.draw_axes(x.rank), [], [], []
    for size in (x.shape[axis] for axis in axes):
        steps.append(builder.choose(1, 1, 1, 2, 3, -1, -1, -2) if builder.opset >= 10 else 1)
        low = builder.choose(0, 0, builder.draw_int(-size, size // 2), -_INT64_MAX)
        high = builder.choose(
            _INT64_MAX, 2**31 - 1, size, builder.draw_int(size // 2, size + 1), -1
        )
        starts.append(low if steps[-1] > 0 else high)
        ends.append(high if steps[-1] > 0 else low)
    explicit_steps = steps if set(steps) != {1} or builder.draw_bool(0.4) else None
    explicit_axes = None if axes == list(range(len(axes))) and builder.draw_bool(0.5) else axes
    return builder.add_node(
        "Slice", x, starts=starts, ends=ends, axes=explicit_axes, steps=explicit_steps
    )


register_generator("Slice")(lambda builder, op: add_slice(builder, builder.draw_operand(op, 1)))


def add_pad(builder: Builder, x: Value, pads: list[int], **parameters: Any) -> Value:
    """Add a Pad of `x` by `pads`, with a random fill value, and a random mode unless specified."""
    fill_number = builder.choose(None, None, 0, 2)
    if builder.opset >= 19 and builder.draw_bool(0.15):
        parameters.setdefault("mode", "wrap")
    fill_value = None if fill_number is None else builder.make_value(fill_number, x.dtype)
    return builder.add_node(
        "Pad",
        x,
        pads=pads,
        value=None if fill_number is None else float(fill_number),
        constant_value=fill_value,
        **parameters,
    )


@register_generator("Pad")
def _generate_pad(builder: Builder, op: str) -> None:
    """Add a Pad node, whose pads may be negative or as long as the axis."""
    x = builder.draw_operand(op, 1, 4)
    axes = builder.draw_optional(builder.draw_axes(x.rank), 0.4) if builder.opset >= 18 else None
    sizes = [x.shape[axis] for axis in axes or range(x.rank)]
    if builder.draw_bool(0.15):  # A shift, which may crop the entire input.
        begin_pads = [builder.choose(0, size, -size, 1) for size in sizes]
        add_pad(builder, x, [*begin_pads, *(-pad for pad in begin_pads)], axes=axes, mode=None)
    else:
        add_pad(
            builder,
            x,
            [builder.choose(0, 0, 0, 1, 1, 2, size, -1) for size in sizes * 2],
            axes=axes,
        )


@register_generator("CenterCropPad")
def _generate_center_crop_pad(builder: Builder, op: str) -> None:
    """Add a CenterCropPad node for some or all axes."""
    x = builder.draw_operand(op, 1, 4)
    axes = builder.draw_optional(builder.draw_axes(x.rank))
    builder.add_node(op, x, shape=[builder.draw_int(1, 5) for _ in axes or x.shape], axes=axes)


register_generator("Trilu")(
    lambda builder, op: builder.add_node(
        op, builder.draw_operand(op, 2), k=builder.draw_optional(builder.draw_int(-4, 4), 0.7)
    )
)


@register_generator("DepthToSpace SpaceToDepth")
def _generate_block_rearrangement(builder: Builder, op: str) -> None:
    """Add a DepthToSpace or SpaceToDepth node whose input shape suits its block size."""
    block_size = builder.choose(1, 2, 2, 3)
    factors = (
        (1, block_size * block_size, 1, 1)
        if op == "DepthToSpace"
        else (1, 1, block_size, block_size)
    )
    shape = [builder.draw_int(1, 3) * factor for factor in factors]
    builder.add_node(
        op,
        builder.make_random_value(shape, builder.draw_dtype(op), constant_probability=0.05),
        blocksize=block_size,
    )


@register_generator("ReverseSequence")
def _generate_reverse_sequence(builder: Builder, op: str) -> None:
    """Add a ReverseSequence node, batch-major or time-major."""
    x, batch_axis = builder.draw_operand(op, 2), builder.draw_int(0, 1)
    lengths = [builder.draw_int(1, x.shape[1 - batch_axis]) for _ in range(x.shape[batch_axis])]
    builder.add_node(
        op,
        x,
        builder.make_value(lengths, INT64, 0.5),
        batch_axis=batch_axis,
        time_axis=1 - batch_axis,
    )


@register_generator("Gather")
def _generate_gather(builder: Builder, op: str) -> None:
    """Add a Gather node with indices of rank 0 to 2."""
    x = builder.draw_operand(op, 1, 4)
    axis, shape = (
        builder.draw_axis(x.rank),
        builder.choose((), (), (1,), (3,), (2, 2), (0,), (1, 2)),
    )
    builder.add_node(op, x, make_indices(builder, shape, x.shape[axis]), axis=axis)


@register_generator("GatherElements ScatterElements Scatter")
def _generate_gather_scatter_elements(builder: Builder, op: str) -> None:
    """Add a gather or scatter whose indices have the rank of its data."""
    x = builder.draw_operand(op, 1, 4)
    axis = builder.draw_axis(x.rank)
    shape = replace_dim(
        tuple(builder.choose(size, size, builder.draw_int(1, size)) for size in x.shape),
        axis,
        builder.choose(1, 1, 2, 3),
    )
    updates = [] if op == "GatherElements" else [builder.draw_value_like(x, shape)]
    builder.add_node(
        op,
        x,
        make_indices(builder, shape, x.shape[axis]),
        *updates,
        axis=axis,
        **_draw_scatter_reduction(builder),
    )


def _draw_scatter_reduction(builder: Builder) -> dict[str, Any]:
    """Return a `reduction` parameter that is valid before opset 18, or {} from then on."""
    return {} if builder.opset >= 18 else {"reduction": builder.choose(None, "add", "mul")}


@register_generator("GatherND ScatterND")
def _generate_gather_scatter_nd(builder: Builder, op: str) -> None:
    """Add a GatherND or ScatterND node with random index tuples."""
    x = builder.draw_operand(op, 1, 4)
    batch_dims = builder.draw_int(0, x.rank - 1) if op == "GatherND" and builder.opset >= 12 else 0
    indexed_dims = x.shape[batch_dims : builder.draw_int(batch_dims + 1, x.rank)]
    leading_dims = (*x.shape[:batch_dims], *builder.choose((), (1,), (2,), (3,), (2, 2)))
    require(math.prod(leading_dims) < 1000)
    index_tuples = [
        [builder.draw_int(-size * builder.draw_bool(0.3), size - 1) for size in indexed_dims]
        for _ in range(math.prod(leading_dims))
    ]
    index_value = builder.make_value(
        np.reshape(index_tuples, (*leading_dims, len(indexed_dims))), INT64, 0.6
    )
    updates = (
        []
        if op == "GatherND"
        else [builder.draw_value_like(x, (*leading_dims, *x.shape[len(indexed_dims) :]))]
    )
    builder.add_node(
        op,
        x,
        index_value,
        *updates,
        batch_dims=batch_dims or None,
        **_draw_scatter_reduction(builder),
    )


@register_generator("TensorScatter")
def _generate_tensor_scatter(builder: Builder, op: str) -> None:
    """Add a TensorScatter node, at random with write indices."""
    x = builder.draw_operand(op, 2, 4)
    axis = builder.draw_int(1, x.rank - 1)
    update = builder.draw_value_like(
        x, replace_dim(x.shape, axis, builder.draw_int(1, x.shape[axis]))
    )
    write_indices = builder.draw_optional(
        [builder.draw_int(0, x.shape[axis] - 1) for _ in range(x.shape[0])], 0.8
    )
    builder.add_node(
        op, x, update, write_indices=write_indices, axis=builder.draw_axis_sign(axis, x.rank)
    )


@register_generator("Compress")
def _generate_compress(builder: Builder, op: str) -> None:
    """Add a Compress node, whose condition may be shorter than the axis."""
    x = builder.draw_operand(op, 1)
    axis = builder.draw_optional(builder.draw_axis(x.rank), 0.7)
    size = math.prod(x.shape) if axis is None else x.shape[axis]
    builder.add_node(
        op,
        x,
        builder.make_random_value([builder.choose(size, builder.draw_int(1, size))], BOOL),
        axis=axis,
    )


@register_generator("OneHot")
def _generate_one_hot(builder: Builder, op: str) -> None:
    """Add a OneHot node, whose indices may be out of range."""
    shape, depth = draw_shape(builder.random, builder.draw_int(1, 2)), builder.draw_int(1, 4)
    index_value = make_indices(
        builder, shape, depth + builder.draw_bool(0.3), builder.choose(INT64, INT64, INT32, FLOAT32)
    )
    values = builder.make_random_value([2], builder.draw_dtype(op, 2))
    builder.add_node(
        op,
        index_value,
        builder.make_value(depth, builder.choose(INT64, FLOAT32, index_value.dtype)),
        values,
        axis=builder.draw_optional(builder.draw_axis(len(shape) + 1)),
    )
