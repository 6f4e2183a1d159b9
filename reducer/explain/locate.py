"""Where the fault lies in the user's model, and where else it could."""

from collections.abc import Collection, Mapping

import numpy as np
from onnx import AttributeProto, NodeProto

from ..model import graph
from ..model.case import Case
from ..model.edit import cut
from ..model.edit.cut import Fetch
from ..model.names import Names
from ..oracle.run import Oracle
from .findings import Point

POINTS = 32
MAX_BYTES = 128 << 20
VARIANT_TYPES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)


def same_pattern(whole: Case, small: Case) -> list[str]:
    """The other nodes that end the same operators, wired and set as in the reduced case."""
    producers = {name: node for node in graph.all_nodes(whole.model) for name in node.output if name}

    def matches(ours: NodeProto, theirs: NodeProto | None, paired: dict[str, str]) -> bool:
        if theirs is None:
            return False
        if ours.name in paired:
            return paired[ours.name] == theirs.name
        paired[ours.name] = theirs.name
        if not _same_operator(ours, theirs):
            return False
        computed = [(mine, other) for mine, other in zip(ours.input, theirs.input) if mine in small.producers]
        return all(
            matches(small.nodes[small.producers[mine]], producers.get(other), paired) for mine, other in computed
        )

    if not small.nodes:
        return []
    last = small.nodes[-1]
    return [node.name for node in graph.all_nodes(whole.model) if node.name != last.name and matches(last, node, {})]


def _same_operator(ours: NodeProto, theirs: NodeProto) -> bool:
    """Ours may have lost operands and attributes in the search."""
    if (ours.domain, ours.op_type) != (theirs.domain, theirs.op_type) or len(ours.input) > len(theirs.input):
        return False
    return all(given == graph.attribute(theirs, given.name) for given in ours.attribute if given.type in VARIANT_TYPES)


def fault_indices(whole: Case, small: Case) -> list[int]:
    """The nodes of the whole main graph that are, or hold, the reduced case's nodes."""
    names = {node.name for node in graph.all_nodes(small.model)}

    def holds(node: NodeProto) -> bool:
        return node.name in names or any(holds(inner) for body in graph.bodies(node) for inner in body.node)

    return [index for index, node in enumerate(whole.nodes) if holds(node)]


def named(whole: Case, users_names: Collection[str], names: Names) -> list[int]:
    return [index for index, node in enumerate(whole.nodes) if names.restore(node.name) in users_names]


def way(whole: Case, index: int) -> float:
    return index / max(len(whole.nodes) - 1, 1)


def local_errors(whole: Case, fault: list[int], oracle: Oracle, fetch: Fetch) -> dict[str, float]:
    """The error that arises in each stretch of the model, when it is fed the reference's values.

    The fault's inside is not cut, to keep its fusion.
    """
    inside = {name for index in fault for name in whole.reads[index] if whole.producers.get(name) in fault}
    candidates = [name for name in whole.producers if name in whole.varying and name not in inside]
    ends = [name for name in whole.nodes[fault[-1]].output if name] if fault else []
    stride = len(candidates) // POINTS + 1
    values = fetch(whole, [*ends, *candidates[::stride]])
    used = np.cumsum([sum(array.nbytes for array in value.arrays) for value in values.values()])
    shown = {name: values[name] for name, total in zip(values, used) if total <= MAX_BYTES}
    pinned = cut.pin(whole, [cut.Edge(reader, name) for name in shown for reader in whole.readers.get(name, ())], shown)
    if not shown:
        return {}
    _, errors = oracle.against_recording(cut.expose(pinned, shown), shown)
    return errors


def profile(whole: Case, errors: Mapping[str, float], names: Names) -> list[Point]:
    points = sorted((whole.producers[name], share) for name, share in errors.items() if name in whole.producers)
    return [Point(way(whole, index), names.restore(whole.nodes[index].name), share) for index, share in points]
