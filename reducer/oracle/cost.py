"""Measure what a case costs on two sides, in time or in memory, and judge it by that.

The sides take turns, in processes of their own that have the engine's threads and spinning as a program has them. Only
the fastest run of a side counts, since whatever else the machine does can only make a run longer.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..model.case import Case
from ..runtime.runner import Fault, Outcome, Runner, trivial_case
from ..thresholds import LEAST_GROWTH, LEAST_MEMORY_GAP, QUIET_SPREAD
from .comparator import Comparator
from .failure import MEMORY, SLOW, Failure, Status, Trial

MOST_FEEDS = 8  # later samples are not measured
SECONDS_A_TURN, SECONDS_A_SHORT_TURN = 0.04, 0.008
LEAST_TURNS, MOST_TURNS, SHORT_TURNS = 5, 40, 3
TURNS_IF_NEAR = 20  # a core can be fast or slow for a second on end, which would decide a near thing
LONG_RUN_SECONDS = 0.25  # so long a run averages the noise by itself, and needs fewer turns
SECONDS_FOR_CERTAINTY = 8  # how long to go on while the noise leaves the answer open
SECONDS_FOR_GROWTH = 0.6
CLEARLY_WITHIN = 0.6  # a candidate below this fraction of the limit after one turn gets no second
LEAST_BYTES = 1e6  # keeps a ratio finite


class Subject(NamedTuple):
    """A subject is a case on a side. With `path`, that file stands in for the case's model."""

    runner: Runner
    case: Case
    path: Path | None = None


class Figures(NamedTuple):
    """These are one side's figures, all in seconds or all in bytes."""

    amount: float  # of a steady run; or the peak; or the growth, if that is what is measured
    load: float = 0.0
    first: float = 0.0  # of the first run; for memory, the peak so far
    second: float = 0.0  # only for memory
    growth: float = 0.0  # what `runs` later runs have kept adding
    runs: int = 0


class Limit(NamedTuple):
    """A limit is where a cost becomes a failure: from this ratio on, if the sides are also this far apart."""

    ratio: float
    gap: float = 0.0


@dataclass(frozen=True)
class Cost:
    """A cost holds what both sides have taken."""

    reference: Figures
    target: Figures
    noise: float | None = None  # the ratio between two processes of the reference, where that control has run
    is_open: bool = False  # the noise is too large to tell on which side of the limit the ratio lies
    opened: Outcome = field(default_factory=Outcome)  # the target's session

    @property
    def ratio(self) -> float:
        return self.target.amount / self.reference.amount

    @property
    def gap(self) -> float:
        return self.target.amount - self.reference.amount

    def exceeds(self, limit: Limit) -> bool:
        return not self.is_open and self.ratio >= limit.ratio and self.gap >= limit.gap


class CannotMeasure(Exception):
    """A side has failed while it was measured."""

    def __init__(self, role: str, fault: Fault) -> None:
        super().__init__(fault.text)
        self.role, self.fault = role, fault


@dataclass(frozen=True)
class Gauge:
    """A gauge says what is measured. Its methods raise CannotMeasure if a side does not run."""

    kind: str  # SLOW or MEMORY
    timeout: float | None
    is_growth: bool = False  # for memory: what later runs keep adding, and not the peak
    is_resident: bool = False  # inputs and outputs stay on the GPU

    def limit_for(self, ratio: float) -> Limit:
        return Limit(ratio, 0 if self.kind == SLOW else LEAST_GROWTH if self.is_growth else LEAST_MEMORY_GAP)

    def with_control(self, reference: Subject, target: Subject, ratio: float) -> Cost:
        """Measure carefully, with a second process of the reference as the control."""
        subjects = {"reference": reference, "control": reference, "target": target}
        self._start(subjects)
        if self.kind == SLOW:
            return self._time_with_control(subjects, ratio)
        (first, _), (control, _), (figures, opened) = (self._memory(*one, with_growth=True) for one in subjects.items())
        noise = max(first.amount, control.amount) / min(first.amount, control.amount)
        return Cost(max(first, control), figures, noise, opened=opened)

    def quickly(self, reference: Subject, target: Subject, limit: Limit | None = None) -> Cost:
        """Measure a candidate. One that is clearly within the `limit` gets less time."""
        subjects = {"reference": reference, "target": target}
        if self.kind == MEMORY:
            figures, opened = self._memory("target", target, self.is_growth)
            if self.is_growth:  # memory that keeps growing is a failure whatever the reference does
                return as_growth(Cost(Figures(0), figures, opened=opened))
            is_too_small = limit is not None and figures.amount < limit.gap
            return Cost(
                figures if is_too_small else self._memory("reference", reference, False)[0], figures, opened=opened
            )
        opened = [self._open(*one) for one in subjects.items()][-1]
        best = dict.fromkeys(subjects, math.inf)
        for _ in range(SHORT_TURNS):
            for role, subject in subjects.items():
                best[role] = min(best[role], self._time(role, subject, SECONDS_A_SHORT_TURN))
            cost = Cost(Figures(best["reference"]), Figures(best["target"]), opened=opened)
            is_warm = best["reference"] < SECONDS_A_SHORT_TURN / 4
            if limit and (
                cost.gap < CLEARLY_WITHIN * limit.gap or (is_warm and cost.ratio < CLEARLY_WITHIN * limit.ratio)
            ):
                break
        return cost

    def profile(self, role: str, subject: Subject, prefix: Path) -> Path:
        """Run a subject a few times with the engine's profiler, and return the file that it has written."""
        runner, in_step = subject.runner, subject.runner.side.facts.in_step
        side = runner.side.with_settings([in_step]) if in_step and not runner.side.replays_graph else runner.side
        subject = subject._replace(runner=replace(runner, side=side, profile_prefix=prefix))
        self._open(role, subject)
        for _ in range(SHORT_TURNS + 1):
            self._time(role, subject, 0)
        return Path(self._step(role, subject, "profile", seconds=0)["profile"])

    def _time_with_control(self, subjects: dict[str, Subject], ratio: float) -> Cost:
        opened = {role: self._open(role, subject) for role, subject in subjects.items()}
        first = {role: self._time(role, subject, 0) for role, subject in subjects.items()}
        turns: dict[str, list[float]] = {role: [] for role in subjects}
        spent = 0.0
        for turn in range(1, MOST_TURNS + 1):
            for role in list(subjects)[:: 1 if turn % 2 else -1]:
                turns[role].append(self._time(role, subjects[role], SECONDS_A_TURN))
                spent += max(turns[role][-1], SECONDS_A_TURN)
            is_settled = settles(turns["reference"], turns["control"], turns["target"], ratio)
            so_far = min(turns["target"]) / min(*turns["reference"], *turns["control"])
            is_near = max(so_far / ratio, ratio / so_far) < QUIET_SPREAD**2
            least = TURNS_IF_NEAR if is_near else LEAST_TURNS
            is_enough = turn >= (SHORT_TURNS if min(turns["target"]) > LONG_RUN_SECONDS else least)
            if is_enough and (is_settled or spent > SECONDS_FOR_CERTAINTY):
                break
        both = [*turns["reference"], *turns["control"]]
        loads = [opened[role].seconds for role in ("reference", "control")]
        reference = Figures(min(both), min(loads), min(first["reference"], first["control"]))
        target = Figures(min(turns["target"]), opened["target"].seconds, first["target"])
        noise = noise_of(turns["reference"], turns["control"])
        is_unsteady = max(noise, statistics.median(turns["target"]) / target.amount) > QUIET_SPREAD
        return Cost(reference, target, noise, not is_settled and is_unsteady, opened["target"])

    def _memory(self, role: str, subject: Subject, with_growth: bool) -> tuple[Figures, Outcome]:
        """Measure one side in a new process, since a used one has memory to spare."""
        runner = _measured(role, subject.runner)
        try:
            opened = self._open(role, subject)
            figures = self._step(role, subject, "memory", seconds=SECONDS_FOR_GROWTH * with_growth)["bytes"]
        finally:
            runner.pool.replace(runner.role, runner.side)
        load, first, second, peak, growth, runs = figures
        return Figures(max(peak, LEAST_BYTES), load, first, second, growth, runs), opened

    def _start(self, subjects: dict[str, Subject]) -> None:
        """Start the processes, and let each open a first session, which is slower than any other."""
        runners = [_measured(role, subject.runner) for role, subject in subjects.items()]
        for runner in runners:
            if self.kind == MEMORY and device_of(runner) is None:
                # A forked process would count the pages of its libraries as the session's memory.
                runner.pool.never_fork(runner.role, runner.side)
            runner.pool.process(runner.role, runner.side)
        for runner in runners if self.kind == SLOW else ():
            runner.run(trivial_case(), None)

    def _open(self, role: str, subject: Subject) -> Outcome:
        runner, side = _measured(role, subject.runner), subject.runner.side
        feeds, device = subject.case.feeds[:MOST_FEEDS], device_of(subject.runner)
        if self.kind == MEMORY and device is not None:
            # The GPU's libraries take their own memory at their first use.
            runner.run(replace(subject.case, feeds=feeds[:1]), self.timeout, subject.path)
            runner.release()
        runner.pool.process(runner.role, side)
        if self.kind == SLOW:
            runner.pool.wait_for_starts()
        held = runner.measure({"step": "hold", "with_memory": self.kind == MEMORY, "device": device}, feeds, None)
        with runner.counted():
            opened = runner.open(subject.case, self.timeout, subject.path)
        if fault := held if isinstance(held, Fault) else opened.fault:
            raise CannotMeasure(role, fault)
        return opened

    def _time(self, role: str, subject: Subject, seconds: float) -> float:
        return float(self._step(role, subject, "time", seconds=seconds)["seconds"])

    def _step(self, role: str, subject: Subject, step: str, seconds: float) -> dict[str, Any]:
        request = {"step": step, "seconds": seconds, "is_resident": self.is_resident}
        timeout = self.timeout and MOST_FEEDS * self.timeout * (1 if self.kind == SLOW else 16)
        found = _measured(role, subject.runner).measure(request, (), timeout)
        if isinstance(found, Fault):
            raise CannotMeasure(role, found)
        return found


def _measured(role: str, runner: Runner) -> Runner:
    return replace(runner, role=f"measured {role}", as_in_a_program=True)


def device_of(runner: Runner) -> int | None:
    """Return the number of the NVIDIA GPU whose memory counts for this side, or None if the process's own does."""
    return int(runner.side.options.get("device_id", 0)) if runner.side.facts.on_nvidia else None


def as_growth(cost: Cost) -> Cost:
    """Return a cost of memory with the growth in the place of the peak. The reference counts as not growing."""
    return replace(
        cost,
        reference=cost.reference._replace(amount=LEAST_BYTES),
        target=cost.target._replace(amount=cost.target.growth),
    )


def noise_of(reference: Sequence[float], control: Sequence[float]) -> float:
    """Return how many times longer a typical turn of the reference, in either process, was than its best."""
    return max(statistics.median(reference), statistics.median(control)) / min(*reference, *control)


def settles(reference: Sequence[float], control: Sequence[float], target: Sequence[float], ratio: float) -> bool:
    """Return whether these turns show on which side of the ratio the target lies, in spite of the noise.

    A slow target's best turn has to be well behind the reference's typical one. A healthy target has to stay within the
    ratio of the better of the reference's two processes, even if that could be faster still by as much as they differ.
    Its typical turn has to be within the ratio too, since its best one may have been luck.
    """
    best = min(*reference, *control)
    if min(target) >= ratio * best:
        return min(target) / best / noise_of(reference, control) >= math.sqrt(ratio)
    is_typical = statistics.median(target) < ratio * max(statistics.median(reference), statistics.median(control))
    return is_typical and min(target) / best * max(min(reference), min(control)) / best < ratio


@dataclass(frozen=True)
class CostComparator(Comparator):
    """A cost comparator fails a case that takes too much time or memory on the target. Any search can use it."""

    gauge: Gauge = Gauge(SLOW, None)
    limit: Limit = Limit(math.inf)  # noqa: RUF009
    baseline: Case | None = None  # what the reference runs, where the target's case is a changed one

    @staticmethod
    def of(comparator: Comparator, gauge: Gauge, limit: Limit) -> "CostComparator":
        return CostComparator(**{**vars(comparator), "gauge": gauge, "limit": limit, "repeat": 1})

    @property
    def judges_cost(self) -> bool:
        return True

    def cost(self, case: Case, limit: Limit | None = None) -> Cost | None:
        """Return what the case costs, or None if a side does not run it."""
        assert self.reference
        try:
            return self.gauge.quickly(Subject(self.reference, self.baseline or case), Subject(self.target, case), limit)
        except CannotMeasure:
            return None

    def trial(self, case: Case) -> Trial:
        cost = self.cost(case, self.limit)
        if cost is None:
            return Trial(Status.UNKNOWN, remark="it does not run")
        remark = f"{cost.ratio:.2f} times"
        if not cost.exceeds(self.limit):
            return Trial(Status.PASSED, actual=cost.opened, remark=remark)
        return Trial(Status.FAILED, self.failure_of(cost), actual=cost.opened, remark=remark)

    def failure_of(self, cost: Cost) -> Failure:
        on_provider = cost.opened.nodes_on(self.target.side.provider)
        return Failure(self.gauge.kind, stage="run", gap=cost.gap, ratio=cost.ratio, on_provider=on_provider)

    def run_against(self, case: Case, expected: Outcome | None, first: Outcome | None = None) -> Trial:
        """Judge a changed case: it has to give the expected outputs, and on the target also to be within the limit."""
        values = super().run_against(case, expected, first)
        return self.trial(case) if values.passed and self.target.role == "target" else values
