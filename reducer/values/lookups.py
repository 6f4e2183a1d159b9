"""Find the inputs that a model looks up, in an encoder's categories or in the rows of a table.

Every list of categories becomes the start of one fixed sequence: 0, 1, 2, or s0, s1, s2. An input drawn from the start
of that sequence is then among the categories, and nothing was chosen to match what the user fed.

`obey_operator_terms` restores a condition that an operator sets for its operands, and that no runtime or checker
enforces.
"""

from collections.abc import Collection

from ..model import graph
from ..model.case import Case
from . import slots
from .policy import SMALL
from .slots import INDEX_TYPES, Slot

CATEGORY_LISTS = ("cats_", "keys_", "pool_", "string_vocabulary", "int64_vocabulary")
# These operators pass an input's columns on to their encoders.
HANDING_ON = {
    *("Gather", "ArrayFeatureExtractor", "Slice", "Split", "Concat", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Transpose", "Cast", "Identity", "Imputer", "Where", "StringNormalizer", "Tokenizer"),
}
SHIFTING = ("Add", "Sub")

LENGTHS = 5  # the position of GroupQueryAttention's operand seqlens_k
TOTAL = 6  # the position of its operand total_sequence_length


def is_categories(slot: Slot) -> bool:
    """Return whether the slot is an encoder's list of categories."""
    return slot.place == "attribute" and any(use.operand.startswith(CATEGORY_LISTS) for use in slot.uses)


def category_counts(case: Case, fed: Slot) -> list[int]:
    """Return the numbers of categories in the encoders that read this input, the smallest first."""
    reached = _handed_on(case, fed)
    lists = [slot for slot in slots.slots(case) if is_categories(slot) and slot.size]
    return sorted({slot.size for slot in lists if any(not reached.isdisjoint(use.node.input) for use in slot.uses)})


def row_counts(case: Case, fed: Slot) -> list[int]:
    """Return the numbers of rows in the stored tables that this input indexes, the smallest first."""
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
    """Return the values that the slot reaches through the operators in HANDING_ON and `also_by`."""
    reached = {fed.key}
    for node in graph.all_nodes(case.model):
        handed = node.input[:1] if node.op_type == "Gather" else node.input
        if (node.op_type in HANDING_ON or node.op_type in also_by) and not reached.isdisjoint(handed):
            reached.update(node.output)
    return reached


def obey_operator_terms(case: Case) -> Case:
    """Set each GroupQueryAttention's total length to the last position of its longest sequence, plus one."""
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
