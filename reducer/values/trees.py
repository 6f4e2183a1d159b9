"""Synthetic tree ensembles. A tree's form is learned too, and its parallel lists only make sense together."""

from dataclasses import replace

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.recipe import Recipe
from . import slots
from .candidates import rough

TREE_LISTS = ("nodes_", "target_", "class_", "leaf_", "tree_roots", "membership_")
MEMBERSHIP_MODE = 6


def is_ensemble(node: NodeProto) -> bool:
    return node.op_type.startswith("TreeEnsemble")


def in_tree(slot: slots.Slot) -> bool:
    """Whether the slot is one of an ensemble's parallel lists, whose length is not ours to choose."""
    return slot.place == "attribute" and any(
        is_ensemble(u.node) and u.operand.startswith(TREE_LISTS) for u in slot.uses
    )


def rough_size(case: Case, node: NodeProto) -> tuple[int, int]:
    """About how many trees the ensemble has, and how deep."""
    lists = _lists(case, node)
    count = len(lists["tree_roots"]) if "tree_roots" in lists else len(np.unique(lists["nodes_treeids"]))
    return int(rough(count)), max(1, int(np.log2(max(len(lists["nodes_featureids"]) / count, 1))))


def regrow(case: Case, node_name: str, count: int, depth: int) -> Case:
    """Replace an ensemble by `count` full trees. Thresholds and weights are left for other recipes to replace."""
    model = graph.copy_of(case.model)
    node = next(node for node in graph.all_nodes(model) if node.name == node_name)
    old, random = _lists(case, node), np.random.default_rng([count, depth])
    new, branches, leaves = (_linked_form if "tree_roots" in old else _listed_form)(old, count, depth, random)
    new["nodes_featureids"] = random.integers(0, int(rough(int(old["nodes_featureids"].max()) + 1, 0)), branches)
    if "nodes_missing_value_tracks_true" in old:
        any_tracks = int(old["nodes_missing_value_tracks_true"].any())
        new["nodes_missing_value_tracks_true"] = random.integers(0, any_tracks, branches, endpoint=True)
    grown = {f"{node.name}.{name}": Recipe("tree", statistics=("tree count", "depth")) for name in new}
    for name, array in old.items():
        if array.dtype.kind == "f" and "hitrates" not in name and "membership" not in name:
            new[name] = np.resize(array, branches if name.startswith("nodes_") else leaves)
    rest = [attribute for attribute in node.attribute if attribute.name not in old]
    graph.assign(node.attribute, rest + [slots.refilled(a, new[a.name]) for a in node.attribute if a.name in new])
    recipes = {key: recipe for key, recipe in case.recipes.items() if key.partition(f"{node_name}.")[2] not in old}
    return replace(case.edited(model), recipes={**recipes, **grown})


def _lists(case: Case, node: NodeProto) -> dict[str, np.ndarray]:
    return {
        a.name: tensors.to_array(a.t, case.folder)
        if a.type == AttributeProto.TENSOR
        else np.array(
            helper.get_attribute_value(a), tensors.numpy_type(slots.LITERAL_TYPES.get(a.type, TensorProto.FLOAT))
        )
        for a in node.attribute
        if a.name.startswith(TREE_LISTS)
    }


Form = tuple[dict[str, np.ndarray], int, int]  # the lists, and how many entries those of nodes and of leaves have


def _listed_form(old: dict[str, np.ndarray], count: int, depth: int, random: np.random.Generator) -> Form:
    """TreeEnsembleRegressor and TreeEnsembleClassifier, which list leaves among the nodes."""
    inner, prefix = 2**depth - 1, "class" if "class_ids" in old else "target"
    trees, ids = np.divmod(np.arange(count * (2 * inner + 1)), 2 * inner + 1)
    branch, targets = ids < inner, int(old[f"{prefix}_ids"].max()) + 1
    modes = sorted(set(old["nodes_modes"]) - {b"LEAF"}) or [b"BRANCH_LEQ"]
    lists = {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": np.where(branch, random.choice(modes, len(ids)), b"LEAF"),
        "nodes_truenodeids": (2 * ids + 1) * branch,
        "nodes_falsenodeids": (2 * ids + 2) * branch,
        f"{prefix}_treeids": trees[~branch].repeat(targets),
        f"{prefix}_nodeids": ids[~branch].repeat(targets),
        f"{prefix}_ids": np.tile(np.arange(targets), count * (inner + 1)),
    }
    return lists, len(ids), len(lists[f"{prefix}_ids"])


def _linked_form(old: dict[str, np.ndarray], count: int, depth: int, random: np.random.Generator) -> Form:
    """TreeEnsemble, which keeps leaves in lists of their own."""
    inner = 2**depth - 1
    trees, ids = np.divmod(np.arange(count * inner), inner)
    modes = sorted(set(old["nodes_modes"].tolist()) - {MEMBERSHIP_MODE}) or [0]
    lists = {
        "tree_roots": np.arange(count) * inner,
        "nodes_modes": random.choice(modes, len(ids)),
        "leaf_targetids": np.arange(count * (inner + 1)) % (int(old["leaf_targetids"].max()) + 1),
    }
    for side, child in (("true", 2 * ids + 1), ("false", 2 * ids + 2)):
        lists[f"nodes_{side}leafs"] = (child >= inner).astype(int)
        lists[f"nodes_{side}nodeids"] = np.where(child < inner, trees * inner, trees * (inner + 1) - inner) + child
    return lists, len(ids), len(lists["leaf_targetids"])
