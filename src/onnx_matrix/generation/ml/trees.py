"""Operator generators for tree ensembles."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.generation.builder import Builder, Value
from onnx_matrix.generation.ml.operands import draw_features, draw_floats, draw_labels
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import FLOAT64
from onnx_matrix.reference.conditions import require
from onnx_matrix.reference.ml.forest import MEMBER_MODE, MODES
from onnx_matrix.reference.ml.scores import TRANSFORMS

Leaf = dict[int, float]  # Its weight for each target that it votes for.
_EQUAL_MODE = MODES.index("BRANCH_EQ")
# Runtimes divide the trees or the rows among threads from about these counts.
_MANY_TREES, _MANY_ROWS = 81, 130


class _Branch(NamedTuple):
    """An inner node of a tree."""

    feature: int
    mode: int  # An index into MODES.
    thresholds: list[float]  # Only MEMBER_MODE has several.
    is_missing_true: bool
    if_true: _Branch | Leaf
    if_false: _Branch | Leaf


def _draw_rows(builder: Builder, op: str) -> Value:
    """Return the input of a tree ensemble, at random with missing values."""
    x = draw_features(builder, op, builder.choose(6, 6, 9, _MANY_ROWS))
    require(x.tensor.data.size)
    if not x.tensor.format.is_float or builder.draw_bool(0.75):
        return x
    data = x.tensor.array.copy()
    data.flat[builder.draw_int(0, 2) :: 4] = math.nan
    return builder.make_value(data, constant_probability=0)


def _draw_trees(
    builder: Builder, x: Value, mode_count: int, draw_leaf: Callable[[int, int], Leaf]
) -> list[_Branch]:
    """Return trees that split at values of `x`, by one or several of the first `mode_count` modes.

    `draw_leaf` takes the index of a tree and the number of trees.
    """
    tree_count = builder.choose(1, 2, 2, 3, 4, 4, 8, _MANY_TREES if builder.draw_bool(0.3) else 2)
    modes = builder.choose([0], [builder.draw_int(0, mode_count - 1)], range(mode_count))
    max_depth, tracks_missing = (
        builder.draw_int(1, 3 if tree_count < 8 else 1),
        builder.draw_bool(0.5),
    )
    columns = np.nan_to_num(x.tensor.data.astype(np.float32)).T.tolist()

    def draw_branch(tree_index: int, depth: int) -> _Branch:
        feature, mode = builder.draw_int(0, len(columns) - 1), builder.choose(*modes)
        thresholds = builder.random.choices(columns[feature], k=3)
        if_true, if_false = (
            draw_branch(tree_index, depth + 1)
            if depth < max_depth and builder.draw_bool(0.6)
            else draw_leaf(tree_index, tree_count)
            for _ in range(2)
        )
        is_missing_true = tracks_missing and builder.draw_bool(0.5)
        branch = _Branch(feature, mode, thresholds, is_missing_true, if_true, if_false)
        if mode == _EQUAL_MODE and builder.draw_bool(0.5):
            # Converters write a set of categories as a chain of tests with equal true branches.
            branch = branch._replace(if_false=branch._replace(thresholds=thresholds[1:2]))
        return branch if mode == MEMBER_MODE else branch._replace(thresholds=thresholds[:1])

    return [draw_branch(index, 1) for index in range(tree_count)]


def _encode_by_id(builder: Builder, op: str, x: Value, trees: list[_Branch]) -> dict[str, Any]:
    """Return the attributes of a classifier or a regressor `op` for `trees`."""
    attributes = defaultdict[str, Any](list)
    prefix = "class" if op.endswith("Classifier") else "target"
    for tree_id, root in enumerate(trees):
        nodes: list[_Branch | Leaf] = [root]
        for node_id, node in enumerate(nodes):
            fields: dict[str, Any] = {"treeids": tree_id, "nodeids": node_id}
            if isinstance(node, _Branch):
                fields |= {
                    "modes": MODES[node.mode],
                    "featureids": node.feature,
                    "values": node.thresholds[0],
                }
                fields |= {"truenodeids": len(nodes), "falsenodeids": len(nodes) + 1}
                fields["missing_value_tracks_true"] = int(node.is_missing_true)
                nodes += [node.if_true, node.if_false]
            else:
                for target, weight in node.items():
                    for name, value in (fields | {"ids": target, "weights": weight}).items():
                        attributes[f"{prefix}_{name}"].append(value)
                fields |= {"modes": "LEAF", "featureids": 0, "values": 0.0}
                fields |= {"truenodeids": 0, "falsenodeids": 0, "missing_value_tracks_true": 0}
            for name, value in fields.items():
                attributes[f"nodes_{name}"].append(value)
    if not any(attributes["nodes_missing_value_tracks_true"]):
        del attributes["nodes_missing_value_tracks_true"]
    if x.dtype == FLOAT64 and builder.get_schema(op).version >= 3 and builder.draw_bool(0.6):
        for name in ("nodes_values", f"{prefix}_weights"):
            attributes[f"{name}_as_tensor"] = np.array(attributes.pop(name))
    return attributes


def _encode_by_index(trees: list[_Branch], dtype: Any) -> dict[str, Any]:
    """Return the attributes of a TreeEnsemble of `dtype` for `trees`, with one vote per leaf."""
    attributes, branches = defaultdict[str, Any](list), list[_Branch]()

    def index_node(node: _Branch | Leaf) -> int:
        """Append `node` and its descendants, and return its index among the branches or leaves."""
        if not isinstance(node, _Branch):
            ((target, weight),) = node.items()
            attributes["leaf_targetids"].append(target)
            attributes["leaf_weights"].append(weight)
            return len(attributes["leaf_weights"]) - 1
        branches.append(node)
        index = len(branches) - 1
        for outcome in ("true", "false"):
            attributes[f"nodes_{outcome}nodeids"].append(0)
        for outcome, child in (("true", node.if_true), ("false", node.if_false)):
            attributes[f"nodes_{outcome}nodeids"][index] = index_node(child)
        return index

    roots = [*map(index_node, trees)]
    members = [
        x for node in branches if node.mode == MEMBER_MODE for x in (*node.thresholds, math.nan)
    ]
    return attributes | {
        "tree_roots": roots,
        "leaf_weights": np.array(attributes["leaf_weights"], dtype),
        "membership_values": np.array(members, dtype) if members else None,
        "nodes_featureids": [node.feature for node in branches],
        "nodes_modes": np.array([node.mode for node in branches], np.uint8),
        "nodes_splits": np.array([node.thresholds[0] for node in branches], dtype),
        "nodes_missing_value_tracks_true": [int(node.is_missing_true) for node in branches],
        "nodes_trueleafs": [int(not isinstance(node.if_true, _Branch)) for node in branches],
        "nodes_falseleafs": [int(not isinstance(node.if_false, _Branch)) for node in branches],
    }


def _draw_probability(builder: Builder, tree_count: int) -> float:
    """Return a leaf's weight in a random forest: a probability divided by `tree_count`."""
    return float(np.float32(builder.draw_int(0, 37) / 37 / tree_count))


def _draw_margin(builder: Builder) -> float:
    """Return a leaf's weight in gradient boosting."""
    return builder.draw_int(-64, 64) / 64


@register_generator("ai.onnx.ml.TreeEnsembleClassifier")
def _generate_tree_classifier(builder: Builder, op: str) -> None:
    """Add a random forest or a boosted classifier. A binary one may have a single score."""
    x, class_count = _draw_rows(builder, op), builder.choose(2, 2, 2, 3, 4)
    score_count = 1 if class_count == 2 and builder.draw_bool(0.7) else class_count
    is_forest = builder.draw_bool(0.5)

    def draw_leaf(tree_index: int, tree_count: int) -> Leaf:
        if is_forest:
            return {index: _draw_probability(builder, tree_count) for index in range(score_count)}
        return {tree_index % score_count: _draw_margin(builder)}

    attributes = _encode_by_id(builder, op, x, _draw_trees(builder, x, MEMBER_MODE, draw_leaf))
    if not is_forest and builder.draw_bool(0.6):
        attributes["base_values"] = draw_floats(builder, score_count, "normal")
    transforms = (
        ("NONE", "NONE", None) if is_forest else ("NONE", "LOGISTIC", "LOGISTIC", "SOFTMAX")
    )
    if builder.draw_bool(0.85):
        attributes["post_transform"] = builder.choose(*transforms)
    labels = draw_labels(builder, class_count, "classlabels_int64s")
    builder.add_node(op, x, outputs=2, **labels, **attributes)


@register_generator("ai.onnx.ml.TreeEnsembleRegressor")
def _generate_tree_regressor(builder: Builder, op: str) -> None:
    """Add a TreeEnsembleRegressor node, whose leaves vote for each of one to three targets."""
    x, targets = _draw_rows(builder, op), range(builder.choose(1, 1, 2, 3))
    trees = _draw_trees(
        builder, x, MEMBER_MODE, lambda *_: {index: _draw_margin(builder) for index in targets}
    )
    builder.add_node(
        op,
        x,
        n_targets=len(targets),
        aggregate_function=builder.choose(None, "SUM", "AVERAGE", "MIN", "MAX"),
        base_values=builder.draw_optional(draw_floats(builder, len(targets))),
        **_encode_by_id(builder, op, x, trees),
    )


@register_generator("ai.onnx.ml.TreeEnsemble")
def _generate_tree_ensemble(builder: Builder, op: str) -> None:
    """Add a TreeEnsemble node, each of whose trees votes for one of up to three targets."""
    x, target_count = _draw_rows(builder, op), builder.choose(1, 1, 2, 3)
    trees = _draw_trees(
        builder, x, len(MODES), lambda index, _: {index % target_count: _draw_margin(builder)}
    )
    builder.add_node(
        op,
        x,
        n_targets=min(target_count, len(trees)),
        aggregate_function=builder.draw_optional(builder.draw_int(0, 3)),
        post_transform=builder.draw_optional(builder.draw_int(0, len(TRANSFORMS) - 1)),
        **_encode_by_index(trees, x.dtype),
    )
