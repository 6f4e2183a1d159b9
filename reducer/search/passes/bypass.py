"""Remove a node by handing one of its operands straight to its readers."""

from collections.abc import Iterator

from ...model import graph
from ...model.case import Case
from ...model.edit import rewire
from ..state import Search


def bypass_nodes(search: Search) -> None:
    for name in [node.name for node in graph.all_nodes(search.best.model)]:
        case = search.best
        any(search.attempt(rewire.bypass(case, name, operand)) for operand in _operands(case, name))


def _operands(case: Case, node_name: str) -> Iterator[str]:
    """Those that a cut has not already tried in the node's place: computed ones, and values that others read too."""
    for scope in graph.scopes(case.model):
        for node in (node for node in scope.node if node.name == node_name and node.output and node.output[0]):
            if scope is case.model.graph and node.output[0] not in case.readers:
                return
            for name in dict.fromkeys(filter(None, node.input)):
                if scope is not case.model.graph or name in case.producers or len(set(case.readers[name])) > 1:
                    yield name
