"""Terms that an operator sets for its operands, and that no runtime or checker enforces."""

from ..model import graph
from ..model.case import Case
from . import slots

LENGTHS, TOTAL = 5, 6  # operands of GroupQueryAttention


def obeyed(case: Case) -> Case:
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
