"""Guess where the fault is. A guess is only ever offered as a candidate, since looking changes what a runtime does."""

from ...oracle.run import SMALL_NODES
from ..state import Search

FEW_NODES = 3


def locate(search: Search) -> None:
    """Run all stretches of the case in one session, and go on with the one that is wrong."""
    while search.failure.is_mismatch and len(search.best.nodes) > FEW_NODES:
        kind = (locate, len(search.best.nodes) > SMALL_NODES)
        if kind in search.noted:
            return
        if not search.attempt_in_turn(search.lab.suspects(search.best, search.failure.output), upstream=True):
            search.noted.add(kind)  # a fusion, which trying again would not show either


def blamed(search: Search) -> None:
    """An error often names its node or value."""
    case, names = search.best, search.failure.blamed
    found = [at for at, index in enumerate(case.order) if names & {case.nodes[index].name, *case.nodes[index].output}]
    if found:
        windows = (case.order[max(found[0] - reach, 0) : found[-1] + reach + 1] for reach in (0, 4, 16))
        search.attempt_in_turn(search.cut(case, nodes) for nodes in windows)
