"""Which numbers are sizes? Put their neighbours in their place, and see what becomes of the shapes."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ...model import tensors
from ...model.case import Case
from ...oracle.recording import Recorder
from ...values import policy, slots
from ...values.slots import Slot
from . import sketch
from .trace import Effect, Trace


class Experiment:
    def __init__(self, case: Case, recorder: Recorder) -> None:
        self._case = case
        self._recorder = recorder

    def effect(self, slot: Slot, array: np.ndarray) -> Effect:
        """Where single nodes cannot tell, a short list of whole numbers is worth a run of the whole model."""
        found = self._trace.effect(slot, array)
        if found is Effect.UNKNOWN and array.dtype.kind == "i" and policy.may_be_size(slot) and self._trace.surveyed:
            return self._effect_on_whole(slot, array)
        return found

    def sizes(self, slot: Slot) -> tuple[int, ...]:
        """The positions of the entries that a shape depends on."""
        if not policy.may_be_size(slot) or (not slot.looks_like_size and self._is_all_data(slot)):
            return ()
        return tuple(position for position in policy.untried(slot) if self._is_size(slot, position))

    @cached_property
    def _trace(self) -> Trace:
        return Trace(self._case, self._recorder)

    def _effect_on_whole(self, slot: Slot, array: np.ndarray) -> Effect:
        before = {name: one.shape for name, one in self._trace.surveyed.items()}
        after = sketch.shapes(slots.with_values(self._case, {slot.key: [array]}, {}), list(before), self._recorder)
        if after is None:
            return Effect.FAILS
        return Effect.SAME_SHAPES if after == before else Effect.OTHER_SHAPES

    def _is_all_data(self, slot: Slot) -> bool:
        """A quick look at all entries together."""
        changes = [slot.flat / 2] if slot.flat.dtype.kind == "f" else [slot.flat // 2, slot.flat + 1]
        arrays = (tensors.convert(changed, slot.element_type).reshape(slot.shapes[0]) for changed in changes)
        return all(self.effect(slot, array) is Effect.SAME_SHAPES for array in arrays)

    def _is_size(self, slot: Slot, position: int) -> bool:
        """Whether another number there gives other shapes, or neither half nor twice the number works.

        One failure is not enough, since an index too fails past the end of its axis. But an operator's own count, such
        as that of heads, is no index, and its divisors may well give the same shapes.
        """
        own = slot.flat[position].item()
        half = own // 2 if isinstance(own, int) else own / 2
        is_count = slot.place == "attribute" and slot.shapes == [()] and isinstance(own, int)
        far_effects = set()
        for number in _valid([half, 2 * own, own - 1, own + 1], own, slot.element_type):
            changed = slot.flat.copy()
            changed[position] = number
            effect = self.effect(slot, changed.reshape(slot.shapes[0]))
            if effect is Effect.OTHER_SHAPES or (is_count and effect is Effect.FAILS):
                return True
            if number in (half, 2 * own) or not own:
                far_effects.add(effect)
        return far_effects == {Effect.FAILS}


def with_sizes_marked(case: Case, recorder: Recorder) -> Case:
    """The same case, with recipes that say which of the original's remaining numbers are sizes."""
    if not policy.with_real_values(case):
        return case
    experiment, recipes = Experiment(case, recorder), {}
    for slot in slots.slots(case):
        if policy.untried(slot) and (sizes := experiment.sizes(slot)):
            recipe = slot.recipe or slot.bound(slot.with_entries({}))
            recipes[slot.key] = replace(recipe, sizes=(*recipe.sizes, *sizes))
    return replace(case, recipes={**case.recipes, **recipes})


def _valid(numbers: list[float], own: float, element_type: int) -> list[float]:
    least, most = tensors.limits(element_type)
    return [number for number in dict.fromkeys(numbers) if number != own and least <= number <= most]
