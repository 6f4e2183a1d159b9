"""The one policy on what may stay of the original's values, for `reduce` and `anonymize` alike.

Every value starts as real, and what the user fed always is. docs/privacy.md has the other reasons in a table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import NotShareable
from ..model import tensors
from ..model.case import Case
from . import public, terms
from .slots import Slot, slots
from .uses import INDEX_TYPES, ML_DOMAIN, Use

PUBLIC = "public"  # a number that everybody uses
SETTING = "setting"  # picks a variant of a known operator: a small whole number, a type, or a word of its documentation
SIZE = "size"  # a whole number on which, as a run has shown, a shape depends
REAL = "real"  # shared only with --allow-real-values


class Remnant(NamedTuple):
    """Values of the original that a slot still holds."""

    reason: str
    values: np.ndarray


def remnants(slot: Slot) -> list[Remnant]:
    if not slot.kept:
        return []
    reason = _reason_for_all(slot)
    if reason or not _has_reasons_by_entry(slot):
        return [Remnant(reason or REAL, slot.flat if len(slot.kept) == slot.size else slot.flat[list(slot.kept)])]
    by_reason: dict[str, list[int]] = {}
    for position in slot.kept:
        by_reason.setdefault(_reason_for_entry(slot, position), []).append(position)
    return [Remnant(reason, slot.flat[positions]) for reason, positions in by_reason.items()]


def shareable(slot: Slot, allow_real_values: bool) -> list[np.ndarray]:
    """What a shared file may hold in this slot: a new draw from its recipe, and the values that have a reason."""
    if real_values(slot) and not allow_real_values:
        raise NotShareable("the case still holds original values")
    return slot.drawn(slot.recipe) if slot.recipe else list(slot.arrays)


def real_values(slot: Slot) -> int:
    return sum(remnant.values.size for remnant in remnants(slot) if remnant.reason == REAL)


def with_real_values(case: Case) -> list[Slot]:
    return [slot for slot in slots(case) if real_values(slot)]


def is_data(slot: Slot) -> bool:
    """Whether the user fed it. No part of that is architecture, however plain it is and whatever operand it reaches."""
    return slot.fed


def may_be_size(slot: Slot) -> bool:
    """A list that does nothing but give sizes, or one number. Durations or a mask give a shape too, but are learned."""
    is_one_operand = slot.size == 1 and slot.place != "attribute"
    is_models_own = not is_data(slot) and not slot.counted
    return is_models_own and slot.element_type in INDEX_TYPES and (slot.looks_like_size or is_one_operand)


def may_stay_as_public(slot: Slot) -> bool:
    """Return whether the slot is filled with a number that everybody uses. A count of what was fed is not that."""
    return not is_data(slot) and (public.is_plain(slot.flat) if slot.counted else public.is_public(slot.flat))


def neighbours(slot: Slot, position: int) -> list[int]:
    """Return the other numbers that show whether this one is a size: the two next to it, its half and its double."""
    own, (least, most) = slot.flat[position].item(), tensors.limits(slot.element_type)
    numbers = dict.fromkeys([own - 1, own + 1, own // 2, 2 * own])
    return [number for number in numbers if number != own and least <= number <= most]


def is_terms(slot: Slot) -> bool:
    if slot.place != "attribute" or (slot.size != 1 and slot.flat.dtype.kind != "U"):
        return False
    return all(terms.is_term(use, value) for use in slot.uses for value in set(slot.flat.tolist()))


def untried(slot: Slot) -> Sequence[int]:
    """The positions that may stay in a repro only after other values were tried there."""
    if not slot.kept or is_data(slot):
        return slot.kept
    if public.is_plain(slot.flat) or is_terms(slot):
        return ()
    if slot.recipe and slot.recipe.pattern == "public":
        return ()
    if slot.size == 1 and _is_small_numbers(slot):
        return ()
    if not _has_reasons_by_entry(slot):
        return slot.kept
    return [position for position in slot.kept if _reason_for_entry(slot, position) == REAL]


def _reason_for_all(slot: Slot) -> str | None:
    if is_data(slot):
        return REAL
    if is_terms(slot) or _is_small_numbers(slot):
        return SETTING
    return PUBLIC if len(slot.kept) == slot.size and may_stay_as_public(slot) else None


def _has_reasons_by_entry(slot: Slot) -> bool:
    return slot.looks_like_size or bool(slot.recipe and slot.recipe.sizes)


def _reason_for_entry(slot: Slot, position: int) -> str:
    if slot.recipe and position in slot.recipe.sizes and may_be_size(slot):
        return SIZE
    # In a list of sizes these are words of ONNX: "as it is", "the rest", "to the end".
    number = slot.flat[position].item()
    return PUBLIC if slot.looks_like_size and (public.is_plain_number(number) or public.is_open_end(number)) else REAL


def _is_small_numbers(slot: Slot) -> bool:
    if slot.place != "attribute" or slot.flat.dtype.kind != "i" or not all(map(_takes_settings, slot.uses)):
        return False
    return all(abs(number) <= public.SMALL for number in slot.flat.tolist())


def _takes_settings(use: Use) -> bool:
    """Some operators keep what a model has learned in their attributes."""
    learns = use.node.domain == ML_DOMAIN or use.node.op_type == "TfIdfVectorizer"
    return use.is_attribute and use.schema is not None and not learns
