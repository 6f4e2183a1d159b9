"""Run a case on both sides, and compare. Whether a difference is rounding is for `rounding/` to say."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..errors import OutOfTime
from ..model.case import Case
from ..model.edit.cut import Value
from ..runtime.outcome import Fault, Outcome, Runs
from ..runtime.runner import LARGE_MODEL_BYTES, Runner
from ..runtime.sides import Side
from ..standalone.compare import Difference, Tolerance, difference
from .failure import MISMATCHES, Failure
from .trial import Status, Trial
from .validity import infers_strictly

SMALL_NODES = 32
LARGE_OUTPUT_BYTES = 64 << 20

# One thread that lives on, because Linux ties a worker's life to the thread that started it.
beside = ThreadPoolExecutor(1, "ortreduce-reference")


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
    repeat: int = 1
    # Part of the bar: whether this output of this case may be off in this way, although it is beyond the tolerance.
    excuses: Callable[[Case, str, Difference], bool] | None = None
    shortages: list[Fault] = field(default_factory=list)  # runs lost for want of memory or disk

    @property
    def user_set_bar(self) -> bool:
        """With --atol or --rtol, that difference is what gets reduced, rounding or not."""
        return not self.tolerance.share

    def aimed_at(self, side: Side) -> "Oracle":
        return replace(self, target=self.target.on(side))

    def observe(self, case: Case) -> Trial:
        """A small case goes to the reference first, which spares the target the invalid ones."""
        expected = actual = None
        if self.reference and len(case.nodes) > SMALL_NODES and case.external_bytes <= LARGE_MODEL_BYTES:
            pending = beside.submit(self._run, self.reference, case)
            try:
                actual = self._run(self.target, case)
            except OutOfTime:
                wait([pending])  # the report still needs that worker, and would get the answer to this run
                raise
            expected = pending.result()
        elif self.reference:
            expected = self._run(self.reference, case)
        if expected and expected.fault:
            return Trial(Status.UNKNOWN, expected=expected, remark="the reference refuses it")
        return self.against(case, expected, actual)

    def against(self, case: Case, expected: Outcome | None, first: Outcome | None = None) -> Trial:
        """Run the target until it fails, at most `repeat` times. `first` is a run that was already made."""
        trial = self.judge(case, expected, first or self._run(self.target, case))
        for _ in range(self.repeat - 1):
            if trial.failure:
                break
            later = self.judge(case, expected, self._run(self.target, case))
            if not later.passed:
                trial = later
        return trial

    def _run(self, runner: Runner, case: Case) -> Outcome:
        """A session keeps several times its outputs' memory, which comparing them is about to need."""
        outcome = runner.run(case, self.timeout)
        if sum(array.nbytes for run in outcome.runs for array in run) > LARGE_OUTPUT_BYTES:
            runner.release()
        return outcome

    def judge(self, case: Case, expected: Outcome | None, actual: Outcome) -> Trial:
        """Wrong outputs count even where a later run has run out of memory."""
        fault, on_provider = actual.fault, actual.nodes_on(self.target.side.provider)
        if fault and not fault.tells_nothing:
            failure = Failure(fault.kind, len(actual.runs), fault.stage, fault.text, on_provider=on_provider)
            return Trial(Status.FAILED, failure, expected, actual)
        if fault and fault.out_of_resources:
            self.shortages.append(fault)
        compared = self.compare(case.outputs, expected.runs if expected else [], actual.runs)
        if worst := max(self._wrong(case, compared), key=_gravity, default=None):
            return Trial(Status.FAILED, _as_failure(worst, on_provider), expected, actual)
        if fault:
            remark = "out of memory or disk" if fault.out_of_resources else "the target cannot tell"
            return Trial(Status.UNKNOWN, None, expected, actual, remark)
        return Trial(Status.PASSED, None, expected, actual)

    def up_to_failure(self, case: Case, failure: Failure) -> Case:
        """Later feeds cannot have caused it, unless threads ran them at the same time."""
        if self.target.side.threads > 1 or failure.run + 1 >= len(case.feeds):
            return case
        return replace(case, feeds=case.feeds[: failure.run + 1], lineage=object())

    def against_recording(self, case: Case, recorded: Mapping[str, Value]) -> tuple[list[str], dict[str, float]]:
        """Which of these outputs the target gets wrong, the worst first, and by what share each is off.

        It spares the reference a run, but is only a hint.
        """
        actual = self.target.run(replace(case, state={}), self.timeout)
        positions = {name: position for position, name in enumerate(case.outputs)}
        expected_runs = list(zip(*(value.arrays for value in recorded.values())))
        actual_runs = [[outputs[positions[name]] for name in recorded] for outputs in actual.runs]
        compared = list(self.compare(list(recorded), expected_runs, actual_runs))
        wrong = sorted(self._wrong(case, compared), key=_gravity, reverse=True)
        return list(dict.fromkeys(one.output for one in wrong)), {one.output: one.difference.share for one in compared}

    def compare(self, outputs: Sequence[str], expected: Runs, actual: Runs) -> Iterator[Comparison]:
        for run, (expected_run, actual_run) in enumerate(zip(expected, actual)):
            for name, wanted, got in zip(outputs, expected_run, actual_run):
                yield Comparison(run, name, wanted, difference(wanted, got, self.tolerance))

    def _wrong(self, case: Case, compared: Iterable[Comparison]) -> list[Comparison]:
        wrong = [one for one in compared if one.difference.kind]
        return [one for one in wrong if not (self.excuses and self.excuses(case, one.output, one.difference))]

    def empty_outputs(self, case: Case) -> int | None:
        """How many of the case's outputs have no elements; None if it is invalid. The target is not asked."""
        if self.reference:
            outcome = replace(self.reference, single_thread=True).run(case, self.timeout)
            return None if outcome.fault else sum(not array.size for run in outcome.runs for array in run)
        return 0 if infers_strictly(case) else None


def _gravity(wrong: Comparison) -> tuple[int, float, int]:
    """The kind of difference weighs most, then its size. Of equal ones the earliest is taken."""
    return MISMATCHES.index(wrong.difference.kind), wrong.difference.share, -wrong.run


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
