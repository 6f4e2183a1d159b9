"""Make tensors smaller. Sizes that depend on each other are found by asking the reference, which costs little."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from ...model.case import Case
from ...oracle import specification
from ...values import sizes, slots
from ...values.couplings import Change, Coupling, couplings
from ...values.sizes import Size
from ..ordering import data_left
from ..state import Search, Stopped

SMALL = 4  # such a size tells nothing, and is not worth sessions of its own
LIKELY_SIZES = (2, 3, 4, 8, 16, 32)  # failures are not monotonic in size: kernels switch at multiples of 8
COUPLINGS_TO_TRY = 3


def shrink(search: Search) -> None:
    shrinker = _Shrinker(search)
    if not data_left(search.best):
        smallest = shrinker.all_at_most(2)
        # So few values can hide a failure by chance, as when it needs a tie and they have none.
        draws = [smallest, *([slots.drawn_again(smallest)] if search.failure.is_mismatch else [])]
        if smallest is not search.best and not any(map(search.attempt, draws)):
            search.attempt(shrinker.all_at_most(SMALL))
    done: set[tuple[str, int, int]] = set()
    floor = 1 if data_left(search.best) else SMALL
    while pivot := next((s for s in _pivots(search.best, floor) if s[1:4] not in done), None):
        done.add(pivot[1:4])
        shrinker.lower(pivot)
    if _pivots(search.best, SMALL) and not data_left(search.best):  # they kept the first attempts from working
        search.attempt(shrinker.all_at_most(2, leave_above=SMALL))


def _pivots(case: Case, above: int) -> list[Size]:
    found = [size for size in sizes.sizes(case) if size.value > above and size.place != "attribute"]
    return sorted(found, key=lambda size: (-size.value, -size.rank))


class _Shrinker:
    def __init__(self, search: Search) -> None:
        self.search, self.start = search, search.best
        self.empty_outputs = search.empty_outputs(search.best)

    def valid(self, case: Case, change: Change, strict: bool = True) -> Iterator[Case]:
        if self.search.should_stop():
            raise Stopped
        first = sizes.resize(case, change)
        if accepted := self._accepted(first, strict):
            yield first
        if data_left(case) or (not accepted and sizes.has_indices(case)):
            second = sizes.resize(case, change, other_end=True)
            yield from [second] if self._accepted(second, strict) else []

    def all_at_most(self, limit: int, leave_above: float = math.inf) -> Case:
        """Every size as near to `limit` as is valid, so that one session can settle them all."""
        quick = self._descend(limit, leave_above, strict=False)
        return quick if quick is self.search.best or self._fits(quick) else self._descend(limit, leave_above, True)

    def _descend(self, limit: int, leave_above: float, strict: bool) -> Case:
        case = self.search.best
        stuck = {(size.value, size.rank) for size in sizes.sizes(case) if size.value > leave_above}
        while pivot := next((s for s in _pivots(case, limit) if (s.value, s.rank) not in stuck), None):
            everything = list(sizes.sizes(case))
            smaller = (
                candidate
                for new in (limit, 2 * limit, 4 * limit)
                if new < pivot.value
                for coupling in couplings(pivot, everything)
                for candidate in self.valid(case, coupling(new), strict)
            )
            if found := next(smaller, None):
                case = found
            else:
                stuck.add((pivot.value, pivot.rank))
        return case

    def lower(self, pivot: Size) -> None:
        case, half = self.search.best, (pivot.value + 1) // 2
        trial_sizes = dict.fromkeys((half, pivot.value - 1, min(8, half)))
        guesses = couplings(pivot, list(sizes.sizes(case)))
        usable = (c for c in guesses if any(next(self.valid(case, c(new)), None) for new in trial_sizes))
        for coupling in itertools.islice(usable, COUPLINGS_TO_TRY):
            if data_left(case):  # one half or the other holds the values that matter
                any(map(self.search.attempt, self.valid(case, coupling(half))))
            else:
                self._find_boundary(case, pivot.value, coupling)
            if self.search.best is not case:
                return

    def _find_boundary(self, case: Case, failing: int, coupling: Coupling) -> None:
        def fails_at(size: int) -> bool:
            return any(map(self.search.attempt, self.valid(case, coupling(size))))

        passing = 1
        for size in (size for size in LIKELY_SIZES if size < failing):
            if fails_at(size):
                return
            passing = size
        just_below = True
        while failing - passing > 1:
            powers = [1 << bit for bit in range(passing.bit_length(), (failing - 1).bit_length())]
            size = powers[len(powers) // 2] if powers else failing - 1 if just_below else (passing + failing) // 2
            just_below = bool(powers)
            passing, failing = (passing, size) if fails_at(size) else (size, failing)

    def _accepted(self, case: Case, strict: bool) -> bool:
        empty = self.search.empty_outputs(case)
        runs = self.empty_outputs is None or (empty is not None and empty <= self.empty_outputs)
        return runs and (not strict or self._fits(case))

    def _fits(self, case: Case) -> bool:
        return not specification.shapes_clash(case) or self._clashed_from_the_start

    @cached_property
    def _clashed_from_the_start(self) -> bool:
        return specification.shapes_clash(self.start)
