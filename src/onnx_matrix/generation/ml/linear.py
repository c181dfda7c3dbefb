"""Operator generators for linear models and support vector machines."""

from typing import Any

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.ml.operands import draw_features, draw_floats, draw_labels
from onnx_matrix.generation.registry import register_generator


@register_generator("ai.onnx.ml.LinearRegressor ai.onnx.ml.LinearClassifier")
def _generate_linear_model(builder: Builder, op: str) -> None:
    """Add a linear model with one to four scores. A classifier with one score has two classes."""
    x, score_count = draw_features(builder, op), builder.draw_int(1, 4)
    builder.add_node(
        op,
        x,
        coefficients=draw_floats(builder, score_count * x.shape[1]),
        intercepts=draw_floats(builder, score_count, "normal"),
        targets=score_count,
        outputs=1 + op.endswith("Classifier"),
        **draw_labels(builder, max(2, score_count), "classlabels_ints"),
    )


def _draw_kernel(builder: Builder, vector_count: int, feature_count: int) -> dict[str, Any]:
    """Return the attributes for a kernel and `vector_count` support vectors."""
    gamma, offset, degree = (
        builder.choose(0.25, 0.5),
        builder.choose(0.0, 1.0),
        builder.choose(2.0, 3.0),
    )
    return {
        "kernel_type": builder.choose("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [gamma, offset, degree],
        "support_vectors": draw_floats(builder, vector_count * feature_count),
    }


@register_generator("ai.onnx.ml.SVMRegressor")
def _generate_svm_regressor(builder: Builder, op: str) -> None:
    """Add an SVMRegressor node: linear, with support vectors, or for outlier detection."""
    x, vector_count = draw_features(builder, op), builder.choose(0, 1, 3, 5)
    builder.add_node(
        op,
        x,
        coefficients=draw_floats(builder, vector_count or x.shape[1]),
        rho=draw_floats(builder, 1, "normal"),
        n_supports=vector_count,
        one_class=builder.draw_optional(1, 0.2),
        **_draw_kernel(builder, vector_count, x.shape[1])
        if vector_count
        else {"kernel_type": "LINEAR", "kernel_params": [0.0] * 3},
    )


@register_generator("ai.onnx.ml.SVMClassifier")
def _generate_svm_classifier(builder: Builder, op: str) -> None:
    """Add an SVMClassifier node with a decision function for each pair of its classes."""
    x, class_count = draw_features(builder, op, max_rows=4), builder.choose(2, 3, 3, 4)
    vector_counts = [builder.draw_int(1, 3) for _ in range(class_count)]
    builder.add_node(
        op,
        x,
        coefficients=draw_floats(builder, (class_count - 1) * sum(vector_counts)),
        rho=draw_floats(builder, class_count * (class_count - 1) // 2, "normal"),
        vectors_per_class=vector_counts,
        outputs=2,
        **_draw_kernel(builder, sum(vector_counts), x.shape[1]),
        **draw_labels(builder, class_count, "classlabels_ints"),
    )
