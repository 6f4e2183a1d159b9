"""Where the fault lies in the user's model, and where else it could."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from onnx import AttributeProto, NodeProto

from ..model import graph
from ..model.case import Case
from ..model.names import Names

VARIANT_TYPES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)
Place = dict[str, NodeProto]  # nodes of the whole model, by the names of a pattern's nodes


@dataclass(frozen=True)
class Point:
    """The error at one node of the user's model."""

    way: float  # how far through the model, from 0 to 1
    node: str
    share: float


def places(whole: Case, small: Case, simplest: Case | None = None) -> list[Place]:
    """Where the model has the small case's operators, wired alike. The case's own place comes first.

    Of their attributes, only those count that the `simplest` form of the case still has, since it needs no others.
    """
    producers = {name: node for node in graph.all_nodes(whole.model) for name in node.output if name}
    needed = {node.name: node.attribute for node in graph.all_nodes(simplest.model)} if simplest else {}

    def matches(ours: NodeProto, theirs: NodeProto | None, place: Place) -> bool:
        if theirs is None:
            return False
        if ours.name in place:
            return place[ours.name].name == theirs.name
        place[ours.name] = theirs
        if (ours.domain, ours.op_type) != (theirs.domain, theirs.op_type):
            return False
        telling = [one for one in ours.attribute if one.type in VARIANT_TYPES and one in needed.get(ours.name, ())]
        if any(one != graph.attribute(theirs, one.name) for one in telling):
            return False
        operands = zip(ours.input, [*theirs.input, *[""] * len(ours.input)])
        computed = [(small.producers[mine], other) for mine, other in operands if mine in small.producers]
        return all(matches(small.nodes[index], producers.get(other), place) for index, other in computed)

    own_names = {node.name for node in graph.all_nodes(small.model)}
    found = [{node.name: node for node in graph.all_nodes(whole.model) if node.name in own_names}]
    for node in graph.all_nodes(whole.model):
        place: Place = {}
        if node.name != small.nodes[-1].name and matches(small.nodes[-1], node, place):
            found.append(place)
    return _with_ranks_of_the_first(found, whole) if simplest and len(found) > 1 else found


def _with_ranks_of_the_first(found: list[Place], whole: Case) -> list[Place]:
    """The search keeps the operands' ranks, so no run has shown the failure with others."""
    types = graph.inferred_types(whole.model)

    def ranks(node: NodeProto) -> list[int | None]:
        declared = (types[name].tensor_type if name in types else None for name in node.input)
        return [len(one.shape.dim) if one and one.HasField("shape") else None for one in declared]

    def may_be_alike(place: Place) -> bool:
        pairs = (pair for name, node in place.items() for pair in zip(ranks(found[0].get(name, node)), ranks(node)))
        return all(ours == theirs or None in (ours, theirs) for ours, theirs in pairs)

    return list(filter(may_be_alike, found))


def holders(whole: Case, names: Collection[str]) -> list[int]:
    """The nodes of the main graph that are these nodes, or hold or call them."""
    functions = {function.name: function for function in whole.model.functions}

    def holds(node: NodeProto) -> bool:
        scopes = [functions[node.op_type]] if node.op_type in functions else graph.bodies(node)
        # A function's node has a number after its name once it is inlined.
        return node.name in own or any(holds(inner) for scope in scopes for inner in scope.node)

    own = {*names, *(name.partition("__")[0] for name in names)}
    return [index for index, node in enumerate(whole.nodes) if holds(node)]


def named(whole: Case, users_names: Collection[str], names: Names) -> list[int]:
    return [index for index, node in enumerate(whole.nodes) if names.restore(node.name) in users_names]


def way(whole: Case, index: int) -> float:
    return index / max(len(whole.nodes) - 1, 1)


def profile(whole: Case, errors: Mapping[str, float], names: Names) -> list[Point]:
    points = sorted((whole.producers[name], share) for name, share in errors.items() if name in whole.producers)
    return [Point(way(whole, index), names.restore(whole.nodes[index].name), share) for index, share in points]
