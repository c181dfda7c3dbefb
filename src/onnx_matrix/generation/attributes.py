"""The candidate values of the attributes that do not depend on shapes."""

from typing import Any

_BOOLEAN_ATTRIBUTES = (
    *("keepdims", "select_last_index", "noop_with_empty_axes", "exclusive", "reverse", "upper"),
    *("largest", "fmod", "ceil_mode", "count_include_pad", "storage_order", "align_corners"),
    *("detect_negative", "detect_positive", "periodic", "inverse", "onesided", "interleaved"),
    *("is_causal", "linear_before_reset", "exclude_outside", "Unique.sorted"),
    *("is_case_sensitive", "unidirectional", "rotary_interleaved"),
)
_LOSS_REDUCTIONS = ("none", "sum", "mean")
_SCATTER_REDUCTIONS = ("none", "add", "add", "mul", "max", "min")

# Keyed by `name` or `Operator.name`; the latter takes precedence. A repeat weights a value.
ATTRIBUTE_CHOICES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_BOOLEAN_ATTRIBUTES, (0, 1, 1)),
    "alpha": (0.5, 2.0, 0.25, 1.0, -1.0, 0.0, 1.5),
    "beta": (0.5, 2.0, 1.0, 0.0, -1.0),
    "gamma": (0.5, 2.0),
    "Celu.alpha": (0.5, 2.0),
    "LRN.alpha": (0.5, 0.01),
    "LRN.beta": (0.5, 1.0, 0.75),
    "LRN.bias": (0.5, 2.0),
    "LRN.size": (1, 2, 3, 3, 4, 5),
    "Shrink.bias": (0.0, 1.0, 1.5),
    "lambd": (0.0, 1.0, 1.5),
    "epsilon": (1e-5, 1e-2, 0.5),
    "momentum": (0.5, 0.25),
    "approximate": ("none", "tanh"),
    "BitShift.direction": ("LEFT", "RIGHT"),
    "p": (1, 2, 3),
    "EyeLike.k": (-2, -1, 0, 1, 5),
    "Shape.start": (0, 1, -1, -9, 9),
    "Shape.end": (1, 2, -1, 9),
    "Pad.mode": ("constant", "reflect", "edge"),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "SpaceToDepth.mode": ("DCR", "CRD"),
    "TensorScatter.mode": ("linear", "circular"),
    "ScatterND.reduction": _SCATTER_REDUCTIONS,
    "ScatterElements.reduction": _SCATTER_REDUCTIONS,
    "NegativeLogLikelihoodLoss.reduction": _LOSS_REDUCTIONS,
    "SoftmaxCrossEntropyLoss.reduction": _LOSS_REDUCTIONS,
    "ignore_index": (0, 1, -1),
    "padding_mode": ("zeros", "border", "reflection"),
    "cubic_coeff_a": (-0.5, -0.75),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "extrapolation_value": (2.0, -1.5),
    "clip": (0.5, 2.0, 8.0),
    "Attention.scale": (0.5, 0.125),
    "reduction_scale": (0.5, 0.25),
    "case_change_action": ("LOWER", "UPPER", "NONE"),
    "post_transform": ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"),
    "norm": ("MAX", "L1", "L2"),
    "threshold": (0.5, -1.0, 1.0),
    "metric": ("sqeuclidean", "euclidean"),
    "com.microsoft.GatedRMSNorm.activation": ("silu", "swish", "sigmoid"),
    "output_datatype": (1, 1, 11, 10),
}
