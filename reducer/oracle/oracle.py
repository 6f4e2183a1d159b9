"""Run a case on both sides, and say how it fails."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from ..model.case import Case
from ..model.cut import Value
from ..runtime.outcome import Fault, Outcome, Runner
from ..runtime.runner import LARGE_MODEL_BYTES, SideRunner
from ..runtime.standalone.compare import Difference, Tolerance, difference
from . import steps
from .failure import MISMATCHES, Failure

Found = tuple[int, str, np.ndarray, Difference]  # the run, the output, its expected value, and how the target differs
SMALL_NODES = 32
BEYOND_TF32 = 0.1  # of an output's scale; a smaller difference has to show with TF32 off as well
# One thread that lives on, because Linux ties a worker's life to the thread that started it.
_beside = ThreadPoolExecutor(1, "ortreduce-reference")


@dataclass(frozen=True)
class Trial:
    expected: Outcome | None  # None where there is no reference
    actual: Outcome | None  # None where the reference refused the case
    failure: Failure | None = None

    @property
    def passed(self) -> bool:
        """The case is valid, and the target got it right."""
        return self.actual is not None and not self.actual.fault and not self.failure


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
        exact = None if self.user_set_bar else target.side.without_tf32()
        return replace(self, target=target, without_tf32=target.on(exact) if exact else None)

    def check(self, case: Case) -> Failure | None:
        return self.beyond_tf32(case, self.observe(case))

    def observe(self, case: Case) -> Trial:
        """A small case goes to the reference first, which spares the target the invalid ones."""
        expected = first = None
        if self.reference and len(case.nodes) > SMALL_NODES and case.external_bytes <= LARGE_MODEL_BYTES:
            pending = _beside.submit(self.reference.run, case, self.timeout)
            first, expected = self.target.run(case, self.timeout), pending.result()
        elif self.reference:
            expected = self.reference.run(case, self.timeout)
        if expected and expected.fault:
            return Trial(expected, None)
        for _ in range(self.repeat):
            actual, first = first or self.target.run(case, self.timeout), None
            if failure := self.judge(case, expected, actual):
                break
        return Trial(expected, actual, failure)

    def beyond_tf32(self, case: Case, trial: Trial) -> Failure | None:
        """The trial's failure, unless it is a modest difference that goes away with TF32 off."""
        found = trial.failure
        if not (self.without_tf32 and found and found.kind == "values" and found.share < BEYOND_TF32):
            return found
        outcomes = (self.without_tf32.run(case, self.timeout) for _ in range(self.repeat))
        return found if any(actual.fault or self.judge(case, trial.expected, actual) for actual in outcomes) else None

    def judge(
        self, case: Case, expected: Outcome | None, actual: Outcome, forgive_flips: bool = True
    ) -> Failure | None:
        placed = actual.placement and frozenset(
            n for n, provider in actual.placement if provider == self.target.provider
        )
        on_provider = None if actual.placement is None else frozenset(placed or ())
        if fault := actual.fault:
            if fault.out_of_resources:
                self.shortages.append(fault)
            if fault.out_of_resources or fault.kind == "unknown":
                return None
            return Failure(fault.kind, len(actual.runs), fault.stage, fault.text, on_provider=on_provider)
        found = self._worst(
            case, self.differences(case.outputs, expected.runs if expected else [], actual.runs), forgive_flips
        )
        if found is None:
            return None
        run, name, wanted, worst = found
        finite = wanted.dtype.kind != "f" or bool(np.isfinite(wanted).all())
        return Failure(worst.kind, run, "run", "", name, worst.share, worst.gap, finite, on_provider)

    def against_recording(self, case: Case, recorded: Mapping[str, Value]) -> tuple[str | None, dict[str, float]]:
        """Which of these outputs the target gets most wrong, and by what share each is off.

        It spares the reference a run, but is only a hint.
        """
        actual = self.target.run(case, self.timeout)
        positions = {name: position for position, name in enumerate(case.outputs)}
        got = [[outputs[positions[name]] for name in recorded] for outputs in actual.runs]
        found = list(self.differences(list(recorded), list(zip(*(v.arrays for v in recorded.values()))), got))
        worst = self._worst(case, found, forgive_flips=True)
        return worst[1] if worst else None, {name: one.share for _, name, _, one in found}

    def _worst(self, case: Case, found: Iterable[Found], forgive_flips: bool) -> Found | None:
        forgiving = forgive_flips and not self.user_set_bar
        wrong = [f for f in found if f[3].kind and not (forgiving and steps.is_flip(case, f[1], f[3]))]
        return max(wrong, key=lambda f: (-f[0], MISMATCHES.index(f[3].kind), f[3].share), default=None)

    def differences(
        self, names: Sequence[str], expected: Sequence[Sequence[np.ndarray]], actual: Sequence[Sequence[np.ndarray]]
    ) -> Iterator[Found]:
        for run, pairs in enumerate(zip(expected, actual)):
            for name, wanted, got in zip(names, *pairs):
                yield run, name, wanted, difference(wanted, got, self.tolerance)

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
