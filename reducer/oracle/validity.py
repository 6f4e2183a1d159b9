"""Tell whether a case is valid and affordable, without asking the target.

- `Validity` holds a repro to every judge that the user's nodes obeyed with their own values.
- `Growth` tells beforehand that a candidate would compute a huge tensor.
- `ask_checker` asks ONNX's checker about a whole model.
- `Specification` runs small cases on ONNX's own evaluator.
"""

import contextlib
import math
import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import onnx
from onnx import ModelProto, TensorProto, checker, helper, shape_inference

from ..errors import InvalidGraph
from ..model import edits, graph, tensors
from ..model.case import Case
from ..model.cut import Fetch
from ..model.graph import operator_key
from ..runtime.pool import Pool
from ..runtime.providers import SPECIFICATION
from ..runtime.runner import Outcome, Runner
from ..runtime.runners import runner_for
from ..runtime.sides import Side
from ..standalone.engines.onnx_reference import MISFIT
from ..values import slots

SECONDS = 60

# For these operators, the size of the result follows from the values of the operands.
GROWING = {
    *("Range", "Expand", "Tile", "ConstantOfShape", "Resize", "Upsample", "Pad", "OneHot", "MaxUnpool", "Col2Im"),
    *("AffineGrid", "CenterCropPad", "DFT", "MelWeightMatrix", "BlackmanWindow", "HammingWindow", "HannWindow"),
}
MOST_SIZES = 16  # an operand with more elements is not taken for a list of sizes
GROWTH = 4  # the factor by which the largest tensor may grow in a search
ALWAYS_AFFORDABLE = 1 << 20  # elements

ROLE = "specification"
EVALUATOR_SECONDS = 60
MAX_VALUES = 200_000
MAX_VALUES_IF_SLOW = 4096
# The evaluator is written in Python, and goes through these operators element by element.
SLOW = re.compile(r"Resize|Upsample|Pool|Unpool|GridSample|RoiAlign|DeformConv|ConvTranspose|Scatter|NonMaxSuppression")


class Validity:
    """A validity holds a case to every judge that the user's nodes obeyed with their own values.

    `newest` is the installed runtime, where the reference is another release. A newer runtime checks more operands.
    """

    def __init__(self, original: Case, newest: Runner | None) -> None:
        self._original = original
        self._newest = newest

    def holds(self, case: Case) -> bool:
        return all(judge(case) for judge in self._judges)

    @cached_property
    def _judges(self) -> list[Callable[[Case], bool]]:
        judges = [infers_strictly, self._runs_on_newest] if self._newest else [infers_strictly]
        return [judge for judge in judges if judge(self._original)]

    def _runs_on_newest(self, case: Case) -> bool:
        assert self._newest
        return not self._newest.run(case, SECONDS).fault


def infers_strictly(case: Case) -> bool:
    """Return whether ONNX's strict inference of types and shapes accepts the case."""
    try:
        onnx.shape_inference.infer_shapes(case.serialized, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    return True


class Growth:
    """This guard tells beforehand that a candidate would compute a huge tensor, as Range(1, 150000006) does."""

    def __init__(self, start: Case, fetch: Fetch) -> None:
        self._fetch = fetch
        self._limit = max(GROWTH * self._largest_size(start, math.inf), ALWAYS_AFFORDABLE)

    def is_affordable(self, case: Case) -> bool:
        return self._largest_size(case, self._limit) <= self._limit

    def _largest_size(self, case: Case, limit: float) -> int:
        """Return the number of elements in the largest computed tensor, or 0 if no operator can grow.

        Each computed operand is recorded only once everything before it is known to be within the limit.
        """
        growing = [node for node in case.nodes if node.op_type in GROWING]
        if not growing:
            return 0
        known = {
            name: tensors.to_tensor(name, array, _type_of(case, name))
            for name, array in case.feeds[0].items()
            if array.size <= MOST_SIZES
        }
        largest, open_values = _infer_sizes(case, known)
        for node in growing:
            if largest > limit or node.output[0] not in open_values:
                continue
            operands = self._fetch(case, [name for name in node.input if name in case.producers])
            small = {name: value for name, value in operands.items() if value.arrays[0].size <= MOST_SIZES}
            known |= {
                name: tensors.to_tensor(name, value.arrays[0], value.element_type) for name, value in small.items()
            }
            largest, open_values = _infer_sizes(case, known)
        return largest


def _infer_sizes(case: Case, known: dict[str, TensorProto]) -> tuple[int, set[str]]:
    """Return the size of the largest computed tensor and the names of unsized ones, with `known` as constants."""
    model = graph.copy_of(case.model)
    graph.retain(model.graph.node, [not known.keys() >= set(node.output) for node in model.graph.node])
    graph.retain(model.graph.input, [value.name not in known for value in model.graph.input])
    for value in model.graph.input:
        if value.name in case.feeds[0]:
            element_type, fed = value.type.tensor_type.elem_type, case.feeds[0][value.name]
            value.CopyFrom(helper.make_tensor_value_info(value.name, element_type, fed.shape))
    model.graph.initializer.extend(known.values())
    del model.graph.output[:], model.graph.value_info[:]
    sizes = {}
    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError):
        for value in shape_inference.infer_shapes(model, data_prop=True).graph.value_info:
            shape = value.type.tensor_type.shape
            if value.type.tensor_type.HasField("shape") and all(map(tensors.is_fixed, shape.dim)):
                sizes[value.name] = math.prod(dim.dim_value for dim in shape.dim)
    return max(sizes.values(), default=0), case.producers.keys() - sizes.keys() - known.keys()


def _type_of(case: Case, name: str) -> int:
    return next(value.type.tensor_type.elem_type for value in case.model.graph.input if value.name == name)


class Complaint(NamedTuple):
    """A complaint is the reason why a model was rejected."""

    reason: str
    nodes: list[str]  # the nodes that the reason names

    @property
    def is_about_unknown_operator(self) -> bool:
        """Whether an operator is unknown. That is no fault, since ONNX Runtime has its own in ONNX's domain."""
        return self.reason.startswith("No Op registered")


def ask_checker(model: ModelProto) -> Complaint | None:
    """Return the checker's complaint if the model has a fault that no runtime could accept.

    The order of nodes, and a missing shape on an input or output, do not count.
    """
    try:
        onnx.checker.check_model(_without_weights(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return make_complaint(str(error), model)
    return None


def make_complaint(message: str, model: ModelProto) -> Complaint:
    """Make a complaint of an error message, with the nodes that it names, or whose outputs it names."""
    reason = " ".join(message.split())
    words = {word.strip("()'\",.:;[]") for word in reason.replace(":'", ": '").split()}
    named = [node.name for node in graph.all_nodes(model) if node.name and node.name in words]
    if not named:
        for node in graph.all_nodes(model):
            named += [node.name or name for name in node.output if name and name in words]
    return Complaint(reason, named)


def _without_weights(model: ModelProto) -> ModelProto:
    """Return a copy of the model for the checker, with its nodes sorted and its outputs' shapes filled in.

    External weights become inputs, since the checker would look for their files in the current folder.
    """
    checked = graph.copy_of(model)
    edits.gather_constants(checked)
    declared = {value.name for value in checked.graph.input}
    for scope in graph.graphs(checked):
        for tensor in filter(tensors.is_external, scope.initializer):
            if tensor.name not in declared:
                checked.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.retain(scope.initializer, [not tensors.is_external(tensor) for tensor in scope.initializer])
    for body in graph.scopes(checked):
        with contextlib.suppress(InvalidGraph):
            edits.sort_nodes(body)
    inferred = onnx.shape_inference.infer_shapes(checked).graph.output
    for value, found in zip(checked.graph.output, inferred):
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            value.type.tensor_type.shape.CopyFrom(found.type.tensor_type.shape)
    return checked


class Specification:
    """The specification is ONNX's own evaluator, as a judge of small cases that is independent of every runtime."""

    def __init__(self, pool: Pool) -> None:
        """Start the worker, which gets ready while the search cuts."""
        self._runner = runner_for(Side(SPECIFICATION), ROLE, pool)
        pool.process(ROLE, self._runner.side)

    def evaluate(self, case: Case, known_to_end: bool) -> Outcome | None:
        """Run the case on the evaluator, or return None if that might take too long."""
        operators = {node.op_type for node in graph.all_nodes(case.model)}
        limit = MAX_VALUES_IF_SLOW if any(map(SLOW.search, operators)) else MAX_VALUES
        if ("Loop" in operators and not known_to_end) or sum(slot.size for slot in slots.slots(case)) > limit:
            return None
        model = graph.copy_of(case.model)
        for tensor in graph.stored_tensors(model):
            tensors.inline(tensor, case.folder)
        return self._runner.run(case.edited(model), EVALUATOR_SECONDS)

    def evaluate_whole(self, case: Case) -> Outcome:
        """Run the case on the evaluator whatever its size, until the time is up."""
        return self._runner.run(case, EVALUATOR_SECONDS)

    def shapes_clash(self, case: Case) -> bool:
        """Whether operands do not fit each other. Some kernels never check that, and read past the end of a weight."""
        if any(operator_key(node) in case.runtime_schemas for node in graph.all_nodes(case.model)):
            return False  # the evaluator does not know the runtime's own operators
        outcome = self.evaluate(case, known_to_end=False)
        return bool(outcome and outcome.fault and outcome.fault.text.startswith(MISFIT))
