"""Run a case on both sides, and say how it fails."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx

from ..model.case import Case
from ..model.edit.cut import Value
from ..runtime.outcome import Fault, Outcome, Runner, Runs
from ..runtime.worker_runner import LARGE_MODEL_BYTES, SideRunner
from ..standalone.compare import Difference, Tolerance, difference
from . import discontinuities
from .failure import MISMATCHES, Failure
from .trial import Status, Trial

SMALL_NODES = 32
BEYOND_TF32 = 0.1  # of an output's scale; a smaller difference has to show with TF32 off as well
# One thread that lives on, because Linux ties a worker's life to the thread that started it.
_beside = ThreadPoolExecutor(1, "ortreduce-reference")


class Comparison(NamedTuple):
    run: int
    output: str
    expected: np.ndarray
    difference: Difference


@dataclass(frozen=True)
class Oracle:
    reference: Runner | None
    target: Runner
    tolerance: Tolerance
    timeout: float | None
    without_tf32: Runner | None = None
    repeat: int = 1
    shortages: list[Fault] = field(default_factory=list)  # runs lost for want of memory or disk

    def aimed_at(self, target: SideRunner) -> "Oracle":
        switch = None if self.user_set_bar else target.side.tf32_off
        exact = target.on(target.side.with_settings([switch])) if switch else None
        return replace(self, target=target, without_tf32=exact)

    def check(self, case: Case) -> Trial:
        return self.beyond_tf32(case, self.observe(case))

    def observe(self, case: Case) -> Trial:
        """A small case goes to the reference first, which spares the target the invalid ones."""
        expected = actual = None
        if self.reference and len(case.nodes) > SMALL_NODES and case.external_bytes <= LARGE_MODEL_BYTES:
            pending = _beside.submit(self.reference.run, case, self.timeout)
            actual = self.target.run(case, self.timeout)
            expected = pending.result()
        elif self.reference:
            expected = self.reference.run(case, self.timeout)
        if expected and expected.fault:
            return Trial(Status.UNKNOWN, expected=expected, remark="the reference refuses it")
        return self.against(case, expected, actual)

    def against(self, case: Case, expected: Outcome | None, first: Outcome | None = None) -> Trial:
        """Run the target until it fails, at most `repeat` times. `first` is a run that was already made."""
        trial = self.judge(case, expected, first or self.target.run(case, self.timeout))
        for _ in range(self.repeat - 1):
            if trial.failure:
                break
            later = self.judge(case, expected, self.target.run(case, self.timeout))
            if not later.passed:
                trial = later
        return trial

    def beyond_tf32(self, case: Case, trial: Trial) -> Trial:
        """The trial, but passed if it shows a modest difference that goes away with TF32 off."""
        found = trial.failure
        if not (self.without_tf32 and found and found.kind == "values" and found.share < BEYOND_TF32):
            return trial
        exact = replace(self, target=self.without_tf32).against(case, trial.expected)
        return trial.excused("TF32") if exact.passed else trial

    def judge(self, case: Case, expected: Outcome | None, actual: Outcome, forgive_flips: bool = True) -> Trial:
        """Wrong outputs count even where a later run has run out of memory."""
        fault, on_provider = actual.fault, actual.nodes_on(self.target.provider)
        if fault and not fault.tells_nothing:
            failure = Failure(fault.kind, len(actual.runs), fault.stage, fault.text, on_provider=on_provider)
            return Trial(Status.FAILED, failure, expected, actual)
        if fault and fault.out_of_resources:
            self.shortages.append(fault)
        compared = self.compare(case.outputs, expected.runs if expected else [], actual.runs)
        if worst := self._worst(case, compared, forgive_flips):
            return Trial(Status.FAILED, _as_failure(worst, on_provider), expected, actual)
        if fault:
            remark = "out of memory or disk" if fault.out_of_resources else "the command cannot tell"
            return Trial(Status.UNKNOWN, None, expected, actual, remark)
        return Trial(Status.PASSED, None, expected, actual)

    def against_recording(self, case: Case, recorded: Mapping[str, Value]) -> tuple[str | None, dict[str, float]]:
        """Which of these outputs the target gets most wrong, and by what share each is off.

        It spares the reference a run, but is only a hint.
        """
        actual = self.target.run(case, self.timeout)
        positions = {name: position for position, name in enumerate(case.outputs)}
        expected_runs = list(zip(*(value.arrays for value in recorded.values())))
        actual_runs = [[outputs[positions[name]] for name in recorded] for outputs in actual.runs]
        compared = list(self.compare(list(recorded), expected_runs, actual_runs))
        worst = self._worst(case, compared, forgive_flips=True)
        return worst.output if worst else None, {one.output: one.difference.share for one in compared}

    def compare(self, outputs: Sequence[str], expected: Runs, actual: Runs) -> Iterator[Comparison]:
        for run, (expected_run, actual_run) in enumerate(zip(expected, actual)):
            for name, wanted, got in zip(outputs, expected_run, actual_run):
                yield Comparison(run, name, wanted, difference(wanted, got, self.tolerance))

    def _worst(self, case: Case, compared: Iterable[Comparison], forgive_flips: bool) -> Comparison | None:
        wrong = [one for one in compared if one.difference.kind]
        if forgive_flips and not self.user_set_bar:
            wrong = [one for one in wrong if not discontinuities.is_flip(case, one.output, one.difference)]
        return max(wrong, key=_gravity, default=None)

    def empty_outputs(self, case: Case) -> int | None:
        """How many of the case's outputs have no elements; None if it is invalid. The target is not asked."""
        if self.reference:
            outcome = self.reference.run(case, self.timeout)
            return None if outcome.fault else sum(not array.size for run in outcome.runs for array in run)
        try:
            onnx.shape_inference.infer_shapes(case.serialized, check_type=True, strict_mode=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return None
        return 0

    @property
    def user_set_bar(self) -> bool:
        """With --atol or --rtol, that difference is what gets reduced, rounding or not."""
        return not self.tolerance.share


def _gravity(wrong: Comparison) -> tuple[int, int, float]:
    """The earliest run weighs most, then the kind of difference, then its size."""
    return -wrong.run, MISMATCHES.index(wrong.difference.kind), wrong.difference.share


def _as_failure(wrong: Comparison, on_provider: frozenset[str] | None) -> Failure:
    found = wrong.difference
    return Failure(
        found.kind,
        wrong.run,
        stage="run",
        output=wrong.output,
        share=found.share,
        gap=found.gap,
        finite_reference=wrong.expected.dtype.kind != "f" or bool(np.isfinite(wrong.expected).all()),
        on_provider=on_provider,
    )
