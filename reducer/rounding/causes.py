"""Name the rounding behind a difference. Only `subgraphs.py` can clear the target; this file names the cause."""

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto

from .. import thresholds
from ..model import cut, tensors
from ..model.case import Case
from ..model.cut import PINNED
from ..oracle.comparator import Comparator
from ..oracle.failure import Trial
from . import noise, number_types, step_functions
from .number_types import in_low_precision, largest_error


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
    """A rounding is a cause that was shown, with its nodes and what the experiment measured."""

    cause: Cause
    nodes: tuple[str, ...] = ()
    # What the experiment measured, as relative errors.
    left: float = 0.0  # with TF32 off, in float32, or between two runs of the target
    against_float32: tuple[float, float] | None = None  # of the reference and of the target


def find_in_nodes(comparator: Comparator, case: Case, trial: Trial) -> Rounding | None:
    """Return the rounding that explains a trial of a few nodes, or None if they are off by more, which is a bug."""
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
    if steps := step_functions.that_may_flip(case, failure.output, comparator.fetch):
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
    """Return whether the error comes from rounding an operand to 8 bits, where outliers wipe out its other values.

    Noise this large could excuse a real bug, so the target must also be right when it is told not to round.
    """
    side, setting = comparator.target.side, comparator.target.side.facts.exact_operands
    if setting is None or not noise.moves_as_far(comparator, case, trial, [node.input[0] for node in quantizing]):
        return False
    return comparator.on(side.with_settings([setting])).passes(case)


def find_in_subgraph(comparator: Comparator, subgraph: Case, whole: Case) -> Rounding | None:
    """Return the rounding that explains the failure of a subgraph with the user's values, or None.

    Unlike `in_nodes`, this also finds values that are larger than float16 can hold.
    """
    if comparator.has_users_tolerance:
        return None
    if found := find_in_nodes(comparator, subgraph, comparator.trial(subgraph)):
        return found
    if not in_low_precision(comparator, subgraph) or not number_types.is_out_of_range(comparator, subgraph):
        return None
    beyond = number_types.overflowing(comparator, whole)
    is_here = any(name.removesuffix(PINNED) in beyond for name in (*subgraph.producers, *subgraph.feeds[0]))
    if not is_here or not number_types.passes_in_float32(comparator, subgraph):
        return None
    return Rounding(Cause.OVERFLOW, tuple(dict.fromkeys(whole.nodes[whole.producers[name]].name for name in beyond)))


def name_small_difference(comparator: Comparator, case: Case, trial: Trial) -> Rounding | None:
    """Name the rounding behind a difference within the tolerance, or return None.

    If the trial has a run after the case's feeds, that run repeats the last feed.
    """
    assert trial.expected and trial.actual
    count = len(case.feeds)
    expected, actual = trial.expected.runs[:count], trial.actual.runs[:count]
    relative_error = largest_error(expected, actual)
    jitter = largest_error(actual[-1:], trial.actual.runs[count : count + 1])
    if jitter and jitter >= relative_error / thresholds.LEAST_FALL:
        return Rounding(Cause.JITTER, left=jitter)
    if relative_error <= thresholds.FLOAT32_ROUNDING or not number_types.computes_in_half(case):
        return None
    precise = comparator.recorder.run(number_types.widened(case)).runs
    errors = (largest_error(precise, expected), largest_error(precise, actual))
    return Rounding(Cause.HALF_PRECISION, against_float32=errors if precise else None)


def name_large_difference(
    comparator: Comparator,
    case: Case,
    trial: Trial,
    in_subgraphs: Sequence[Rounding],
    flipped: Sequence[str],
    slow_and_right: Collection[str] = (),
) -> Rounding | None:
    """Name the rounding behind a difference beyond the tolerance, in a model whose subgraphs are all right.

    `in_subgraphs` is the rounding that those subgraphs have shown, and `flipped` names the step functions whose results
    differed there. The nodes `slow_and_right` were exact on their recorded values. None means that no rounding explains
    the difference.
    """
    assert trial.failure and trial.expected and trial.actual
    if steps := step_functions.that_may_flip(case, trial.failure.output, comparator.fetch):
        seen = [*flipped, *(name for one in in_subgraphs if one.cause is Cause.FLIP for name in one.nodes)]
        quantizes = any(map(step_functions.quantizes, steps))
        if _looks_like_flip(comparator, case, trial, has_flipped_quantizer=quantizes and bool(flipped)):
            return _name_flip(comparator, case, steps, seen)
        # With the inputs of all step functions pinned, rounding can flip none of them.
        spared = [node.name for node in case.nodes if node.name in slow_and_right and step_functions.holds_step(node)]
        rest = cut.without(case, spared, comparator.fetch) if spared else None
        steadied = step_functions.steadied(rest or case, comparator.fetch)
        left = comparator.trial(steadied) if steadied is not case else trial
        if _has_fallen(trial.failure.relative_error, left):
            is_flip = _can_flips_reach(comparator, case, trial, quantizes) and not _needs_open_sizes(
                comparator, case, trial
            )
            return _name_flip(comparator, case, steps, seen) if is_flip else None
        if left.mismatch:
            case, trial = steadied, left
    return _find_built_up(comparator, case, trial, in_subgraphs)


def _name_flip(comparator: Comparator, case: Case, steps: Sequence[NodeProto], seen: Sequence[str]) -> Rounding:
    """Return a flip at the first step function that was seen to flip. If none was, one more run looks for it."""
    if not seen and len(steps) > 1 and not comparator.target.side.facts.builds:
        seen = _steps_that_differ(comparator, case, steps)
    return Rounding(Cause.FLIP, (seen[0] if seen else steps[-1].name,))


def _steps_that_differ(comparator: Comparator, case: Case, steps: Sequence[NodeProto]) -> list[str]:
    """Run the model with the results of these steps as outputs, and return the steps at which the sides differ."""
    results = comparator.fetch(case, [name for node in steps for name in node.output if name])
    exposed = cut.declare_edges(cut.expose(case, results), comparator.fetch)
    trial = comparator.trial_given(exposed, comparator.outcome_around_slow_nodes(exposed))
    if trial.expected is None or trial.actual is None:
        return []
    compared = comparator.compare(exposed.outputs, trial.expected.runs, trial.actual.runs)
    differing = {one.output for one in compared if one.difference.kind}
    return [node.name for node in steps if not differing.isdisjoint(node.output)]


def _looks_like_flip(comparator: Comparator, case: Case, trial: Trial, has_flipped_quantizer: bool) -> bool:
    """Return whether the runs so far are enough to call the difference a flip.

    They are if the output is a step function's own result and is off in few places, or if a quantizer was seen to flip
    and the error is small.
    """
    assert trial.failure and trial.actual
    if comparator.judge(case, trial.expected, trial.actual).passed:
        return True
    return has_flipped_quantizer and trial.failure.relative_error <= thresholds.MOST_ERROR_FROM_FLIPS


def _has_fallen(error_before: float, after: Trial) -> bool:
    """Return whether a trial passes, or has only a small fraction of the earlier error left."""
    if after.mismatch is None:
        return after.passed
    return after.mismatch.relative_error < min(error_before, 1) / thresholds.LEAST_FALL


def _needs_open_sizes(comparator: Comparator, case: Case, trial: Trial) -> bool:
    """Return whether pinning has only helped by fixing the sizes, for which an engine may choose another kernel."""
    assert trial.failure
    dims = (dim for value in case.model.graph.input for dim in value.type.tensor_type.shape.dim)
    if all(map(tensors.is_fixed, dims)):
        return False
    left = comparator.trial(step_functions.steadied(case, comparator.fetch, symbolic=True))
    return left.mismatch is not None and not _has_fallen(trial.failure.relative_error, left)


def _can_flips_reach(comparator: Comparator, case: Case, trial: Trial, quantizes: bool) -> bool:
    """Return whether flips can make an error of this size.

    A quantizer's flips are small, so a large error must be shown with noise. Any other step, such as an order of boxes,
    can move a model by any amount.
    """
    assert trial.failure
    is_large = thresholds.MOST_ERROR_FROM_FLIPS < trial.failure.relative_error < math.inf
    return not (quantizes and is_large) or noise.moves_as_far(comparator, case, trial)


def _find_built_up(
    comparator: Comparator, case: Case, trial: Trial, in_subgraphs: Sequence[Rounding]
) -> Rounding | None:
    """Name the rounding that builds up over the whole model, or return None if neither noise nor float32 shows it."""
    if rounding := find_in_nodes(comparator, case, trial):
        located = [other for other in in_subgraphs if other.cause is not Cause.OVERFLOW]
        if located:
            return located[0]
        # The last node of a whole model is no likelier to amplify the rounding than any other.
        return replace(rounding, nodes=()) if rounding.cause is Cause.AMPLIFIED else rounding
    if in_low_precision(comparator, case) and number_types.passes_in_float32(comparator, case):
        return Rounding(Cause.HALF_PRECISION)
    return None
