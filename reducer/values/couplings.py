"""Which sizes may have to change together."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from .sizes import Size

Change = dict[Size, int]
Coupling = Callable[[int], Change]  # from a pivot's new size to all the sizes that follow it
MAX_SUBSETS = 24
MAX_SINGLE_SUMS = 4


def couplings(pivot: Size, everything: Sequence[Size]) -> Iterator[Coupling]:
    yield from plausible(pivot, everything)
    yield from arbitrary(pivot, everything)


def plausible(pivot: Size, everything: Sequence[Size]) -> Iterator[Coupling]:
    """Guesses at what has to change with a size: all that equals it, its multiples, or sums with it.

    When the 64 of a head goes to 2, the 768 of twelve heads scales to 24. When a length of 100 goes to 2, the 106 that
    padding makes of it shifts to 8.
    """
    multiples = _multiples(pivot, everything)
    equal = [size for size in multiples if size.value == pivot.value]
    places = (("dimension",), ("dimension", "entry"), ("dimension", "entry", "attribute"))
    groups = [
        tuple(size for size in related if size.place in kinds) for related in (equal, multiples) for kinds in places
    ]
    if pivot.rank != 1:
        groups.append(())
    yield from (_scaling(pivot, group) for group in dict.fromkeys(groups))
    sums = [size for size in everything if size.value > pivot.value and size.place != "attribute"]
    if not sums:
        return
    equal_dimensions = [size for size in equal if size.place == "dimension"]
    for group in [sums, *([size] for size in sums[:MAX_SINGLE_SUMS])]:
        yield _shifting(pivot, [*equal_dimensions, *group])
        yield _shifting(pivot, group)


def arbitrary(pivot: Size, everything: Sequence[Size]) -> Iterator[Coupling]:
    """Some of its multiples, for where the others are so by chance."""
    if pivot.rank == 1:  # a bias never shrinks alone: a runtime may not notice, and read past its end
        return
    multiples = _multiples(pivot, everything)
    subsets = (group for count in range(1, len(multiples)) for group in itertools.combinations(multiples, count))
    yield from (_scaling(pivot, group) for group in itertools.islice(subsets, MAX_SUBSETS))


def _multiples(pivot: Size, everything: Sequence[Size]) -> list[Size]:
    return [size for size in everything if size != pivot and size.value % pivot.value == 0]


def _scaling(pivot: Size, group: Sequence[Size]) -> Coupling:
    return lambda new: {size: size.value // pivot.value * new for size in (pivot, *group)}


def _shifting(pivot: Size, group: Sequence[Size]) -> Coupling:
    return lambda new: {size: size.value - pivot.value + new for size in (pivot, *group)}
