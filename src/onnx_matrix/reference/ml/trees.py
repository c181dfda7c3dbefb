"""TreeEnsemble, TreeEnsembleClassifier and TreeEnsembleRegressor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..conditions import is_bounding, leave_open, require
from ..registry import get_schema, operator
from ..simulation import Array, compute_once, get_simulation
from ..tensor import Tensor, make_rounded_tensor
from .forest import MEMBER_MODE, MODES, Forest, make_pair_keys
from .operands import FLOAT32, get_node_state, select_labels
from .ranking import compare_scores, find_top_scores
from .scores import TRANSFORMS, apply_transform, expand_binary_score

Attributes = Mapping[str, Any]
# In the order of TreeEnsemble's enumeration.
_AGGREGATE_FUNCTIONS = ("AVERAGE", "SUM", "MIN", "MAX")
_LEAF_MODE = -1
_MODE_CODES = {name: code for code, name in enumerate(MODES[:MEMBER_MODE])} | {"LEAF": _LEAF_MODE}
_MARGIN_DEVIATIONS = 8  # A sample's score and a runtime's differ by fewer standard deviations.


@operator("ai.onnx.ml.TreeEnsemble", accepts_nan=True, is_discontinuous=True)
def tree_ensemble(
    x: Tensor, aggregate_function: int = 1, post_transform: int = 0, **attributes: Any
) -> Tensor:
    require(aggregate_function >= 0 and post_transform >= 0 and x.format.is_float)
    _check_attribute_names(attributes, "TreeEnsemble", 5)
    forest = _ensure_forest(_build_indexed_forest, attributes)
    scores = _compute_scores(x, forest, _AGGREGATE_FUNCTIONS[aggregate_function])[0]
    return apply_transform(scores.as_type(x.dtype), TRANSFORMS[post_transform])


@operator("ai.onnx.ml.TreeEnsembleRegressor", accepts_nan=True, is_discontinuous=True)
def tree_ensemble_regressor(
    x: Tensor,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Tensor:
    _check_attribute_names(attributes, "TreeEnsembleRegressor", 3)
    forest = _ensure_forest(_build_keyed_forest, attributes, "target", n_targets)
    base_values = _read_floats(attributes, "base_values")
    require(len(base_values) in (0, n_targets))
    scores = _compute_scores(x, forest, aggregate_function, base_values)[0]
    return apply_transform(scores.as_type(FLOAT32), post_transform)


@operator("ai.onnx.ml.TreeEnsembleClassifier", accepts_nan=True, is_discontinuous=True)
def tree_ensemble_classifier(
    x: Tensor,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> list[Tensor]:
    _check_attribute_names(attributes, "TreeEnsembleClassifier", 3)
    labels = select_labels(classlabels_int64s, classlabels_strings)
    forest = _ensure_forest(_build_keyed_forest, attributes, "class", len(labels))
    base_values = _read_floats(attributes, "base_values")
    if len(labels) == 2 and not forest.targets.any():
        indices, scores = _classify_by_one_score(x, forest, base_values, post_transform)
        return [Tensor.from_array(labels[indices]), scores]
    leave_open(
        len(labels) == 2 and forest.targets.all(),
        "ONNX does not define a binary tree classifier that votes only for its second class.",
    )
    require(len(base_values) in (0, len(labels)))
    scores, margins, has_votes = _compute_scores(x, forest, "SUM", base_values)
    candidates = scores.data
    if not len(base_values):
        voted = np.where(has_votes, candidates, -np.inf)
        reason = "ONNX does not say whether a class without votes can be a tree's top class."
        if leave_open((voted.argmax(1) != candidates.argmax(1)).any(), reason, 2) == 0:
            candidates = voted
    return [
        Tensor.from_array(labels[find_top_scores(candidates, margins)]),
        apply_transform(scores.as_type(FLOAT32), post_transform),
    ]


def _classify_by_one_score(
    x: Tensor, forest: Forest, base_values: Array, post_transform: str
) -> tuple[Array, Tensor]:
    """Return the class indices and the scores of a binary `forest` that votes only for class 0.

    Converters write the score of class 1 in that form: a probability for a random forest, and a
    margin for gradient boosting.
    """
    require(len(base_values) <= 2)
    leave_open(
        len(base_values) == 2,
        "ONNX does not define two base_values for a binary classifier that has a single score.",
    )
    scores, margins, _ = _compute_scores(x, forest, "SUM", base_values[:1])
    has_no_negative_weight = bool((forest.weights >= 0).all())
    is_probability = post_transform in ("NONE", "PROBIT") and has_no_negative_weight
    # ONNX does not say whether such a score is compared with 0 or with 0.5.
    require(not is_bounding() or is_probability or not has_no_negative_weight)
    indices = compare_scores(scores.data[:, :1], margins[:, :1], 0.5 * is_probability)
    if post_transform == "NONE" and not is_probability:
        reason = "ONNX does not say whether a tree's margin s gives the other class -s or 1 - s."
        is_probability = leave_open(True, reason, 2) == 1
    score = scores[:, :1].as_type(FLOAT32)
    return indices, expand_binary_score(score, post_transform, is_probability)


def _compute_scores(
    x: Tensor, forest: Forest, function: str, base_values: Array = ()
) -> tuple[Tensor, Array, Array]:
    """Return the scores, how far a runtime's may be from them, and which of them have votes."""
    require(function in _AGGREGATE_FUNCTIONS)
    values, deviations, has_votes = compute_once(
        forest.aggregate_votes, x, "SUM" if function == "AVERAGE" else function
    )
    dtype = forest.get_accumulator_dtype(x.dtype)
    if not (simulation := get_simulation()):
        scores = _bound_scores(values, forest, dtype)
    elif deviations.any():
        scores = Tensor(simulation.add_error(values, 0, deviations), dtype, 0, False)
    else:
        scores = Tensor(values, forest.weights.dtype).as_type(dtype)
    if function == "AVERAGE":
        scores /= len(forest.roots)
    if len(base_values):
        scores += Tensor.from_array(base_values).as_type(dtype)
    if not simulation:
        return scores, np.full(scores.shape, scores.tolerance), has_votes
    margins = deviations
    if len(base_values) or forest.weights.dtype != dtype:
        magnitudes = np.nan_to_num(np.hypot(values, scores.data), posinf=0) * (not scores.is_exact)
        margins = np.hypot(deviations, scores.format.simulated_roundoff * magnitudes)
    return scores, _MARGIN_DEVIATIONS * margins, has_votes


def _bound_scores(values: Array, forest: Forest, dtype: Any) -> Tensor:
    """Return the aggregated votes `values`, with the error of a sum in `dtype` in any order."""
    weights = Tensor.from_array(forest.weights)
    vote_count = len(forest.roots) * int(np.diff(forest.vote_offsets).max(initial=1))
    magnitude = vote_count * weights.max_abs
    return make_rounded_tensor(values, dtype, 0, weights.granularity, vote_count, magnitude)


def _check_attribute_names(attributes: Attributes, op: str, opset: int) -> None:
    """Require that `op` has `attributes` in `opset`. Deprecated versions have no schema."""
    schema = get_schema(op, opset, "ai.onnx.ml")
    assert schema
    require(attributes.keys() <= schema.attributes.keys())


def _read_integers(attributes: Attributes, name: str) -> Array:
    return np.asarray(attributes.get(name, ()), np.int64)


def _read_floats(attributes: Attributes, name: str) -> Array:
    """Return the attribute `name` as float32, or its alternative `name`_as_tensor."""
    if (tensor := attributes.get(f"{name}_as_tensor")) is None:
        return np.asarray(attributes.get(name, ()), FLOAT32)
    require(not attributes.get(name))
    return tensor.ravel()


def _read_missing_flags(attributes: Attributes, node_count: int) -> Array:
    """Return whether each node takes its true branch for a NaN."""
    flags = _read_integers(attributes, "nodes_missing_value_tracks_true")
    return flags != 0 if flags.size else np.zeros(node_count, bool)


def _build_indexed_forest(attributes: Attributes) -> Forest:
    """Return the forest of a TreeEnsemble, whose attributes refer to nodes by index."""
    modes, children = attributes["nodes_modes"].ravel(), []
    for outcome in ("false", "true"):
        indices = _read_integers(attributes, f"nodes_{outcome}nodeids")
        require((indices >= 0).all())
        is_leaf = _read_integers(attributes, f"nodes_{outcome}leafs")
        children.append(np.where(is_leaf, ~indices, indices))
    roots, set_branches = (
        _read_integers(attributes, "tree_roots"),
        np.flatnonzero(modes == MEMBER_MODE),
    )
    require((roots >= 0).all())
    values = np.ravel(attributes.get("membership_values", ())).astype(float)
    is_delimiter = np.isnan(values)
    # The last set's delimiter is optional.
    require(is_delimiter[:-1].sum() + bool(values.size) == len(set_branches))
    owners = set_branches[is_delimiter.cumsum()[~is_delimiter]]
    targets = _read_integers(attributes, "leaf_targetids")
    return Forest(
        roots=roots,
        features=_read_integers(attributes, "nodes_featureids"),
        modes=modes,
        thresholds=attributes["nodes_splits"].ravel().astype(float),
        is_missing_true=_read_missing_flags(attributes, len(modes)),
        children=np.stack(children, 1),
        vote_offsets=np.arange(len(targets) + 1),
        targets=targets,
        weights=attributes["leaf_weights"].ravel(),
        target_count=attributes["n_targets"],
        members=np.sort(make_pair_keys(owners, values[~is_delimiter])),
    )


def _ensure_forest(build: Callable[..., Forest], *arguments: Any) -> Forest:
    """Return `build(*arguments)`, which is called once for all runs of the node."""
    state = get_node_state()
    if build not in state:
        state[build] = build(*arguments)
    return state[build]  # type: ignore[no-any-return]


def _build_keyed_forest(attributes: Attributes, prefix: str, target_count: int) -> Forest:
    """Return the forest whose `attributes` refer to nodes by tree id and node id.

    The names of the votes' attributes start with `prefix`.
    """
    tree_ids, node_ids = (_read_integers(attributes, f"nodes_{x}ids") for x in ("tree", "node"))
    modes = np.fromiter(map(_MODE_CODES.__getitem__, attributes["nodes_modes"]), np.int8)
    require(len(tree_ids) == len(node_ids) == len(modes))
    keys = make_pair_keys(tree_ids, node_ids)
    order = keys.argsort(stable=True)
    keys = keys[order]
    require((keys[1:] != keys[:-1]).all())

    def find_nodes(tree_ids: Array, node_ids: Array) -> Array:
        """Return the indices of these nodes in the nodes_* attributes."""
        queries = make_pair_keys(tree_ids, node_ids)
        positions = keys.searchsorted(queries)
        require((keys[positions] == queries).all())
        return order[positions]

    is_branch = modes != _LEAF_MODE
    references = np.where(is_branch, is_branch.cumsum() - 1, ~np.arange(len(modes)))
    child_ids = [_read_integers(attributes, f"nodes_{x}nodeids") for x in ("false", "true")]
    children = np.stack([find_nodes(tree_ids[is_branch], x[is_branch]) for x in child_ids], 1)
    # Pruning can leave other nodes without a parent, so a root is its tree's first or lowest node.
    is_parentless = np.bincount(children.ravel(), minlength=len(modes)) == 0
    first_nodes = np.unique(tree_ids, return_index=True)[1]
    lowest_nodes = order[np.unique(keys.real, return_index=True)[1]]
    roots = np.where(is_parentless[first_nodes], first_nodes, lowest_nodes)
    require(is_parentless[roots].all())
    voters = find_nodes(*(_read_integers(attributes, f"{prefix}_{x}ids") for x in ("tree", "node")))
    targets = _read_integers(attributes, f"{prefix}_ids")
    weights = _read_floats(attributes, f"{prefix}_weights")
    require(len(voters) == len(targets) == len(weights))
    vote_order = voters.argsort(stable=True)
    return Forest(
        roots=references[roots],
        features=_read_integers(attributes, "nodes_featureids")[is_branch],
        modes=modes[is_branch],
        thresholds=_read_floats(attributes, "nodes_values")[is_branch].astype(float),
        is_missing_true=_read_missing_flags(attributes, len(modes))[is_branch],
        children=references[children],
        vote_offsets=np.bincount(voters + 1, minlength=len(modes) + 1).cumsum(),
        targets=targets[vote_order],
        weights=weights[vote_order],
        target_count=target_count,
    )
