"""Do without a function, an If, a Loop or a Scan, by putting its body in its place."""

from ...model import graph
from ...model.edit import bodies
from ..state import Search


def inline_functions(search: Search) -> None:
    names = [function.name for function in search.best.model.functions]
    if not names or search.attempt(bodies.inline(search.best, names), moved=True) or len(names) == 1:
        return
    for name in names:
        search.attempt(bodies.inline(search.best, [name]), moved=True)


def hoist_bodies(search: Search) -> None:
    case = search.best
    for index, node in enumerate(case.nodes):
        if graph.has_bodies(node):
            candidates = bodies.opened(case, index, search.lab.fetch)
            if search.attempt_in_turn(candidates, upstream=True, moved=True):
                return
