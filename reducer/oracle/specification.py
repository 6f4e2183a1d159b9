"""ONNX's own reference implementation, as a judge that is independent of ONNX Runtime."""

import re
import warnings

import numpy as np

from ..model import graph, tensors
from ..model.case import Case
from ..standalone.engines.session import as_array
from ..values import slots

# It is written in Python, and goes through these operators element by element.
MAX_VALUES, MAX_VALUES_IF_SLOW = 200_000, 4096
SLOW = re.compile(r"Resize|Upsample|Pool|Unpool|GridSample|RoiAlign|DeformConv|ConvTranspose|Scatter")


def is_affordable(case: Case, known_to_end: bool) -> bool:
    operators = {node.op_type for node in graph.all_nodes(case.model)}
    limit = MAX_VALUES_IF_SLOW if any(map(SLOW.search, operators)) else MAX_VALUES
    return (known_to_end or "Loop" not in operators) and sum(slot.size for slot in slots.slots(case)) <= limit


def evaluate(case: Case) -> list[list[np.ndarray]]:
    """The outputs of each run. It lacks many operators, and raises many kinds of exception to say so."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and healthy models never need it

    types = {value.name: tensors.numpy_type(value.type.tensor_type.elem_type) for value in case.model.graph.input}
    model = graph.copy_of(case.model)
    for tensor in graph.stored_tensors(model):
        tensors.inline(tensor, case.folder)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        evaluator = ReferenceEvaluator(model)
        runs = [evaluator.run(None, {name: a.astype(types[name]) for name, a in feed.items()}) for feed in case.feeds]
    return [[tensors.portable(as_array(result)) for result in run] for run in runs]


def shapes_clash(case: Case) -> bool:
    """Whether operands do not fit each other. Some kernels never check that, and read past the end of a weight."""
    try:
        if is_affordable(case, known_to_end=False):
            evaluate(case)
    except Exception as error:
        return isinstance(error, ValueError | IndexError)
    return False
