"""Round differently on the CPU, and see whether the output moves as far as the target is off.

Take y = a - b, where a and b are both near 1000 and y is near 0.001. Noise of a millionth on a and b moves y by as much
as y is. So a target that is off by that much may only have added in another order. With y = Softsign(a), it may not.
"""

import zlib
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..model import graph
from ..model.case import Case
from ..model.edit import rewire
from ..oracle.recording import Recorder
from ..oracle.run import SMALL_NODES
from ..oracle.trial import Trial
from ..runtime.providers import BFLOAT16, FLOAT16, INT8
from ..standalone.compare import Tolerance, difference
from ..values import slots
from ..values.slots import Slot
from . import step_functions
from .number_types import widened

MARGIN = 3  # how many times the reference's own movement still counts as rounding
RUNS, RUNS_IF_LARGE = 24, 4
LARGE_OUTPUT = 1 << 16
# Relative noise. Inputs get the small one even in float16: both sides have the same inputs, and 1e-3 hides real bugs.
NOISE: dict[int, float] = {
    TensorProto.FLOAT: 1e-6,
    TensorProto.DOUBLE: 1e-6,
    TensorProto.FLOAT16: 1e-3,
    TensorProto.BFLOAT16: 8e-3,
}
INT8_NOISE = 1e-2
NOISE_IF_LOWERED = {"": 0, FLOAT16: NOISE[TensorProto.FLOAT16], BFLOAT16: NOISE[TensorProto.BFLOAT16], INT8: INT8_NOISE}
EXACT = {
    *("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Pad", "Where", "Neg", "Abs", "Relu", "Clip", "Min", "Max", "MaxPool", "ConstantOfShape"),
    *step_functions.ROUNDING,
}


def moves_as_far(case: Case, trial: Trial, tolerance: Tolerance, recorder: Recorder, lowered: str) -> bool:
    """Whether noise of the size of rounding moves most of the wrong elements as far as the target did."""
    assert trial.failure and trial.expected and trial.actual
    run, position = trial.failure.run, case.outputs.index(trial.failure.output)
    wanted, got = trial.expected.runs[run][position], trial.actual.runs[run][position]
    count = RUNS if len(case.nodes) <= SMALL_NODES and wanted.size < LARGE_OUTPUT and not case.state else RUNS_IF_LARGE
    types = recorder.types(case)

    if case.state:  # the noise has to go round with the state, so each result takes a session
        noisy_cases = [perturbed(case, types, lowered, draw) for draw in range(count)]
        compared = slice(run, run + 1)
    else:
        noisy = perturbed(case, types, lowered)
        noisy_cases = [replace(noisy, feeds=(noisy.feeds[run],) * count)]
        compared = slice(None)

    def noisy_results() -> list[np.ndarray]:
        return [outputs[position] for noisy in noisy_cases for outputs in recorder.run(noisy).runs[compared]]

    results = noisy_results()
    if len({result.shape for result in results}) > 1:
        return True
    if not results or not wanted.shape == got.shape == results[0].shape:
        return False
    wrong = difference(wanted, got, tolerance).wrong
    if _within_reach(wanted, got, np.stack(results))[wrong].mean() < 0.5:
        return False
    if any(map(step_functions.is_random, case.nodes)):
        return True
    # The noise is seeded. If it gives other results the second time, it was a race on the CPU that moved them.
    return not any(difference(first, again, tolerance).kind for first, again in zip(results, noisy_results()))


def perturbed(case: Case, types: dict[str, int], lowered: str, draw: int = 0) -> Case:
    """The case in float32, where each inexact value gets fresh noise in every run. `types` are those of its values."""
    noise, wide = _relative_noise(case, types, lowered), widened(case)
    model = graph.copy_of(wide.model)
    renamed = {name: f"{name}_noisy" for name in noise}
    nodes = [node for name in case.feeds[0] if name in noise for node in _scaled(name, noise[name])]
    for node in model.graph.node:
        dithers = _is_fusible_quantizer(case, node)
        rewire.redirect(node, renamed)
        nodes += _dithered(node) if dithers else [node]
        nodes += [extra for name in node.output if name in noise for extra in _scaled(name, noise[name])]
    for node in nodes:
        if draw and node.op_type == "RandomUniformLike" and (seed := graph.attribute(node, "seed")):
            seed.f += draw
    graph.assign(model.graph.node, nodes)
    return wide.edited(model)


def _within_reach(wanted: np.ndarray, got: np.ndarray, noisy_runs: np.ndarray) -> np.ndarray:
    """For each element, whether the noisy runs spread as far as `got` is from `wanted`."""
    if wanted.dtype.kind != "f":
        return np.asarray((noisy_runs != noisy_runs[0]).any(axis=0))
    finite = np.isfinite(noisy_runs)
    always_finite, ever_finite = finite.all(axis=0), finite.any(axis=0)
    with np.errstate(all="ignore"):
        near = np.abs(wanted.astype(float) - got) <= MARGIN * np.ptp(noisy_runs.astype(float), axis=0)
    return np.asarray((near & always_finite & np.isfinite(got)) | (ever_finite & ~always_finite))


def _relative_noise(case: Case, types: dict[str, int], lowered: str) -> dict[str, float]:
    noise = {}
    for name in case.readers:
        if name in case.from_shapes:  # a size of 3.0 that became 2.999999 would keep the model from running
            continue
        if types.get(name) in NOISE and case.nodes[case.producers[name]].op_type not in EXACT:
            noise[name] = max(NOISE[types[name]], NOISE_IF_LOWERED[lowered])
    for slot in slots.slots(case):
        is_signal = slot.place == "input" and slot.element_type in NOISE and not slot.looks_like_size
        if is_signal and (lowered or not _is_read_exactly(slot)):
            noise[slot.key] = max(NOISE[TensorProto.FLOAT], NOISE_IF_LOWERED[lowered])
    for name, output in case.state.items():  # it was rounded as the last run's output
        if types.get(output) in NOISE:
            noise[name] = max(NOISE[types[output]], NOISE_IF_LOWERED[lowered])
    for node in case.nodes:
        if step_functions.may_quantize_operand(case, node) and node.input[0] in case.varying:
            noise[node.input[0]] = INT8_NOISE
    return noise


def _is_read_exactly(fed: Slot) -> bool:
    """Whole numbers do not round, and a step that reads an input directly sees the same number on both sides."""
    with np.errstate(invalid="ignore"):
        is_whole = not (fed.flat % 1 > 0).any()
    readers = [use.node for use in fed.uses]
    return is_whole or any(step_functions.holds_step(node) and not step_functions.quantizes(node) for node in readers)


def _is_fusible_quantizer(case: Case, node: NodeProto) -> bool:
    return node.op_type == "QuantizeLinear" and (node.input[0] in case.producers or node.output[0] in case.readers)


def _uniform(like: str, name: str, middle: float, reach: float) -> NodeProto:
    seed = float(zlib.crc32(name.encode()) % 1_000_003)
    return helper.make_node("RandomUniformLike", [like], [name], low=middle - reach, high=middle + reach, seed=seed)


def _scaled(name: str, size: float) -> list[NodeProto]:
    noise = f"{name}_noise"
    return [_uniform(name, noise, 1.0, size), helper.make_node("Mul", [name, noise], [f"{name}_noisy"])]


def _dithered(quantizer: NodeProto) -> list[NodeProto]:
    """A fused integer kernel may land one step away anywhere, so move the quantizer's input by up to half a step."""
    value, scale = quantizer.input[:2]
    noise, step, offset, moved = (f"{quantizer.output[0]}_{part}" for part in ("noise", "step", "offset", "moved"))
    quantizer.input[0] = moved
    return [
        _uniform(value, noise, 0.0, 0.5),
        helper.make_node("ReduceMin", [scale], [step], keepdims=0),
        helper.make_node("Mul", [noise, step], [offset]),
        helper.make_node("Add", [value, offset], [moved]),
        quantizer,
    ]
