"""Replace tree ensembles. A tree's form is learned too, and its parallel lists only make sense together."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from ..model import graph
from ..model.case import Case, Forest, Recipe
from . import slots
from .candidates import power_below
from .recipes import grow_forest
from .slots import Slot

TREE_LISTS = ("nodes_", "target_", "class_", "leaf_", "tree_roots", "membership_")
UNNEEDED_LISTS = ("nodes_hitrates", "membership_")
MEMBERSHIP_MODE = 6


def is_ensemble(node: NodeProto) -> bool:
    return node.op_type.startswith("TreeEnsemble") and not any(given.ref_attr_name for given in node.attribute)


def in_tree(slot: Slot) -> bool:
    """Return whether the slot is one of an ensemble's parallel lists, whose length is not ours to choose."""
    return slot.place == "attribute" and any(
        use.operand.startswith(TREE_LISTS) and is_ensemble(use.node) for use in slot.uses
    )


def measure(case: Case, node_name: str) -> Forest:
    """Return a forest that takes as much work as this ensemble."""
    lists = {name: slot.arrays[0] for name, slot in _lists(case, node_name).items()}
    modes, nodes = set(lists["nodes_modes"].tolist()), len(lists["nodes_modes"])
    if "tree_roots" in lists:
        leaf_lists, targets, entries = "leaf", lists["leaf_targetids"], 1
        trees, branches = len(lists["tree_roots"]), nodes
        modes = modes - {MEMBERSHIP_MODE} or {0}
    else:
        leaf_lists = "class" if "class_ids" in lists else "target"
        targets, leaves = lists[f"{leaf_lists}_ids"], int((lists["nodes_modes"] == "LEAF").sum())
        trees, branches = len(np.unique(lists["nodes_treeids"])), nodes - leaves
        entries = max(round(len(targets) / max(leaves, 1)), 1)
        modes = modes - {"LEAF"} or {"BRANCH_LEQ"}
    return Forest(
        leaf_lists,
        trees,
        branches,
        features=int(power_below(int(lists["nodes_featureids"].max()) + 1)),
        targets=int(targets.max()) + 1,
        entries_per_leaf=entries,
        modes=tuple(sorted(modes)),
        tracks_missing=bool(np.any(lists.get("nodes_missing_value_tracks_true", 0))),
    )


def regrow(case: Case, node_name: str, forest: Forest) -> Case:
    """Give an ensemble the form of this forest. Thresholds and weights are left for other recipes to replace."""
    grown, lists = grow_forest(forest), _lists(case, node_name)
    leaf_entries = (forest.branches + forest.trees) * forest.entries_per_leaf
    values, recipes, unneeded = {}, {}, set()
    for name, slot in lists.items():
        if name in grown:
            recipe = Recipe("forest", forest=forest, forest_list=name, statistics=("a forest's size",))
            recipes[slot.key] = slot.bound(recipe)
            values[slot.key] = slot.drawn(recipe, [grown[name].shape])
        elif name.startswith(UNNEEDED_LISTS):
            unneeded.add(name)
        else:
            length = len(grown["nodes_modes"]) if name.startswith("nodes_") else leaf_entries
            values[slot.key] = [np.resize(slot.arrays[0], length)]
    replaced = slots.with_values(case, values, recipes)
    model = graph.copy_of(replaced.model)
    node = next(node for node in graph.all_nodes(model) if node.name == node_name)
    graph.retain(node.attribute, [given.name not in unneeded for given in node.attribute])
    return replace(replaced, model=model)


def _lists(case: Case, node_name: str) -> dict[str, Slot]:
    own = (slot for slot in slots.slots(case) if slot.key.startswith(f"{node_name}.") and in_tree(slot))
    return {slot.uses[0].operand: slot for slot in own}
