"""Operator generators for classification losses."""

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.registry import make_indices, register_generator


@register_generator("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _generate_loss(builder: Builder, op: str) -> None:
    """Add a classification loss with valid labels, and at random class weights."""
    x = builder.draw_operand(op, 2, 4)
    labels = make_indices(builder, (x.shape[0], *x.shape[2:]), x.shape[1])
    labels = builder.make_value(labels.tensor.data % max(1, x.shape[1]), labels.dtype, 0.3)
    output_count = builder.draw_int(1, 1 + op.startswith("Softmax"))
    builder.add_node(
        op,
        x,
        labels,
        builder.draw_optional(builder.draw_value_like(x, x.shape[1:2], "positive")),
        outputs=output_count,
    )
