"""Where the fault lies in the user's model, and where else it could."""

from collections.abc import Mapping

import numpy as np
from onnx import AttributeProto, NodeProto

from ..model import graph
from ..model.case import Case
from ..model.edit import cut
from ..model.edit.cut import Fetch
from ..model.names import Names
from ..oracle.oracle import Oracle
from .findings import Point

POINTS = 32
MAX_BYTES = 128 << 20
VARIANT_TYPES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)


def same_pattern(whole: Case, small: Case) -> list[str]:
    """The other nodes that end the same operators, wired and set as in the reduced case."""
    producers = {name: node for node in graph.all_nodes(whole.model) for name in node.output if name}

    def matches(ours: NodeProto, theirs: NodeProto | None, seen: dict[str, str]) -> bool:
        if theirs is None or ours.name in seen:
            return theirs is not None and seen[ours.name] == theirs.name
        seen[ours.name] = theirs.name
        if (ours.domain, ours.op_type) != (theirs.domain, theirs.op_type) or len(ours.input) > len(theirs.input):
            return False
        return all(a == graph.attribute(theirs, a.name) for a in ours.attribute if a.type in VARIANT_TYPES) and all(
            matches(small.nodes[small.producers[mine]], producers.get(other), seen)
            for mine, other in zip(ours.input, theirs.input)
            if mine in small.producers
        )

    nodes = graph.all_nodes(whole.model)
    return [
        node.name for last in small.nodes[-1:] for node in nodes if node.name != last.name and matches(last, node, {})
    ]


def fault_indices(whole: Case, small: Case) -> list[int]:
    """The nodes of the whole main graph that are, or hold, the reduced case's nodes."""
    names = {node.name for node in graph.all_nodes(small.model)}

    def holds(node: NodeProto) -> bool:
        return node.name in names or any(holds(inner) for body in graph.bodies(node) for inner in body.node)

    return [index for index, node in enumerate(whole.nodes) if holds(node)]


def way(whole: Case, index: int) -> float:
    return index / max(len(whole.nodes) - 1, 1)


def local_errors(whole: Case, fault: list[int], oracle: Oracle, fetch: Fetch) -> dict[str, float]:
    """The error that arises in each stretch of the model, when it is fed the reference's values.

    The fault's inside is not cut, to keep its fusion.
    """
    inside = {name for index in fault for name in whole.reads[index] if whole.producers.get(name) in fault}
    candidates = [name for name in whole.producers if name in whole.varying and name not in inside]
    ends = [name for index in fault[-1:] for name in whole.nodes[index].output if name]
    values = fetch(whole, [*ends, *candidates[:: len(candidates) // POINTS + 1]])
    used = np.cumsum([sum(array.nbytes for array in value.arrays) for value in values.values()])
    shown = {name: values[name] for name, total in zip(values, used) if total <= MAX_BYTES}
    pinned = cut.pin(whole, [(reader, name) for name in shown for reader in whole.readers.get(name, ())], shown)
    return oracle.against_recording(cut.expose(pinned, shown), shown)[1] if shown else {}


def profile(whole: Case, errors: Mapping[str, float], names: Names) -> list[Point]:
    points = sorted((whole.producers[name], share) for name, share in errors.items() if name in whole.producers)
    return [Point(way(whole, index), names.restore(whole.nodes[index].name), share) for index, share in points]
