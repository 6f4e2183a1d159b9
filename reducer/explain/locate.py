"""Find where the fault lies in the user's model and where else it could, and choose the nodes to draw."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from ..model import graph
from ..model.case import Case
from ..model.names import Names

VARIANT_TYPES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)
Place = dict[str, NodeProto]  # nodes of the whole model, by the names of a pattern's nodes

MOST_BOXES = 40
MOST_NEIGHBOURS = 4  # of one node, in one direction
REACH = 2  # how many steps from a blamed node a neighbour may be


@dataclass(frozen=True)
class Point:
    """A point holds the error at one node of the user's model."""

    way: float  # how far through the model, from 0 to 1
    node: str
    relative_error: float


class Box(NamedTuple):
    title: str
    detail: str
    kind: Literal["blamed", "other", "value"]


class Diagram(NamedTuple):
    """A diagram holds the boxes and the edges that a page draws."""

    boxes: Sequence[Box] = ()  # each after those that it reads
    edges: Sequence[tuple[int, int]] = ()  # from a box to its reader


def find_places(whole: Case, small: Case, simplest: Case | None = None) -> list[Place]:
    """Return the places where the model has the small case's operators, wired alike. The case's own comes first.

    Only the attributes that the `simplest` form of the case still has must match, since the failure needs no others.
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
    return _keep_same_ranks(found, whole) if simplest and len(found) > 1 else found


def with_same_patterns(whole: Case, keys: Collection[str]) -> tuple[str, ...]:
    """Return the keys of these nodes, and of those in every other place where several of them are wired alike."""
    chosen = {index for index, node in enumerate(whole.nodes) if graph.key_of(node) in keys}
    around = {name for index in chosen for name in whole.reads[index] if whole.producers.get(name) not in chosen}
    found = set(keys)
    for index in chosen:
        outputs = whole.nodes[index].output
        pattern = sorted(whole.ancestors(outputs, known=around))
        is_last = chosen.isdisjoint(reader for name in outputs for reader in whole.readers.get(name, ()))
        if is_last and len(pattern) > 1:
            small = Case(ModelProto(graph=GraphProto(node=[whole.nodes[at] for at in pattern])), ())
            found.update(graph.key_of(node) for place in find_places(whole, small) for node in place.values())
    return tuple(sorted(found))


def _keep_same_ranks(found: list[Place], whole: Case) -> list[Place]:
    """Keep the places whose operands may have the same ranks as those of the first place.

    The search keeps the operands' ranks, so no run has shown the failure with others.
    """
    types = graph.inferred_types(whole.model)

    def ranks(node: NodeProto) -> list[int | None]:
        declared = (types[name].tensor_type if name in types else None for name in node.input)
        return [len(one.shape.dim) if one and one.HasField("shape") else None for one in declared]

    def may_be_alike(place: Place) -> bool:
        pairs = (pair for name, node in place.items() for pair in zip(ranks(found[0].get(name, node)), ranks(node)))
        return all(ours == theirs or None in (ours, theirs) for ours, theirs in pairs)

    return list(filter(may_be_alike, found))


def holders(whole: Case, names: Collection[str]) -> list[int]:
    """Return the indices of the main graph's nodes that are these nodes, or hold or call them."""
    functions = {function.name: function for function in whole.model.functions}

    def holds(node: NodeProto) -> bool:
        scopes = [functions[node.op_type]] if node.op_type in functions else graph.bodies(node)
        # A function's node has a number after its name once it is inlined.
        return node.name in own or any(holds(inner) for scope in scopes for inner in scope.node)

    own = {*names, *(name.partition("__")[0] for name in names)}
    return [index for index, node in enumerate(whole.nodes) if holds(node)]


def named(whole: Case, users_names: Collection[str], names: Names) -> list[int]:
    """Return the indices of the nodes that the user calls by these names."""
    return [index for index, node in enumerate(whole.nodes) if names.restore(node.name) in users_names]


def way(whole: Case, index: int) -> float:
    """Return how far through the model a node lies, from 0 to 1."""
    return index / max(len(whole.nodes) - 1, 1)


def profile(whole: Case, errors: Mapping[str, float], names: Names) -> list[Point]:
    """Turn the errors of values into points along the model, in its order."""
    points = sorted((whole.producers[name], error) for name, error in errors.items() if name in whole.producers)
    return [Point(way(whole, index), names.restore(whole.nodes[index].name), error) for index, error in points]


def diagram_of_repro(case: Case) -> Diagram:
    """Return a diagram of the repro's nodes, with its inputs, weights and outputs."""
    nodes = list(range(len(case.nodes)))[:MOST_BOXES]
    given = list(dict.fromkeys(name for index in nodes for name in case.reads[index] if name not in case.producers))
    boxes = [Box(name, "input" if name in case.feeds[0] else "weight", "value") for name in given]
    places = {name: place for place, name in enumerate(given)}
    edges = []
    for index in nodes:
        node = case.nodes[index]
        edges += [(places[name], len(boxes)) for name in case.reads[index]]
        places.update(dict.fromkeys(node.output, len(boxes)))
        boxes.append(Box(node.op_type, node.name, "blamed"))
    for name in case.outputs:
        if name in places:
            edges.append((places[name], len(boxes)))
            boxes.append(Box(name, "output", "value"))
    return Diagram(boxes, list(dict.fromkeys(edges)))


def diagram_among_neighbours(whole: Case, blamed: Collection[int], restore: Callable[[str], str]) -> Diagram:
    """Return a diagram of the blamed nodes of the user's model, with their nearest neighbours."""

    def before(index: int) -> list[int]:
        return [whole.producers[name] for name in whole.reads[index] if name in whole.producers]

    def after(index: int) -> list[int]:
        return [reader for name in whole.nodes[index].output for reader in whole.readers.get(name, ())]

    found, upstream, downstream = list(blamed), list(blamed), list(blamed)
    for _ in range(REACH):
        upstream = [other for index in upstream for other in before(index)[:MOST_NEIGHBOURS]]
        downstream = [other for index in downstream for other in after(index)[:MOST_NEIGHBOURS]]
        found += [*upstream, *downstream]
    shown = sorted(list(dict.fromkeys(found))[:MOST_BOXES])
    places = {index: place for place, index in enumerate(shown)}
    boxes = [
        Box(
            restore(whole.nodes[index].op_type),
            restore(whole.nodes[index].name),
            "blamed" if index in blamed else "other",
        )
        for index in shown
    ]
    edges = [(places[source], places[index]) for index in shown for source in before(index) if source in places]
    return Diagram(boxes, list(dict.fromkeys(edges)))
