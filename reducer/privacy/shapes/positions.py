"""Find the numbers that give a shape only together, such as the two ends of a slice.

Each of them alone changes a shape, so each passes for a size. But the shape tells only their difference, and where they
lie is the user's secret: a token's id, a crop box, a time stamp.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...model.case import Case
from ...model.schemas import onnx_versions
from ...values import policy, public, slots
from ...values.slots import Slot
from .trace import Place, Trace

RATIO_OPERATORS = ("Mul", "Div", "Mod")


class Entry(NamedTuple):
    slot: Slot
    position: int

    @property
    def number(self) -> int:
        return self.slot.flat[self.position].item()


def groups(case: Case, sizes: Mapping[Slot, Sequence[int]], trace: Trace) -> list[list[Entry]]:
    """Return the groups of numbers that set the same dimension, and of which one at least is not public.

    A number that no shape pins down is a group on its own.

    `sizes` has the positions in each slot at which another number changes a shape.
    """
    own = [Entry(slot, position) for slot in sizes if _may_be_position(slot, case) for position in sizes[slot]]
    own = [entry for entry in own if abs(entry.number) > public.SMALL]
    reached = {step for entry in own for step in trace.reach(entry.slot.key)}
    nearby = (slot for slot in slots.slots(case) if policy.may_be_size(slot) and _may_be_position(slot, case))
    entries = [
        Entry(slot, position)
        for slot in (nearby if own else ())
        if not reached.isdisjoint(trace.reach(slot.key))
        for position in sizes.get(slot, policy.untried(slot))
    ]
    linked = _linked((entry, _places(entry, trace)) for entry in entries)
    private = (group for group in linked if any(entry in own for entry in group))
    return [group for group in private if len(group) > 1 or _is_loose(group[0], trace)]


def is_operand(slot: Slot) -> bool:
    """Return whether the slot is an operand, or an attribute that later opsets have turned into one."""
    if slot.place != "attribute":
        return True
    newest = ((use, onnx_versions(use.node.domain, use.node.op_type)[:1]) for use in slot.uses)
    return all(any(use.operand == one.name for schema in found for one in schema.inputs) for use, found in newest)


def _may_be_position(slot: Slot, case: Case) -> bool:
    """A number that divides or multiplies an input's size is a ratio, which the model needs at its other sizes too."""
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


def _linked(placed: Iterable[tuple[Entry, set[Place]]]) -> list[list[Entry]]:
    """Join the entries that share a place."""
    found: list[tuple[set[Place], list[Entry]]] = []
    for entry, places in placed:
        together = [entry]
        for other in [group for group in found if not group[0].isdisjoint(places)]:
            found.remove(other)
            places, together = places | other[0], [*other[1], *together]
        found.append((places, together))
    return [together for _, together in found]
