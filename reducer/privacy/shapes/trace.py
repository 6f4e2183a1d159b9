"""Follow changed values through a model, node by node, for as long as they could still change a shape.

With another number in a Concat that feeds a Reshape, the Concat runs and gives other values, and then the Reshape runs
and gives another shape. With another bias, the Add runs, and its result depends on what was fed. There the trace ends:
from there on the change is one of data, even if a size is computed from that data later.

The trace works on sketches of tensors, which come from runs of the whole model and of single nodes.
"""

import hashlib
import heapq
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from ...model import graph, tensors
from ...model.case import Case
from ...model.graph import SHAPE_READERS, gives_size
from ...oracle.recording import Recorder
from ...values import slots
from ...values.recipes import Shape
from .flatten import Step, flatten

FEW_VALUES = 4096

# A step, and in it an axis, an entry of its sizes or a control. None stands for the whole step.
Place = tuple[int, int | str | None]


# A Slice's result that only these operators read is "on the way": nothing computes on it, and its size tells a
# position.
SELECTING = ("Slice", "Concat", "Gather", "Split")


class Sketch(NamedTuple):
    """A sketch of a tensor is its type, its shape, and its values if they are few."""

    element_type: int
    shape: Shape
    values: np.ndarray | None = None  # None stands for zeros

    def filled(self) -> np.ndarray:
        if self.values is not None:
            return self.values
        if self.element_type == TensorProto.STRING:
            return np.full(self.shape, "")
        return tensors.portable(np.zeros(self.shape, tensors.numpy_type(self.element_type)))


def sketch(element_type: int, array: np.ndarray) -> Sketch:
    return Sketch(element_type, array.shape, array if array.size <= FEW_VALUES else None)


def shapes(case: Case, names: Sequence[str], recorder: Recorder) -> dict[str, Shape] | None:
    """Return the shapes of these computed tensors in the case's first run, or None if the run fails."""
    nodes = [helper.make_node("Shape", [name], [f"{name}_shape"]) for name in names]
    found = _first_run(case, nodes, [node.output[0] for node in nodes], recorder)
    return None if found is None else {name: tuple(shape.tolist()) for name, shape in zip(names, found)}


def survey(case: Case, recorder: Recorder) -> dict[str, Sketch]:
    """Sketch every tensor that the main graph computes in the case's first run. Return {} if the run fails."""
    types = recorder.types(case)
    found = shapes(case, list(types), recorder) or {}
    small = [name for name, shape in found.items() if math.prod(shape) <= FEW_VALUES]
    values = dict(zip(small, _first_run(case, [], small, recorder) or ()))
    return {name: Sketch(types[name], shape, values.get(name)) for name, shape in found.items()}


def _first_run(
    case: Case, more_nodes: Sequence[NodeProto], outputs: Sequence[str], recorder: Recorder
) -> list[np.ndarray] | None:
    if not outputs:
        return None
    model = graph.copy_of(case.model)
    model.graph.node.extend(more_nodes)
    graph.assign(model.graph.output, [ValueInfoProto(name=name) for name in outputs])
    runs = recorder.run(case.edited(model, case.feeds[:1])).runs
    return runs[0] if runs else None


class NodeRunner:
    """A node runner runs single nodes of a case. It caches the results, since layers repeat."""

    def __init__(self, case: Case, recorder: Recorder) -> None:
        self._case = case
        self._recorder = recorder
        versions = {o.domain: o.version for owner in graph.opset_owners(case.model) for o in owner.opset_import}
        self._opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        self._known: dict[bytes, list[Sketch] | None] = {}

    def run(self, node: NodeProto, operands: Mapping[str, Sketch]) -> list[Sketch] | None:
        """Run a node and return its named outputs. Return None if it fails, or makes anything but tensors."""
        digest = hashlib.sha256(node.SerializeToString())
        for operand in operands.values():
            digest.update(repr((operand.element_type, operand.shape)).encode())
            digest.update(b"" if operand.values is None else operand.values.tobytes())
        key = digest.digest()
        if key not in self._known:
            self._known[key] = self._run(node, operands)
        return self._known[key]

    def _run(self, node: NodeProto, operands: Mapping[str, Sketch]) -> list[Sketch] | None:
        inputs = [helper.make_tensor_value_info(name, one.element_type, one.shape) for name, one in operands.items()]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        alone = helper.make_graph([node], "graph", inputs, outputs)
        model = helper.make_model(alone, ir_version=self._case.model.ir_version, opset_imports=self._opsets)
        feed = {name: operand.filled() for name, operand in operands.items()}
        outcome = self._recorder.run(replace(self._case, model=model, feeds=(feed,)))
        types = [tensors.parse_type(text) for _, text, _ in outcome.declared]
        if not outcome.runs or not all(types):
            return None
        return [sketch(element_type, array) for element_type, array in zip(types, outcome.runs[0])]


class Miss(NamedTuple):
    """A miss is a step at which other values give other shapes, or another branch or number of rounds."""

    step: int
    fails: bool
    distance: float  # how far the shapes are from the user's; if the step fails, how far its size operands are
    places: frozenset[Place] = frozenset()

    @property
    def badness(self) -> tuple[int, bool, float]:
        """This is a sort key, in which an earlier step is worse, then a failure, and then a larger distance."""
        return -self.step, self.fails, self.distance


class Followed(NamedTuple):
    """This is the result of following one change through the model."""

    misses: Sequence[Miss]
    all_ran: bool = True  # False if the change has reached a node that cannot run alone

    @property
    def miss(self) -> Miss | None:
        """This is the first miss, or None if there is none."""
        return self.misses[0] if self.misses else None


class Trace:
    """A trace holds the sketches of a case's values, and follows changes through them."""

    def __init__(self, case: Case, recorder: Recorder) -> None:
        self._case = case
        self._flat = flatten(case.model)
        self._runner = NodeRunner(case, recorder)
        self._slots = {slot.key: slot for slot in slots.slots(case)}
        # The values that count as data. Large weights, and all that is computed from data, are added below.
        self._data = set(case.fed) | self._flat.looping
        self._names: defaultdict[str, list[str]] = defaultdict(list)  # a slot's names, one for each call
        self._readers: defaultdict[str, set[int]] = defaultdict(set)  # the steps that read a value or an attribute
        self._sketches: dict[str, Sketch] = {}
        self.surveyed = survey(case, recorder)

        for name, key in ({name: name for name in case.feeds[0]} | self._flat.stored).items():
            self._names[key].append(name)
            self._store_sketch(name, sketch(self._slots[key].element_type, self._slots[key].arrays[0]))
            if self._sketches[name].values is None:
                self._data.add(name)
        for name in self._flat.looping & self.surveyed.keys():
            self._sketches[name] = self.surveyed[name]._replace(values=None)
        for index, step in enumerate(self._flat.steps):
            for name in (*step.inputs, *(setting.key for setting in step.settings.values())):
                self._readers[name].add(index)
            self._sketch_outputs(step)
        self.on_the_way = self._values_on_the_way(case)
        blank = {name: one._replace(values=None) for name, one in self._sketches.items() if name in self._data}
        self._blind_sketches = self._sketches | blank

    def follow(
        self,
        arrays: Mapping[str, np.ndarray],
        blind: bool = True,
        through_flags: bool = True,
        beside_fed_sizes: bool = False,
        to_the_end: bool = False,
    ) -> Followed:
        """Put these arrays in their slots, and return the steps at which the shapes then differ.

        A blind trace sees zeros for all that was fed, so nothing that it finds can have been chosen to match that.
        Steps that take one of their sizes from what was fed count only with `beside_fed_sizes`. The trace stops at the
        first miss, unless it is to go on `to_the_end`.
        """
        sketches = self._blind_sketches if blind else self._sketches
        changed = {
            name: Sketch(self._slots[key].element_type, array.shape, array)
            for key, array in arrays.items()
            for name in self._names[key]
        }
        waiting = sorted({index for name in (*arrays, *changed) for index in self._readers[name]})
        queued = set(waiting)
        all_ran = True
        misses: list[Miss] = []
        while waiting and (to_the_end or not misses):
            index = heapq.heappop(waiting)
            step = self._flat.steps[index]
            if not beside_fed_sizes and not self._data.isdisjoint(self._size_operands(step)):
                continue  # its shapes are the user's doing, and not the model's
            old = self._run(step, sketches, {})
            if old is None:
                all_ran = False
                continue
            new = self._run(step, ChainMap(changed, sketches), arrays)
            if new is None or any(old[name].shape != new[name].shape for name in new.keys() - self.on_the_way):
                misses.append(self._miss(index, old, new, changed))
                continue
            for name, found in new.items():
                passes_on = name not in self._data and (through_flags or found.element_type != TensorProto.BOOL)
                if old[name].shape != found.shape or (passes_on and not _same_values(old[name], found)):
                    changed[name] = found if passes_on else found._replace(values=None)
                    for reader in self._readers[name] - queued:
                        queued.add(reader)
                        heapq.heappush(waiting, reader)
        if distance := self._distance(self._flat.controls, changed):
            end = len(self._flat.steps)
            misses.append(
                Miss(end, False, distance, frozenset((end, name) for name in self._flat.controls & changed.keys()))
            )
        return Followed(misses, all_ran)

    def reach(self, key: str) -> set[int]:
        """Return the steps at which a change of this slot could cause a miss."""
        found: set[int] = set()
        waiting = [key, *self._names[key]]
        while waiting:
            name = waiting.pop()
            if name in self._flat.controls:
                found.add(len(self._flat.steps))
            for index in self._readers[name] - found:
                found.add(index)
                step = self._flat.steps[index]
                if step.node.op_type not in SHAPE_READERS:
                    waiting += [
                        output
                        for output in step.outputs
                        if output in self.on_the_way or (output and output not in self._data)
                    ]
        return found

    def meets_data_at_once(self, key: str) -> bool:
        """Return whether every step that the slot reaches gives a result that depends on data.

        That is true of a layer's weights, but not of scores from which the model computes a mask.
        """
        steps = (self._flat.steps[index] for index in self.reach(key) if index < len(self._flat.steps))
        return all(not self._data.isdisjoint(step.outputs) for step in steps if step.node.op_type != "Constant")

    def _values_on_the_way(self, case: Case) -> set[str]:
        """Return the results of Slices that are only cut further or joined, as in `x[k:][:16]` or a roll."""
        steps = self._flat.steps
        sliced = {step.outputs[0] for step in steps if step.node.op_type == "Slice"} - set(case.outputs)
        return {name for name in sliced if all(steps[at].node.op_type in SELECTING for at in self._readers[name])}

    def _miss(
        self, index: int, old: Mapping[str, Sketch], new: Mapping[str, Sketch] | None, changed: Mapping[str, Sketch]
    ) -> Miss:
        """Describe a step whose `new` results have other shapes, or that has failed and has none."""
        operands = self._size_operands(self._flat.steps[index])
        shapes = [(old[name].shape, found.shape) for name, found in (new or {}).items()]
        parts = {axis for before, after in shapes for axis in _differing(before, after)}
        if len(parts) != 1:  # as in a Reshape, where another entry also changes the axis of a -1
            lists = ((self._sketches[name].filled(), changed[name].filled()) for name in operands if name in changed)
            parts = {entry for before, after in lists for entry in _differing(before, after)}
        places: frozenset[Place] = frozenset((index, part) for part in parts) or frozenset([(index, None)])
        if new is None:
            return Miss(index, True, self._distance(operands, changed), places)
        return Miss(index, False, sum(_gap(before, after) for before, after in shapes), places)

    def _size_operands(self, step: Step) -> list[str]:
        schema = self._case.schema(step.node)
        operands = (schema.operand(at) if schema else "" for at in range(len(step.inputs)))
        return [name for name, operand in zip(step.inputs, operands) if gives_size(step.node.op_type, operand)]

    def _distance(self, names: Iterable[str], changed: Mapping[str, Sketch]) -> float:
        known = (name for name in sorted(names) if name in changed and name in self._sketches)
        pairs = ((self._sketches[name], changed[name]) for name in known)
        return sum(_gap(old.filled(), new.filled()) for old, new in pairs if not tensors.is_float(old.element_type))

    def _sketch_outputs(self, step: Step) -> None:
        """Store the sketches of a step's outputs.

        The survey has seen the main graph's values. The values in bodies and functions are computed here.
        """
        outputs = [name for name in step.outputs if name]
        if step.node.op_type not in SHAPE_READERS and not self._data.isdisjoint(step.inputs):
            self._data.update(outputs)
        found = self.surveyed if self.surveyed.keys() >= set(outputs) else self._run(step, self._sketches, {}) or {}
        for name in outputs:
            if name in found:
                self._store_sketch(name, found[name])

    def _store_sketch(self, name: str, found: Sketch) -> None:
        """Store a sketch, without its values if they are floats that depend on data.

        On real scores, a threshold would seem to give the shape of what passes it.
        """
        is_signal = name in self._data and tensors.is_float(found.element_type)
        self._sketches[name] = found._replace(values=None) if is_signal else found

    def _run(
        self, step: Step, sketches: Mapping[str, Sketch], attributes: Mapping[str, np.ndarray]
    ) -> dict[str, Sketch] | None:
        """Run one step on these sketches, or return None if it cannot run. `attributes` overrides some slots."""
        if not all(name in sketches for name in step.inputs if name):
            return None
        node = NodeProto(op_type=step.node.op_type, domain=step.node.domain)
        node.input.extend(name and f"x{position}" for position, name in enumerate(step.inputs))
        node.output.extend(name and f"y{position}" for position, name in enumerate(step.outputs))
        for name, (key, given) in step.settings.items():
            node.attribute.append(slots.refilled(given, attributes[key]) if key in attributes else given)
            node.attribute[-1].name = name
        operands = {short: sketches[name] for short, name in zip(node.input, step.inputs) if name}
        results = self._runner.run(node, operands)
        return None if results is None else dict(zip(filter(None, step.outputs), results))


def _gap(old: ArrayLike, new: ArrayLike) -> float:
    before, after = np.asarray(old, float).ravel(), np.asarray(new, float).ravel()
    return float(np.abs(before - after).sum()) if before.size == after.size else np.inf


def _differing(old: ArrayLike, new: ArrayLike) -> list[int]:
    """Return the positions at which two lists differ. Lists of different lengths have none in common."""
    before, after = np.ravel(old), np.ravel(new)
    return np.flatnonzero(before != after).tolist() if before.size == after.size else []


def _same_values(old: Sketch, new: Sketch) -> bool:
    return old.values is None or new.values is None or old.values.tobytes() == new.values.tobytes()
