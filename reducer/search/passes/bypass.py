"""Remove a node by handing one of its operands straight to its readers."""

from ...model import graph
from ...model.case import Case
from ...model.edit import rewire
from ..state import Search


def bypass_nodes(search: Search) -> None:
    for name in [node.name for node in graph.all_nodes(search.best.model)]:
        case = search.best
        search.attempt_in_turn(rewire.bypass(case, name, operand) for operand in _operands(case, name))


def _operands(case: Case, node_name: str) -> list[str]:
    """Those that a cut has not already tried in the node's place: computed ones, and values that others read too."""
    located = graph.find_node(case.model, node_name)
    if located is None:  # it went with an earlier node
        return []
    scope, node = located
    if not node.output or not node.output[0]:
        return []
    operands = list(dict.fromkeys(filter(None, node.input)))
    if scope is not case.model.graph:
        return operands
    if node.output[0] not in case.readers:
        return []
    return [name for name in operands if name in case.producers or len(set(case.readers[name])) > 1]
