"""Keep a search from slipping to another bug: what cured the case with the user's values must cure the repro.

An Attention that is wrong only with `softcap` can, on other values, also be wrong without it. That is another bug.
"""

from dataclasses import dataclass

from ..model import graph
from ..model.case import Case
from ..oracle.run import SMALL_NODES, Oracle
from . import workarounds
from .workarounds import Workaround

ATTRIBUTES_TO_TRY = 8
ATTRIBUTES_TO_KEEP = 2


@dataclass(frozen=True)
class Remedies:
    change: Workaround | None = None
    attributes: tuple[tuple[str, str], ...] = ()  # a node and its attribute, without which the case passes
    settings_tried: bool = False

    def cure(self, case: Case, oracle: Oracle) -> bool:
        """One that no longer applies, since the case would be invalid with it, does not count against the case."""
        if self.change and oracle.aimed_at(self.change.applied_to(oracle.target.side)).observe(case).failure:
            return False
        for node, name in self.attributes:
            if graph.find_node(case.model, node) and oracle.observe(_without(case, node, name)).failure:
                return False
        return True


def find(case: Case, repro: Case, oracle: Oracle) -> Remedies:
    """For a mismatch. An error has its text to keep it the same one.

    Only attributes that the repro has lost are tried. The search has shown that it needs those that it has.
    """
    if len(case.nodes) > SMALL_NODES or oracle.repeat > 1 or oracle.user_set_bar:
        return Remedies()
    if change := workarounds.find(case, oracle):
        return Remedies(change, settings_tried=True)
    kept = {node.name: {given.name for given in node.attribute} for node in graph.all_nodes(repro.model)}
    lost = [
        (node.name, a.name)
        for node in case.nodes
        if node.name in kept
        for a in node.attribute
        if a.name not in kept[node.name]
    ]
    curing = [pair for pair in lost[:ATTRIBUTES_TO_TRY] if oracle.observe(_without(case, *pair)).passed]
    return Remedies(attributes=tuple(curing[:ATTRIBUTES_TO_KEEP]), settings_tried=True)


def _without(case: Case, node_name: str, attribute_name: str) -> Case:
    model = graph.copy_of(case.model)
    for node in graph.all_nodes(model):
        if node.name == node_name:
            graph.retain(node.attribute, [given.name != attribute_name for given in node.attribute])
    return case.edited(model)
