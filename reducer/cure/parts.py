"""Split a model into the fewest parts that run one after another, with the failing nodes in parts of their own.

This is the cure of last resort, for an engine that cannot leave single nodes to the CPU.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnx import ModelProto, TypeProto, ValueInfoProto, helper

from ..model import graph
from ..model.case import Case
from ..model.cut import Fetch


class Part(NamedTuple):
    """A part is a model of its own. It reads the model's inputs and the outputs of earlier parts, by name."""

    model: ModelProto
    has_failing_nodes: bool


def split(case: Case, failing: Collection[int], fetch: Fetch) -> list[Part]:
    """Return the parts of a case whose nodes are sorted. `failing` has the indices of the nodes to set apart."""
    apart, inferred = set(failing), graph.trusted_types(case.model)
    while True:
        stages = min(
            (_assign_stages(case, apart, first) for first in (0, 1)), key=lambda found: len(set(found.values()))
        )
        passed = [
            name
            for index, stage in stages.items()
            for name in case.nodes[index].output
            if any(stages[reader] != stage for reader in case.readers.get(name, ()))
        ]
        declared = _declare(case, passed, inferred, fetch)
        # A sequence cannot be passed on, so all nodes around it go into one part.
        around = {at for name in passed if name not in declared for at in (case.producers[name], *case.readers[name])}
        if around <= apart:
            break
        apart |= around
    if len(declared) < len(passed):
        return []
    declared |= {value.name: value for value in (*case.model.graph.input, *case.model.graph.output)}
    order = sorted(set(stages.values()))
    return [
        _extract(case, [at for at in stages if stages[at] == one], declared, stages, one == order[-1]) for one in order
    ]


def _declare(
    case: Case, names: Sequence[str], inferred: Mapping[str, TypeProto], fetch: Fetch
) -> dict[str, ValueInfoProto]:
    """Declare those values that are tensors. Only one whose rank cannot be inferred takes a run."""
    declared = {
        name: helper.make_value_info(name, inferred[name]) for name in names if graph.has_rank(inferred.get(name))
    }
    recorded = fetch(case, [name for name in names if name not in declared])
    declared |= {name: value.as_output(name) for name, value in recorded.items()}
    return {name: declared[name] for name in names if name in declared}


def _assign_stages(case: Case, apart: Collection[int], first: int) -> dict[int, int]:
    """Return the earliest stage for each node, from `first` on. The nodes that are set apart get the odd stages.

    A node that follows from weights alone gets none, since each part that needs it has a copy.
    """
    stages: dict[int, int] = {}
    for index, reads in enumerate(case.reads):
        earlier = [stages[case.producers[name]] for name in reads if case.producers.get(name) in stages]
        if earlier or index in apart or not case.feeds[0].keys().isdisjoint(reads):
            stage = max(earlier, default=first)
            stages[index] = stage + (stage % 2 != (index in apart))
    return stages


def _extract(
    case: Case, own: Sequence[int], declared: Mapping[str, ValueInfoProto], stages: Mapping[int, int], is_last: bool
) -> Part:
    made = [name for index in own for name in case.nodes[index].output]
    outputs = [name for name in made if name in declared]
    if is_last:  # it also gives the outputs that follow from weights alone
        outputs += [
            name for name in case.outputs if case.producers.get(name) not in stages and name not in case.feeds[0]
        ]
    given = [
        name for name in declared if name not in made and (name in case.feeds[0] or case.producers.get(name) in stages)
    ]
    model = graph.copy_of(case.model)
    graph.assign(model.graph.node, [case.nodes[index] for index in sorted(case.ancestors(outputs, known=given))])
    graph.assign(model.graph.input, [declared[name] for name in given])
    graph.assign(model.graph.output, [declared[name] for name in outputs])
    del model.graph.value_info[:]
    graph.prune(model)
    return Part(model, has_failing_nodes=stages[own[0]] % 2 == 1)
