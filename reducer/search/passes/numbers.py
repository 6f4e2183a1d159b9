"""Replace the original's sizes, bounds, pads, axes and scales by plain numbers, where the failure allows it."""

import math
from collections.abc import Iterator, Mapping

from ...model.case import Case
from ...values import policy, sizes, slots
from ...values.slots import Slot
from ..state import Search

PLAIN_WHOLE = (1, 0, 2, -1)
PLAIN_SCALES = (1.0, 2.0, 0.5)
POWERS_BELOW = 6  # how many of the powers of two below an entry are tried


def replace_lists(search: Search) -> None:
    """All entries of a list at once. This frees the dimensions that they held up, so it comes before shrinking."""
    for key in _lists(search.best):
        _replace_list(search, key)


def replace_entries(search: Search) -> None:
    """One entry at a time, for what shrinking has left."""
    for key in _lists(search.best):
        _replace_entries(search, key)


def replace_real(search: Search) -> None:
    """When time is up: only the lists that could not be shared as they are."""
    for slot in policy.with_real_values(search.best):
        if slot.looks_like_size:
            _replace_list(search, slot.key)
            _replace_entries(search, slot.key)


def _replace_list(search: Search, key: str) -> None:
    slot = _slot(search.best, key)
    for number in _plain_numbers(slot):
        if _attempt(search, slot, dict.fromkeys(policy.untried(slot), number)):
            return


def _replace_entries(search: Search, key: str) -> None:
    for position in policy.untried(_slot(search.best, key)):
        slot = _slot(search.best, key)
        for number in _stand_ins(slot, position):
            if _attempt(search, slot, {position: number}):
                break


def _lists(case: Case) -> list[str]:
    return [slot.key for slot in slots.slots(case) if slot.looks_like_size and policy.untried(slot)]


def _slot(case: Case, key: str) -> Slot:
    return next(slot for slot in slots.slots(case) if slot.key == key)


def _plain_numbers(slot: Slot) -> tuple[float, ...]:
    return PLAIN_SCALES if slot.flat.dtype.kind == "f" else PLAIN_WHOLE


def _stand_ins(slot: Slot, position: int) -> Iterator[float]:
    """Plain numbers, then the powers of two around the entry."""
    yield from _plain_numbers(slot)
    own = slot.flat[position].item()
    if not math.isfinite(own):
        return
    above = math.frexp(own)[1]
    is_whole = isinstance(own, int)
    for power in range(above - POWERS_BELOW, above + 1):
        number = math.copysign(2.0**power, own)
        if number != own and (not is_whole or 0 <= power < 8 * slot.flat.itemsize - 1):
            yield int(number) if is_whole else number


def _attempt(search: Search, slot: Slot, numbers: Mapping[int, float]) -> bool:
    """The reference weeds out the numbers that do not fit, which are most."""
    search.stop_if_asked()
    case = search.best
    candidate = sizes.loosened(slots.with_recipes(case, {slot.key: slot.with_entries(numbers)}))
    empty_before, empty = search.lab.empty_outputs(case), search.lab.empty_outputs(candidate)
    if empty_before is not None and (empty is None or empty > empty_before):
        return False
    if search.lab.shapes_clash(candidate) and not search.lab.shapes_clash(case):
        return False
    return search.attempt(candidate)
