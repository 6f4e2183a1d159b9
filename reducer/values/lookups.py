"""Inputs that a model looks up, in an encoder's categories or in the rows of a table.

Every list of categories becomes the first so many of one sequence: 0, 1, 2, or s0, s1, s2. An input drawn from the
start of that sequence is then among them, and nothing was chosen to match what the user fed.
"""

from collections.abc import Collection

from ..model import graph
from ..model.case import Case
from . import slots
from .policy import SMALL
from .slots import INDEX_TYPES, Slot

CATEGORY_LISTS = ("cats_", "keys_", "pool_", "string_vocabulary", "int64_vocabulary")
# These hand an input's columns on to their encoders.
HANDING_ON = {
    *("Gather", "ArrayFeatureExtractor", "Slice", "Split", "Concat", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Transpose", "Cast", "Identity", "Imputer", "Where", "StringNormalizer", "Tokenizer"),
}
SHIFTING = ("Add", "Sub")

LENGTHS, TOTAL = 5, 6  # operands of GroupQueryAttention


def is_categories(slot: Slot) -> bool:
    return slot.place == "attribute" and any(use.operand.startswith(CATEGORY_LISTS) for use in slot.uses)


def category_counts(case: Case, fed: Slot) -> list[int]:
    """How many categories each encoder has that reads this input, the fewest first."""
    reached = _handed_on(case, fed)
    lists = [slot for slot in slots.slots(case) if is_categories(slot) and slot.size]
    return sorted({slot.size for slot in lists if any(not reached.isdisjoint(use.node.input) for use in slot.uses)})


def row_counts(case: Case, fed: Slot) -> list[int]:
    """How many rows each stored table has in which this input picks one, the fewest first."""
    reached = _handed_on(case, fed, SHIFTING)
    shapes = {slot.key: slot.shapes[0] for slot in slots.slots(case) if slot.place == "weight"}
    gathers = [node for node in graph.all_nodes(case.model) if node.op_type == "Gather" and node.input[1] in reached]
    return sorted({shapes[node.input[0]][0] for node in gathers if node.input[0] in shapes})


def id_bases(case: Case) -> list[Slot]:
    """Return the stored numbers that are added to fed ids, or taken from them, before the ids pick a table's rows."""
    picking = {node.input[1] for node in graph.all_nodes(case.model) if node.op_type == "Gather"}
    stored = (slot for slot in slots.slots(case) if slot.place == "weight" and slot.element_type in INDEX_TYPES)
    found = []
    for slot in stored:
        shifts = [
            use.node for use in slot.uses if use.node.op_type in SHIFTING and use.node.output[0] in case.from_feeds
        ]
        is_large = slot.size and abs(slot.flat).max() > SMALL
        if is_large and len(shifts) == len(slot.uses) and not picking.isdisjoint(_handed_on(case, slot, SHIFTING)):
            found.append(slot)
    return found


def _handed_on(case: Case, fed: Slot, also_by: Collection[str] = ()) -> set[str]:
    reached = {fed.key}
    for node in graph.all_nodes(case.model):
        handed = node.input[:1] if node.op_type == "Gather" else node.input
        if (node.op_type in HANDING_ON or node.op_type in also_by) and not reached.isdisjoint(handed):
            reached.update(node.output)
    return reached


# Terms that an operator sets for its operands, and that no runtime or checker enforces.


def obey_operator_terms(case: Case) -> Case:
    """The case, with each GroupQueryAttention's total length one more than its longest sequence's last position."""
    attentions = [node for node in graph.all_nodes(case.model) if node.op_type == "GroupQueryAttention"]
    if not attentions:
        return case
    by_key, recipes = {slot.key: slot for slot in slots.slots(case)}, {}
    for node in attentions:
        if len(node.input) <= TOTAL or not by_key.keys() >= {node.input[LENGTHS], node.input[TOTAL]}:
            continue
        lengths, total = by_key[node.input[LENGTHS]], by_key[node.input[TOTAL]]
        wanted = [int(array.max(initial=0)) + 1 for array in lengths.arrays]
        if len(wanted) == total.size and wanted != total.flat.tolist():
            recipes[total.key] = total.with_entries(dict(enumerate(wanted)))
    return slots.with_recipes(case, recipes) if recipes else case
