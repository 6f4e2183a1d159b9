"""Guess where the fault is. A guess is only ever offered as a candidate, since looking changes what a runtime does."""

from ...model.edit import cut
from ..state import Search

SEGMENTS = 48
LEAST_SEGMENT = 12  # with two offsets, any run of six nodes lies whole in one segment
SUSPECTS = 16  # each takes a small session, where looking again would take one of the whole model
FEW_NODES = 3
MAX_PINNED_BYTES = 384 << 20


def locate(search: Search) -> None:
    """Run all segments of the model in one session, each on recorded inputs, and see which one goes wrong.

    In A -> B -> C, each of the three is fed what the reference fed it, and its result becomes an output. If only B's is
    wrong, B alone is offered as the next candidate.
    """
    while search.failure.is_mismatch and len(search.best.nodes) > 2 * LEAST_SEGMENT:
        size = max(LEAST_SEGMENT, len(search.best.nodes) // SEGMENTS)
        if not _try_segments(search, size, offset=0) and not _try_segments(search, size, offset=size // 2):
            return


def single_node(search: Search) -> None:
    """The same with each node as a segment. That finds a faulty kernel in two sessions, and no faulty fusion."""
    is_worth_it = search.failure.is_mismatch and FEW_NODES < len(search.best.nodes) <= 2 * LEAST_SEGMENT
    if is_worth_it and single_node not in search.noted:
        search.noted.add(single_node)
        _try_segments(search, size=1, offset=0)


def _try_segments(search: Search, size: int, offset: int) -> bool:
    case = search.best
    causes = case.ancestors([search.failure.output])
    in_order = [index for index in case.order if index in causes]
    segment = {index: (position + offset) // size for position, index in enumerate(in_order)}
    if not segment:
        return False
    edges = [
        cut.Edge(index, name)
        for index in segment
        for name in case.reads[index]
        if name in case.varying and name in case.producers and segment[case.producers[name]] != segment[index]
    ]
    names = list(dict.fromkeys([*(name for _, name in edges), search.failure.output]))
    for sample in (names[:4], names):  # a few values first, to see whether all of them would fit
        values = search.lab.fetch(case, sample)
        size_of_sample = sum(array.nbytes for value in values.values() for array in value.arrays)
        if size_of_sample * len(names) > MAX_PINNED_BYTES * len(sample):
            return False
    suspects = search.lab.suspects(
        cut.pin(case, [edge for edge in edges if edge.value in values], values), list(values)
    )
    if suspects is None:
        return False
    worst_of_each: dict[int, str] = {}
    for name in suspects:
        worst_of_each.setdefault(segment[case.producers[name]], name)
    right = 0
    for number, name in list(worst_of_each.items())[: SUSPECTS if size > 1 else 1]:
        outside = [other for other in values if segment[case.producers[other]] != number and other in case.varying]
        candidate = search.cut(case, case.ancestors([name], outside))
        if search.attempt(candidate, upstream=True):
            return True
        right += search.has_passed(candidate)
    if right == len(worst_of_each) and size > 1:
        search.noted.add((case, offset > 0))
    return False


def all_are_right(search: Search) -> bool:
    """Whether no segment is wrong on its own, in two ways of cutting that overlap, so that no fusion slips between."""
    return {(search.best, False), (search.best, True)} <= search.noted


def blamed(search: Search) -> None:
    """An error often names its node or value."""
    case, names = search.best, search.failure.blamed
    found = [at for at, index in enumerate(case.order) if names & {case.nodes[index].name, *case.nodes[index].output}]
    if found:
        windows = (case.order[max(found[0] - reach, 0) : found[-1] + reach + 1] for reach in (0, 4, 16))
        search.attempt_in_turn(search.cut(case, nodes) for nodes in windows)
