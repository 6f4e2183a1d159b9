"""Decide which of the user's values may stay in a shared file, for `reduce` and `anonymize` alike.

Every value starts as real, which means private, and what the user fed always stays so. A value may stay only for a
reason: it is a number that everybody uses, a word or code that belongs to an operator and not to the model, or a size.
docs/privacy.md has the reasons in a table.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, defs, helper

from ..errors import NotShareable
from ..model import tensors
from ..model.case import Case
from .slots import INDEX_TYPES, ML_DOMAIN, Slot, Use, slots

PUBLIC = "public"  # a number that everybody uses
SETTING = "setting"  # picks a variant of a known operator: a small whole number, a type, or a word of its documentation
SIZE = "size"  # an integer that a run has shown to be used as a size
REAL = "real"  # shared only with --allow-real-values

PLAIN = (0, 1, -1, 2, 0.5)
SMALL = 8
OPEN_END = 2**31 - 1  # with this, or a wider type's limit, exporters say "to the end" in a Slice
# Fusions look for these constants, which occur in GELU, HardSwish and similar formulas.
FORMULA_TERMS = (
    *(math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi), 1.702),
    *(math.pi, 2 * math.pi, math.e, math.log(2), math.log(10), 1 / 3, 1 / 6, 0.2, 1 / 255),
)
AS_TYPED = 5e-6  # a relative tolerance, since people write a formula's terms with six digits
FLOAT_TYPES = (TensorProto.DOUBLE, TensorProto.FLOAT, *tensors.HALF_TYPES)

COMMON_TERMS = {"notset", "same_upper", "same_lower", "valid", "affine", "scaledtanh", "", " ", ","}
EQUATION = re.compile(r"[A-Za-z,.\s>-]*")
LOCALE = re.compile(r"(C|POSIX|[a-z]{2}[_-][A-Z]{2})(\.(UTF-8|utf8))?")
TYPE_ATTRIBUTE = re.compile(r"to|\w*type|\w*precision")


class Remnant(NamedTuple):
    """A remnant holds some of the user's values that are still in a slot, and the reason why they are there."""

    reason: str
    values: np.ndarray


def remnants(slot: Slot) -> list[Remnant]:
    """Return the user's values that the slot still holds, grouped by reason."""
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
    """Return what a shared file may hold in this slot: a new draw from its recipe, and the values with a reason."""
    if real_values(slot) and not allow_real_values:
        raise NotShareable("the case still holds original values")
    return slot.drawn(slot.recipe) if slot.recipe else list(slot.arrays)


def real_values(slot: Slot) -> int:
    """Count the user's values in the slot that have no reason to stay."""
    return sum(remnant.values.size for remnant in remnants(slot) if remnant.reason == REAL)


def with_real_values(case: Case) -> list[Slot]:
    """Return the slots that still hold some of the user's values with no reason to stay."""
    return [slot for slot in slots(case) if real_values(slot)]


def is_data(slot: Slot) -> bool:
    """Return whether the user fed the slot's values.

    Such values are never architecture, however plain they are and whatever operand they reach.
    """
    return slot.fed


def may_be_size(slot: Slot) -> bool:
    """Return whether the slot may hold sizes: it is a list that does nothing but give sizes, or a single integer.

    Durations or a mask give a shape too, but they are learned.
    """
    is_one_operand = slot.size == 1 and slot.place != "attribute"
    is_models_own = not is_data(slot) and not slot.counted
    return is_models_own and slot.element_type in INDEX_TYPES and (slot.looks_like_size or is_one_operand)


def may_stay_as_public(slot: Slot) -> bool:
    """Return whether the slot is filled with a number that everybody uses.

    A count of what was fed passes only if it is a plain number.
    """
    return not is_data(slot) and (is_plain(slot.flat) if slot.counted else is_public(slot.flat))


def neighbours(slot: Slot, position: int) -> list[int]:
    """Return the numbers to try to learn whether this entry is a size: the two next to it, its half and its double."""
    own, (least, most) = slot.flat[position].item(), tensors.limits(slot.element_type)
    numbers = dict.fromkeys([own - 1, own + 1, own // 2, 2 * own])
    return [number for number in numbers if number != own and least <= number <= most]


def is_terms(slot: Slot) -> bool:
    """Return whether the slot is an attribute that holds only its operator's own words or codes; see `is_term`."""
    if slot.place != "attribute" or (slot.size != 1 and slot.flat.dtype.kind != "U"):
        return False
    return all(is_term(use, value) for use in slot.uses for value in set(slot.flat.tolist()))


def untried(slot: Slot) -> Sequence[int]:
    """Return the positions that may stay in a repro only after other values were tried there."""
    if not slot.kept or is_data(slot):
        return slot.kept
    if is_plain(slot.flat) or is_terms(slot):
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
    # In a list of sizes these numbers have a meaning in ONNX: "as it is", "the rest", "to the end".
    number = slot.flat[position].item()
    return PUBLIC if slot.looks_like_size and (is_plain_number(number) or is_open_end(number)) else REAL


def _is_small_numbers(slot: Slot) -> bool:
    if slot.place != "attribute" or slot.flat.dtype.kind != "i" or not all(map(_takes_settings, slot.uses)):
        return False
    return all(abs(number) <= SMALL for number in slot.flat.tolist())


def _takes_settings(use: Use) -> bool:
    """Return whether this use is an attribute of a known operator that holds no learned values there.

    Some operators keep what a model has learned in their attributes.
    """
    learns = use.node.domain == ML_DOMAIN or use.node.op_type == "TfIdfVectorizer"
    return use.is_attribute and use.schema is not None and not learns


def is_plain(array: np.ndarray) -> bool:
    """Return whether the tensor is empty, or filled with one plain number."""
    return not array.size or (array.dtype.kind != "U" and is_plain_number(array.flat[0]) and _is_filled(array))


def is_plain_number(number: float) -> bool:
    return number in PLAIN and (number != 0 or not np.signbit(number))


def is_public(array: np.ndarray) -> bool:
    """Return whether the tensor is filled with one number that everybody uses, or with its negative."""
    if not array.size or array.dtype.kind not in "fiub":
        return False
    size = abs(array.flat[0].item())
    return _is_public_size(size) and _is_filled(array)


def is_open_end(number: float) -> bool:
    """Return whether the number is the extreme of a wide type, with which exporters say "to the end"."""
    return abs(number) >= OPEN_END and abs(number) in _limits()


def _is_filled(array: np.ndarray) -> bool:
    """Return whether all elements are the same. A negative zero counts as different.

    A pruned weight keeps its sign as the sign of a zero, which `==` does not see.
    """
    first = array.flat[0]
    return bool((array == first).all()) and (first != 0 or not np.signbit(array).any())


def _is_public_size(size: float) -> bool:
    if size in range(SMALL + 1) or size in _limits():
        return True
    if isinstance(size, int):
        return size.bit_count() == 1 or str(size).rstrip("0") == "1"
    near_a_term = any(math.isclose(size, term, rel_tol=AS_TYPED) for term in FORMULA_TERMS)
    return math.frexp(size)[0] == 0.5 or size in _rounded_constants() or near_a_term


@cache
def _limits() -> frozenset[float]:
    numeric = [kind for kind in helper.get_all_tensor_dtypes() if tensors.is_float(kind) or tensors.is_integer(kind)]
    return frozenset([math.inf, *(abs(limit) for kind in numeric for limit in tensors.limits(kind))])


@cache
def _rounded_constants() -> frozenset[float]:
    """Return the powers of ten and the formulas' terms, as each float type holds them."""
    exact = np.array([*(float(f"1e{power}") for power in range(-308, 309)), *FORMULA_TERMS])
    rounded = np.concatenate([tensors.convert(exact, kind).astype(float) for kind in FLOAT_TYPES])
    return frozenset(rounded[np.isfinite(rounded)].tolist())


def is_term(use: Use, value: object) -> bool:
    """Return whether the attribute's value is an element type, or a word that its operator's documentation lists."""
    node, name = use.node, use.operand
    if use.schema is None or not use.is_attribute:
        return False
    if not isinstance(value, str):
        return (
            bool(TYPE_ATTRIBUTE.fullmatch(name)) and isinstance(value, int) and value in TensorProto.DataType.values()
        )
    if node.op_type == "Einsum":  # the rebuild respells it
        return bool(EQUATION.fullmatch(value))
    if name == "locale":
        return bool(LOCALE.fullmatch(value))
    if value.lower() in COMMON_TERMS:
        return True
    if name.startswith("activation") and (defs.has(value) or defs.has(value.title().replace("relu", "Relu"))):
        return True
    if name.endswith("s"):  # a list holds data, and any word of it may occur in the prose by chance
        return False
    described = use.schema.attributes.get(name, "")
    if node.domain != ML_DOMAIN and defs.has(node.op_type):
        described += defs.get_schema(node.op_type).doc or ""
    return value.lower() in re.findall(r"\w+", described.lower())
