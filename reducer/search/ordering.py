"""What "simpler" means. Every accepted candidate is simpler than the one before, so a search always ends."""

from collections.abc import Iterator
from functools import cache

from onnx import ValueInfoProto

from ..model import graph, tensors
from ..model.case import Case
from ..values import policy, sizes, slots


def is_simpler(candidate: Case, best: Case) -> bool:
    for ours, theirs in zip(_measures(candidate), _measures(best)):
        if ours != theirs:
            return ours < theirs
    return False


def data_left(case: Case) -> int:
    """How many of the original's values, other than what looks like sizes, are still to be replaced."""
    return sum(len(policy.untried(slot)) for slot in slots.slots(case) if not slot.looks_like_size)


def _measures(case: Case) -> Iterator[int]:
    """The weightiest first. They are computed one by one, since the first mostly decides."""
    yield _expanded_nodes(case)
    yield len(case.feeds)
    yield len(case.outputs)
    yield data_left(case)
    yield sum(len(policy.untried(slot)) for slot in slots.slots(case) if slot.looks_like_size)
    yield sum(slot.size for slot in slots.slots(case)) + sum(size.value for size in sizes.sizes(case))
    yield sum(len(node.attribute) + sum(map(bool, node.input)) for node in graph.all_nodes(case.model))
    open_inputs = sum(not isinstance(d, int) for v in case.model.graph.input for d in _dims(v))
    annotations = sum(len(scope.value_info) for scope in graph.scopes(case.model))
    yield open_inputs + annotations + sum(d is not None for v in sizes.inner_declarations(case.model) for d in _dims(v))
    yield sum(slot.recipe.rank for slot in slots.slots(case) if slot.recipe)


def _dims(value: ValueInfoProto) -> tensors.Dims:
    dims = tensors.declared_dims(value)
    return [None] if dims is None else dims


def _expanded_nodes(case: Case) -> int:
    """A call counts as one node more than its function, so that inlining it is a step forward."""
    functions = {function.name: function for function in case.model.functions}
    if not functions:
        return case.node_count

    @cache
    def count(name: str) -> int:
        nodes = [node for scope in graph.nested(functions[name] if name else case.model.graph) for node in scope.node]
        return sum(
            1 + count(node.op_type) if node.op_type in functions else node.op_type != "Constant" for node in nodes
        )

    return count("")
