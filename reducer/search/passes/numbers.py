"""Replace the original's sizes, bounds, pads, axes and scales by plain numbers, where the failure allows it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...model.case import Case
from ...model.recipe import Recipe
from ...values import candidates, policy, sizes, slots
from ...values.slots import Slot
from ..state import Search

POWERS_BELOW = 6  # how many of the powers of two below an entry are tried
TRIES_TOGETHER = 64


def replace_lists(search: Search) -> None:
    """All entries of a list at once. This frees the dimensions that they held up, so it comes before shrinking."""
    _replace_fed_together(search)
    for key in _lists(search.best):
        _replace_list(search, key)


def replace_entries(search: Search) -> None:
    """One entry at a time, for what shrinking has left."""
    for key in _lists(search.best):
        _replace_entries(search, key)


def replace_real(search: Search) -> None:
    """When time is up: only the lists that could not be shared as they are."""
    _replace_fed_together(search)
    for slot in policy.with_real_values(search.best):
        if slot.looks_like_size:
            _replace_list(search, slot.key)
            _replace_entries(search, slot.key)


def _replace_fed_together(search: Search) -> None:
    """Two time stamps make a short range, but either of them and a plain number make an empty or a huge one."""
    fed = [slot for slot in slots.slots(search.best) if slot.looks_like_size and slot.fed and slot.kept]
    if len(fed) < 2:
        return
    for recipes in itertools.islice(itertools.product(*map(_plain_recipes, fed)), TRIES_TOGETHER):
        if _attempt(search, {slot.key: recipe for slot, recipe in zip(fed, recipes)}):
            return


def _replace_list(search: Search, key: str) -> None:
    for recipe in _plain_recipes(_slot(search.best, key)):
        if _attempt(search, {key: recipe}):
            return


def _replace_entries(search: Search, key: str) -> None:
    for position in policy.untried(_slot(search.best, key)):
        for recipe in _stand_ins(_slot(search.best, key), position):
            if _attempt(search, {key: recipe}):
                break


def _lists(case: Case) -> list[str]:
    return [slot.key for slot in slots.slots(case) if slot.looks_like_size and policy.untried(slot)]


def _slot(case: Case, key: str) -> Slot:
    return next(slot for slot in slots.slots(case) if slot.key == key)


def _plain_recipes(slot: Slot) -> Iterator[Recipe]:
    for numbers in candidates.plain_lists(slot.arrays[0]):
        repeated = np.resize(numbers, slot.size).tolist()
        yield slot.with_entries({position: repeated[position] for position in policy.untried(slot)})


def _stand_ins(slot: Slot, position: int) -> Iterator[Recipe]:
    """Plain numbers, then the powers of two around the entry.

    Never the entry itself: where only that works, a record coded in 0, 1 and 2 would come back whole as ours.
    """
    own = slot.flat[position].item()
    for (number,) in candidates.plain_lists(np.array(own)):
        if number != own:
            yield slot.with_entries({position: number})
    if not math.isfinite(own):
        return
    above = math.frexp(own)[1]
    is_whole = isinstance(own, int)
    for power in range(above - POWERS_BELOW, above + 1):
        number = math.copysign(2.0**power, own)
        if number != own and (not is_whole or 0 <= power < 8 * slot.flat.itemsize - 1):
            yield replace(slot.with_entries({position: int(number) if is_whole else number}), statistics=("offset",))


def _attempt(search: Search, recipes: Mapping[str, Recipe]) -> bool:
    """The reference weeds out the numbers that do not fit, which are most."""
    search.stop_if_asked()
    case = search.best
    candidate = sizes.loosened(slots.with_recipes(case, recipes))
    empty_before, empty = search.lab.empty_outputs(case), search.lab.empty_outputs(candidate)
    if empty_before is not None and (empty is None or empty > empty_before):
        return False
    if search.lab.shapes_clash(candidate) and not search.lab.shapes_clash(case):
        return False
    return search.attempt(candidate)
