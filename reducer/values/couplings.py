"""Which sizes may have to change together."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from .sizes import Size

Change = dict[Size, int]
Coupling = Callable[[int], Change]  # from a pivot's new size to all the sizes that follow it
MAX_SUBSETS = 24
MAX_SINGLE_SUMS = 4


def couplings(pivot: Size, everything: Sequence[Size]) -> Iterator[Coupling]:
    """Guesses at what has to change with a size: all that equals it, its multiples, sums with it, or some of those.

    When the 64 of a head goes to 2, the 768 of twelve heads scales to 24. When a length of 100 goes to 2, the 106 that
    padding makes of it shifts to 8.
    """

    def scaling(group: Sequence[Size]) -> Coupling:
        return lambda new: {size: size.value // pivot.value * new for size in (pivot, *group)}

    def shifting(group: Sequence[Size]) -> Coupling:
        return lambda new: {size: size.value - pivot.value + new for size in (pivot, *group)}

    larger = [size for size in everything if size.value >= pivot.value and size != pivot]
    multiples = [size for size in larger if size.value % pivot.value == 0]
    equal = [size for size in multiples if size.value == pivot.value]
    places = (("dimension",), ("dimension", "entry"), ("dimension", "entry", "attribute"))
    groups = [
        tuple(size for size in related if size.place in kinds) for related in (equal, multiples) for kinds in places
    ]
    subsets = (group for count in range(len(multiples)) for group in itertools.combinations(multiples, count))
    if pivot.rank != 1:  # a bias never shrinks alone: a runtime may not notice, and read past its end
        groups += itertools.islice(subsets, MAX_SUBSETS)
    yield from map(scaling, dict.fromkeys(groups))
    sums = [size for size in larger if size.value > pivot.value and size.place != "attribute"]
    if not sums:
        return
    equal_dimensions = [size for size in equal if size.place == "dimension"]
    for group in [sums, *([size] for size in sums[:MAX_SINGLE_SUMS])]:
        yield shifting([*equal_dimensions, *group])
        yield shifting(group)
