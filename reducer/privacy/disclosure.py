"""All that a shared model still tells about the original."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx import helper

from ..model import graph, tensors
from ..model.case import Case
from ..values import public, slots
from ..values.slots import Slot
from .rebuild import custom_operators

MANY_NODES = 30


@dataclass(frozen=True)
class Disclosure:
    operators: list[str]
    attributes: list[str]
    sizes: list[str]
    constants: list[str]
    statistics: list[str]
    real_values: int
    custom_operators: list[str]
    nodes: int


def disclose(case: Case) -> Disclosure:
    found = slots.slots(case)
    data = {slot.key for slot in found}
    operators = Counter(node.op_type for node in graph.all_nodes(case.model))
    attributes = [
        f"{attribute.name}={_literal(helper.get_attribute_value(attribute))}"
        for key, _, attribute in slots.attributes(case.model)
        if key not in data and attribute.type in slots.LITERAL_TYPES
    ]
    shapes = [
        f"{tensors.type_name(s.element_type)}{list(a.shape)}"
        for s in found
        for a in s.arrays
        if a.ndim and not s.gives_form
    ]
    forms = [f"{s.uses[0].operand}={_literal(s.arrays[0])}" for s in found if s.gives_form and s.uses]
    numbers = [_literal(array) for slot in found if not slot.gives_form for array in unchanged(slot)]
    statistics = [f"{s.key}: {', '.join(s.recipe.statistics)}" for s in found if s.recipe and s.recipe.statistics]
    return Disclosure(
        [name if count == 1 else f"{name} x{count}" for name, count in operators.items()],
        _once(attributes),
        _once([*shapes, *forms]),
        _once(numbers),
        statistics,
        sum(slot.real_values for slot in found),
        custom_operators(case),
        case.node_count,
    )


def unchanged(slot: Slot) -> list[np.ndarray]:
    """The constants in a slot that are the original's own, and that stay because everybody uses them."""
    if slot.recipe and slot.recipe.pattern == "public":
        return list(slot.arrays[:1])
    plain = slot.origin == "structural" and slot.size and public.is_plain(slot.arrays[0])
    return [np.asarray(slot.arrays[0].flat[0])] if plain else []


def real_values(case: Case) -> list[np.ndarray]:
    """The values that the user has allowed to stay."""
    found = []
    for slot in (slot for slot in slots.slots(case) if slot.real_values):
        flat = np.concatenate([array.ravel() for array in slot.arrays])
        found.append(flat[list(slot.recipe.kept)] if slot.recipe else flat)
    return found


def _literal(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _literal(value.ravel().tolist() if value.ndim else value.item())
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    return (
        value.decode(errors="replace")
        if isinstance(value, bytes)
        else f"{value:.5g}"
        if isinstance(value, float)
        else str(value)
    )


def _once(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
