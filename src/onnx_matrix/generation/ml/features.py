"""Operator generators for the ai.onnx.ml operators that encode, scale and select features."""

import math
from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.ml.operands import draw_features, draw_floats
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import FLOAT32, FLOAT64, INT32, INT64, STRING, WORDS
from onnx_matrix.reference.conditions import require

_LABEL_ENCODER = "ai.onnx.ml.LabelEncoder"
_LIST_SUFFIXES = {FLOAT32: "float", INT64: "int64", STRING: "string"}
_TENSOR_DTYPES = (FLOAT64, FLOAT64, INT32, np.dtype(np.int16))

register_generator("ai.onnx.ml.Binarizer ai.onnx.ml.Normalizer")(
    lambda builder, op: builder.add_node(op, draw_features(builder, op))
)


@register_generator("ai.onnx.ml.Scaler")
def _generate_scaler(builder: Builder, op: str) -> None:
    """Add a Scaler node, with parameters for each feature or for all."""
    x = draw_features(builder, op)
    count = builder.choose(1, x.shape[1], x.shape[1])
    builder.add_node(op, x, offset=draw_floats(builder, count), scale=draw_floats(builder, count))


@register_generator("ai.onnx.ml.Imputer")
def _generate_imputer(builder: Builder, op: str) -> None:
    """Add an Imputer node that replaces NaN, or one of its input's values."""
    x = draw_features(builder, op)
    require(x.tensor.data.size)
    count, replaced = builder.choose(1, x.shape[1]), x.tensor.data.flat[0].item()
    if not x.tensor.format.is_float:
        integers = [builder.draw_int(10, 20) for _ in range(count)]
        builder.add_node(op, x, imputed_value_int64s=integers, replaced_value_int64=replaced)
        return
    if builder.draw_bool(0.5):
        x, replaced = builder.make_input(x.shape, x.dtype, "special"), math.nan
    values, replaced = draw_floats(builder, count), float(np.float32(replaced))
    builder.add_node(op, x, imputed_value_floats=values, replaced_value_float=replaced)


@register_generator("ai.onnx.ml.ArrayFeatureExtractor")
def _generate_feature_extractor(builder: Builder, op: str) -> None:
    """Add an ArrayFeatureExtractor node, whose indices may repeat."""
    x = draw_features(builder, op)
    indices = [builder.draw_int(0, x.shape[1] - 1) for _ in range(builder.draw_int(1, 4))]
    builder.add_node(op, x, builder.make_value(indices, INT64, 0.7))


@register_generator("ai.onnx.ml.FeatureVectorizer")
def _generate_feature_vectorizer(builder: Builder, op: str) -> None:
    """Add a FeatureVectorizer node with one to three inputs."""
    x = draw_features(builder, op)
    shapes = ([x.shape[0], builder.draw_int(1, 3)] for _ in range(builder.draw_int(0, 2)))
    inputs = [x, *(builder.draw_value_like(x, shape) for shape in shapes)]
    builder.add_node(op, *inputs, inputdimensions=[item.shape[1] for item in inputs])


def _draw_keys(builder: Builder, dtype: Any, count: int) -> list[Any]:
    """Return `count` distinct values of `dtype`, most of which random inputs have too."""
    if dtype == STRING:
        candidates: list[Any] = [*WORDS, *(f"key {index}" for index in range(count - len(WORDS)))]
    else:
        candidates = [
            (number - 5) / (4 if dtype.kind == "f" else 1) for number in range(max(11, count))
        ]
    return list(np.array(builder.random.sample(candidates, count), dtype).tolist())


@register_generator("ai.onnx.ml.OneHotEncoder")
def _generate_one_hot_encoder(builder: Builder, op: str) -> None:
    """Add a OneHotEncoder node, whose input has values that are no category."""
    x = draw_features(builder, op)
    dtype = STRING if x.dtype == STRING else INT64
    categories = _draw_keys(builder, dtype, builder.draw_int(2, 8))
    builder.add_node(op, x, **{f"cats_{_LIST_SUFFIXES[dtype]}s": categories})


@register_generator("ai.onnx.ml.CategoryMapper")
def _generate_category_mapper(builder: Builder, op: str) -> None:
    """Add a CategoryMapper node, from strings to integers or back."""
    count = builder.draw_int(2, 8)
    builder.add_node(
        op,
        builder.make_input(builder.choose([5], [2, 3]), builder.choose(INT64, STRING)),
        cats_int64s=_draw_keys(builder, INT64, count),
        cats_strings=_draw_keys(builder, STRING, count),
        default_int64=builder.draw_optional(42),
        default_string=builder.draw_optional("other"),
    )


def _draw_label_dtype(builder: Builder) -> Any:
    """Return a dtype that the keys or values of a LabelEncoder may have."""
    version = builder.get_schema(_LABEL_ENCODER).version
    return builder.choose(
        INT64,
        STRING,
        *[FLOAT32] * (version > 1),
        *_TENSOR_DTYPES * (version > 3 and builder.draw_bool(0.5)),
    )


def _add_label_encoder(builder: Builder, x: Value, dtype: Any) -> Value:
    """Add a LabelEncoder of `x` to `dtype` if it has a choice, with lists or tensors as its attributes."""
    version, count = builder.get_schema(_LABEL_ENCODER).version, builder.choose(3, 6, 9, 40)
    if version == 1:
        # Of the two defaults, the one that is set selects the direction.
        default = {"default_int64": 42} if x.dtype == STRING else {"default_string": "other"}
        classes = _draw_keys(builder, STRING, count)
        return builder.add_node(_LABEL_ENCODER, x, classes_strings=classes, **default)
    attributes = dict[str, Any]()
    default_value = np.array(["other" if dtype == STRING else 42], dtype)
    for prefix, item_dtype in (("keys", x.dtype), ("values", dtype)):
        items, suffix = _draw_keys(builder, item_dtype, count), _LIST_SUFFIXES.get(item_dtype)
        if not suffix or (version > 3 and builder.draw_bool(0.15)):
            require(version > 3)
            attributes[f"{prefix}_tensor"] = np.array(items, item_dtype)
        else:
            attributes[f"{prefix}_{suffix}s"] = items
    if "values_tensor" in attributes:
        attributes["default_tensor"] = default_value
    elif builder.draw_bool(0.6):
        attributes[f"default_{_LIST_SUFFIXES[dtype]}"] = default_value.item()
    return builder.add_node(_LABEL_ENCODER, x, **attributes)


@register_generator(_LABEL_ENCODER)
def _generate_label_encoder(builder: Builder, _: str) -> None:
    """Add a LabelEncoder node on a new input."""
    shape = builder.choose([9], [3, 3])
    x = builder.make_input(shape, _draw_label_dtype(builder), "quarters")
    _add_label_encoder(builder, x, _draw_label_dtype(builder))


def add_encoder_chain(builder: Builder) -> None:
    """Add two LabelEncoder nodes in a row, which an optimiser may merge."""
    x = builder.make_input([9], builder.choose(INT64, STRING))
    for _ in range(2):
        x = _add_label_encoder(builder, x, builder.choose(INT64, STRING))
