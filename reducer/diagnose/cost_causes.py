"""Find the nodes that hold a gap in time or memory.

The engine's profile ranks the nodes, and without one the model is halved. Either is only a guess: a cause is some nodes
that were cut out, and have shown their part of the gap in a run of their own.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..explain import locate
from ..job import Job
from ..model import cut, graph
from ..model.case import Case
from ..oracle.comparator import SMALL_NODES
from ..oracle.cost import Cost, CostComparator, Limit
from ..oracle.failure import SLOW
from ..repro.simplify import make_oracle
from ..search.passes import structure
from ..search.state import FailingCase, Search
from ..thresholds import LEAST_SHARE_OF_GAP

MOST_CAUSES = 4
SEEDS_TRIED = 6
REACHES = (0, 1, 3, 8)  # how many steps around a ranked node are cut out with it, for a fusion or a copy
FEW_NODES = 4
PLACES_MEASURED = 8  # of one pattern, one by one; further ones go by the profile
# A smaller subgraph stands for a larger one if it keeps this fraction of its gap.
KEPT_OF_GAP = 0.6
MOST_OF_GAP = 0.8
LEAST_OF_LARGEST_PLACE = 0.1  # a place with less than this fraction of the largest place's gap is not named
WORTH_ANOTHER_CAUSE = 0.25  # of the gap
CUTS = (
    structure.inline_functions,
    structure.hoist_bodies,
    structure.drop_nodes,
    structure.drop_outputs,
    structure.drop_runs,
)


class Cause(NamedTuple):
    """A cause is the fewest nodes that show a gap on their own, and all the places in the model that have it."""

    small: Case
    own: Cost
    places: Sequence[locate.Place]  # the largest gap first
    shares: Sequence[float]  # of the model's gap, for each place

    @property
    def share(self) -> float:
        return min(sum(self.shares), 1.0)


@dataclass
class CauseSearch:
    """A cause search holds the user's model with its cost, and what the profiles say of each node's gap."""

    job: Job
    comparator: CostComparator
    case: Case
    whole: Cost
    ranked: Mapping[int, float]  # seconds, by the nodes' indices; empty without a profile
    taken: set[int] = field(default_factory=set)  # the nodes that have been explained, or tried in vain

    def causes(self) -> Iterator[Cause]:
        """Yield causes until what is left of the gap is small, and within the user's ratio."""
        left = 1.0
        for _ in range(MOST_CAUSES):
            found = next(filter(None, map(self._as_cause, self._subgraphs())), None)
            if found is None:
                return
            yield found
            left -= found.share
            rest = replace(
                self.whole,
                target=self.whole.target._replace(amount=self.whole.reference.amount + left * self.whole.gap),
            )
            if left < LEAST_SHARE_OF_GAP or (left < WORTH_ANOTHER_CAUSE and not rest.exceeds(self.comparator.limit)):
                return

    def _subgraphs(self) -> Iterator[tuple[Case, Cost]]:
        """Yield subgraphs that show the user's ratio: around the best ranked nodes, and then by halving."""
        for _ in range(SEEDS_TRIED):
            seed = max(
                (index for index in self.ranked if index not in self.taken), key=self.ranked.__getitem__, default=None
            )
            if seed is None or self.job.control.should_stop() or not self._may_be_a_cause(seed):
                break
            if found := self._around(seed):
                yield found
            self.taken.add(seed)
        if not self.job.control.should_stop() and (found := self._halve()):
            yield found

    def _may_be_a_cause(self, seed: int) -> bool:
        operator = self.case.nodes[seed].op_type
        alike = (
            gap
            for index, gap in self.ranked.items()
            if self.case.nodes[index].op_type == operator and index not in self.taken
        )
        return sum(gap for gap in alike if gap > 0) >= LEAST_SHARE_OF_GAP * self.whole.gap / 2

    def _around(self, seed: int) -> tuple[Case, Cost] | None:
        """Return the smallest neighbourhood of a node that shows most of what the profiles say of it."""
        best = None
        for reach in REACHES:
            nodes = self._neighbourhood(seed, reach)
            found = self._measure(nodes) if len(nodes) <= SMALL_NODES else None
            if (
                found
                and found[1].exceeds(self.comparator.limit)
                and (best is None or KEPT_OF_GAP * found[1].gap > best[1].gap)
            ):
                best = found
            if best and best[1].gap >= min(self.ranked[seed], self.whole.gap) / 2:
                break
        return best

    def _neighbourhood(self, seed: int, reach: int) -> set[int]:
        case, found = self.case, {seed}
        for _ in range(reach):
            before = {case.producers[name] for index in found for name in case.reads[index] if name in case.producers}
            after = {
                reader for index in found for name in case.nodes[index].output for reader in case.readers.get(name, ())
            }
            found |= (before | after) - self.taken
        # What prepares a weight belongs to its node, since the runtime fuses a DequantizeLinear with it.
        constants = [name for index in found for name in case.reads[index] if name not in case.varying]
        return found | {case.producers[name] for name in constants if name in case.producers and reach}

    def _halve(self) -> tuple[Case, Cost] | None:
        """Keep the half of the nodes with the larger gap, as long as that shows the user's ratio."""
        nodes = [index for index in self.case.order if index not in self.taken]
        best, gap = None, self.whole.gap
        while len(nodes) > FEW_NODES and not self.job.control.should_stop():
            count, halves = len(nodes), []
            for start, end in ((0, count // 2), (count // 2, count), (count // 4, count * 3 // 4 + 1)):
                found = self._measure(nodes[start:end])
                if found and found[1].exceeds(self.comparator.limit):
                    halves.append((nodes[start:end], found))
                    if found[1].gap >= MOST_OF_GAP * gap:
                        break
            if not halves:
                break
            nodes, best = max(halves, key=lambda half: half[1][1].gap)
            gap = best[1].gap
        best = best or (self._measure(nodes) if 0 < len(nodes) <= SMALL_NODES else None)
        return best if best and best[1].exceeds(self.comparator.limit) and len(nodes) <= 2 * SMALL_NODES else None

    def _measure(self, nodes: Collection[int]) -> tuple[Case, Cost] | None:
        subgraph = cut.keep(self.case, nodes, self.comparator.fetch, cut.Style())
        cost = self.comparator.cost(subgraph) if subgraph.outputs else None
        return (subgraph, cost) if cost else None

    def _as_cause(self, found: tuple[Case, Cost]) -> Cause | None:
        """Cut a subgraph down to the nodes that hold its gap. Return None if those hold too little of the model's."""
        small, own = self._cut_down(*found)
        if len(small.nodes) > SMALL_NODES:
            return None
        places = [
            place
            for place in locate.find_places(self.case, small, small)
            if self.taken.isdisjoint(self._holders(place))
        ]
        gaps = self._gaps_of(places, own) if places else []
        named = sorted(
            (at for at, gap in enumerate(gaps) if gap >= LEAST_OF_LARGEST_PLACE * max(gaps)), key=lambda at: -gaps[at]
        )
        self.taken.update(index for at in named for index in self._holders(places[at]))
        total = sum(gaps[at] for at in named)
        if total < LEAST_SHARE_OF_GAP * self.whole.gap:
            return None
        # Peaks do not add up, and neither do subgraphs that each have the cost of a run of their own.
        return Cause(small, own, [places[at] for at in named], [gaps[at] / max(total, self.whole.gap) for at in named])

    def _cut_down(self, subgraph: Case, cost: Cost) -> tuple[Case, Cost]:
        limit = Limit(self.comparator.limit.ratio, max(KEPT_OF_GAP * cost.gap, self.comparator.limit.gap))
        comparator = replace(self.comparator, limit=limit)
        start = FailingCase(subgraph, comparator.failure_of(cost))
        search = Search(start, make_oracle(self.job, comparator), self.job.control.should_stop)
        search.run(CUTS)
        if search.best is subgraph:
            return subgraph, cost
        again = comparator.cost(search.best)
        return (search.best, again) if again and again.exceeds(self.comparator.limit) else (subgraph, cost)

    def _holders(self, place: locate.Place) -> list[int]:
        return locate.holders(self.case, {node.name for node in place.values()})

    def _gaps_of(self, places: Sequence[locate.Place], own: Cost) -> list[float]:
        """Return the gap at each place of a pattern. The first is the one that was measured as `own`."""
        holders = [self._holders(place) for place in places]
        by_profile = [sum(self.ranked.get(index, 0) for index in nodes) for nodes in holders]
        likeliest = sorted(range(1, len(places)), key=lambda at: -by_profile[at])
        is_inner = any(graph.has_bodies(self.case.nodes[index]) for index in holders[0])
        gaps, measured = [self.ranked.get(holders[0][0], own.gap) if is_inner else own.gap, *[0.0] * len(likeliest)], []
        for turn, at in enumerate(likeliest):
            if self.ranked and by_profile[at] < LEAST_OF_LARGEST_PLACE * by_profile[0] / 2:
                break
            if turn < PLACES_MEASURED and not self.job.control.should_stop():
                found = self._measure(holders[at])
                gaps[at] = found[1].gap if found and found[1].ratio >= self._least_ratio else 0
                measured.append(gaps[at])
            elif self.ranked and by_profile[0] > 0:
                gaps[at] = own.gap * by_profile[at] / by_profile[0]
            elif self.comparator.gauge.kind == SLOW and measured:
                gaps[at] = min(measured)
        return gaps

    @property
    def _least_ratio(self) -> float:
        """Another place of the same pattern counts from halfway to the user's ratio."""
        return (1 + self.comparator.limit.ratio) / 2
