"""Give the learned values that steer a shape or a branch the plainest numbers that steer it the same way.

The search starts at ones and is told only how far the shapes are off, so what it finds follows from the shapes alone.
Four durations that add up to 16 become the same four numbers, whatever they were.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...model import tensors
from ...model.case import Recipe
from ...values import policy, trees
from ...values.slots import MAX_ENTRIES, Slot
from .trace import FEW_VALUES, Miss, Trace

MOST_TRIES = 3000  # for one group; each try runs a few small nodes
DOUBLINGS, HALVINGS = 24, 20
NO_MISS = (-math.inf, False, 0.0)


def steered(drafts: Mapping[Slot, Recipe], trace: Trace) -> list[dict[str, Recipe]]:
    """Return recipes to use in place of the drafts that would change a shape, in groups that steer together."""
    followed = [slot for slot in drafts if _could_steer(slot, trace)]
    found = []
    for group in _groups(followed, trace):
        with contextlib.suppress(_GaveUp):
            found.append(_Steering({slot: drafts[slot] for slot in group}, trace).recipes())
    return [recipes for recipes in found if recipes]


def steered_from_ones(real: Sequence[Slot], trace: Trace) -> list[dict[str, Recipe]]:
    """Do what `steered` does, for slots that have no drafts. Slots in which ones change no shape are left out."""
    numeric = [slot for slot in real if slot.flat.dtype.kind != "U" and slot.size <= FEW_VALUES]
    return steered({slot: slot.with_entries(dict.fromkeys(policy.untried(slot), 1)) for slot in numeric}, trace)


def plainest(members: Sequence[Slot], trace: Trace) -> list[dict[str, Recipe]]:
    """Return recipes that put the plainest numbers with the same shapes in these slots, in groups that go together."""
    found = []
    for group in _groups(members, trace):
        ones = {slot: slot.with_entries(dict.fromkeys(policy.untried(slot), 1)) for slot in group}
        with contextlib.suppress(_GaveUp):
            found.append({slot.key: recipe for slot, recipe in ones.items()} | _Steering(ones, trace).recipes())
    return found


def _could_steer(slot: Slot, trace: Trace) -> bool:
    if policy.is_data(slot) or slot.counted or trees.in_tree(slot) or slot.size > FEW_VALUES:
        return False
    return slot.size <= MAX_ENTRIES or slot.flat.dtype.kind == "b" or not trace.meets_data_at_once(slot.key)


def _groups(members: Sequence[Slot], trace: Trace) -> list[list[Slot]]:
    """Group the slots that reach the same step."""
    groups: list[tuple[set[int], list[Slot]]] = []
    for slot in members:
        steps, together = trace.reach(slot.key), [slot]
        for other in [group for group in groups if not group[0].isdisjoint(steps)]:
            groups.remove(other)
            steps, together = steps | other[0], [*other[1], *together]
        groups.append((steps, together))
    return [together for _, together in groups]


class _GaveUp(Exception):
    pass


class _Steering:
    """This searches for plain numbers with which one group of slots gives the same shapes as the user's values."""

    def __init__(self, drafts: Mapping[Slot, Recipe], trace: Trace) -> None:
        self._drafts, self._trace = drafts, trace
        self._arrays = {slot.key: slot.drawn(recipe)[0] for slot, recipe in drafts.items()}
        self._steering: list[Slot] = []
        self._tries = 0
        self._least = 0.0  # no smaller number is tried
        # Noise would be no plain scale even where it happens to give the shape.
        self._start([slot for slot in drafts if slot.looks_like_size and slot.flat.dtype.kind == "f"])

    def recipes(self) -> dict[str, Recipe]:
        while self._miss:
            sources = [slot for slot in self._drafts if self._steers(slot, self._miss)]
            if fresh := [slot for slot in sources if slot not in self._steering]:
                self._start(fresh)
            elif not self._come_nearer(sources, least=0) and not self._come_nearer(sources, least=-math.inf):
                raise _GaveUp
        return {slot.key: self._recipe(slot) for slot in self._steering}

    def _steers(self, slot: Slot, miss: Miss) -> bool:
        return slot.flat.dtype.kind != "U" and miss.step in self._trace.reach(slot.key)

    def _start(self, fresh: Sequence[Slot]) -> None:
        for slot in fresh:
            self._arrays[slot.key] = self._with_number(slot, self._free(slot), 1)
        self._steering += fresh
        self._miss = self._trace.follow(self._arrays).miss

    def _come_nearer(self, sources: Sequence[Slot], least: float) -> bool:
        """Move all entries of a slot as one, and then each alone. Stop at the first slot that helps."""
        before, self._least = self._miss, least
        for slot in sorted(sources, key=lambda slot: slot.size):
            free = self._free(slot)
            self._move(slot, free)
            for done, position in enumerate(free if len(free) > 1 else (), 1):
                if not self._miss:
                    break
                if self._move(slot, [position]):
                    self._spread(slot, self._arrays[slot.key].flat[position], free[done:])
            if self._miss != before:
                return True
        return False

    def _move(self, slot: Slot, positions: Sequence[int]) -> bool:
        """Move these entries to better numbers, and return whether that helped.

        They go to the best of the plain numbers and the powers of two, and from there in ever smaller steps.
        """
        before = self._miss
        for numbers in _ladders(slot):
            last = None
            for number in numbers:
                badness = self._try(slot, positions, number)
                if not self._miss or (last and badness > last):
                    break
                last = badness
            if not self._miss:
                return True
        step = abs(float(self._arrays[slot.key].flat[positions[0]])) or 1
        for _ in range(HALVINGS):
            step /= 2
            middle = float(self._arrays[slot.key].flat[positions[0]])
            if not self._miss or (step < 1 and slot.flat.dtype.kind != "f"):
                break
            self._try(slot, positions, middle - step)
            self._try(slot, positions, middle + step)
        return self._miss != before

    def _spread(self, slot: Slot, number: float, later: Sequence[int]) -> None:
        """Try the number in more and more of the later entries.

        What has helped in one entry of a mask will help in the next hundred.
        """
        count = 1
        while self._miss and later and count:
            before = self._miss
            self._try(slot, later[:count], number)
            later, count = (later[count:], 2 * count) if self._miss != before else (later, count // 2)

    def _try(self, slot: Slot, positions: Sequence[int], number: float) -> tuple[float, bool, float]:
        """Try a number at these positions, keep it if it is better, and return how bad it is."""
        if number < self._least:
            return _badness(self._miss)
        self._tries += 1
        if self._tries > MOST_TRIES:
            raise _GaveUp
        arrays = {**self._arrays, slot.key: self._with_number(slot, positions, number)}
        miss = self._trace.follow(arrays).miss
        if _badness(miss) < _badness(self._miss):
            self._arrays, self._miss = arrays, miss
        return _badness(miss)

    def _with_number(self, slot: Slot, positions: Sequence[int], number: float) -> np.ndarray:
        array = self._arrays[slot.key].copy()
        array.flat[list(positions)] = tensors.convert(np.array(number), slot.element_type)
        return array

    def _free(self, slot: Slot) -> list[int]:
        return sorted(set(range(slot.size)) - set(self._drafts[slot].kept))

    def _recipe(self, slot: Slot) -> Recipe:
        numbers = self._arrays[slot.key].ravel().tolist()
        recipe = slot.with_entries({position: numbers[position] for position in self._free(slot)})
        return replace(recipe, sizes=self._drafts[slot].sizes, statistics=("the shape that it gives",))


def _badness(miss: Miss | None) -> tuple[float, bool, float]:
    return miss.badness if miss else NO_MISS


def _ladders(slot: Slot) -> Iterator[list[float]]:
    """Yield the sequences of numbers to try in a slot.

    Each sequence is followed only until the shapes get worse, since a huge number may ask for a huge tensor.
    """
    kind = slot.flat.dtype.kind
    if kind == "b":
        yield from ([1.0], [0.0])
        return
    least, most = tensors.limits(slot.element_type)
    powers = [2.0**exponent for exponent in range(1, DOUBLINGS + 1)]
    ladders = [*([number] for number in policy.PLAIN), powers, [1 / power for power in powers], [-p for p in powers]]
    for numbers in ladders:
        yield [number for number in numbers if least <= number <= most and (kind == "f" or number % 1 == 0)]
