"""Follow a change of one slot through a model, node by node, for as long as it could still change a shape.

With another number in a Concat that feeds a Reshape, the Concat runs and gives other values, and then the Reshape runs
and gives another shape. With another bias, the Add runs, and its result depends on what was fed. There the trace ends:
from there on the change is one of data, even if a size is computed from that data later.
"""

import enum
import heapq
from collections import ChainMap, defaultdict
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from ...model import tensors
from ...model.case import Case
from ...model.graph import SHAPE_READERS
from ...oracle.recording import Recorder
from ...values import slots
from ...values.slots import Slot
from .flatten import Step, flatten
from .sketch import NodeRunner, Sketch, sketch, survey


class Effect(enum.Enum):
    SAME_SHAPES = enum.auto()
    OTHER_SHAPES = enum.auto()  # or another branch, or another number of rounds
    FAILS = enum.auto()
    UNKNOWN = enum.auto()  # it reaches a node that cannot run alone


class Trace:
    def __init__(self, case: Case, recorder: Recorder) -> None:
        self._flat = flatten(case.model)
        self._runner = NodeRunner(case, recorder)
        self._fed = set(case.fed) | self._flat.looping
        self._names: defaultdict[str, list[str]] = defaultdict(list)  # of a stored slot, one for each call
        self._readers: defaultdict[str, set[int]] = defaultdict(set)  # of a value or of an attribute's slot
        self._sketches: dict[str, Sketch] = {}
        self.surveyed = survey(case, recorder)

        by_key = {slot.key: slot for slot in slots.slots(case)}
        for name, key in ({name: name for name in case.feeds[0]} | self._flat.stored).items():
            self._names[key].append(name)
            self._note(name, sketch(by_key[key].element_type, by_key[key].arrays[0]))
        for name in self._flat.looping & self.surveyed.keys():
            self._sketches[name] = self.surveyed[name]._replace(values=None)
        for index, step in enumerate(self._flat.steps):
            for name in (*step.inputs, *(setting.key for setting in step.settings.values())):
                self._readers[name].add(index)
            self._sketch_outputs(step)

    def effect(self, slot: Slot, array: np.ndarray) -> Effect:
        """What it does to put this array in a slot that is no input."""
        names = self._names[slot.key]
        before = ChainMap({n: Sketch(slot.element_type, array.shape, slot.arrays[0]) for n in names}, self._sketches)
        changed = {name: Sketch(slot.element_type, array.shape, array) for name in names}
        waiting = sorted({index for name in (slot.key, *names) for index in self._readers[name]})
        queued, all_ran = set(waiting), True
        while waiting:
            step = self._flat.steps[heapq.heappop(waiting)]
            old = self._run(step, before, {})
            if old is None:
                all_ran = False
                continue
            new = self._run(step, ChainMap(changed, self._sketches), {slot.key: array})
            if new is None:
                return Effect.FAILS
            if any(old[name].shape != new[name].shape for name in new):
                return Effect.OTHER_SHAPES
            for name in new:
                if name not in self._fed and not _same_values(old[name], new[name]):
                    changed[name] = new[name]
                    for index in self._readers[name] - queued:
                        queued.add(index)
                        heapq.heappush(waiting, index)
        if not self._flat.controls.isdisjoint(changed):
            return Effect.OTHER_SHAPES
        return Effect.SAME_SHAPES if all_ran else Effect.UNKNOWN

    def _sketch_outputs(self, step: Step) -> None:
        """The survey has seen the main graph's values. Those in bodies and functions are computed here."""
        outputs = [name for name in step.outputs if name]
        if step.node.op_type not in SHAPE_READERS and not self._fed.isdisjoint(step.inputs):
            self._fed.update(outputs)
        found = self.surveyed if self.surveyed.keys() >= set(outputs) else self._run(step, self._sketches, {}) or {}
        for name in outputs:
            if name in found:
                self._note(name, found[name])

    def _note(self, name: str, found: Sketch) -> None:
        """On real scores, a threshold would seem to give the shape of what passes it."""
        is_signal = name in self._fed and tensors.is_float(found.element_type)
        self._sketches[name] = found._replace(values=None) if is_signal else found

    def _run(
        self, step: Step, sketches: Mapping[str, Sketch], attributes: Mapping[str, np.ndarray]
    ) -> dict[str, Sketch] | None:
        """`attributes` has other values for some slots."""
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


def _same_values(old: Sketch, new: Sketch) -> bool:
    return old.values is None or new.values is None or old.values.tobytes() == new.values.tobytes()
