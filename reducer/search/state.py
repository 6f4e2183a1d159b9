"""The best case so far, and the only place where a candidate is accepted."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..model.case import Case
from ..model.edit import cut
from ..model.edit.cut import Fetch, Style
from ..oracle.failure import Failure
from .ordering import is_simpler


class Stopped(Exception):
    """Time is up, or the user has pressed Ctrl-C."""


class Lost(Exception):
    """The failure that the search began with does not show again."""


@dataclass
class Search:
    best: Case
    failure: Failure
    check: Callable[[Case], Failure | None]
    fetch: Fetch
    empty_outputs: Callable[[Case], int | None]  # None for an invalid case; costs the target nothing
    suspect: Callable[[Case, list[str]], str | None] = lambda *_: None  # which of these outputs is furthest off
    on_attempt: Callable[[Case], None] = lambda best: None
    should_stop: Callable[[], bool] = lambda: False
    keeps_size: bool = True  # whether a large difference has to stay large
    confirmed: bool = False  # whether `check` has seen `best` fail
    symbolic: bool = False  # the failure needs open shapes
    seed: int = 0
    _seen: dict[bytes, Failure | None] = field(default_factory=dict)

    def attempt(self, candidate: Case | None, upstream: bool = False, moved: bool = False) -> bool:
        """Accept the candidate if it is simpler and fails in the same way; see `Failure.same_as`."""
        self.on_attempt(self.best)
        if self.should_stop():
            raise Stopped
        if candidate is None or not candidate.outputs or not candidate.nodes or not is_simpler(candidate, self.best):
            return False
        key = _fingerprint(candidate)
        if key not in self._seen:
            self._seen[key] = self.check(candidate)
        found = self._seen[key]
        if not found or not found.same_as(self.failure, upstream, moved) or self._left_provider(candidate, found):
            return False
        if self.keeps_size and not found.as_large_as(self.failure):
            return False
        self.best, self.failure, self.confirmed = candidate, found, True
        return True

    def cut(self, case: Case, nodes: Iterable[int], flipped: bool = False, expose_shared: bool = True) -> Case | None:
        kept = list(nodes)
        return cut.keep(case, kept, self.fetch, Style(self.symbolic, flipped, expose_shared)) if kept else None

    def _left_provider(self, candidate: Case, found: Failure) -> bool:
        """Nodes that the target's provider used to run are now folded, or run on the CPU."""
        before = self.failure.on_provider or frozenset()
        return found.on_provider == frozenset() and any(node.name in before for node in candidate.nodes)


def _fingerprint(case: Case) -> bytes:
    digest = hashlib.sha256(case.serialized)
    for array in (array for feed in case.feeds for array in feed.values()):
        digest.update(str(array.shape).encode())
        digest.update(array.ravel().view("u1").data)
    return digest.digest()
