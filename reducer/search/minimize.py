"""Remove items from a list by delta debugging. This is the only such loop in the program."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
FEW = 8  # up to this many items are tried one by one


def remove_chunks(items: Callable[[], Sequence[Item]], remove: Callable[[Sequence[Item]], bool]) -> None:
    """Try to remove halves, then quarters, down to single items. `items` gives what is left."""
    size = len(items())
    while size:
        size = max(size // 2, 1) if len(items()) > FEW else 1
        start = 0
        while chunk := items()[start : start + size]:
            if not remove(chunk):
                start += size
        if size == 1:
            return


def smallest_subset(items: Sequence[Item], holds: Callable[[Sequence[Item]], bool]) -> list[Item]:
    """Return a subset for which `holds` was seen to be true, and from which no item can be removed.

    Earlier items are preferred. The result is empty if `holds` is false for all items together.
    """
    if not items or not holds(items):
        return []
    kept = list(items)

    def remove(chunk: Sequence[Item]) -> bool:
        rest = [item for item in kept if item not in chunk]
        if not rest or not holds(rest):
            return False
        kept[:] = rest
        return True

    remove_chunks(lambda: kept[::-1], remove)
    return kept
