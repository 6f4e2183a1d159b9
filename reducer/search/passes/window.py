"""Keep a range of the nodes: halve it with overlap, then trim each end by bisection."""

from ..state import Search

HALVE_ABOVE = 16


def window(search: Search) -> None:
    # A NaN or a wrong shape is followed as such first, so that some other mismatch on the way cannot take its place.
    if search.failure.kind in ("nonfinite", "shape"):
        _narrow(search, upstream=False)
    _narrow(search, upstream=True)


def confirm(search: Search) -> None:
    """Before the costly passes, make sure that there is something to find. Any accepted candidate has shown that."""
    if not search.found.confirmed:
        search.confirm()
        window(search)


def _narrow(search: Search, upstream: bool) -> None:
    while len(search.best.nodes) > HALVE_ABOVE:
        if not _halve(search, upstream):
            break
    if search.found.confirmed:
        _trim(search, upstream)


def _halve(search: Search, upstream: bool) -> bool:
    case, count = search.best, len(search.best.nodes)
    ranges = ((0, count // 2), (count // 2, count), (count // 4, count * 3 // 4))
    return search.attempt_in_turn((search.cut(case, case.order[start:end]) for start, end in ranges), upstream)


def _trim(search: Search, upstream: bool) -> None:
    case = search.best
    end, too_short = len(case.order), 0
    while end - too_short > 1:
        middle = (end + too_short) // 2
        if search.attempt(search.cut(case, case.order[:middle]), upstream):
            end = middle
        else:
            too_short = middle
    start, too_late = 0, end
    while too_late - start > 1:
        middle = (start + too_late) // 2
        if search.attempt(search.cut(case, case.order[middle:end]), upstream):
            start = middle
        else:
            too_late = middle
