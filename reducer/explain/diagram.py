"""The nodes to draw: all of a repro, or some of the user's model among their neighbours."""

from collections.abc import Callable, Collection

from ..model.case import Case
from .findings import Box, Diagram

MOST_BOXES = 40
MOST_NEIGHBOURS = 4  # of one node, in one direction
REACH = 2


def of_repro(case: Case) -> Diagram:
    """With its inputs, weights and outputs."""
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


def among_neighbours(whole: Case, blamed: Collection[int], restore: Callable[[str], str]) -> Diagram:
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
