"""Work out what the number types of a model and its sides allow: the tolerance, and where float16 overflows."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from .. import thresholds
from ..model import edits, graph, tensors
from ..model.case import Case
from ..oracle.comparator import Comparator
from ..oracle.metric import Metric
from ..runtime import side_settings
from ..runtime.providers import BFLOAT16, FLOAT16, INT8
from ..runtime.runner import Runs
from ..standalone.compare import Tolerance, difference
from ..values import slots
from . import step_functions

TOLERANCE_BY_TYPE: dict[int, float] = {
    TensorProto.FLOAT: thresholds.FLOAT32_TOLERANCE,
    TensorProto.FLOAT16: thresholds.FLOAT16_TOLERANCE,
    TensorProto.BFLOAT16: thresholds.BFLOAT16_TOLERANCE,
}
TOLERANCE_IF_LOWERED = {
    "": 0,
    FLOAT16: thresholds.FLOAT16_TOLERANCE,
    BFLOAT16: thresholds.BFLOAT16_TOLERANCE,
    INT8: thresholds.INT8_TOLERANCE,
}
FLOAT16_LIMIT = 65520  # from here on, a value rounds to infinity


def tolerance_by_types(case: Case, lowered: str, with_half_types: bool = True) -> Tolerance:
    """Return the tolerance of the coarsest type that the case computes in, or that a side has `lowered` it to."""
    types = computed_types(case) if with_half_types else set()
    types |= {TensorProto.FLOAT16 if may_quantize_operands(case) else TensorProto.FLOAT}
    return Tolerance(share=max(TOLERANCE_IF_LOWERED[lowered], *(TOLERANCE_BY_TYPE.get(found, 0) for found in types)))


def may_quantize_operands(case: Case) -> bool:
    return any(step_functions.may_quantize_operand(case, node) for node in case.nodes)


def computed_types(case: Case) -> set[int]:
    """Return the types that the case computes in. A weight that is widened at once is exact, and does not count."""
    outputs, nodes = set(case.outputs), case.nodes
    stored = (tensor.name for tensor in case.model.graph.initializer if tensor.data_type in tensors.HALF_TYPES)
    widened = {
        name
        for name in stored
        if name not in outputs and all(nodes[at].op_type == "Cast" for at in case.readers.get(name, ()))
    }
    return edits.element_types(case, but=widened)


def largest_error(expected: Runs, actual: Runs) -> float:
    """Return the largest relative error in any output of any run."""
    relative_errors = [0.0]
    for expected_run, actual_run in zip(expected, actual):
        for wanted, got in zip(expected_run, actual_run):
            relative_errors.append(difference(wanted, got.astype(wanted.dtype), Tolerance()).share)
    return max(relative_errors)


def has_half_types(case: Case) -> bool:
    return not edits.element_types(case).isdisjoint(tensors.HALF_TYPES)


def in_low_precision(comparator: Comparator, case: Case) -> bool:
    """Return whether the case has 16-bit types, or a side lowers its float32 tensors."""
    return bool(comparator.lowered) or has_half_types(case)


def uses_tf32(comparator: Comparator, case: Case) -> bool:
    """Return whether the target may use TF32 on this case.

    NVIDIA's GPUs multiply float32 numbers at float16's precision. An operator outside ONNX's domain may do anything.
    """
    multiplies = any(step_functions.multiplies(node) or node.domain for node in graph.all_nodes(case.model))
    return comparator.target.side.tf32_off is not None and multiplies


def coarsest(comparator: Comparator, case: Case) -> str:
    """Return the type whose rounding the sides may give to float32 tensors, or "" if there is none."""
    return comparator.lowered or (FLOAT16 if uses_tf32(comparator, case) else "")


def for_nodes(comparator: Comparator, case: Case) -> Comparator:
    """Return the comparator for this model's subgraphs, which judges by their types unless the user set a tolerance."""
    comparator = replace(comparator, metric=Metric())
    if comparator.has_users_tolerance:
        return comparator
    lowered = coarsest(comparator, case)
    tolerance, in_float32 = tolerance_by_types(case, lowered), tolerance_by_types(case, lowered, with_half_types=False)
    finer = in_float32 if in_float32 != tolerance else None
    return replace(comparator, tolerance=tolerance, float32_tolerance=finer, excuses=step_functions.is_flip)


def for_subgraph(comparator: Comparator, subgraph: Case) -> Comparator:
    """Return the comparator for one subgraph. One that computes in float32 does not get a 16-bit model's tolerance."""
    return comparator if computes_in_half(subgraph) else without_half_types(comparator)


def without_half_types(comparator: Comparator) -> Comparator:
    """Return the comparator for nodes that compute in float32."""
    return replace(comparator, tolerance=comparator.float32_tolerance) if comparator.float32_tolerance else comparator


def computes_in_half(case: Case) -> bool:
    return not computed_types(case).isdisjoint(tensors.HALF_TYPES)


def widened(case: Case) -> Case:
    """Return the case with its 16-bit floats turned into float32."""
    return edits.retype(case, tensors.HALF_TYPES, TensorProto.FLOAT) if has_half_types(case) else case


def passes_in_float32(comparator: Comparator, case: Case) -> bool:
    """Return whether the case passes once coarser types are taken out of the model and the target's settings."""
    side = side_settings.in_float32(comparator.target.side)
    return comparator.on(side.with_settings([side.tf32_off] if side.tf32_off else [])).trial(widened(case)).passed


def is_out_of_range(comparator: Comparator, case: Case) -> bool:
    """Whether a tensor that the target holds in float16 is past that type's range."""
    computed = comparator.fetch(case, case.producers).values()
    held = [value.arrays for value in computed if is_held_in_float16(comparator, value.element_type)]
    fed = [slot for slot in slots.slots(case) if slot.place == "input"]
    held += [slot.arrays for slot in fed if is_held_in_float16(comparator, slot.element_type)]
    return any((np.abs(array) >= np.float32(FLOAT16_LIMIT)).any() for arrays in held for array in arrays)


def overflowing(comparator: Comparator, case: Case) -> list[str]:
    """Return the values that float16 cannot hold, in the model's order. A run in float32 finds them."""
    names = [name for name, found in comparator.recorder.types(case).items() if is_held_in_float16(comparator, found)]
    wide = widened(case)
    model = graph.copy_of(wide.model)
    del model.graph.output[:]
    for name in names:
        model.graph.node.append(helper.make_node("Abs", [name], [f"{name}_size"]))
        model.graph.node.append(helper.make_node("ReduceMax", [f"{name}_size"], [f"{name}_peak"], keepdims=0))
        model.graph.output.add(name=f"{name}_peak")
    peaks_by_name = zip(*comparator.recorder.run(wide.edited(model)).runs)
    beyond = [name for name, peaks in zip(names, peaks_by_name) if any(FLOAT16_LIMIT <= one < np.inf for one in peaks)]
    return sorted(beyond, key=case.producers.__getitem__)


def is_held_in_float16(comparator: Comparator, element_type: int) -> bool:
    return element_type == TensorProto.FLOAT16 or (comparator.lowered == FLOAT16 and element_type == TensorProto.FLOAT)
