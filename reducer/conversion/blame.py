"""Find the fewest regions that, taken from the original, make the converted model right.

The local errors only say what to try first. A region is blamed because the model is wrong without it.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..errors import InvalidGraph
from ..oracle.failure import Status, Trial
from ..oracle.run import Run
from ..rounding.step_functions import multiplies
from ..runtime.outcome import Outcome
from ..search.minimize import smallest_subset
from .restore import Regions

SESSIONS = 200
FIRST_TRIES = (1, 2, 4, 8, 16)  # so many of the regions with the largest local errors


class Restorations:
    """Runs the model with some regions restored, on the run's target and within a budget of sessions."""

    def __init__(self, regions: Regions, truth: Outcome, run: Run) -> None:
        self.regions, self._truth, self._run = regions, truth, run.within(SESSIONS)
        self.was_cut_short = False
        self._known: dict[frozenset[str], Trial] = {}

    def works(self, chosen: Collection[str]) -> bool:
        if frozenset(chosen) not in self._known and self._run.is_spent:
            self.was_cut_short = True
            return False
        return self.trial(chosen).passed

    def trial(self, chosen: Collection[str]) -> Trial:
        key = frozenset(chosen)
        if key not in self._known:
            try:
                self._known[key] = replace(self._run.against(self.regions.restored(key), self._truth), actual=None)
            except InvalidGraph:
                self._known[key] = Trial(Status.UNKNOWN)
        return self._known[key]


def fewest(trials: Restorations, first: Sequence[str] = ()) -> list[str]:
    """The worst first; empty if not even all regions help. `first` are those that another side has needed."""
    errors = trials.regions.matches.local_errors
    ranked = sorted(trials.regions.in_original, key=lambda name: (name not in first, -errors[name]))
    for count in FIRST_TRIES:
        if trials.works(ranked[: len(first) + count]):
            return smallest_subset(ranked[: len(first) + count], trials.works)
    return smallest_subset(_of_fewest_operators(ranked, trials), trials.works)


def _of_fewest_operators(ranked: Sequence[str], trials: Restorations) -> list[str]:
    """A conversion is mostly done for the sake of the products, so those are the first that it tries to leave alone."""
    original = trials.regions.pair.original
    last_nodes = {name: original.nodes[original.producers[name]] for name in ranked}
    operators = dict.fromkeys(node.op_type for node in sorted(last_nodes.values(), key=multiplies))

    def regions_of(some: Sequence[str]) -> list[str]:
        return [name for name in ranked if last_nodes[name].op_type in some]

    return regions_of(smallest_subset(list(operators), lambda some: trials.works(regions_of(some))))
