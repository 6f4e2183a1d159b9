"""Do without a function, an If, a Loop or a Scan, by putting its body in its place."""

from ...model import graph
from ...model.edit import bodies
from ..state import Search


def inline_functions(search: Search) -> None:
    names = [function.name for function in search.best.model.functions]
    if names and not search.attempt(bodies.inline(search.best, names), moved=True):
        for name in names if len(names) > 1 else ():
            search.attempt(bodies.inline(search.best, [name]), moved=True)


def hoist_bodies(search: Search) -> None:
    case = search.best
    for index in (index for index, node in enumerate(case.nodes) if any(graph.bodies(node))):
        for candidate in bodies.opened(case, index, search.fetch):
            if search.attempt(candidate, upstream=True, moved=True):
                return
