"""Operator generators for resizing and sampling."""

from typing import Any

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.layers.windows import draw_image
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import FLOAT32


@register_generator("Resize Upsample")
def _generate_resize(builder: Builder, op: str) -> None:
    """Add a Resize or Upsample node with random modes, and either scales or sizes."""
    x = (
        draw_image(builder, op)
        if builder.is_large or builder.draw_bool(0.7)
        else builder.draw_operand(op, 1, 4)
    )
    resized_axes = range(2 if x.rank >= 3 and builder.draw_bool(0.85) else 0, x.rank)
    if builder.opset < 11:
        scales = [
            float(builder.draw_int(1, 3) if axis in resized_axes else 1) for axis in range(x.rank)
        ]
        builder.add_node(
            op, x, scales=scales if builder.opset < 9 else builder.make_value(scales, FLOAT32)
        )
        return
    coordinate_mode = builder.choose(
        *(None, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "asymmetric"),
        *("tf_crop_and_resize", "half_pixel_symmetric" if builder.opset >= 19 else None),
    )
    mode, is_opset_18_or_later = (
        builder.choose(None, "nearest", "linear", "linear", "cubic"),
        builder.opset >= 18,
    )
    axes = (
        builder.random.sample(resized_axes, len(resized_axes))
        if is_opset_18_or_later and builder.draw_bool(0.4)
        else None
    )
    listed_axes, omitted_input = (
        axes or range(x.rank),
        None if builder.opset >= 13 else builder.make_value([], FLOAT32, 1),
    )
    attributes: dict[str, Any] = {"roi": omitted_input, "scales": omitted_input}
    if coordinate_mode == "tf_crop_and_resize":
        starts = [
            builder.choose(0, 0.125, -0.25, 0.375) if axis in resized_axes else 0
            for axis in listed_axes
        ]
        ends = [
            builder.choose(1, 0.625, 1.25) if axis in resized_axes else 1 for axis in listed_axes
        ]
        attributes["roi"] = builder.make_value(starts + ends, FLOAT32)
    if coordinate_mode == "tf_crop_and_resize" or builder.draw_bool(0.5):
        attributes["sizes"] = [
            builder.draw_int(1, 9) if axis in resized_axes else x.shape[axis]
            for axis in listed_axes
        ]
        attributes["keep_aspect_ratio_policy"] = (
            builder.draw_optional(builder.choose("not_larger", "not_smaller")) if axes else None
        )
    else:
        scales = [
            builder.choose(0.5, 1, 2, 2, 1.5, 3, 0.75, 1.25) if axis in resized_axes else 1
            for axis in listed_axes
        ]
        attributes["scales"] = builder.make_value(scales, FLOAT32)
    if mode in ("linear", "cubic"):
        attributes |= {"antialias": builder.draw_optional(1, 0.3), "nearest_mode": None}
    if mode != "cubic":
        attributes |= {
            "cubic_coeff_a": None,
            "exclude_outside": builder.draw_optional(1)
            if is_opset_18_or_later and attributes.get("antialias")
            else None,
        }
    signed_axes = axes and [builder.draw_axis_sign(axis, x.rank) for axis in axes]
    builder.add_node(
        op,
        x,
        mode=mode,
        coordinate_transformation_mode=coordinate_mode,
        axes=signed_axes,
        **attributes,
    )


@register_generator("GridSample")
def _generate_grid_sample(builder: Builder, op: str) -> None:
    """Add a GridSample node, with the mode names of the builder's opset."""
    x = draw_image(builder, op, 4 if builder.opset < 20 or builder.draw_bool(0.75) else 5)
    grid = builder.draw_value_like(
        x,
        [x.shape[0], *(builder.draw_int(1, 3) for _ in x.shape[2:]), x.rank - 2],
        builder.choose("unit", "normal", "quarters"),
    )
    prefix = "bi" * (builder.opset < 20)
    builder.add_node(
        op, x, grid, mode=builder.choose(None, f"{prefix}linear", "nearest", f"{prefix}cubic")
    )


@register_generator("AffineGrid")
def _generate_affine_grid(builder: Builder, op: str) -> None:
    """Add a 2-D or 3-D AffineGrid node."""
    size = [builder.draw_int(1, 4) for _ in range(builder.draw_int(4, 5))]
    builder.add_node(
        op,
        builder.make_random_value(
            [size[0], len(size) - 2, len(size) - 1],
            builder.draw_dtype(op),
            constant_probability=0.1,
        ),
        size=size,
    )
