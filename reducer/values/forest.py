"""Grow the parallel lists of a synthetic tree ensemble. Each tree is filled level by level, like a heap."""

from functools import lru_cache

import numpy as np

from ..model.recipe import Forest


@lru_cache(maxsize=4)
def grow(forest: Forest) -> dict[str, np.ndarray]:
    """Every list but the thresholds and the leaves' weights, by the name of its attribute."""
    random = np.random.default_rng([forest.trees, forest.branches])
    each, left_over = divmod(forest.branches, forest.trees)
    branches = each + (np.arange(forest.trees) < left_over)
    grow_form = _linked_form if forest.leaf_lists == "leaf" else _listed_form
    lists = grow_form(forest, branches, random)
    nodes = len(lists["nodes_modes"])
    lists["nodes_featureids"] = random.integers(0, forest.features, nodes)
    lists["nodes_missing_value_tracks_true"] = random.integers(0, forest.tracks_missing, nodes, endpoint=True)
    return lists


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For trees with so many items each: every item's tree, and its number there."""
    trees = np.repeat(np.arange(len(counts)), counts)
    return trees, np.arange(len(trees)) - (np.cumsum(counts) - counts)[trees]


def _listed_form(forest: Forest, branches: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    """TreeEnsembleRegressor and TreeEnsembleClassifier, which list leaves among the nodes."""
    trees, ids = _numbered(2 * branches + 1)
    is_branch, entries = ids < branches[trees], forest.entries_per_leaf
    entry_trees = trees[~is_branch].repeat(entries)
    return {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": np.where(is_branch, random.choice(forest.modes, len(ids)), "LEAF"),
        "nodes_truenodeids": np.where(is_branch, 2 * ids + 1, 0),
        "nodes_falsenodeids": np.where(is_branch, 2 * ids + 2, 0),
        f"{forest.leaf_lists}_treeids": entry_trees,
        f"{forest.leaf_lists}_nodeids": ids[~is_branch].repeat(entries),
        f"{forest.leaf_lists}_ids": (entry_trees * entries + np.arange(len(entry_trees)) % entries) % forest.targets,
    }


def _linked_form(forest: Forest, branches: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    """TreeEnsemble, which keeps leaves in lists of their own."""
    trees, ids = _numbered(branches)
    roots = np.cumsum(branches) - branches
    first_leaves = roots + np.arange(forest.trees)
    lists = {
        "tree_roots": roots,
        "nodes_modes": random.choice(forest.modes, len(ids)),
        "leaf_targetids": _numbered(branches + 1)[0] % forest.targets,
    }
    for side, child in (("true", 2 * ids + 1), ("false", 2 * ids + 2)):
        is_leaf = child >= branches[trees]
        lists[f"nodes_{side}leafs"] = is_leaf.astype(int)
        lists[f"nodes_{side}nodeids"] = child + np.where(is_leaf, (first_leaves - branches)[trees], roots[trees])
    return lists
