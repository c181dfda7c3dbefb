"""Operator generators for Fourier transforms and their windows."""

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import INT32, INT64, draw_shape


@register_generator("DFT")
def _generate_dft(builder: Builder, op: str) -> None:
    """Add a DFT node with a real or complex input."""
    shape = [*draw_shape(builder.random, builder.draw_int(2, 3), False), builder.draw_int(1, 2)]
    axis = builder.draw_optional(
        builder.draw_axis_sign(builder.draw_int(1, len(shape) - 2), len(shape)), 0.7
    )
    builder.add_node(
        op,
        builder.make_random_value(shape, builder.draw_dtype(op), constant_probability=0.1),
        dft_length=builder.draw_optional(builder.draw_int(1, 9)),
        axis=axis,
    )


@register_generator("STFT")
def _generate_stft(builder: Builder, op: str) -> None:
    """Add an STFT node with a window, a frame length or both."""
    x = builder.make_random_value(
        [builder.draw_int(1, 2), builder.draw_int(4, 20), builder.choose(1, 1, 2)],
        builder.draw_dtype(op),
        constant_probability=0.1,
    )
    frame_length = builder.draw_int(1, 8)
    window = builder.draw_optional(builder.draw_value_like(x, [frame_length]))
    builder.add_node(
        op,
        x,
        frame_step=builder.draw_int(1, 5),
        window=window,
        frame_length=builder.draw_optional(frame_length, 0.5 if window else 1),
    )


register_generator("HannWindow HammingWindow BlackmanWindow")(
    lambda builder, op: builder.add_node(
        op, builder.make_value(builder.draw_int(2, 17), builder.choose(INT32, INT64), 0.5)
    )
)
