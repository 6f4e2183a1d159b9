"""Where the fault lies in the user's model, and where else it could."""

import numpy as np
from onnx import AttributeProto, NodeProto

from ..model import cut, graph
from ..model.case import Case
from ..model.names import Names
from ..oracle.oracle import Oracle
from ..oracle.recording import Recorder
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

    last = small.nodes[-1]
    return [node.name for node in graph.all_nodes(whole.model) if node.name != last.name and matches(last, node, {})]


def fault_indices(whole: Case, small: Case) -> list[int]:
    """The nodes of the whole main graph that are, or hold, the reduced case's nodes."""
    names = {node.name for node in graph.all_nodes(small.model)}

    def holds(node: NodeProto) -> bool:
        return node.name in names or any(holds(inner) for body in graph.bodies(node) for inner in body.node)

    return [index for index, node in enumerate(whole.nodes) if holds(node)]


def way(whole: Case, index: int) -> float:
    return index / max(len(whole.nodes) - 1, 1)


def error_profile(whole: Case, fault: list[int], oracle: Oracle, recorder: Recorder, names: Names) -> list[Point]:
    """The target's error along the model, from one run. The fault's inside stays hidden, to keep its fusion."""
    inside = {name for index in fault for name in whole.reads[index] if whole.producers.get(name) in fault}
    known = recorder.recorded(whole)
    candidates = [
        n for n in (known if len(known) > POINTS else whole.producers) if n in whole.varying and n not in inside
    ]
    candidates.sort(key=whole.producers.__getitem__)
    ends = [name for index in fault[-1:] for name in whole.nodes[index].output if name]
    values = recorder.fetch(whole, [*ends, *candidates[:: len(candidates) // POINTS + 1]])
    used = np.cumsum([sum(array.nbytes for array in value.arrays) for value in values.values()])
    shown = [
        n
        for n, total in zip(values, used)
        if total <= MAX_BYTES and (n in ends or values[n].arrays[0].dtype.kind == "f")
    ]
    exposed = cut.expose(whole, shown)
    runs = oracle.target.run(exposed, oracle.timeout).runs
    actual = dict(zip(exposed.outputs, runs[-1])) if len(runs) == len(whole.feeds) else {}
    found = oracle.differences(
        shown, [[values[n].arrays[-1] for n in shown]], [[actual[n] for n in shown]] if actual else []
    )
    points = [(whole.producers[name], one.share) for _, name, _, one in found]
    return [Point(way(whole, index), names.restore(whole.nodes[index].name), share) for index, share in sorted(points)]
