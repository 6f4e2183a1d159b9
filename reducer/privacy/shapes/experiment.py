"""Which whole numbers are sizes? Put their neighbours in their place, and see what becomes of the shapes."""

import enum
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...model import graph
from ...model.case import Case
from ...model.recipe import Recipe
from ...oracle.recording import Recorder
from ...values import policy, public, slots
from ...values.slots import Slot
from . import positions, sketch
from .steering import plainest
from .trace import Trace


class Effect(enum.Enum):
    NONE_SEEN = enum.auto()
    OTHER_SHAPES = enum.auto()  # or another branch, or another number of rounds
    FAILS = enum.auto()


class Experiment:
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
    def groups(self) -> list[list[positions.Entry]]:
        """The numbers that give a shape only together."""
        has_any = any(self._giving_shapes.values())  # else the trace need not be made
        return positions.groups(self._case, self._giving_shapes, self.trace) if has_any else []

    @cached_property
    def _giving_shapes(self) -> dict[Slot, list[int]]:
        real = filter(policy.may_be_size, policy.with_real_values(self._case))
        return {slot: [at for at in policy.untried(slot) if self._is_size(slot, at)] for slot in real}

    def _is_size(self, slot: Slot, position: int) -> bool:
        """Whether another number there gives other shapes, or neither half nor twice the number works.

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
        """Only what does nothing but give sizes is tried on what the user fed. An id would be kept for matching it.

        Nor does any other number count through a comparison, as a learned threshold would.
        """
        only_sizes = slot.looks_like_size
        # Where the user feeds the start of a slice, its end is a position like that start. Its axes and steps are not.
        is_form = not positions.is_operand(slot) or bool((abs(slot.flat) <= public.SMALL).all())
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
        after = sketch.shapes(slots.with_values(self._case, {slot.key: [array]}, {}), list(before), self._recorder)
        if after is None:
            return Effect.FAILS
        return Effect.NONE_SEEN if after == before else Effect.OTHER_SHAPES


def with_sizes_marked(case: Case, experiment: Experiment) -> Case:
    """The same case, with recipes that say which of the original's remaining numbers are sizes."""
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


def plainest_positions(marked: Case, experiment: Experiment) -> list[dict[str, Recipe]]:
    """Return recipes that move the numbers of each group at once, to the plainest that give the same shapes.

    `marked` is the experiment's case with its sizes marked.
    """
    keys = {entry.slot.key for group in experiment.groups for entry in group}
    return plainest([slot for slot in slots.slots(marked) if slot.key in keys], experiment.trace) if keys else []
