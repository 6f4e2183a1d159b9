"""Name the rounding behind a difference. Only `stretches.py` can clear the target, and these say what it was."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto

from ..model import cut
from ..model.case import Case
from ..model.cut import PINNED
from ..oracle.comparator import Comparator
from ..oracle.failure import Trial
from . import noise, number_types, step_functions
from .number_types import FLOAT32_ROUNDING, in_low_precision, largest_error

BEYOND_FLIPS = 0.15  # of a float output's scale; flipped quantizers move a healthy model by a few percent
LEAST_FALL = 4  # so many times smaller a difference must get, for what was taken away to be called its cause


class Cause(enum.Enum):
    TF32 = enum.auto()
    JITTER = enum.auto()
    HALF_PRECISION = enum.auto()
    LOWERED = enum.auto()  # a side computes float32 tensors in a coarser type
    FLIP = enum.auto()
    AMPLIFIED = enum.auto()
    QUANTIZED = enum.auto()
    OVERFLOW = enum.auto()


@dataclass(frozen=True)
class Rounding:
    cause: Cause
    nodes: tuple[str, ...] = ()
    # What the experiment measured, as shares of the output's scale.
    left: float = 0.0  # with TF32 off, in float32, or between two runs of the target
    against_float32: tuple[float, float] | None = None  # of the reference and of the target


def in_nodes(comparator: Comparator, case: Case, trial: Trial) -> Rounding | None:
    """The rounding that the types of these few nodes allow; None if they are off by more, which is a bug."""
    failure = trial.mismatch
    if failure is None or comparator.has_users_tolerance:
        return None
    behind = [case.nodes[index] for index in sorted(case.ancestors([failure.output]))]
    quantizing = [node for node in behind if step_functions.may_quantize_operand(case, node)]
    if _needs_its_if(comparator, case, failure.output):
        return None
    if not noise.moves_as_far(comparator, case, trial):
        is_outliers_doing = quantizing and _is_lost_beside_outliers(comparator, case, trial, quantizing)
        return Rounding(Cause.QUANTIZED, (quantizing[-1].name,)) if is_outliers_doing else None
    if steps := [node for node in behind if step_functions.holds_step(node)]:
        return Rounding(Cause.FLIP, (steps[-1].name,))
    if quantizing:
        return Rounding(Cause.QUANTIZED, (quantizing[-1].name,))
    return Rounding(Cause.AMPLIFIED, tuple(node.name for node in behind[-1:]))


def _needs_its_if(comparator: Comparator, case: Case, output: str) -> bool:
    """Return whether an If gives this output, and its branch is right outside it, where it rounds just as much."""
    index = case.producers.get(output)
    if index is None or case.nodes[index].op_type != "If" or not step_functions.holds_step(case.nodes[index]):
        return False
    return comparator.passes(next(cut.open_bodies(case, index, comparator.fetch)))


def _is_lost_beside_outliers(comparator: Comparator, case: Case, trial: Trial, quantizing: Sequence[NodeProto]) -> bool:
    """Noise this large could excuse a real bug, so the target must also be right when it is told not to round."""
    side, setting = comparator.target.side, comparator.target.side.facts.exact_operands
    if setting is None or not noise.moves_as_far(comparator, case, trial, [node.input[0] for node in quantizing]):
        return False
    return comparator.on(side.with_settings([setting])).passes(case)


def find_in_subgraph(comparator: Comparator, subgraph: Case, whole: Case) -> Rounding | None:
    """The same for a part of the user's model with their values, which may also be more than its types can hold."""
    if comparator.has_users_tolerance:
        return None
    if found := in_nodes(comparator, subgraph, comparator.trial(subgraph)):
        return found
    if not in_low_precision(comparator, subgraph) or not number_types.is_out_of_range(comparator, subgraph):
        return None
    beyond = number_types.overflowing(comparator, whole)
    is_here = any(name.removesuffix(PINNED) in beyond for name in (*subgraph.producers, *subgraph.feeds[0]))
    if not is_here or not number_types.passes_in_float32(comparator, subgraph):
        return None
    return Rounding(Cause.OVERFLOW, tuple(dict.fromkeys(whole.nodes[whole.producers[name]].name for name in beyond)))


def of_small_difference(comparator: Comparator, case: Case, trial: Trial) -> Rounding | None:
    """Within the tolerance. The trial's first run after the case's feeds, if it has one, repeats the last."""
    assert trial.expected and trial.actual
    count = len(case.feeds)
    expected, actual = trial.expected.runs[:count], trial.actual.runs[:count]
    relative_error, jitter = (
        largest_error(expected, actual),
        largest_error(actual[-1:], trial.actual.runs[count : count + 1]),
    )
    if jitter and jitter >= relative_error / LEAST_FALL:
        return Rounding(Cause.JITTER, left=jitter)
    if relative_error <= FLOAT32_ROUNDING or not number_types.computes_in_half(case):
        return None
    precise = comparator.recorder.run(number_types.widened(case)).runs
    errors = (largest_error(precise, expected), largest_error(precise, actual))
    return Rounding(Cause.HALF_PRECISION, against_float32=errors if precise else None)


def of_large_difference(
    comparator: Comparator, case: Case, trial: Trial, in_subgraphs: Sequence[Rounding], flipped: Sequence[str]
) -> Rounding | None:
    """Beyond the tolerance, in a model whose stretches are all right. None if no rounding explains that.

    `in_parts` and `flipped` are what its stretches have shown.
    """
    assert trial.failure and trial.expected and trial.actual
    relative_error, behind = trial.failure.relative_error, sorted(case.ancestors([trial.failure.output]))
    steps = [case.nodes[index] for index in behind if step_functions.holds_step(case.nodes[index])]
    if steps:
        named = [*flipped, *(name for found in in_subgraphs if found.cause is Cause.FLIP for name in found.nodes)]
        flip = Rounding(Cause.FLIP, (named[0] if named else steps[-1].name,))
        # Any other step, such as an order of boxes, can move a model by any amount.
        quantizes = any(map(step_functions.quantizes, steps))
        is_in_reach = not (quantizes and BEYOND_FLIPS < relative_error < math.inf)
        if comparator.judge(case, trial.expected, trial.actual).passed or (
            quantizes and flipped and relative_error <= BEYOND_FLIPS
        ):
            return flip
        steadied = step_functions.steadied(case, comparator.fetch)
        left = comparator.trial(steadied) if steadied is not case else trial
        if left.passed or (left.mismatch and left.mismatch.relative_error < min(relative_error, 1) / LEAST_FALL):
            return flip if is_in_reach or noise.moves_as_far(comparator, case, trial) else None
        if left.mismatch:
            case, trial = steadied, left
    if found := in_nodes(comparator, case, trial):
        telling = [one for one in in_subgraphs if one.cause is not Cause.OVERFLOW]
        return telling[0] if telling else replace(found, nodes=() if found.cause is Cause.AMPLIFIED else found.nodes)
    if in_low_precision(comparator, case) and number_types.passes_in_float32(comparator, case):
        return Rounding(Cause.HALF_PRECISION)
    return None
