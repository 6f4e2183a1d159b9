"""Find the fewest regions that, taken from the original, make the converted model right.

A ranking only says what to try first. A region is blamed because the model is wrong without it.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from ..errors import InvalidGraph
from ..model.case import Case, Feed
from ..model.io import generate
from ..oracle.failure import Status, Trial
from ..oracle.run import Run
from ..rounding.step_functions import multiplies
from ..runtime.outcome import Outcome
from ..search.minimize import smallest_subset
from . import bar, eight_bits
from .pair import Pair
from .restore import Regions

SESSIONS, SESSIONS_FOR_WEIGHTS = 32, 12
FEW_REGIONS = 16
# The fewest regions only just pass, so other inputs would fail. The model has to be right with errors so much larger.
MARGIN, MARGIN_WITH_8_BITS = 1.6, 1.3
HELD_OUT = 4  # one sample in so many
ENOUGH_ROWS, NEARBY_SAMPLES = 256, 24


@dataclass(frozen=True)
class Samples:
    feeds: Sequence[Feed]
    truth: Outcome

    def only(self, indexes: Sequence[int]) -> "Samples":
        runs = [self.truth.runs[index] for index in indexes]
        return Samples([self.feeds[index] for index in indexes], replace(self.truth, runs=runs))


class Restorations:
    """Runs the model with some regions restored, on the run's target."""

    def __init__(self, regions: Regions, samples: Samples, run: Run, also: "Restorations | None" = None) -> None:
        """What works has to work on the samples of `also` too."""
        self.regions, self.was_cut_short = regions, False
        self._samples, self._also = samples, also
        self._run = run.judging(feeds=samples.feeds)
        self._known: dict[tuple[frozenset[str], frozenset[str]], tuple[Trial, list[float]]] = {}

    def trial(self, chosen: Collection[str], in_8_bits: Collection[str] = ()) -> Trial:
        return self._tried(chosen, in_8_bits)[0]

    def works(self, chosen: Collection[str], margin: float = 1, in_8_bits: Collection[str] = ()) -> bool:
        is_right = margin in self._tried(chosen, in_8_bits)[1]
        return is_right and (self._also is None or self._also.works(chosen, margin, in_8_bits))

    def runs(self, chosen: Collection[str]) -> bool:
        return self.trial(chosen).share is not None

    def is_known(self, chosen: Collection[str]) -> bool:
        return any(regions == frozenset(chosen) for regions, _ in self._known)

    def fewest(self, ranked: Sequence[str], holds: Callable[[Sequence[str]], bool]) -> list[str]:
        """The shortest start of the ranking that holds, and then as few of those as a budget of sessions finds."""
        low, high = 0, 1
        while high < len(ranked) and not holds(ranked[:high]):
            low, high = high, min(high * (2 if high < FEW_REGIONS else 4), len(ranked))
        if not holds(ranked[:high]):
            return []
        while high - low > max(high // FEW_REGIONS, 1):
            middle = (low + high) // 2
            low, high = (low, middle) if holds(ranked[:middle]) else (middle, high)
        kept = list(ranked[:high])
        cheap = [name for name in kept if not self._multiplies(name)] if len(kept) > FEW_REGIONS else []

        budget = self._run.within(SESSIONS if len(kept) <= FEW_REGIONS else SESSIONS // 2)

        def holds_in_budget(some: Sequence[str]) -> bool:
            if budget.is_spent and not self.is_known([*cheap, *some]):
                self.was_cut_short = True
                return False
            return holds([*cheap, *some])

        products = smallest_subset([name for name in kept if name not in cheap], holds_in_budget)
        kept, cheap = [name for name in kept if name in cheap or name in products], []
        return smallest_subset(kept, holds_in_budget) or kept

    def weights_of(self, chosen: Collection[str]) -> list[str]:
        """Those that the regions bring along, and that could be stored in 8 bits."""
        return eight_bits.candidates(self.regions.own_weights(chosen))

    def weights_in_8_bits(self, chosen: Sequence[str]) -> list[str]:
        """As many as leave a margin."""
        weights = self.weights_of(chosen)
        margin = MARGIN_WITH_8_BITS if self.works(chosen, MARGIN) else 1
        budget = self._run.within(SESSIONS_FOR_WEIGHTS)

        def works_with(wide: Sequence[str]) -> bool:
            narrow = [name for name in weights if name not in wide]
            return not narrow or (not budget.is_spent and self.works(chosen, margin, narrow))

        wide = smallest_subset(weights, works_with)
        return [name for name in weights if name not in wide]

    def _multiplies(self, region: str) -> bool:
        return any(multiplies(self.regions.pair.original.nodes[index]) for index in self.regions.in_original[region])

    def _tried(self, chosen: Collection[str], in_8_bits: Collection[str]) -> tuple[Trial, list[float]]:
        """The trial without its outputs, and the margins with which it passes."""
        key = frozenset(chosen), frozenset(in_8_bits)
        if key not in self._known:
            try:
                case = self.regions.restored(chosen, in_8_bits)
                self._known[key] = self._judged(replace(case, feeds=tuple(self._samples.feeds)))
            except InvalidGraph:
                self._known[key] = Trial(Status.UNKNOWN), []
        return self._known[key]

    def _judged(self, case: Case) -> tuple[Trial, list[float]]:
        truth = self._samples.truth
        trial = self._run.against(case, truth)
        margins = [1.0] if trial.passed else []
        for margin in (MARGIN_WITH_8_BITS, MARGIN) if trial.passed and trial.actual else ():
            assert trial.actual
            margins += [margin] * self._run.judging(margin=margin).judge(case, truth, trial.actual).passed
        return replace(trial, actual=None), margins


def fewest(trials: Restorations, ranked: Sequence[str], wants_8_bits: bool) -> tuple[list[str], list[str]]:
    """The regions, and those of their weights that can be stored in 8 bits. Empty if not even all regions help.

    One more region in 8 bits costs far fewer bytes than a weight in float32, so that is tried first.
    """

    def works_in_8_bits(some: Sequence[str]) -> bool:
        return trials.works(some, MARGIN, trials.weights_of(some))

    if wants_8_bits and works_in_8_bits(ranked):
        chosen = trials.fewest(ranked, works_in_8_bits)
        return chosen, trials.weights_of(chosen)
    chosen = trials.fewest(ranked, lambda some: trials.works(some, MARGIN))
    if not chosen and trials.works(ranked):  # no set has a margin
        chosen = trials.fewest(ranked, trials.works)
    return chosen, trials.weights_in_8_bits(chosen) if chosen and wants_8_bits else []


def searched_samples(case: Case, worst: int) -> list[int]:
    """The others show whether a result holds beyond those. With a state, each sample needs those before it."""
    samples = range(len(case.feeds))
    held_out = [] if case.state else [sample for sample in samples if sample != worst][HELD_OUT - 2 :: HELD_OUT]
    return [sample for sample in samples if sample not in held_out]


def nearby_samples(pair: Pair, truth: Outcome, worst: int, run: Run) -> Samples | None:
    """The largest error of a few rows says little of the next ones, so variations of the worst sample add more.

    They must be inputs that the model is meant for. That is unknown where it has a state or calibrated ranges, or
    where the user's own function reads the inputs.
    """
    rows = sum(max((math.prod(array.shape[:-1]) for array in outputs), default=0) for outputs in truth.runs)
    if rows >= ENOUGH_ROWS or pair.converted.state or bar.is_calibrated(pair.converted) or run.metric.functions:
        return None
    feeds = generate.nearby(pair.converted.feeds[worst], NEARBY_SAMPLES)
    if not feeds:
        return None
    assert run.reference
    outcome = run.reference.run(pair.fed_like(worst, feeds).original, run.timeout)
    return None if outcome.fault else Samples(feeds, outcome)
