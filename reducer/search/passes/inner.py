"""Remove nodes from inside a body that has to stay."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...model import graph, tensors
from ...model.case import Case
from ...model.edit import bodies, cut
from ...model.edit.cut import Fetch, Value
from ..minimize import remove_chunks
from ..state import Search


class Source(NamedTuple):
    """A case whose main graph computes a value of some body, and the name that it has there."""

    case: Case
    name: str


def drop_inner_nodes(search: Search) -> None:
    def inner_nodes() -> list[str]:
        _, *inner_scopes = graph.nested(search.best.model.graph)
        return [node.name for body in inner_scopes for node in body.node]

    if not inner_nodes():
        return
    sources = _sources(search.best, search.lab.fetch)

    def remove(names: Sequence[str]) -> bool:
        variants = (_without(search.best, names, sources, search.lab.fetch, constant) for constant in (False, True))
        return search.attempt_in_turn(variants, upstream=True)

    remove_chunks(inner_nodes, remove)


def _sources(case: Case, fetch: Fetch) -> dict[str, list[Source]]:
    found: dict[str, list[Source]] = {}
    for index, node in enumerate(case.nodes):
        if not graph.has_bodies(node):
            continue
        nesting = {inner.name for body in graph.bodies(node) for inner in body.node if graph.has_bodies(inner)}
        for opened in bodies.opened(case, index, fetch):
            for name in opened.producers.keys() - case.producers.keys():
                found.setdefault(name, []).append(Source(opened, name))
            if any(inner.name in nesting for inner in opened.nodes):
                found = {**_sources(opened, fetch), **found}
        if node.op_type == "If":  # a branch that is not taken may be unable to run, but the If's result has its type
            for body in graph.bodies(node):
                for name, result in zip(graph.output_names(body), node.output):
                    found.setdefault(name, []).append(Source(case, result))
    return found


def _recorded(sources: Sequence[Source], fetch: Fetch) -> Value | None:
    for source in sources:
        if value := fetch(source.case, [source.name]).get(source.name):
            return value
    return None


def _without(
    case: Case, names: Sequence[str], sources: Mapping[str, list[Source]], fetch: Fetch, constant: bool
) -> Case | None:
    """What the removed nodes made comes from the main graph's inputs, or from constants in the body."""
    model, inputs, constants = graph.copy_of(case.model), {}, {}
    for body in reversed(list(graph.graphs(model))):
        made = [name for node in body.node if node.name in names for name in node.output if name]
        if not made:
            continue
        graph.retain(body.node, [node.name not in names for node in body.node])
        results = graph.output_names(body)
        needed = {*results, *(name for node in body.node for name in graph.reads(node))}
        for name in made:
            if name not in needed:
                continue
            value = _recorded(sources.get(name, ()), fetch)
            if value is None:
                return None
            if constant or name in results:
                body.initializer.append(tensors.to_tensor(name, value.arrays[0], value.element_type))
                constants[name] = value
            else:
                inputs[name] = value
    completed = cut.with_operands(case, model, inputs)
    graph.prune(model)
    return cut.with_marks(completed.edited(model), case, constants)
