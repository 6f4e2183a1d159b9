"""ONNX's own evaluator, as a judge of small cases that is independent of every runtime."""

import re

from ..model import graph, tensors
from ..model.case import Case
from ..model.schemas import operator_key
from ..runtime.choose_runner import runner_for
from ..runtime.outcome import Outcome
from ..runtime.pool import Pool
from ..runtime.providers import SPECIFICATION
from ..runtime.sides import Side
from ..standalone.engines.onnx_reference import MISFIT
from ..values import slots

ROLE = "specification"
SECONDS = 60
# It is written in Python, and goes through these operators element by element.
MAX_VALUES, MAX_VALUES_IF_SLOW = 200_000, 4096
SLOW = re.compile(r"Resize|Upsample|Pool|Unpool|GridSample|RoiAlign|DeformConv|ConvTranspose|Scatter")


class Specification:
    def __init__(self, pool: Pool) -> None:
        """Starts the worker, which gets ready while the search cuts."""
        self._runner = runner_for(Side(SPECIFICATION), ROLE, pool)
        pool.process(ROLE, self._runner.side)

    def evaluate(self, case: Case, known_to_end: bool) -> Outcome | None:
        """None if it might take too long."""
        operators = {node.op_type for node in graph.all_nodes(case.model)}
        limit = MAX_VALUES_IF_SLOW if any(map(SLOW.search, operators)) else MAX_VALUES
        if ("Loop" in operators and not known_to_end) or sum(slot.size for slot in slots.slots(case)) > limit:
            return None
        model = graph.copy_of(case.model)
        for tensor in graph.stored_tensors(model):
            tensors.inline(tensor, case.folder)
        return self._runner.run(case.edited(model), SECONDS)

    def evaluate_whole(self, case: Case) -> Outcome:
        """Whatever its size, until the time is up."""
        return self._runner.run(case, SECONDS)

    def shapes_clash(self, case: Case) -> bool:
        """Whether operands do not fit each other. Some kernels never check that, and read past the end of a weight."""
        if any(operator_key(node) in case.runtime_schemas for node in graph.all_nodes(case.model)):
            return False  # the evaluator does not know the runtime's own operators
        outcome = self.evaluate(case, known_to_end=False)
        return bool(outcome and outcome.fault and outcome.fault.text.startswith(MISFIT))
