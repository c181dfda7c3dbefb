"""Cases for the operator versions that no official case covers, derived from the specification."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from kit import ML, Case, computed, make_model, make_rng, one_node

f32: Any = np.float32
i64: Any = np.int64
X = f32([[1, -2, 4], [0.5, 3, -1]])


def generate_cases() -> Iterator[Case]:
    """Yield the cases, which are part of the `opsets` suite."""
    for op, versions, inputs, outputs, attributes in (
        *_generate_tensor_rules(),
        *_generate_random_rules(),
        *_generate_ml_rules(),
    ):
        for version in versions:
            opset = version if op.startswith(ML) else max(version, 7)
            variant = attributes.get("mode") or attributes.get("norm") or "basic"
            name = f"{op.rpartition('.')[2]}_{version}_{variant.lower()}"
            yield one_node(name, op, opset, inputs, outputs, **attributes)
    yield from _generate_distribution_cases()
    yield from _generate_container_cases()


# An operator, its versions, inputs, expected outputs and attributes.
Rule = tuple[str, list[int], list[Any], list[Any], dict[str, Any]]


def _make_strings(*texts: str) -> Any:
    return np.array(texts, dtype=object)


def _generate_tensor_rules() -> Iterator[Rule]:
    """Yield the rules for deterministic operators on tensors and sequences."""
    image = make_rng("image").standard_normal((1, 2, 4, 4)).astype(f32)
    upsampled, scales = image.repeat(2, 2).repeat(3, 3), [1.0, 1.0, 2.0, 3.0]
    yield "Upsample", [7], [image], [upsampled], {"mode": "nearest", "scales": scales}
    yield "Resize", [10], [image, f32(scales)], [upsampled], {"mode": "nearest"}
    yield "Resize", [11], [image, f32([]), f32(scales)], [upsampled], {"mode": "nearest"}
    pooled = computed("MaxPool", 12, [image], kernel_shape=[2, 2], strides=[2, 2])
    full_roi = f32([[0, 0, 0, 3, 3]])
    yield "MaxRoiPool", [1, 22], [image, full_roi], [pooled], {"pooled_shape": [2, 2]}
    # One sample in the middle of each bin of 2 by 2, at coordinates that version 10 does not shift.
    centres = image[..., 1::2, 1::2]
    bins = {"output_height": 2, "output_width": 2, "sampling_ratio": 1}
    yield "RoiAlign", [10], [image, f32([[0, 0, 4, 4]]), i64([0])], [centres], bins
    hamming = f32(25 / 46 - 21 / 46 * np.cos(2 * np.pi * np.arange(10) / 10))
    yield "HammingWindow", [17], [np.int32(10)], [hamming], {}
    pair = [X, X[:1]]
    yield "SequenceConstruct", [11], pair, [pair], {}
    yield "SequenceAt", [11], [pair, i64(-1)], [X[:1]], {}
    yield "SequenceErase", [11], [pair, i64(0)], [pair[1:]], {}
    yield "SequenceLength", [11], [pair], [i64(2)], {}
    yield "ConcatFromSequence", [11], [pair], [np.concatenate(pair)], {"axis": 0}


def _generate_random_rules() -> Iterator[Rule]:
    """Yield the rules for random operators.

    The stored outputs only give a dtype and a shape. The comparison checks the values' range.
    """
    for op, bounds in {
        "RandomNormal": {"mean": 5.0, "scale": 0.1},
        "RandomUniform": {"low": 4.0, "high": 6.0},
    }.items():
        yield op, [1, 22], [], [np.full_like(X, 5)], {"shape": X.shape, **bounds}
        yield f"{op}Like", [1, 22], [X], [np.full_like(X, 5)], bounds
    yield "Multinomial", [7, 22], [X], [np.zeros((2, 5), np.int32)], {"sample_size": 5}
    yield "Bernoulli", [15, 22], [f32([0.1, 0.5, 0.9])], [f32([0, 0, 1])], {}


def _generate_distribution_cases() -> Iterator[Case]:
    """Yield samples that are large enough to show each random operator's distribution."""
    shape = (256, 512)
    zeros, ones = np.zeros(shape, f32), np.ones(shape, f32)
    normal, uniform = {"mean": 1.5, "scale": 2.0}, {"low": -1.0, "high": 3.0}
    probabilities = np.resize(f32([0, 0.05, 0.2, 0.3, 0.5, 0.9, 1]), shape)
    logits = np.log(f32([[1, 2, 3, 10], [20, 1, 1, 8]]))
    classes = np.zeros((2, zeros.size // 2), np.int32)
    rules: list[Rule] = [
        ("RandomNormal", [1, 22], [], [zeros], {"shape": shape, **normal}),
        ("RandomNormalLike", [1, 22], [ones], [zeros], normal),
        ("RandomUniform", [1, 22], [], [zeros], {"shape": shape, **uniform}),
        ("RandomUniformLike", [1, 22], [ones], [zeros], uniform),
        ("Multinomial", [7, 22], [logits], [classes], {"sample_size": classes.shape[1]}),
        ("Bernoulli", [15, 22], [probabilities], [zeros], {}),
        ("Dropout", [12, 13, 22], [ones, f32(0.25), np.True_], [zeros, zeros != 0], {}),
    ]
    for op, versions, inputs, outputs, attributes in rules:
        for version in versions:
            name = f"{op}_{version}_distribution"
            yield one_node(name, op, max(version, 7), inputs, outputs, 0, {"runs": 2}, **attributes)


def _generate_ml_rules() -> Iterator[Rule]:
    """Yield the rules for the operators of ai.onnx.ml."""
    weights, intercepts = f32([[1, 2, 3], [-1, 0.5, 1]]), f32([0.5, -2])
    linear = {"coefficients": weights.ravel().tolist(), "intercepts": intercepts.tolist()}
    scores = X @ weights.T + intercepts
    # One stump: feature 0 at most 0.75 leads to node 1, and otherwise to node 2.
    stump = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.75, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
    }
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 2], "weights": [1.0, 0.5]}
    classes = {f"class_{key}": value for key, value in leaves.items()}
    targets = {f"target_{key}": value for key, value in leaves.items()}
    leaf_scores = f32([[0, 0, 0.5], [1, 0, 0]])
    three_class_weights = np.vstack([weights, f32([0, 4, 0])])
    svm = {
        "coefficients": three_class_weights.ravel().tolist(),
        "rho": [0.0] * 3,
        "kernel_params": [0.0] * 3,
    }
    entries = {i64(0): np.array(1.5, f32), i64(1): np.array(-2, f32)}
    rules: list[Rule] = [
        ("Scaler", [1], [X], [(X - 1) * 2], {"offset": [1.0] * 3, "scale": [2.0] * 3}),
        (
            "Imputer",
            [1],
            [X],
            [np.where(X == 4, f32(9), X)],
            {"imputed_value_floats": [9.0], "replaced_value_float": 4.0},
        ),
        ("Normalizer", [1], [abs(X)], [abs(X) / abs(X).sum(1, keepdims=True)], {"norm": "L1"}),
        ("Normalizer", [1], [abs(X)], [abs(X) / abs(X).max(1, keepdims=True)], {"norm": "MAX"}),
        ("OneHotEncoder", [1], [i64([7, 3])], [f32([[0, 1], [1, 0]])], {"cats_int64s": [3, 7]}),
        (
            "FeatureVectorizer",
            [1],
            [X, X[:, :1]],
            [np.hstack([X, X[:, :1]])],
            {"inputdimensions": [3, 1]},
        ),
        (
            "CategoryMapper",
            [1],
            [_make_strings("b", "z")],
            [i64([20, -1])],
            {"cats_strings": ["a", "b"], "cats_int64s": [10, 20]},
        ),
        (
            "LabelEncoder",
            [1],
            [_make_strings("b", "z")],
            [i64([1, -1])],
            {"classes_strings": ["a", "b"]},
        ),
        ("CastMap", [1], [entries], [f32([[1.5, -2]])], {"cast_to": "TO_FLOAT"}),
        ("DictVectorizer", [1], [entries], [f32([-2, 0, 1.5])], {"int64_vocabulary": [1, 5, 0]}),
        ("ZipMap", [1], [f32([[1.5, -2]])], [[entries]], {"classlabels_int64s": [0, 1]}),
        ("LinearRegressor", [1], [X], [scores], {"targets": 2, **linear}),
        (
            "LinearClassifier",
            [1],
            [X],
            [i64([4, 4]), scores],
            {"classlabels_ints": [4, 6], **linear},
        ),
        (
            "SVMRegressor",
            [1],
            [X],
            [X @ weights[:1].T + 1],
            svm | {"coefficients": weights[0].tolist(), "rho": [1.0]},
        ),
        (
            "SVMClassifier",
            [1],
            [X],
            [i64([4, 8]), X @ three_class_weights.T],
            {"classlabels_ints": [4, 6, 8], **svm},
        ),
        ("TreeEnsembleRegressor", [1, 3], [X], [leaf_scores], {"n_targets": 3, **stump, **targets}),
        (
            "TreeEnsembleClassifier",
            [1, 3],
            [X],
            [i64([8, 4]), leaf_scores],
            {"classlabels_int64s": [4, 6, 8], **stump, **classes},
        ),
    ]
    for op, *rest in rules:
        yield (f"{ML}.{op}", *rest)  # type: ignore[misc]


def _generate_container_cases() -> Iterator[Case]:
    """Yield the cases whose sequence and optional types cannot be inferred from their values."""
    graphs: list[tuple[str, list[int], str, list[Any], list[Any]]] = [
        ("SequenceEmpty", [11], "() => (seq(float) y) { y = SequenceEmpty() }", [], [[]]),
        (
            "Optional",
            [15, 28],
            "(float[2, 3] x) => (optional(float[2, 3]) y) { y = Optional(x) }",
            [X],
            [X],
        ),
    ]
    for op, versions, text, inputs, outputs in graphs:
        for version in versions:
            graph = onnx.parser.parse_graph(f"{op} {text}")
            yield Case(f"{op}_{version}_basic", make_model(graph, version), [(inputs, outputs)], {})
