"""Which whole numbers are sizes? Put their neighbours in their place, and see what becomes of the shapes."""

import enum
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...model import tensors
from ...model.case import Case
from ...oracle.recording import Recorder
from ...values import policy, slots
from ...values.slots import Slot
from . import sketch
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

    def sizes(self, slot: Slot) -> tuple[int, ...]:
        """The positions of the entries that a shape depends on."""
        if not policy.may_be_size(slot):
            return ()
        return tuple(position for position in policy.untried(slot) if self._is_size(slot, position))

    def _is_size(self, slot: Slot, position: int) -> bool:
        """Whether another number there gives other shapes, or neither half nor twice the number works.

        One failure is not enough, since an index too fails past the end of its axis. But an operator's own count, such
        as that of heads, is no index, and its divisors may well give the same shapes.
        """
        own = slot.flat[position].item()
        is_count = slot.place == "attribute" and slot.shapes == [()]
        far_effects = set()
        for number in _valid([own // 2, 2 * own, own - 1, own + 1], own, slot.element_type):
            changed = slot.flat.copy()
            changed[position] = number
            effect = self._effect(slot, changed.reshape(slot.shapes[0]))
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
        miss, all_ran = self.trace.follow({slot.key: array}, blind=not only_sizes, through_flags=only_sizes)
        if miss:
            return Effect.FAILS if miss.fails else Effect.OTHER_SHAPES
        if only_sizes and not all_ran and self.trace.surveyed:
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
    return replace(case, recipes={**case.recipes, **recipes})


def _valid(numbers: list[int], own: int, element_type: int) -> list[int]:
    least, most = tensors.limits(element_type)
    return [number for number in dict.fromkeys(numbers) if number != own and least <= number <= most]
