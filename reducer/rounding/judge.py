"""Tell rounding from a bug by experiment: round differently on the reference, and see whether it moves as far."""

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.edit import retype
from ..oracle import discontinuities
from ..oracle.oracle import SMALL_NODES, Oracle
from ..oracle.recording import Recorder
from ..oracle.trial import Trial
from ..runtime.outcome import Runner
from ..standalone.compare import difference
from ..values import slots
from . import perturb

MARGIN = 3  # how many times the reference's own movement still counts as rounding
FLOAT16_LIMIT = 65520  # from here on, a value rounds to infinity


@dataclass(frozen=True)
class Rounding:
    """Why a large difference is no bug."""

    cause: str  # "flip", "amplified", "quantized", "overflow" or "random"
    nodes: tuple[str, ...] = ()
    all_of_it: bool = True  # False if the search for a bug behind such nodes was given up


@dataclass(frozen=True)
class RoundingJudge:
    oracle: Oracle
    plain: Runner  # the reference, without optimizations
    recorder: Recorder
    half_side: bool  # a side computes float32 tensors in 16 bits

    def in_16_bits(self, case: Case) -> bool:
        return self.half_side or has_half_types(case)

    def cause(self, case: Case, trial: Trial) -> Rounding | None:
        """The rounding that explains the trial's mismatch, or None for a bug."""
        failure = trial.failure
        if not failure or not failure.is_mismatch or self.oracle.user_set_bar:
            return None
        if not self.moves_as_far(case, trial) and not self._is_tf32(case, trial):
            return None
        behind = [case.nodes[index] for index in sorted(case.ancestors([failure.output]))]
        flips = [node for node in behind if discontinuities.is_step(node)]
        if not flips and (rounded := [node for node in behind if discontinuities.may_quantize_operand(case, node)]):
            return Rounding("quantized", (rounded[-1].name,))
        return Rounding("flip" if flips else "amplified", tuple(node.name for node in (flips or behind)[-1:]))

    def moves_as_far(self, case: Case, trial: Trial) -> bool:
        """Whether noise of the size of rounding moves most of the wrong elements as far as the target did."""
        assert trial.failure and trial.expected and trial.actual
        run, position = trial.failure.run, case.outputs.index(trial.failure.output)
        wanted, got = trial.expected.runs[run][position], trial.actual.runs[run][position]
        shaken = perturb.shaken(widened(case), case, self.recorder.types(case), self.half_side)
        trials = 24 if len(case.nodes) <= SMALL_NODES and wanted.size < 1 << 16 else 4
        outcome = self.plain.run(replace(shaken, feeds=(shaken.feeds[run],) * trials), self.oracle.timeout)
        results = [outputs[position] for outputs in outcome.runs]
        if len({result.shape for result in results}) > 1:
            return True
        if not results or not wanted.shape == got.shape == results[0].shape:
            return False
        stack = np.stack(results)
        with np.errstate(all="ignore"):
            if wanted.dtype.kind == "f":
                finite = np.isfinite(stack)
                moved = np.abs(wanted.astype(float) - got) <= MARGIN * np.ptp(stack.astype(float), axis=0)
                moved = (moved & finite.all(0) & np.isfinite(got)) | (finite.any(0) & ~finite.all(0))
            else:
                moved = (stack != stack[0]).any(0)
        found = difference(wanted, got, self.oracle.tolerance)
        return bool(np.asarray(moved)[found.wrong].mean() >= 0.5)

    def out_of_range(self, case: Case) -> bool:
        """Whether a tensor that the target holds in float16 is past that type's range."""
        computed = self.recorder.fetch(case, case.producers).values()
        fed = [slot for slot in slots.slots(case) if slot.place == "input"]
        held = [a for v in (*computed, *fed) if self._held_in_float16(v.element_type) for a in v.arrays]  # type: ignore[attr-defined]
        return any((np.abs(array) >= np.float32(FLOAT16_LIMIT)).any() for array in held)

    def overflowing(self, case: Case) -> dict[str, str]:
        """By a run in float32: the values that float16 cannot hold, each with its node."""
        names = [name for name, found in self.recorder.types(case).items() if self._held_in_float16(found)]
        wide = widened(case)
        model = graph.copy_of(wide.model)
        del model.graph.output[:]
        for name in names:
            model.graph.node.append(helper.make_node("Abs", [name], [f"{name}_size"]))
            model.graph.node.append(helper.make_node("ReduceMax", [f"{name}_size"], [f"{name}_peak"], keepdims=0))
            model.graph.output.add(name=f"{name}_peak")
        peaks = zip(*self.plain.run(wide.edited(model), self.oracle.timeout).runs)
        beyond = [name for name, runs in zip(names, peaks) if any(FLOAT16_LIMIT <= peak < np.inf for peak in runs)]
        return {name: case.nodes[case.producers[name]].name for name in sorted(beyond, key=case.producers.__getitem__)}

    def _is_tf32(self, case: Case, trial: Trial) -> bool:
        exact = self.oracle.without_tf32
        if (
            exact is None
            or self.oracle.repeat > 1
            or not any(map(discontinuities.multiplies, graph.all_nodes(case.model)))
        ):
            return False
        actual = exact.run(case, self.oracle.timeout)
        return self.oracle.judge(case, trial.expected, actual).passed

    def _held_in_float16(self, element_type: int) -> bool:
        return element_type == TensorProto.FLOAT16 or (self.half_side and element_type == TensorProto.FLOAT)


def has_half_types(case: Case) -> bool:
    return not retype.element_types(case).isdisjoint(tensors.HALF_TYPES)


def widened(case: Case) -> Case:
    return retype.retype(case, tensors.HALF_TYPES, TensorProto.FLOAT) if has_half_types(case) else case
