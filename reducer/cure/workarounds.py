"""Find the smallest change of settings that makes a case pass, and keep a search from slipping to another bug."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnx import TensorProto

from ..model import edits, graph
from ..model.case import Case
from ..oracle.comparator import SMALL_NODES, Comparator
from ..runtime.runner import trivial_case
from ..runtime.sides import Side
from ..search.minimize import smallest_subset
from ..standalone.settings import LEVELS, REPEATED_KEYS, SINGLE_KEYS, split_key
from .change import Change

# The log shows these only as their rule-based transformer, but each can be disabled by name. Fusions come first:
# where two rules clash, they are the likelier culprit.
REWRITE_RULES = (
    *("DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion"),
    *("ConvMulFusion", "ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion"),
    *("ClipQuantRewrite", "ReluQuantRewrite", "EliminateIdentity", "EliminateSlice", "UnsqueezeElimination"),
    *("EliminateDropout", "ExpandElimination", "CastElimination", "CastChainElimination", "PreShapeNodeElimination"),
    "NoopElimination",
)
INFO = 1  # a log level
OPTIMIZER_RAN = re.compile(r"GraphTransformer (\S+) modified: (\d)")
ATTRIBUTES_TO_TRY = 8
WHAT_IS_JUDGED = ("build_only", "browser", "backend")  # removing one of these gives another side, not a cure

Works = Callable[[Change], bool]


@dataclass(frozen=True)
class Remedies:
    """Remedies are what cures some nodes with the user's values, and so must also cure their repro.

    An Attention that is wrong only with `softcap` can, on other values, also be wrong without it. That is another bug,
    even if one setting cures both.
    """

    change: Change | None = None
    attributes: tuple[tuple[str, str], ...] = ()  # a node and its attribute, without which the case passes
    users: Case | None = None  # the user's nodes; a repro that passes with their axes shows another bug

    def cure(self, comparator: Comparator, case: Case) -> bool:
        """Return whether the remedies cure this case too.

        A remedy that no longer applies, since the case would be invalid with it, does not count against the case.
        """
        if self.change and comparator.on(self.change.on_side(comparator.target.side)).trial(case).failure:
            return False
        restored = _with_axes_of(self.users, case) if self.users else None
        if restored and comparator.trial(restored).passed:
            return False
        present = (pair for pair in self.attributes if graph.find_node(case.model, pair[0]))
        return not any(comparator.trial(_without_attribute(case, *pair)).failure for pair in present)


def find(comparator: Comparator, case: Case, works: Works | None = None) -> Change | None:
    """Return the smallest change of the target's settings that works, or None.

    `works` judges a change to the comparator's target. By default, the case has to pass with it.
    """
    side, levels = comparator.target.side, list(LEVELS)
    works = works or (lambda change: comparator.on(change.on_side(side)).passes(case))
    # This comes first, since an optimizer that is off would also cure it, by giving up the fast 8-bit kernels.
    if (setting := side.facts.no_saturation) and _has_8_bits(case) and works(Change(added=(setting,))):
        return Change(added=(setting,))
    lower_levels = levels[: levels.index(side.opt)] if side.engine.optimizes else []
    if lower_levels and works(Change(added=(("opt", "none"),))):
        if culprits := _find_culprits(case, comparator, works):
            return _disabling(culprits)
        changes = [Change(added=(("opt", level),)) for level in reversed(lower_levels)]
    else:
        changes = list(_other_changes(side))
    return next(filter(works, changes), None)


def _has_8_bits(case: Case) -> bool:
    return TensorProto.INT8 in edits.element_types(case)


def needed_attributes(comparator: Comparator, case: Case, repro: Case) -> tuple[tuple[str, str], ...]:
    """Return the attributes that the repro has lost, and without which the user's nodes pass.

    This is for a mismatch. An error needs no such check, since its text shows whether it is still the same one.
    """
    if len(case.nodes) > SMALL_NODES or comparator.repeat > 1 or comparator.has_users_tolerance:
        return ()
    kept = {node.name: {given.name for given in node.attribute} for node in graph.all_nodes(repro.model)}
    remaining = [node for node in case.nodes if node.name in kept]
    lost = [(node.name, one.name) for node in remaining for one in node.attribute if one.name not in kept[node.name]]
    return tuple(pair for pair in lost[:ATTRIBUTES_TO_TRY] if comparator.trial(_without_attribute(case, *pair)).passed)


def _with_axes_of(users: Case, case: Case) -> Case | None:
    """Give each node back its `axis`, or return None if none has lost it.

    Once all sizes are equal, the default axis is valid too, and may meet a bug that the user's axis never does.
    """
    axes = {(node.name, node.op_type): graph.attribute(node, "axis") for node in graph.all_nodes(users.model)}
    model, is_changed = graph.copy_of(case.model), False
    for node in graph.all_nodes(model):
        axis = axes.get((node.name, node.op_type))
        if axis is not None and graph.attribute(node, "axis") is None:
            node.attribute.append(axis)
            is_changed = True
    return case.edited(model) if is_changed else None


def _without_attribute(case: Case, node_name: str, attribute_name: str) -> Case:
    model = graph.copy_of(case.model)
    for node in graph.all_nodes(model):
        if node.name == node_name:
            graph.retain(node.attribute, [given.name != attribute_name for given in node.attribute])
    return case.edited(model)


def _disabling(optimizers: Sequence[str]) -> Change:
    return Change(added=tuple(("disable", name) for name in optimizers))


def _find_culprits(case: Case, comparator: Comparator, works: Works) -> list[str]:
    """Return the fewest optimizers that have to be off."""

    def cures(optimizers: Sequence[str]) -> bool:
        return works(_disabling(optimizers))

    for suspects in _suspects(case, comparator):
        culprits = smallest_subset(suspects, cures)
        if culprits:
            return _with_single_rules(culprits, cures)
    return []


def _with_single_rules(culprits: list[str], cures: Callable[[Sequence[str]], bool]) -> list[str]:
    """Return the culprits with a whole rule-based transformer replaced by the fewest of its rules."""
    others = [name for name in culprits if "RuleBased" not in name]
    if others == culprits:
        return culprits
    rules = smallest_subset(REWRITE_RULES, lambda rules: cures([*others, *rules]))
    return [*others, *rules] if rules else culprits


def _suspects(case: Case, comparator: Comparator) -> Iterator[list[str]]:
    """Yield the optimizers that say they changed the graph, and then all optimizers, since not every one says so."""
    logging = replace(comparator.target, log_level=INFO)
    outcome = logging.run(case, comparator.timeout)
    ran = OPTIMIZER_RAN.findall(outcome.log)
    if not (outcome.fault and outcome.fault.kind == "crash"):  # the culprit of a crash has had no time to say so
        yield list(dict.fromkeys(name for name, modified in ran if modified == "1"))
    ran += OPTIMIZER_RAN.findall(logging.run(trivial_case(), comparator.timeout).log)
    yield list(dict.fromkeys(name for name, _ in ran))


def _other_changes(side: Side) -> Iterator[Change]:
    """Yield changes that remove each of the user's own settings, then changes that add each provider switch."""
    for key, _ in side.settings():
        part, _ = split_key(key)
        if part == "env":
            yield Change(added=((key, ""),))
        elif part not in (*SINGLE_KEYS, *REPEATED_KEYS) and key not in WHAT_IS_JUDGED:
            yield Change(removed=(key,))
    options = (*side.facts.precision.exact[:1], *side.facts.switches)
    for switch in (side.tf32_off, *(side.spelled(*setting) for setting in options)):
        if switch and switch not in side.settings():
            yield Change(added=(switch,))
