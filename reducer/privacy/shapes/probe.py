"""Find which integers are sizes, by putting nearby numbers in their place and watching the shapes.

Some numbers give a shape only together, such as the two ends of a slice. They are positions and not sizes; see
`position_groups`.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...model import graph
from ...model.case import Case, Recipe
from ...model.graph import onnx_versions
from ...oracle.recording import Recorder
from ...values import policy, slots
from ...values.slots import Slot
from . import trace
from .steering import plainest
from .trace import Place, Trace

RATIO_OPERATORS = ("Mul", "Div", "Mod")


class Entry(NamedTuple):
    """An entry is one number in a slot."""

    slot: Slot
    position: int

    @property
    def number(self) -> int:
        return self.slot.flat[self.position].item()


class Effect(enum.Enum):
    """An effect is what happens to a model when one of its numbers changes."""

    NONE_SEEN = enum.auto()
    OTHER_SHAPES = enum.auto()  # or another branch, or another number of rounds
    FAILS = enum.auto()


class SizeProbe:
    """A size probe tests which of the user's integers in a case determine its shapes."""

    def __init__(self, case: Case, recorder: Recorder) -> None:
        self._case = case
        self._recorder = recorder

    @cached_property
    def trace(self) -> Trace:
        return Trace(self._case, self._recorder)

    def sizes(self, slot: Slot) -> list[int]:
        """Return the positions of the entries that are sizes: each gives a shape, and needs no other entry for that."""
        together = {entry.position for group in self.groups for entry in group if entry.slot.key == slot.key}
        return [position for position in self._giving_shapes.get(slot, ()) if position not in together]

    @cached_property
    def groups(self) -> list[list[Entry]]:
        """These are the groups of numbers that give a shape only together."""
        has_any = any(self._giving_shapes.values())  # else the trace need not be made
        return position_groups(self._case, self._giving_shapes, self.trace) if has_any else []

    @cached_property
    def _giving_shapes(self) -> dict[Slot, list[int]]:
        real = filter(policy.may_be_size, policy.with_real_values(self._case))
        return {slot: [at for at in policy.untried(slot) if self._is_size(slot, at)] for slot in real}

    def _is_size(self, slot: Slot, position: int) -> bool:
        """Return whether another number there gives other shapes, or neither half nor twice the number works.

        One failure is not enough, since an index too fails past the end of its axis. But an operator's own count, such
        as that of heads, is no index, and its divisors may well give the same shapes.
        """
        own = slot.flat[position].item()
        is_count = slot.place == "attribute" and slot.shapes == [()]
        far_effects = set()
        for number in reversed(policy.neighbours(slot, position)):
            effect = self._effect(slot, slot.changed(position, number))
            if effect is Effect.OTHER_SHAPES or (is_count and effect is Effect.FAILS):
                return True
            if number in (own // 2, 2 * own) or not own:
                far_effects.add(effect)
        return far_effects == {Effect.FAILS}

    def _effect(self, slot: Slot, array: np.ndarray) -> Effect:
        """Return the effect of putting this array in the slot.

        Only a slot that does nothing but give sizes is tried on what the user fed, since an id would be kept for
        matching the user's inputs. Nor does any other number count through a comparison, as a learned threshold would.
        """
        only_sizes = slot.looks_like_size
        # Where the user feeds the start of a slice, its end is a position like that start. Its axes and steps are not.
        is_form = not is_operand(slot) or bool((abs(slot.flat) <= policy.SMALL).all())
        followed = self.trace.follow(
            {slot.key: array}, blind=not only_sizes, through_flags=only_sizes, beside_fed_sizes=only_sizes and is_form
        )
        if followed.miss:
            return Effect.FAILS if followed.miss.fails else Effect.OTHER_SHAPES
        if only_sizes and not followed.all_ran and self.trace.surveyed:
            return self._effect_on_whole(slot, array)
        return Effect.NONE_SEEN

    def _effect_on_whole(self, slot: Slot, array: np.ndarray) -> Effect:
        before = {name: one.shape for name, one in self.trace.surveyed.items()}
        after = trace.shapes(slots.with_values(self._case, {slot.key: [array]}, {}), list(before), self._recorder)
        if after is None:
            return Effect.FAILS
        return Effect.NONE_SEEN if after == before else Effect.OTHER_SHAPES


def with_sizes_marked(case: Case, experiment: SizeProbe) -> Case:
    """Return the case with recipes that say which of the user's remaining numbers are sizes."""
    recipes = {}
    for slot in policy.with_real_values(case):
        if sizes := experiment.sizes(slot):
            recipe = slot.recipe or slot.bound(slot.with_entries({}))
            recipes[slot.key] = replace(recipe, sizes=(*recipe.sizes, *sizes))
    marked = replace(case, recipes={**case.recipes, **recipes})
    declared = {value.name for scope in graph.scopes(case.model) for value in scope.value_info}
    if not declared or not policy.with_real_values(case) or declared.isdisjoint(experiment.trace.on_the_way):
        return marked
    model = graph.copy_of(case.model)  # these sizes would tell the positions, and be untrue once those have moved
    for scope in graph.scopes(model):
        graph.retain(scope.value_info, [value.name not in experiment.trace.on_the_way for value in scope.value_info])
    return marked.edited(model, same_values=True)


def plainest_positions(marked: Case, experiment: SizeProbe) -> list[dict[str, Recipe]]:
    """Return recipes that move the numbers of each group at once, to the plainest that give the same shapes.

    `marked` is the experiment's case with its sizes marked.
    """
    keys = {entry.slot.key for group in experiment.groups for entry in group}
    return plainest([slot for slot in slots.slots(marked) if slot.key in keys], experiment.trace) if keys else []


def position_groups(case: Case, sizes: Mapping[Slot, Sequence[int]], trace: Trace) -> list[list[Entry]]:
    """Return the groups of numbers that set the same dimension, and of which at least one is not public.

    An example is the two ends of a slice.

    Each of them alone changes a shape, so each passes for a size. But the shape tells only their difference, and where
    they lie is the user's secret: a token's id, a crop box, a time stamp.

    A number that no shape pins down is a group on its own.

    `sizes` has the positions in each slot at which another number changes a shape.
    """
    own = [Entry(slot, position) for slot in sizes if _may_be_position(slot, case) for position in sizes[slot]]
    own = [entry for entry in own if abs(entry.number) > policy.SMALL]
    reached = {step for entry in own for step in trace.reach(entry.slot.key)}
    nearby = (slot for slot in slots.slots(case) if policy.may_be_size(slot) and _may_be_position(slot, case))
    if not own:
        return []
    entries = []
    for slot in nearby:
        if not reached.isdisjoint(trace.reach(slot.key)):
            entries += [Entry(slot, position) for position in sizes.get(slot, policy.untried(slot))]
    linked = _group_by_place((entry, _places(entry, trace)) for entry in entries)
    private = (group for group in linked if any(entry in own for entry in group))
    return [group for group in private if len(group) > 1 or _is_loose(group[0], trace)]


def is_operand(slot: Slot) -> bool:
    """Return whether the slot is an operand, or an attribute that later opsets have turned into one."""
    if slot.place != "attribute":
        return True
    newest = ((use, onnx_versions(use.node.domain, use.node.op_type)[:1]) for use in slot.uses)
    return all(any(use.operand == one.name for schema in found for one in schema.inputs) for use, found in newest)


def _may_be_position(slot: Slot, case: Case) -> bool:
    """Return whether the slot may hold a position: it is an operand, and not a ratio.

    A number that divides or multiplies an input's size is a ratio, which the model needs at its other sizes too.
    """
    scaling = (use.node for use in slot.uses if use.node.op_type in RATIO_OPERATORS)
    return is_operand(slot) and all(case.varying.isdisjoint(node.input) for node in scaling)


def _is_loose(entry: Entry, trace: Trace) -> bool:
    """Return whether the numbers on both sides of this one give the same shapes."""
    nearest = policy.neighbours(entry.slot, entry.position)[:2]
    followed = [trace.follow({entry.slot.key: entry.slot.changed(entry.position, number)}) for number in nearest]
    return all(one.all_ran and not one.misses for one in followed) and bool(_places(entry, trace))


def _places(entry: Entry, trace: Trace) -> set[Place]:
    """Return the dimensions that change, and the steps that fail, with the nearest other number that shows any."""
    for number in policy.neighbours(entry.slot, entry.position):
        misses = trace.follow({entry.slot.key: entry.slot.changed(entry.position, number)}, to_the_end=True).misses
        if misses:
            return {place for miss in misses for place in miss.places}
    return set()


def _group_by_place(placed: Iterable[tuple[Entry, set[Place]]]) -> list[list[Entry]]:
    """Join the entries that share a place."""
    found: list[tuple[set[Place], list[Entry]]] = []
    for entry, places in placed:
        together = [entry]
        for other in [group for group in found if not group[0].isdisjoint(places)]:
            found.remove(other)
            places, together = places | other[0], [*other[1], *together]
        found.append((places, together))
    return [together for _, together in found]
