"""Make tensors smaller. Sizes that depend on each other are found by asking the reference, which costs little.

In MatMul([70, 512], [512, 9]), lowering one 512 alone is invalid. A coupling guesses "all that equal it", the
reference accepts that guess, and only then is the target asked whether [70, 2] by [2, 9] still fails.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property

from ...model import graph
from ...model.case import Case
from ...oracle.comparator import SMALL_NODES
from ...values import sizes, slots
from ...values.sizes import Change, Coupling, Size, arbitrary, couplings, plausible
from ..state import Search, data_left

SMALL = 4  # such a size tells nothing, and is not worth sessions of its own
# Failures are not monotonic in size: kernels switch at multiples of 8. A failure that shows at neither 3 nor 32
# is assumed to need more than 32.
ODD_SIZE = 3
LARGEST_LIKELY = 32
LIKELY_SIZES = (2, 4, 8, 16)
CROP_ABOVE = 1 << 22  # inputs with more values than this are cropped first
COUPLINGS_TO_TRY = 3
OTHER_DRAWS = 3


def shrink(search: Search) -> None:
    """Lower the case's sizes as far as the failure allows: first all at once, then one by one."""
    shrinker = _Shrinker(search, search.oracle.empty_outputs(search.best))
    done = {size.whatever_its_value() for size in sizes.sizes(search.best) if size in search.noted}
    if not data_left(search.best) and not done and search.oracle.has_sharp_sizes:
        shrinker.all_at_once()
    floor = 1 if data_left(search.best) else SMALL  # each real value that goes is worth a session
    while pivots := [size for size in _pivots(search.best, floor) if size.whatever_its_value() not in done]:
        done.add(pivots[0].whatever_its_value())
        shrinker.lower(pivots[0])
    if _pivots(search.best, SMALL) and not data_left(search.best) and search.oracle.has_sharp_sizes:
        # Some sizes have to stay large, which spoiled the first attempt for the small ones.
        search.attempt(shrinker.all_at_most(2, leave_above=SMALL))


def replace_fed_sizes(search: Search) -> None:
    """Give each size that follows from what the user fed the first number of a fixed list with which the case fails.

    Shrinking would not do: it can be stopped half-way, and the numbers that it tries follow from the user's own.
    """
    if not sizes.fed_sizes(search.best):
        return
    shrinker = _Shrinker(search, search.oracle.empty_outputs(search.best))
    done = set()
    if not data_left(search.best):
        shrinker.all_at_once()
    while pivots := [size for size in sizes.fed_sizes(search.best) if size.whatever_its_value() not in done]:
        smallest = min(pivots, key=lambda size: size.value)  # its multiples follow it
        done.add(smallest.whatever_its_value())
        shrinker.choose_anew(smallest)


def _numbers_for_fed_size(case: Case, most: int) -> list[int]:
    """List the powers of two, then their neighbours, then what the model's own sizes make of them."""
    powers = [1 << bit for bit in range(1, most.bit_length())]
    fed = sizes.fed_sizes(case)
    own = sorted({size.value for size in sizes.sizes(case) if size not in fed} | {ODD_SIZE})
    numbers = [*powers[:1], ODD_SIZE, *powers, *(power + step for power in powers for step in (1, -1))]
    numbers += [*(factor * size for factor in (1, *powers) for size in own), *(size + 2 for size in own)]
    return [number for number in dict.fromkeys(numbers) if 1 < number <= most]


def crop(search: Search) -> None:
    """Take a corner of huge tensors before anything else is done with them."""
    case = search.best
    if (
        len(case.nodes) <= SMALL_NODES
        and sum(slot.size for slot in slots.slots(case) if slot.place == "input") > CROP_ABOVE
    ):
        search.attempt(_Shrinker(search, empty_at_start=0).all_at_most(2 * LARGEST_LIKELY))


def _pivots(case: Case, above: int) -> list[Size]:
    """Return the sizes to lower, the largest first. An attribute is never a pivot, and only follows one."""
    found = [size for size in sizes.sizes(case) if size.value > above and size.place != "attribute"]
    return sorted(found, key=lambda size: (-size.value, -size.rank))


def _next_size(passing: int, failing: int, tried_one_below: bool) -> int:
    """Return the next size to try between a size that passes and a size that fails."""
    powers_between = [1 << bit for bit in range(passing.bit_length(), (failing - 1).bit_length())]
    if passing == LARGEST_LIKELY or (not powers_between and passing.bit_count() == 1):
        return passing + 1
    if powers_between:
        return powers_between[len(powers_between) // 2]
    return (passing + failing) // 2 if tried_one_below else failing - 1


class _Shrinker:
    def __init__(self, search: Search, empty_at_start: int | None) -> None:
        self._search = search
        self._start = search.best
        self._empty_at_start = empty_at_start

    def all_at_once(self) -> None:
        search = self._search
        smallest = self.all_at_most(2)
        if smallest is search.best or search.attempt(smallest):
            return
        # So few values can hide a failure by chance, as when it needs a tie and they have none.
        other_draws = (slots.drawn_again(smallest, attempt) for attempt in range(1, OTHER_DRAWS + 1))
        if search.failure.is_mismatch and search.attempt_in_turn(other_draws):
            return
        search.attempt(self.all_at_most(SMALL))

    def all_at_most(self, limit: int, leave_above: float = math.inf) -> Case:
        """Return the case with every size as near to `limit` as is valid, so that one session can settle them all."""
        quick = self._descend(limit, leave_above, strict=False)
        if quick is self._search.best or self._fits(quick):
            return quick
        return self._descend(limit, leave_above, strict=True)

    def lower(self, pivot: Size) -> None:
        """Try to lower one size, together with the sizes that must follow it."""
        case, half = self._search.best, (pivot.value + 1) // 2
        everything = list(sizes.sizes(case))

        def is_usable(coupling: Coupling, *trial_sizes: int) -> bool:
            return any(next(self._valid_cases(case, coupling(new)), None) for new in trial_sizes)

        usable = itertools.chain(
            (one for one in plausible(pivot, everything) if is_usable(one, half, pivot.value - 1, min(8, half))),
            (one for one in arbitrary(pivot, everything) if is_usable(one, half)),
        )
        for coupling in itertools.islice(usable, COUPLINGS_TO_TRY):
            if data_left(case):  # one half or the other holds the values that matter
                self._search.attempt_in_turn(self._valid_cases(case, coupling(half)))
            else:
                self._find_boundary(case, pivot, coupling)
            if self._search.best is not case:
                return

    def choose_anew(self, pivot: Size) -> None:
        """Try the numbers for a fed size in turn. The user's own is kept only if the list gets to it."""
        case = self._search.best
        fed, everything = sizes.fed_sizes(case), list(sizes.sizes(case))
        most = pivot.value if data_left(case) else 1 << pivot.value.bit_length()  # real values can only be cropped
        for number in _numbers_for_fed_size(case, most):
            if number == pivot.value:
                self._search.attempt(sizes.as_chosen(case, [size for size in fed if size.value == number]))
                return
            changes = (coupling(number) for coupling in couplings(pivot, everything))
            change = next((one for one in changes if next(self._valid_cases(case, one), None)), {})
            chosen = [size for size in fed if change.get(size) == number]
            if change and self._search.attempt_in_turn(
                sizes.as_chosen(one, chosen) for one in self._valid_cases(case, change)
            ):
                return

    def _descend(self, limit: int, leave_above: float, strict: bool) -> Case:
        case = self._search.best
        stuck = {(size.value, size.rank) for size in sizes.sizes(case) if size.value > leave_above}
        while pivots := [size for size in _pivots(case, limit) if (size.value, size.rank) not in stuck]:
            if smaller := self._first_smaller(case, pivots[0], limit, strict):
                case = smaller
            else:
                stuck.add((pivots[0].value, pivots[0].rank))
        return case

    def _first_smaller(self, case: Case, pivot: Size, limit: int, strict: bool) -> Case | None:
        everything = list(sizes.sizes(case))
        smaller = [new for new in (limit, 2 * limit, 4 * limit) if new < pivot.value]
        # The many arbitrary couplings are sieved at the one size that is likeliest to be valid.
        fitting = (
            one for one in arbitrary(pivot, everything) if next(self._valid_cases(case, one(smaller[-1]), strict), None)
        )
        for guesses in (list(plausible(pivot, everything)), itertools.islice(fitting, 1)):
            for new, coupling in itertools.product(smaller, guesses):
                if candidate := next(self._valid_cases(case, coupling(new), strict), None):
                    return candidate
        return None

    def _find_boundary(self, case: Case, pivot: Size, coupling: Coupling) -> None:
        """Search for the smallest size at which the case still fails.

        Try the likely sizes, then bisect among the powers of two, then try the sizes next to those, and then bisect
        plainly.

        A failure from 65536 on, in a size of 70000, takes 3, 32, 33, then 2048, 16384, 65536, 32768, 32769 and 65535.
        """

        def fails_at(size: int) -> bool:
            return size < pivot.value and self._search.attempt_in_turn(self._valid_cases(case, coupling(size)))

        if not self._search.oracle.has_sharp_sizes:
            self._lower_to_a_power(case, pivot, coupling, fails_at)
            return
        is_large = pivot.value > LARGEST_LIKELY
        if is_large and fails_at(ODD_SIZE):
            fails_at(2)
            return
        if not is_large or fails_at(LARGEST_LIKELY):
            found = next(filter(fails_at, sorted([ODD_SIZE, *LIKELY_SIZES])), None)
            if found or is_large:
                return
        passing = max(size for size in (1, ODD_SIZE, LARGEST_LIKELY, *LIKELY_SIZES) if size < pivot.value)
        failing, tried_one_below = pivot.value, False
        while failing - passing > 1:
            size = _next_size(passing, failing, tried_one_below)
            tried_one_below = tried_one_below or size == failing - 1
            if fails_at(size):
                failing = size
            else:
                passing = size
        # To find so large a boundary again, after each change by another pass, would cost many sessions.
        if failing > LARGEST_LIKELY and next(self._valid_cases(case, coupling(failing - 1)), None):
            self._search.noted.update(size._replace(value=new) for size, new in coupling(failing).items())

    def _lower_to_a_power(self, case: Case, pivot: Size, coupling: Coupling, fails_at: Callable[[int], bool]) -> None:
        """Go down the powers of two in growing steps, while the case still fails, and note the size as settled."""
        best, step = pivot.value, 0
        while (size := (1 << (best - 1).bit_length() - 1) >> step) >= 2 or step:
            if size >= 2 and fails_at(size):
                best, step = size, step + 1
            elif step:
                step = 0
            else:
                break
        self._search.noted.update(size._replace(value=new) for size, new in coupling(best).items())

    def _valid_cases(self, case: Case, change: Change, strict: bool = True) -> Iterator[Case]:
        """Yield the case with these sizes, cropped from its start and then from its end, if the reference runs it."""
        self._search.stop_if_asked()
        key = self._key(case, change)
        if key in self._search.noted:
            return
        has_data, follows_indices = data_left(case), sizes.has_indices(case)
        if follows_indices and not has_data and not self._runs(sizes.resize(case, change, other_end=True)):
            self._search.noted.add(key)  # it does not run even with its indices inside the new sizes
            return
        from_start = sizes.resize(case, change)
        runs = self._runs(from_start)
        accepted = runs and (not strict or self._fits(from_start))
        if accepted:
            yield from_start
        if has_data or (not accepted and follows_indices):
            from_end = sizes.resize(case, change, other_end=True)
            if self._runs(from_end) and (not strict or self._fits(from_end)):
                yield from_end
        elif not runs:
            self._search.noted.add(key)

    @staticmethod
    def _key(case: Case, change: Change) -> Hashable:
        """Return a key made of the nodes and the sizes that they would have.

        Many couplings, and many pivots, lead to the same key.
        """
        nodes = tuple((node.name, len(node.attribute), *node.input) for node in graph.all_nodes(case.model))
        after = tuple((size.key, size.run, size.position, change.get(size, size.value)) for size in sizes.sizes(case))
        return nodes, after

    def _runs(self, case: Case) -> bool:
        if self._empty_at_start is None:  # the reference cannot run the case at any size
            return True
        empty = self._search.oracle.empty_outputs(case)
        return empty is not None and empty <= self._empty_at_start

    def _fits(self, case: Case) -> bool:
        return not self._search.oracle.shapes_clash(case) or self._clashed_from_the_start

    @cached_property
    def _clashed_from_the_start(self) -> bool:
        return self._search.oracle.shapes_clash(self._start)
