"""Remove nodes from inside a body that has to stay."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...model import graph, tensors
from ...model.case import Case
from ...model.edit import bodies, cut
from ...model.edit.cut import Fetch
from ..minimize import remove_chunks
from ..state import Search

Sources = dict[str, list[tuple[Case, str]]]  # for a value in a body: cases that compute it, and its name there


def drop_inner_nodes(search: Search) -> None:
    def inner_nodes() -> list[str]:
        return [node.name for body in list(graph.nested(search.best.model.graph))[1:] for node in body.node]

    if inner_nodes():
        sources = _sources(search.best, search.fetch)

        def remove(names: Sequence[str]) -> bool:
            variants = (_without(search.best, names, sources, search.fetch, constant) for constant in (False, True))
            return any(search.attempt(candidate, upstream=True) for candidate in variants)

        remove_chunks(inner_nodes, remove)


def _sources(case: Case, fetch: Fetch) -> Sources:
    found: Sources = {}
    for index, node in enumerate(case.nodes):
        for opened in bodies.opened(case, index, fetch) if any(graph.bodies(node)) else ():
            for name in opened.producers.keys() - case.producers.keys():
                found.setdefault(name, []).append((opened, name))
            fresh = {n.name for body in graph.bodies(node) for n in body.node if any(graph.bodies(n))}
            if any(inner.name in fresh for inner in opened.nodes):
                found = {**_sources(opened, fetch), **found}
        for body in graph.bodies(node) if node.op_type == "If" else ():  # a branch not taken may be unable to run
            for name, result in zip(graph.output_names(body), node.output):
                found.setdefault(name, []).append((case, result))
    return found


def _without(
    case: Case, names: Sequence[str], sources: Mapping[str, list[tuple[Case, str]]], fetch: Fetch, constant: bool
) -> Case | None:
    """What the removed nodes made comes from the main graph's inputs, or from constants in the body."""
    model, inputs, constants = graph.copy_of(case.model), {}, set()
    for body in reversed(list(graph.graphs(model))):
        gone = [node.name in names for node in body.node]
        made = [name for node, removed in zip(body.node, gone) if removed for name in node.output if name]
        graph.retain(body.node, [not removed for removed in gone])
        results = graph.output_names(body)
        needed = {*results, *(name for node in body.node for name in graph.reads(node))} if made else set()
        for name in (name for name in made if name in needed):
            values = (fetch(source, [known_as]).get(known_as) for source, known_as in sources.get(name, ()))
            if (value := next(filter(None, values), None)) is None:
                return None
            if constant or name in results:
                body.initializer.append(tensors.to_tensor(name, value.arrays[0], value.element_type))
                constants.add(name)
            else:
                inputs[name] = value
    completed = cut.with_operands(case, model, inputs)
    graph.prune(model)
    return replace(completed.edited(model), fed=completed.fed | (constants & case.from_feeds))
