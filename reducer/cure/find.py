"""Find the cheapest cure: settings; the fewest nodes in float32; the fewest on the CPU; an operator's definition."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from onnx import NodeProto

from ..model import graph
from ..search.minimize import smallest_subset
from . import edits, workarounds
from .change import Cure
from .trials import CureTrials
from .workarounds import Workaround

Nodes = Sequence[NodeProto]
Edited = Callable[[Cure, tuple[str, ...]], Cure]  # that cure, with one kind of edit to the nodes of these keys


def find(trials: CureTrials, suspects: Nodes, known: Workaround | None, try_settings: bool) -> Cure | None:
    """`known` has cured the repro, so the rest builds on it: a second bug is then cured along with the first."""
    base = Cure(Workaround().then(known) if known else Workaround())
    if known and trials.works(base):
        return base
    by_settings = _by_settings(trials, base) if try_settings else None
    if by_settings and ("opt", "none") not in by_settings.change.added:
        return by_settings
    bases = _bases(trials, base)
    by_nodes = (
        _in_float32(trials, bases, suspects) or _on_cpu(trials, bases, suspects) or _expanded(trials, bases, suspects)
    )
    return by_nodes or by_settings  # to switch all optimizations off gives up more than a few nodes do


def _by_settings(trials: CureTrials, base: Cure) -> Cure | None:
    oracle = trials.judge.oracle.aimed_at(base.change.applied_to(trials.judge.oracle.target.side))
    change = workarounds.find(trials.case, oracle, lambda change: trials.works(Cure(base.change.then(change))))
    return Cure(base.change.then(change)) if change else None


def _bases(trials: CureTrials, base: Cure) -> list[Cure]:
    """The settings to cure nodes with. If TF32 alone spoils the model too, every MatMul would seem to need a cure."""
    tf32_off = base.change.applied_to(trials.judge.oracle.target.side).tf32_off
    return [base, Cure(base.change.then(Workaround([tf32_off])))] if tf32_off else [base]


def _in_float32(trials: CureTrials, bases: Sequence[Cure], suspects: Nodes) -> Cure | None:
    if not trials.judge.in_low_precision(trials.case):
        return None
    half = trials.half_types.keys()
    nodes = [node for node in trials.case.nodes if not half.isdisjoint([*node.input, *node.output])]
    plain = [node for node in nodes if not graph.has_bodies(node) and trials.case.schema(node)]
    return _fewest(trials, bases, plain, suspects, lambda base, keys: replace(base, in_float32=keys))


def _on_cpu(trials: CureTrials, bases: Sequence[Cure], suspects: Nodes) -> Cure | None:
    side = trials.judge.oracle.target.side
    if not (side.engine.optimizes and side.facts.leaves_to_cpu):
        return None
    return _fewest(trials, bases, trials.case.nodes, suspects, lambda base, keys: replace(base, on_cpu=keys))


def _expanded(trials: CureTrials, bases: Sequence[Cure], suspects: Nodes) -> Cure | None:
    def works(base: Cure, operators: Sequence[str]) -> bool:
        return trials.works(replace(base, expanded=tuple(operators)))

    for nodes, base in product((suspects, trials.case.nodes), bases):
        defined = list(dict.fromkeys(node.op_type for node in nodes if edits.has_definition(node)))
        if operators := smallest_subset(defined, partial(works, base)):
            return replace(base, expanded=tuple(operators))
    return None


def _fewest(trials: CureTrials, bases: Sequence[Cure], nodes: Nodes, suspects: Nodes, edited: Edited) -> Cure | None:
    """The suspects, else all nodes of their operators, else all nodes. Of those, whole operators go first."""
    operator_of = {edits.key_of(node): node.op_type for node in nodes}
    suspected = [edits.key_of(node) for node in suspects if edits.key_of(node) in operator_of]
    suspected_operators = {operator_of[key] for key in suspected}
    alike = [key for key in operator_of if operator_of[key] in suspected_operators]

    widenings = (suspected, [*suspected, *alike], [*suspected, *alike, *operator_of])
    for widening, base in product(widenings, bases):
        keys = list(dict.fromkeys(widening))
        if keys and trials.works(edited(base, tuple(sorted(keys)))):
            break
    else:
        return None

    def works(keys: Sequence[str]) -> bool:
        return trials.works(edited(base, tuple(sorted(keys))))

    def of_operators(operators: Sequence[str]) -> list[str]:
        return [key for key in keys if operator_of[key] in operators]

    operators = list(dict.fromkeys(operator_of[key] for key in keys))
    needed_operators = smallest_subset(operators, lambda some: works(of_operators(some)))
    return edited(base, tuple(sorted(smallest_subset(of_operators(needed_operators), works))))
