"""Smaller forms of the nodes that hold their data in attributes: tree ensembles and encoders."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnx_matrix.reduction.editing import set_attributes
from onnx_matrix.reference.graph import Node
from onnx_matrix.reference.ml.forest import MEMBER_MODE

# The prefixes of the attributes that are the columns of one table.
_ENCODER_COLUMNS = ("keys_", "values_", "cats_", "stopwords")
_SIDES = ("true", "false")
_MAX_PRUNED_BRANCHES = 64  # In one pass. The roots come first, and so remove the most.


def iterate_smaller_tables(node: Node) -> Iterator[Node]:
    """Yield `node` with fewer trees, with a branch replaced by a child, or with fewer entries."""
    attributes = node.attributes
    if "nodes_treeids" in attributes:
        for tree_ids in _iterate_halves(sorted(set(attributes["nodes_treeids"]))):
            yield _select_trees(node, set(tree_ids))
        yield from _prune_branches(node)
    elif "tree_roots" in attributes:
        yield from map(_remove_unreachable_rows, _prune_indexed_trees(node))
    elif columns := [key for key in attributes if key.startswith(_ENCODER_COLUMNS)]:
        for rows in _iterate_halves(range(min(len(attributes[key]) for key in columns))):
            yield _select_rows(node, columns, rows)


def iterate_table_traits(node: Node) -> Iterator[tuple[str, list[Node]]]:
    """Yield each unusual property of the tables of `node`, with its forms that lack it."""
    attributes = node.attributes
    for mode in sorted(set(attributes.get("nodes_modes", ())) - {"LEAF", "BRANCH_LEQ", 0}):
        yield f"nodes_modes={mode}", [_replace_branch_mode(node, mode)]
    for key, labels in attributes.items():
        if key.startswith("classlabels_") and len(labels) == 2 and "class_ids" in attributes:
            third_label = "".join(labels) + "_" if isinstance(labels[0], str) else max(labels) + 1
            label = "binary" if any(attributes["class_ids"]) else "single_score"
            yield label, [set_attributes(node, **{key: [*labels, third_label]})]
    if min(weights := attributes.get("class_weights", ()), default=0) < 0:
        yield "negative_weights", [set_attributes(node, class_weights=[*map(abs, weights)])]


def _replace_branch_mode(node: Node, mode: str | int) -> Node:
    """Return the ensemble `node` with BRANCH_LEQ instead of each branch of `mode`."""
    modes = node.attributes["nodes_modes"]
    if isinstance(modes, list):
        return set_attributes(node, nodes_modes=["BRANCH_LEQ" if x == mode else x for x in modes])
    node = set_attributes(node, nodes_modes=np.where(modes == mode, 0, modes).astype(modes.dtype))
    return set_attributes(node, membership_values=None) if mode == MEMBER_MODE else node


def _prune_indexed_trees(node: Node) -> Iterator[Node]:
    """Yield the TreeEnsemble `node` with fewer trees, a lower root, or a leaf for a branch."""
    attributes, roots = node.attributes, node.attributes["tree_roots"]
    yield from (set_attributes(node, tree_roots=x) for x in _iterate_halves(roots))
    for index, side in itertools.product(range(len(attributes["nodes_modes"])), _SIDES):
        ids, flags = (
            list(attributes[f"nodes_{side}nodeids"]),
            list(attributes[f"nodes_{side}leafs"]),
        )
        if not flags[index] and index < _MAX_PRUNED_BRANCHES:
            if index in roots:
                yield set_attributes(
                    node, tree_roots=[ids[index] if x == index else x for x in roots]
                )
            ids[index], flags[index] = 0, 1
            yield set_attributes(node, **{f"nodes_{side}nodeids": ids, f"nodes_{side}leafs": flags})


def _remove_unreachable_rows(node: Node) -> Node:
    """Return the TreeEnsemble `node` without the branches and leaves that no root leads to."""
    attributes, leaves = node.attributes, set[int]()
    branches = set(attributes["tree_roots"])
    for index in (pending := list(branches)):
        for side in _SIDES:
            child = attributes[f"nodes_{side}nodeids"][index]
            if attributes[f"nodes_{side}leafs"][index]:
                leaves.add(child)
            elif child not in branches:
                branches.add(child)
                pending.append(child)
    rows = {"nodes_": sorted(branches), "leaf_": sorted(leaves)}
    for prefix, indices in rows.items():
        node = _select_rows(node, [x for x in attributes if x.startswith(prefix)], indices)
    new_ids = {key: {old: new for new, old in enumerate(x)} for key, x in rows.items()}
    roots = [new_ids["nodes_"][root] for root in attributes["tree_roots"]]
    changes: dict[str, Any] = {"tree_roots": roots}
    for side in _SIDES:
        pairs = zip(
            *(node.attributes[f"nodes_{side}{x}"] for x in ("nodeids", "leafs")), strict=True
        )
        changes[f"nodes_{side}nodeids"] = [
            new_ids["leaf_" if is_leaf else "nodes_"][child] for child, is_leaf in pairs
        ]
    if (values := attributes.get("membership_values")) is not None:
        # Each branch of that mode has the values up to and including the next NaN.
        sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
        owners = np.flatnonzero(attributes["nodes_modes"] == MEMBER_MODE)
        kept = [x for x, owner in zip(sets, owners, strict=False) if owner in branches]
        changes["membership_values"] = np.concatenate(kept) if kept else None
    return set_attributes(node, **changes)


def _iterate_halves(items: Sequence[int]) -> Iterator[list[int]]:
    """Yield each half of `items`, and then, if they are few, `items` without each one."""
    if len(items) > 1:
        yield from (list(items[: len(items) // 2]), list(items[len(items) // 2 :]))
    for removed in items if 2 < len(items) <= 8 else ():
        yield [item for item in items if item != removed]


def _select_rows(node: Node, columns: Sequence[str], rows: Sequence[int]) -> Node:
    """Return `node` with only the elements at `rows` in each of the attributes `columns`."""

    def select_elements(column: Any) -> Any:
        return column[list(rows)] if isinstance(column, np.ndarray) else [column[i] for i in rows]

    return set_attributes(node, **{key: select_elements(node.attributes[key]) for key in columns})


def _select_trees(node: Node, tree_ids: set[int]) -> Node:
    return _select_tree_nodes(node, lambda tree_id, _: tree_id in tree_ids)


def _select_tree_nodes(node: Node, is_kept: Callable[[int, int], bool]) -> Node:
    """Return the ensemble `node` with the tree nodes and votes whose tree and id `is_kept`."""
    for prefix in ("nodes_", "class_", "target_"):
        if tree_ids := node.attributes.get(f"{prefix}treeids"):
            keys = zip(tree_ids, node.attributes[f"{prefix}nodeids"], strict=True)
            columns = [
                x for x in node.attributes if x.startswith(prefix) and len(node.attributes[x])
            ]
            node = _select_rows(node, columns, [i for i, key in enumerate(keys) if is_kept(*key)])
    return node


def _prune_branches(node: Node) -> Iterator[Node]:
    """Yield the ensemble `node` with one branch replaced by a child, and its ids renumbered."""
    attributes = node.attributes
    keys = list(zip(attributes["nodes_treeids"], attributes["nodes_nodeids"], strict=True))
    sides = [attributes[f"nodes_{side}nodeids"] for side in _SIDES]
    children = {
        key: [(key[0], side[index]) for side in sides]
        for index, key in enumerate(keys)
        if attributes["nodes_modes"][index] != "LEAF"
    }
    roots = set(keys) - {child for pair in children.values() for child in pair}
    for branch in list(children)[:_MAX_PRUNED_BRANCHES]:
        for child in children[branch]:
            order, pending = [], sorted(roots, reverse=True)
            while pending:
                order.append(child if (key := pending.pop()) == branch else key)
                pending += children.get(order[-1], [])[::-1]
            yield _renumber_tree_nodes(node, keys, list(dict.fromkeys(order)), {branch: child})


def _renumber_tree_nodes(
    node: Node,
    keys: list[tuple[int, int]],
    order: list[tuple[int, int]],
    aliases: dict[tuple[int, int], tuple[int, int]],
) -> Node:
    """Return the ensemble `node` with the tree nodes `order` of its `keys`, each tree from id 0.

    A reference to a key of `aliases` becomes one to its value.
    """
    new_ids: dict[tuple[int, int], int] = {}
    first_indices: dict[int, int] = {}
    for index, key in enumerate(order):
        new_ids[key] = index - first_indices.setdefault(key[0], index)
    rows = {key: index for index, key in enumerate(keys)}
    columns = [x for x in node.attributes if x.startswith("nodes_") and len(node.attributes[x])]
    node = _select_rows(node, columns, [rows[key] for key in order])
    node = _select_tree_nodes(node, lambda *key: key in new_ids)
    renumbered = {
        name: [
            new_ids.get(aliases.get(key, key), 0)
            for key in zip(node.attributes[f"{name.partition('_')[0]}_treeids"], ids, strict=True)
        ]
        for name, ids in node.attributes.items()
        if name.endswith("nodeids")
    }
    return set_attributes(node, **renumbered)
