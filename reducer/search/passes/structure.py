"""These passes remove structure from a case: nodes, outputs, runs, bodies, attributes and declarations.

`locate` and `blamed` guess where the fault is. A guess is only ever offered as a candidate, since looking inside a
model changes what a runtime does.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import NodeProto, defs

from ...model import cut, edits, graph, tensors
from ...model.case import Case
from ...model.cut import Fetch, Value
from ...model.graph import onnx_versions
from ...oracle.comparator import SMALL_NODES
from ...values import sizes, slots, trees
from ..minimize import remove_chunks
from ..state import Search

FEW_NODES = 3

HALVE_ABOVE = 16

Part = tuple[str, str | int]  # a node, and an attribute's name or an operand's position
MANY_PARTS = 32
Option = defs.OpSchema.FormalParameterOption


def locate(search: Search) -> None:
    """Run all subgraphs of the case in one session, and go on with the one that is wrong."""
    while search.failure.is_mismatch and len(search.best.nodes) > FEW_NODES:
        kind = (locate, len(search.best.nodes) > SMALL_NODES)
        if kind in search.noted:
            return
        if not search.attempt_in_turn(search.oracle.suspects(search.best, search.failure.output), upstream=True):
            search.noted.add(kind)  # a fusion, which trying again would not show either


def blamed(search: Search) -> None:
    """Keep only the nodes around the node or value that the error message names, as errors often do."""
    case, names = search.best, search.failure.blamed
    found = [at for at, index in enumerate(case.order) if names & {case.nodes[index].name, *case.nodes[index].output}]
    if found:
        windows = (case.order[max(found[0] - reach, 0) : found[-1] + reach + 1] for reach in (0, 4, 16))
        search.attempt_in_turn(search.cut(case, nodes) for nodes in windows)


def window(search: Search) -> None:
    """Keep a range of the nodes: halve it with overlap, then trim each end by bisection."""
    # A NaN or a wrong shape is followed as such first, so that some other mismatch on the way cannot take its place.
    if search.failure.kind in ("nonfinite", "shape"):
        _narrow(search, upstream=False)
    _narrow(search, upstream=True)


def confirm(search: Search) -> None:
    """Make sure that the failure still shows, before the costly passes. Any accepted candidate has shown that."""
    if not search.failing.confirmed:
        search.confirm()
        window(search)


def _narrow(search: Search, upstream: bool) -> None:
    while len(search.best.nodes) > HALVE_ABOVE:
        if not _halve(search, upstream):
            break
    if search.failing.confirmed:
        _trim(search, upstream)


def _halve(search: Search, upstream: bool) -> bool:
    case, count = search.best, len(search.best.nodes)
    ranges = ((0, count // 2), (count // 2, count), (count // 4, count * 3 // 4))
    return search.attempt_in_turn((search.cut(case, case.order[start:end]) for start, end in ranges), upstream)


def _trim(search: Search, upstream: bool) -> None:
    case = search.best
    end, too_short = len(case.order), 0
    while end - too_short > 1:
        middle = (end + too_short) // 2
        if search.attempt(search.cut(case, case.order[:middle]), upstream):
            end = middle
        else:
            too_short = middle
    start, too_late = 0, end
    while too_late - start > 1:
        middle = (start + too_late) // 2
        if search.attempt(search.cut(case, case.order[middle:end]), upstream):
            start = middle
        else:
            too_late = middle


def drop_nodes(search: Search) -> None:
    """Remove nodes from the main graph, until no single node can be removed."""

    def remove(chunk: Sequence[int]) -> bool:
        case, gone = search.best, set(chunk)
        kept = [index for index in case.order if index not in gone]
        if search.attempt(search.cut(case, kept), upstream=True):
            return True
        if len(chunk) > 1:
            return False
        other_styles = (search.cut(case, kept, flipped=True), search.cut(case, kept, expose_shared=False))
        unfolded = (other for other in other_styles if other and not _folds(other, case))
        return search.attempt_in_turn(unfolded, upstream=True)

    remove_chunks(lambda: search.best.order, remove)


def _folds(candidate: Case, case: Case) -> bool:
    """Return whether a node has lost its last varying operand, so that the runtime would not run it at all."""
    return any(name in case.varying and name not in candidate.varying for name in candidate.producers)


def drop_outputs(search: Search) -> None:
    """Remove outputs, and the nodes that only they need."""

    def remove(names: Collection[str]) -> bool:
        case = search.best
        model = graph.copy_of(case.model)
        graph.retain(model.graph.output, [name not in names for name in case.outputs])
        graph.prune(model)
        return search.attempt(case.edited(model, same_values=True), upstream=True)

    if len(search.best.outputs) > 1 and not remove(set(search.best.outputs) - {search.failure.output}):
        remove_chunks(lambda: search.best.outputs, remove)


def drop_runs(search: Search) -> None:
    """Remove feeds from a sequence of runs."""

    def keep(runs: Sequence[int]) -> bool:
        return bool(runs) and search.attempt(slots.only_runs(search.best, runs))

    def every_run() -> range:
        return range(len(search.best.feeds))

    if search.best.state:
        # Only the number of runs matters to a drift. To try each would take as many sessions as there are runs.
        while keep(every_run()[: len(every_run()) // 2]) or keep(every_run()[len(every_run()) // 2 or 1 :]):
            pass
    elif len(every_run()) > 1 and not keep([len(every_run()) - 1]):
        remove_chunks(every_run, lambda chunk: keep([run for run in every_run() if run not in chunk]))


def drop_state(search: Search) -> None:
    """Stop feeding each side its own state. The target then gets the reference's states, which the feeds hold."""
    case = search.best
    if case.state:
        search.attempt(replace(case, state={}))


def bypass_nodes(search: Search) -> None:
    """Remove nodes by passing one of their operands straight to their readers."""
    for name in [node.name for node in graph.all_nodes(search.best.model)]:
        case = search.best
        search.attempt_in_turn(edits.bypass(case, name, operand) for operand in _operands(case, name))


def _operands(case: Case, node_name: str) -> list[str]:
    """Return the operands to try in the node's place.

    In the main graph, these are the ones that a cut has not already tried: computed values, and values that other nodes
    read too.
    """
    located = graph.find_node(case.model, node_name)
    if located is None:  # it went with an earlier node
        return []
    scope, node = located
    if not node.output or not node.output[0]:
        return []
    operands = list(dict.fromkeys(filter(None, node.input)))
    if scope is not case.model.graph:
        return operands
    if node.output[0] not in case.readers:
        return []
    return [name for name in operands if name in case.producers or len(set(case.readers[name])) > 1]


def inline_functions(search: Search) -> None:
    """Replace calls with the bodies of their functions: all at once, or else one function at a time."""
    names = [function.name for function in search.best.model.functions]
    if not names or search.attempt(cut.inline_functions(search.best, names), moved=True) or len(names) == 1:
        return
    for name in names:
        search.attempt(cut.inline_functions(search.best, [name]), moved=True)


def hoist_bodies(search: Search) -> None:
    """Replace an If, a Loop or a Scan with its body."""
    case = search.best
    for index, node in enumerate(case.nodes):
        if graph.has_bodies(node):
            candidates = cut.open_bodies(case, index, search.oracle.fetch)
            if search.attempt_in_turn(candidates, upstream=True, moved=True):
                return


class Source(NamedTuple):
    """A source is a case whose main graph computes a value of some body, and the name that the value has there."""

    case: Case
    name: str


def drop_inner_nodes(search: Search) -> None:
    """Remove nodes from inside a body that has to stay."""

    def inner_nodes() -> list[str]:
        _, *inner_scopes = graph.nested(search.best.model.graph)
        return [node.name for body in inner_scopes for node in body.node]

    if not inner_nodes():
        return
    sources = _sources(search.best, search.oracle.fetch)

    def remove(names: Sequence[str]) -> bool:
        variants = (
            _without_inner_nodes(search.best, names, sources, search.oracle.fetch, constant)
            for constant in (False, True)
        )
        return search.attempt_in_turn(variants, upstream=True)

    remove_chunks(inner_nodes, remove)


def _sources(case: Case, fetch: Fetch) -> dict[str, list[Source]]:
    found: dict[str, list[Source]] = {}
    for index, node in enumerate(case.nodes):
        if not graph.has_bodies(node):
            continue
        nesting = {inner.name for body in graph.bodies(node) for inner in body.node if graph.has_bodies(inner)}
        for opened in cut.open_bodies(case, index, fetch):
            for name in opened.producers.keys() - case.producers.keys():
                found.setdefault(name, []).append(Source(opened, name))
            if any(inner.name in nesting for inner in opened.nodes):
                found = {**_sources(opened, fetch), **found}
        if node.op_type == "If":  # a branch that is not taken may be unable to run, but the If's result has its type
            for body in graph.bodies(node):
                for name, result in zip(graph.output_names(body), node.output):
                    found.setdefault(name, []).append(Source(case, result))
    return found


def _fetch_first(sources: Sequence[Source], fetch: Fetch) -> Value | None:
    for source in sources:
        if value := fetch(source.case, [source.name]).get(source.name):
            return value
    return None


def _without_inner_nodes(
    case: Case, names: Sequence[str], sources: Mapping[str, list[Source]], fetch: Fetch, constant: bool
) -> Case | None:
    """Return the case without these nodes of its bodies, or None if one of their results cannot be recorded.

    Their results then come from the main graph's inputs, or from constants in the body.
    """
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
            value = _fetch_first(sources.get(name, ()), fetch)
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


def drop_optional(search: Search) -> None:
    """Remove attributes and optional operands."""
    search.attempt(_without(search.best, _all_that_can_go(search)))
    remove_chunks(lambda: _parts(search.best), lambda chunk: search.attempt(_without(search.best, chunk)))
    # Some operands come only together, such as a sine and a cosine table.
    for first, second in itertools.pairwise(_parts(search.best)):
        if _are_neighbouring_operands(first, second) and {first, second} <= set(_parts(search.best)):
            search.attempt(_without(search.best, [first, second]))


def _all_that_can_go(search: Search) -> list[Part]:
    """Return all the attributes and operands that can be removed together, as far as the reference can tell.

    One session of the target may then settle them all.
    """
    parts = _parts(search.best)
    gone: list[Part] = []
    empty_before = search.oracle.empty_outputs(search.best) if 1 < len(parts) <= MANY_PARTS else None
    for part in parts if empty_before is not None else ():
        search.stop_if_asked()
        if search.oracle.empty_outputs(_without(search.best, [*gone, part])) == empty_before:
            gone.append(part)
    return gone


def _are_neighbouring_operands(first: Part, second: Part) -> bool:
    (node, position), (other_node, other_position) = first, second
    return node == other_node and isinstance(position, int) and other_position == position + 1


def _parts(case: Case) -> list[Part]:
    parts: list[Part] = []
    for node in graph.all_nodes(case.model):
        if node.op_type != "Constant" and not graph.has_bodies(node) and not trees.is_ensemble(node):
            parts += [(node.name, attribute.name) for attribute in node.attribute]
            for position in range(1, len(node.input)):
                if node.input[position] and _option(node, position) != Option.Single:
                    parts.append((node.name, position))
    return parts


def _option(node: NodeProto, position: int) -> Option:
    """Return whether an operand is single, optional or variadic.

    For an operator outside the standard, every operand counts as optional, and the reference decides.
    """
    versions = onnx_versions(node.domain, node.op_type)
    if not versions:
        return Option.Optional
    operands = versions[0].inputs
    return operands[min(position, len(operands) - 1)].option  # the last may stand for any number of them


def _without(case: Case, parts: Sequence[Part]) -> Case:
    model = graph.copy_of(case.model)
    for node in graph.all_nodes(model):
        graph.retain(node.attribute, [(node.name, attribute.name) not in parts for attribute in node.attribute])
        for position in reversed(range(len(node.input))):
            if (node.name, position) in parts:
                node.input[position] = ""
                if _option(node, position) == Option.Variadic:
                    del node.input[position]
                while node.input and not node.input[-1]:
                    del node.input[-1]
    graph.prune(model)
    return case.edited(model)


def simplify_declarations(search: Search) -> None:
    """Give inputs fixed shapes, and drop what the model declares about its other values."""
    if search.attempt(_without_declared_sizes(_with_fixed_inputs(search.best))):
        return
    search.attempt(_without_declared_sizes(search.best))
    fixed = _with_fixed_inputs(search.best)
    if fixed.model.graph.input != search.best.model.graph.input and not search.attempt(fixed):
        search.keep_shapes_open()


def _with_fixed_inputs(case: Case) -> Case:
    model = graph.copy_of(case.model)
    for value in model.graph.input:
        if value.name in case.feeds[0]:
            arrays = [feed[value.name] for feed in case.feeds]
            value.CopyFrom(Value(value.type.tensor_type.elem_type, arrays).as_input(value.name))
    return case.edited(model, same_values=True)


def _without_declared_sizes(case: Case) -> Case:
    """Return the case without `value_info`, and with open sizes in its outputs and in the ports of its bodies."""
    model = graph.copy_of(case.model)
    for scope in graph.scopes(model):
        del scope.value_info[:]
    for value in sizes.declarations_except_inputs(model):
        tensors.loosen(value)
    return case.edited(model, same_values=True)
