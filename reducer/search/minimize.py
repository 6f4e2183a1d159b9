"""The one delta-debugging loop that passes share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
FEW = 8


def remove_chunks(items: Callable[[], Sequence[Item]], remove: Callable[[Sequence[Item]], bool]) -> None:
    """Try to remove halves, then quarters, down to single items. `items` gives what is left."""
    size = len(items()) // 2 if len(items()) > FEW else 1
    while size:
        start = 0
        while chunk := items()[start : start + size]:
            if not remove(chunk):
                start += size
        size = size // 2 if len(items()) > FEW or size == 1 else 1
