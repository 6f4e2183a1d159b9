"""Keep a range of the nodes: halve it with overlap, then trim each end by bisection."""

from ..state import Lost, Search

HALVE_ABOVE = 16


def window(search: Search) -> None:
    # A NaN or a wrong shape is followed as such first, so that some other mismatch on the way cannot take its place.
    for upstream in (False, True) if search.failure.kind in ("nonfinite", "shape") else (True,):
        while len(search.best.nodes) > HALVE_ABOVE and _halve(search, upstream):
            pass
        if search.confirmed:
            _trim(search, upstream)


def confirm(search: Search) -> None:
    """Before the costly passes, make sure that there is something to find. Any accepted candidate has shown that."""
    if not search.confirmed:
        found = search.check(search.best)
        if not found or not found.same_as(search.failure, upstream=True):
            raise Lost
        search.failure, search.confirmed = found, True
        window(search)


def _halve(search: Search, upstream: bool) -> bool:
    case, count = search.best, len(search.best.nodes)
    ranges = ((0, count // 2), (count // 2, count), (count // 4, count * 3 // 4))
    return any(search.attempt(search.cut(case, case.order[start:end]), upstream) for start, end in ranges)


def _trim(search: Search, upstream: bool) -> None:
    case = search.best
    start, end = 0, len(case.order)
    too_short = 0
    while end - too_short > 1:
        middle = (end + too_short) // 2
        accepted = search.attempt(search.cut(case, case.order[:middle]), upstream)
        too_short, end = (too_short, middle) if accepted else (middle, end)
    too_late = end
    while too_late - start > 1:
        middle = (start + too_late) // 2
        accepted = search.attempt(search.cut(case, case.order[middle:end]), upstream)
        start, too_late = (middle, too_late) if accepted else (start, middle)
