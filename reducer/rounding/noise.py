"""Measure how far rounding can move a result, by adding to each value on the CPU as much noise as its type allows.

Take y = a - b, where a and b are both near 1000 and y is near 0.001. Noise of a millionth on a and b moves y by as much
as y is. So a target that is off by that much may only have added in another order. With y = Softsign(a), it may not.
"""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper

from .. import thresholds
from ..model import edits, graph
from ..model.case import Case
from ..oracle.comparator import SMALL_NODES, Comparator
from ..oracle.failure import Trial
from ..runtime.providers import BFLOAT16, FLOAT16, INT8
from ..standalone.compare import Tolerance, difference
from ..values import slots
from ..values.recipes import Shape
from ..values.slots import Slot
from . import step_functions
from .number_types import coarsest, is_held_in_float16, widened

DRAWS = 24
DRAWS_IF_LARGE = 4  # a slow case starts with as few
MORE_DRAWS_MAY_ADD = 20  # all draws are not expected to move a result this many times as far as the first few
SEEDS_APART = 100_003  # neighbouring seeds begin with nearly the same number
LARGE_OUTPUT = 1 << 16
# Relative noise. Inputs get the small one even in float16: both sides have the same inputs, and 1e-3 hides real bugs.
NOISE: dict[int, float] = {
    TensorProto.FLOAT: thresholds.FLOAT32_NOISE,
    TensorProto.DOUBLE: thresholds.FLOAT32_NOISE,
    TensorProto.FLOAT16: thresholds.FLOAT16_NOISE,
    TensorProto.BFLOAT16: thresholds.BFLOAT16_NOISE,
}
INT8_STEPS = 127  # from zero to the largest element
FLOAT16_STEP = 2.0**-24  # the distance between float16's smallest numbers
NOISE_IF_LOWERED = {
    "": 0,
    FLOAT16: NOISE[TensorProto.FLOAT16],
    BFLOAT16: NOISE[TensorProto.BFLOAT16],
    INT8: thresholds.INT8_NOISE,
}
# These operators do not round.
EXACT = {
    *("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Pad", "Where", "Neg", "Abs", "Relu", "Clip", "Min", "Max", "MaxPool", "ConstantOfShape"),
    *step_functions.ROUNDING,
}


def moves_as_far(comparator: Comparator, case: Case, trial: Trial, in_8_bits: Collection[str] = ()) -> bool:
    """Return whether rounding moves as many elements as far as the target did.

    The values `in_8_bits` are rounded in steps that their largest element sets, so an outlier wipes out the others.
    """
    assert trial.failure and trial.expected and trial.actual
    sample, position = trial.failure.run, case.outputs.index(trial.failure.output)
    wanted, got = trial.expected.runs[sample][position], trial.actual.runs[sample][position]
    is_small = len(case.nodes) <= SMALL_NODES and wanted.size < LARGE_OUTPUT and not case.state
    recorder, noise = comparator.recorder, _relative_noise(comparator, case)
    floors = _absolute_noise(comparator, case, in_8_bits)
    is_slow = trial.expected.is_slow

    def results(strength: float, draws: int) -> list[np.ndarray]:
        if not case.state and not is_slow:
            noisy = _with_noise(case, noise, floors, strength)
            repeated = replace(noisy, feeds=(noisy.feeds[sample],) * draws)
            return [outputs[position] for outputs in recorder.run(repeated).runs]
        # Each draw takes a session, so that the noise can go round with a state, and slow draws can run side by side.
        samples = slice(0 if case.state else sample, sample + 1)
        noisy_cases = (_with_noise(case, noise, floors, strength, draw) for draw in range(draws))
        drawn = [replace(one, feeds=one.feeds[samples]) for one in noisy_cases]
        on_first_runner = comparator.run_in_turn(recorder.runners[0], drawn, like=trial.expected)
        outcomes = [recorder.run(one) if outcome.fault else outcome for outcome, one in zip(on_first_runner, drawn)]
        return [outcome.runs[-1][position] for outcome in outcomes if outcome.runs]

    last = case.nodes[case.producers[trial.failure.output]] if trial.failure.output in case.producers else None
    has_sizes = wanted.dtype.kind == "f" or (last is not None and step_functions.quantizes(last))
    reaches = partial(_reaches, wanted, got, comparator.tolerance, has_sizes)
    moved = results(1, DRAWS if is_small and not is_slow else DRAWS_IF_LARGE)
    if is_small and is_slow and not reaches(moved):
        # More draws are worth their time only where they might get there. A step function may flip in one of many.
        if not any(map(step_functions.holds_step, case.nodes)) and not reaches(moved, MORE_DRAWS_MAY_ADD):
            return False
        moved = results(1, DRAWS)
    if len({result.shape for result in moved}) > 1:
        return True
    if not reaches(moved) or _is_scaled(wanted, got, moved, comparator.tolerance.share):
        return False
    # If the results move without any noise too, it was a race or unwritten memory on the CPU that moved them.
    calm = results(0, len(moved) if is_small else 2)
    return not any(difference(calm[0], again, comparator.tolerance).kind for again in calm)


def _reaches(
    wanted: np.ndarray,
    got: np.ndarray,
    tolerance: Tolerance,
    has_sizes: bool,
    moved: list[np.ndarray],
    stretch: float = 1,
) -> bool:
    """Return whether these draws, spread `stretch` times as wide, move as many elements as far as the target did."""
    if len({result.shape for result in moved}) > 1:
        return True
    if not moved or not wanted.shape == got.shape == moved[0].shape:
        return False
    wrong = difference(wanted, got, tolerance).wrong
    errors = np.sort(_gaps(wanted[wrong], got[wrong]) if has_sizes else np.ones(wrong.sum()))
    reach = np.sort(_reach(np.stack(moved), has_sizes), axis=None)[-errors.size :]
    return not (errors > thresholds.NOISE_MARGIN * stretch * reach).any()


def _is_scaled(wanted: np.ndarray, got: np.ndarray, moved: list[np.ndarray], tolerance: float) -> bool:
    """Return whether the target's result is the right one times a factor that noise does not explain.

    Rounding goes up as often as down. So a long sum that is 3% too large everywhere is wrong, whatever its type. But
    where noise scrambles the result, as in a chaotic loop, the factor falls towards 0 in the draws too.
    """
    if wanted.dtype.kind != "f" or not all(np.isfinite(one).all() for one in (wanted, got, *moved)):
        return False
    direction = wanted.astype(float).ravel()
    with np.errstate(all="ignore"):
        own, *others = (np.sum(direction * one.ravel()) / np.sum(direction**2) for one in (got, *moved))
    slack = tolerance + thresholds.NOISE_MARGIN * np.ptp(others)
    return bool(own < min(1, *others) - slack or own > max(1, *others) + slack)


def _gaps(wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(wanted.astype(float) - got), nan=np.inf, posinf=np.inf)


def _reach(draws: np.ndarray, has_sizes: bool) -> np.ndarray:
    """Return how far the noise moves each element to either side.

    A few draws show less than the whole range, so their spread is scaled up.
    """
    if not has_sizes:
        return np.asarray((draws != draws[0]).any(axis=0), float)
    finite = np.isfinite(draws)
    with np.errstate(all="ignore"):
        reach = np.ptp(draws.astype(float), axis=0) / 2 * (len(draws) + 1) / max(len(draws) - 1, 1)
    return np.where(finite.all(axis=0), reach, np.where(finite.any(axis=0), np.inf, 0))


def _with_noise(
    case: Case, noise: Mapping[str, float], floors: Mapping[str, float], strength: float, draw: int = 0
) -> Case:
    """Return the case in float32, where each inexact value gets fresh noise in every run."""
    wide = widened(case)
    model = graph.copy_of(wide.model)
    renamed = {name: f"{name}_noisy" for name in noise}

    def moved(name: str) -> list[NodeProto]:
        return _noise_nodes(name, strength * noise[name], strength * floors.get(name, 0)) if name in noise else []

    nodes = [node for name in case.feeds[0] for node in moved(name)]
    for node in model.graph.node:
        dithers = _is_fusible_quantizer(case, node)
        edits.redirect(node, renamed)
        nodes += _dither(node, strength) if dithers else [node]
        nodes += [extra for name in node.output for extra in moved(name)]
    for node in nodes:
        if draw and node.op_type == "RandomUniformLike" and (seed := graph.attribute(node, "seed")):
            seed.f += draw * SEEDS_APART
    graph.assign(model.graph.node, nodes)
    for output in model.graph.output:
        output.name = renamed.get(output.name, output.name)
    return replace(wide.edited(model), state={name: renamed.get(output, output) for name, output in wide.state.items()})


def _absolute_noise(comparator: Comparator, case: Case, in_8_bits: Collection[str]) -> dict[str, float]:
    """Return half the smallest step of each value that has one which matters."""
    types = comparator.recorder.types(case)
    floors = {name: FLOAT16_STEP / 2 for name, found in types.items() if is_held_in_float16(comparator, found)}
    values = {name: value.arrays[0] for name, value in comparator.fetch(case, in_8_bits).items()} | dict(case.feeds[0])
    for name in values.keys() & set(in_8_bits):
        floors[name] = float(np.abs(values[name]).max(initial=0)) / INT8_STEPS / 2
    return floors


def _relative_noise(comparator: Comparator, case: Case) -> dict[str, float]:
    """Return the relative noise for each value that a side may round."""
    lowered, types = coarsest(comparator, case), comparator.recorder.types(case)
    stored = {slot.key: slot for slot in slots.slots(case)}
    shapes = {key: slot.shapes[0] for key, slot in stored.items()}
    if len(case.nodes) <= SMALL_NODES:
        shapes |= {name: value.arrays[0].shape for name, value in comparator.fetch(case, case.producers).items()}

    def of_type(element_type: int) -> float:
        return max(NOISE[element_type], NOISE_IF_LOWERED[lowered])

    noise = {}
    for name, index in case.producers.items():
        node = case.nodes[index]
        # A size of 3.0 that became 2.999999 would keep the model from running.
        if types.get(name) in NOISE and node.op_type not in EXACT and name not in case.from_shapes:
            growth = 1 + thresholds.NOISE_PER_ROOT_OF_TERMS * math.sqrt(_count_terms(node, shapes))
            noise[name] = of_type(types[name]) * growth
    for slot in stored.values():
        if slot.place != "input" or slot.element_type not in NOISE or slot.looks_like_size:
            continue
        if any(step_functions.multiplies(use.node) for use in slot.uses):  # such a node rounds its products or scores
            noise[slot.key] = of_type(slot.element_type)
        elif lowered or not _is_read_exactly(slot, case):
            noise[slot.key] = of_type(TensorProto.FLOAT)
    for name, output in case.state.items():  # a state was rounded as the last run's output
        if types.get(output) in NOISE:
            noise[name] = of_type(types[output])
    for node in case.nodes:
        if step_functions.may_quantize_operand(case, node) and node.input[0] in case.varying:
            noise[node.input[0]] = thresholds.INT8_NOISE
    return noise


def _count_terms(node: NodeProto, shapes: Mapping[str, Shape]) -> float:
    """Return how many numbers are added up for one element of the result, or 0 if none are or shapes are unknown."""
    first, second = (shapes.get(name, ()) for name in [*node.input, "", ""][:2])
    if "Conv" in node.op_type:
        return math.prod(second[1:]) if second else 0
    if step_functions.multiplies(node):
        return first[-1] if first else max(second[-2:], default=0)
    if node.op_type.startswith("Reduce") or node.op_type.endswith("AveragePool"):
        return math.prod(first) / max(math.prod(shapes.get(node.output[0], ())), 1)
    return 0


def _is_read_exactly(fed: Slot, case: Case) -> bool:
    """Return whether an input must get no noise.

    Whole numbers do not round, and a step function that gets an input unchanged sees the same number on both sides.
    """
    with np.errstate(invalid="ignore"):
        is_whole = not (fed.flat % 1 > 0).any()
    unchanged, readers = {fed.key}, []
    for node in graph.all_nodes(case.model):
        if not unchanged.isdisjoint(node.input):
            readers.append(node)
            unchanged.update(node.output if node.op_type in EXACT else ())
    return is_whole or any(step_functions.holds_step(node) and not step_functions.quantizes(node) for node in readers)


def _is_fusible_quantizer(case: Case, node: NodeProto) -> bool:
    return node.op_type == "QuantizeLinear" and (node.input[0] in case.producers or node.output[0] in case.readers)


def _uniform(like: str, name: str, middle: float, reach: float) -> NodeProto:
    seed = float(zlib.crc32(name.encode()) % 1_000_003)
    return helper.make_node("RandomUniformLike", [like], [name], low=middle - reach, high=middle + reach, seed=seed)


def _noise_nodes(name: str, relative: float, absolute: float) -> list[NodeProto]:
    """Return the nodes that compute `NAME_noisy`, which is this value with relative and absolute noise."""
    factor, scaled, offset, noisy = (f"{name}_{suffix}" for suffix in ("factor", "scaled", "offset", "noisy"))
    nodes = [
        _uniform(name, factor, 1.0, relative),
        helper.make_node("Mul", [name, factor], [scaled if absolute else noisy]),
    ]
    if absolute:
        nodes += [_uniform(name, offset, 0.0, absolute), helper.make_node("Add", [scaled, offset], [noisy])]
    return nodes


def _dither(quantizer: NodeProto, strength: float) -> list[NodeProto]:
    """Return the quantizer, after nodes that move its input by up to half a step.

    A fused integer kernel may land one step away anywhere.
    """
    value, scale = quantizer.input[:2]
    noise, step, offset, moved = (f"{quantizer.output[0]}_{suffix}" for suffix in ("noise", "step", "offset", "moved"))
    quantizer.input[0] = moved
    return [
        _uniform(value, noise, 0.0, 0.5 * strength),
        helper.make_node("ReduceMin", [scale], [step], keepdims=0),
        helper.make_node("Mul", [noise, step], [offset]),
        helper.make_node("Add", [value, offset], [moved]),
        quantizer,
    ]
