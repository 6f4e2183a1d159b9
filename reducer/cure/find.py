"""Find the cheapest change that makes a model right. A few nodes are tried before the whole model is."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from onnx import NodeProto, TensorProto

from ..model import cut, graph, tensors, versions
from ..model.case import Case
from ..model.graph import key_of, onnx_versions
from ..oracle.comparator import Comparator
from ..rounding import step_functions
from ..rounding.number_types import in_low_precision
from ..runtime import side_settings
from ..runtime.providers import BFLOAT16, FLOAT16
from ..runtime.sides import Side
from ..search.minimize import smallest_subset
from . import proof, workarounds
from .change import Change, value_types
from .rewrites import REWRITES, CannotRewrite, apart_by_max, apart_by_reshape
from .rewrites.builder import LEAST_OPSET
from .workarounds import Works

FEW_PLACES = 8  # with more places, one setting is the smaller change
HALF_TYPE = {FLOAT16: TensorProto.FLOAT16, BFLOAT16: TensorProto.BFLOAT16}
Places = Sequence[Mapping[str, NodeProto]]  # for each place with a pattern: its nodes, by the pattern's names
Edit = Callable[[tuple[str, ...]], Change]  # makes the change for the nodes with these keys


def cures_for_bug(
    comparator: Comparator, small: Case, whole: Case, places: Places, setting: Change | None, simplest: Case | None
) -> Iterator[Change]:
    """Yield changes to all places in the whole model, each of which cures the `small` case that shows the bug.

    A rewrite comes first, since the file then works as it is. `setting` is one that is known to cure the case.
    `simplest` is the smallest form of the case that still fails.
    """
    if setting and len(places) > FEW_PLACES:
        yield setting
    yield from _find_rewrites(comparator, small, whole, places, simplest or small)
    if setting:
        yield setting
    yield from _find_opsets(comparator, small, whole)
    for edit, nodes in _edits(comparator, small):
        keys = smallest_subset(list(map(key_of, nodes)), partial(_cures_at, comparator, small, edit))
        names = [node.name for node in nodes if key_of(node) in keys]
        if everywhere := [key_of(place[name]) for place in places for name in names if name in place]:
            yield edit(tuple(dict.fromkeys(everywhere)))


def cure_for_model(
    comparator: Comparator,
    case: Case,
    base: Change,
    suspects: Sequence[NodeProto],
    works: Works,
    settings_may_help: bool,
) -> Change | None:
    """Return `base` plus what else the model needs: settings, or the fewest nodes in float32 or on the CPU."""
    changed = comparator.on(base.on_side(comparator.target.side))
    by_settings = workarounds.find(changed, case, lambda change: works(base + change)) if settings_may_help else None
    if by_settings and not gives_up_speed(by_settings, changed.target.side):
        return base + by_settings
    # If TF32 alone spoils the model too, every MatMul would seem to need a cure.
    tf32_off = changed.target.side.tf32_off
    bases = [base, base + Change(added=(tf32_off,))] if tf32_off else [base]
    for edit, nodes in _edits(comparator, case):
        if found := _edit_fewest_nodes(bases, edit, nodes, suspects, works):
            return found
    return base + by_settings if by_settings else None


def gives_up_speed(setting: Change, side: Side) -> bool:
    """Return whether a setting turns off all optimizations, or all 16-bit computing that the user has asked for.

    Changing a few nodes costs less speed than that.
    """
    ends_16_bits = side_settings.strongly_typed(side) and not side_settings.strongly_typed(setting.on_side(side))
    return ("opt", "none") in setting.added or bool(ends_16_bits)


def _cures(comparator: Comparator, small: Case, change: Change) -> bool:
    """Return whether the changed case gives the outputs that the unchanged case has on the reference."""
    changed, case = change.apply(comparator, small)
    return changed.passes(case, comparator.outcome(comparator.reference, small) if comparator.reference else None)


def _cures_at(comparator: Comparator, small: Case, edit: Edit, keys: Sequence[str]) -> bool:
    return _cures(comparator, small, edit(tuple(keys)))


def _find_rewrites(
    comparator: Comparator, small: Case, whole: Case, places: Places, simplest: Case
) -> Iterator[Change]:
    """Yield the rewrites that cure the small case, and that are proven at all its places in the whole model."""
    if comparator.reference is None:
        return
    nodes = [node for node in graph.all_nodes(small.model) if node.name in places[0]]
    read = {name for node in nodes for name in node.input}
    # A body may hold hundreds of nodes, and most of them have no part in the failure.
    needed = {node.name for node in (*small.nodes, *graph.all_nodes(simplest.model))}
    for (name, rewrite), node in product(REWRITES.items(), [node for node in nodes if node.name in needed]):
        if rewrite in (apart_by_reshape, apart_by_max) and key_of(node) not in read:
            continue
        if _is_right_on_both(comparator, small, Change(rewritten=((key_of(node), name),))):
            alike = [place[node.name] for place in places if node.name in place]  # other places may have other bodies
            if change := _rewrite_everywhere(comparator, whole, alike, name, is_alone=len(nodes) == 1):
                yield change


def _is_right_on_both(comparator: Comparator, small: Case, change: Change) -> bool:
    """Return whether the change keeps the case's results on the reference, and makes it right on the target."""
    assert comparator.reference
    on_reference = replace(comparator, target=comparator.reference, repeat=1)
    try:
        return _cures(on_reference, small, change) and _cures(comparator, small, change)
    except CannotRewrite:
        return False


def _rewrite_everywhere(
    comparator: Comparator, whole: Case, nodes: Sequence[NodeProto], rewrite: str, is_alone: bool
) -> Change | None:
    """Return the change that rewrites all these nodes, or None if that is not proven for one that needs it.

    Where a bug `is_alone` in one node, a place to which the rewrite does not apply may show that it has no such bug.
    """
    types = graph.trusted_types(whole.model)
    proven: dict[str, bool] = {}  # nodes of the same form share a proof
    keys = []
    for node in nodes:
        alone = proof.node_alone(whole, node, types, comparator.fetch)
        change = Change(rewritten=((key_of(node), rewrite),))
        try:
            rewritten = change.apply(comparator, alone or whole)[1]
        except CannotRewrite:  # a size that the cut has made fixed may be open in the model
            if is_alone and node is not nodes[0] and alone and comparator.passes(alone):
                continue
            return None
        form = repr((node.attribute, [types.get(name) for name in node.input]))
        if alone and form not in proven:
            proven[form] = proof.are_equivalent(comparator, alone, rewritten)
        if not proven.get(form, True):
            return None
        keys.append(key_of(node))
    return Change(rewritten=tuple((key, rewrite) for key in dict.fromkeys(keys)))


def holds_on_long_axes(comparator: Comparator, whole: Case, change: Change) -> bool:
    """Return whether a change's rewrites are right at large sizes, on the side that the fixed model will run on.

    A bug may have been found in float32, while that side computes in 16 bits.
    """
    if not change.rewritten:
        return True
    in_use = comparator.on(change.settings.on_side(comparator.target.side))
    for key, rewrite in [pair for pair in change.rewritten if pair[0] in whole.producers][:FEW_PLACES]:
        nodes = _up_to_a_product(whole, whole.producers[key])
        part = cut.keep(whole, nodes, in_use.fetch, cut.Style(symbolic=True))
        with contextlib.suppress(CannotRewrite):  # the cut may know less about the sizes than the model does
            if not proof.keeps_positions(in_use, part, Change(rewritten=((key, rewrite),)).apply(in_use, part)[1]):
                return False
    return True


def _up_to_a_product(whole: Case, index: int) -> list[int]:
    """Return this node and those behind it up to a Conv or a MatMul, since OpenVINO lowers only what leads to one."""
    chain = [index]
    while len(chain) < FEW_PLACES and (readers := whole.readers.get(key_of(whole.nodes[chain[-1]]))):
        chain.append(min(readers))
        if step_functions.holds_step(whole.nodes[chain[-1]]):
            break
        if step_functions.multiplies(whole.nodes[chain[-1]]):
            return chain
    return [index]


def _find_opsets(comparator: Comparator, small: Case, whole: Case) -> Iterator[Change]:
    """Yield the conversions to a neighbouring opset that cure the small case. Engines often read each one anew."""
    own = versions.opset_of(whole.model)
    neighbours: set[int] = set()
    side = comparator.target.side
    # An accelerator's provider often lacks the newest version of an operator, and leaves that node to the CPU.
    may_differ_by_opset = not side.engine.optimizes or (comparator.judges_cost and not side.is_on_cpu)
    for node in small.nodes if comparator.reference and may_differ_by_opset else ():
        starts = [version.since_version for version in onnx_versions(node.domain, node.op_type) if not node.domain]
        neighbours.update(
            [start - 1 for start in starts if start <= own][:1], [one for one in starts if one > own][-1:]
        )
    for opset in sorted(neighbours, key=lambda opset: abs(opset - own)):
        change = Change(opset=(opset,))
        if (
            opset >= LEAST_OPSET
            and _is_right_on_both(comparator, small, change)
            and versions.convert(whole.model, opset)
        ):
            yield change


def _edits(comparator: Comparator, case: Case) -> Iterator[tuple[Edit, list[NodeProto]]]:
    """Yield each kind of edit that this target allows, with the nodes that it can be made to."""
    side = comparator.target.side
    if in_low_precision(comparator, case):
        # TensorRT may ignore Casts while a flag lets it choose types. So we type the model and remove the flag.
        typed = tuple(side_settings.strongly_typed(side))
        others_in = (HALF_TYPE[comparator.target.lowered],) if typed else ()
        kinds = {*tensors.HALF_TYPES, *([TensorProto.FLOAT] if typed else [])}
        half = {name for name, found in value_types(comparator, case).items() if found in kinds}
        nodes = [node for node in case.nodes if not half.isdisjoint([*node.input, *node.output])]
        plain = [node for node in nodes if not graph.has_bodies(node) and case.schema(node)]
        yield (lambda keys: Change(typed, in_float32=tuple(sorted(keys)), others_in=others_in)), plain
    if side.engine.optimizes and side.facts.leaves_to_cpu:
        yield (lambda keys: Change(on_cpu=tuple(sorted(keys)))), case.nodes


def _edit_fewest_nodes(
    bases: Sequence[Change], edit: Edit, nodes: Sequence[NodeProto], suspects: Sequence[NodeProto], works: Works
) -> Change | None:
    """Return one of `bases` plus the edit of the fewest nodes that works, or None.

    The suspects are tried first, then all nodes with their operators, then all nodes. The set that works is reduced by
    whole operators first, and then by single nodes.
    """
    operator_of = {key_of(node): node.op_type for node in nodes}
    suspected = [key_of(node) for node in suspects if key_of(node) in operator_of]
    suspected_operators = {operator_of[key] for key in suspected}
    alike = [key for key in operator_of if operator_of[key] in suspected_operators]

    widenings = (suspected, [*suspected, *alike], [*suspected, *alike, *operator_of])
    for widening, base in product(widenings, bases):
        keys = list(dict.fromkeys(widening))
        if keys and works(base + edit(tuple(keys))):
            break
    else:
        return None

    def works_at(some: Sequence[str]) -> bool:
        return works(base + edit(tuple(some)))

    def of_operators(operators: Sequence[str]) -> list[str]:
        return [key for key in keys if operator_of[key] in operators]

    operators = list(dict.fromkeys(operator_of[key] for key in keys))
    needed_operators = smallest_subset(operators, lambda some: works_at(of_operators(some)))
    return base + edit(tuple(smallest_subset(of_operators(needed_operators), works_at)))
