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
    yield len(case.state)
    yield len(case.outputs)
    yield data_left(case)
    yield len(sizes.fed_sizes(case))
    yield sum(len(policy.untried(slot)) for slot in slots.slots(case) if slot.looks_like_size)
    yield sum(slot.size for slot in slots.slots(case)) + sum(size.value for size in sizes.sizes(case))
    yield _operands_and_attributes(case)
    yield _declarations(case)
    yield sum(slot.recipe.rank for slot in slots.slots(case) if slot.recipe)


def _operands_and_attributes(case: Case) -> int:
    nodes = graph.all_nodes(case.model)
    return sum(len(node.attribute) + len([name for name in node.input if name]) for node in nodes)


def _declarations(case: Case) -> int:
    """Open sizes of inputs, and whatever is declared of computed values."""
    model = case.model
    open_sizes = [dim for value in model.graph.input for dim in _dims(value) if not isinstance(dim, int)]
    stated_sizes = [dim for value in sizes.inner_declarations(model) for dim in _dims(value) if dim is not None]
    return len(open_sizes) + len(stated_sizes) + sum(len(scope.value_info) for scope in graph.scopes(model))


def _dims(value: ValueInfoProto) -> tensors.Dims:
    dims = tensors.declared_dims(value)
    return [None] if dims is None else dims


def _expanded_nodes(case: Case) -> int:
    """A call counts as one node more than its function, so that inlining it is a step forward."""
    functions = {function.name: function for function in case.model.functions}
    if not functions:
        return case.node_count

    @cache
    def in_function(name: str) -> int:
        return in_scope(functions[name])

    def in_scope(root: graph.Scope) -> int:
        operators = [node.op_type for scope in graph.nested(root) for node in scope.node if node.op_type != "Constant"]
        return len(operators) + sum(in_function(operator) for operator in operators if operator in functions)

    return in_scope(case.model.graph)
