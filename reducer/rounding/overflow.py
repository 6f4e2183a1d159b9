"""Values that float16 cannot hold."""

import numpy as np
from onnx import TensorProto, helper

from ..model import graph
from ..model.case import Case
from ..oracle.recording import Recorder
from ..runtime.providers import FLOAT16
from ..values import slots
from .number_types import widened

FLOAT16_LIMIT = 65520  # from here on, a value rounds to infinity


def out_of_range(case: Case, recorder: Recorder, lowered: str) -> bool:
    """Whether a tensor that the target holds in float16 is past that type's range."""
    computed = recorder.fetch(case, case.producers).values()
    held = [value.arrays for value in computed if _held_in_float16(value.element_type, lowered)]
    fed = [slot for slot in slots.slots(case) if slot.place == "input"]
    held += [slot.arrays for slot in fed if _held_in_float16(slot.element_type, lowered)]
    return any((np.abs(array) >= np.float32(FLOAT16_LIMIT)).any() for arrays in held for array in arrays)


def overflowing(case: Case, recorder: Recorder, lowered: str) -> dict[str, str]:
    """By a run in float32: the values that float16 cannot hold, each with its node."""
    names = [name for name, found in recorder.types(case).items() if _held_in_float16(found, lowered)]
    wide = widened(case)
    model = graph.copy_of(wide.model)
    del model.graph.output[:]
    for name in names:
        model.graph.node.append(helper.make_node("Abs", [name], [f"{name}_size"]))
        model.graph.node.append(helper.make_node("ReduceMax", [f"{name}_size"], [f"{name}_peak"], keepdims=0))
        model.graph.output.add(name=f"{name}_peak")
    peaks_by_name = zip(*recorder.run(wide.edited(model)).runs)
    beyond = [
        name for name, peaks in zip(names, peaks_by_name) if any(FLOAT16_LIMIT <= peak < np.inf for peak in peaks)
    ]
    beyond.sort(key=case.producers.__getitem__)
    return {name: case.nodes[case.producers[name]].name for name in beyond}


def _held_in_float16(element_type: int, lowered: str) -> bool:
    return element_type == TensorProto.FLOAT16 or (lowered == FLOAT16 and element_type == TensorProto.FLOAT)
