"""Feed a session in the way that a side asks for: not at all, one feed after the other, or from several threads."""

from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .compare import Tolerance, difference
from .engines.session import Caller, Feed, Session

# Each thread calls so often, unless that takes too long. A race seldom shows in one call.
ROUNDS, SECONDS_FOR_ROUNDS = 32, 2


class Feeder:
    def __init__(self, session: Session, side: dict[str, Any]) -> None:
        feeding = side["feeding"]
        threads = 0 if feeding.get("build_only") == "1" else int(feeding.get("threads", 1))
        self.session = session
        self.callers = [session.caller() for _ in range(threads)]
        self.last: list[np.ndarray] = []
        self.seconds = 0.0  # of the last run that had the session to itself

    def run(self, feeds: list[Feed], state: dict[str, int]) -> list[list[np.ndarray]]:
        """The outputs of each feed. Of a feed's many results from threads, the one that strays furthest is given.

        `state` names the inputs that get an output of the last run, each with that output's position.
        """
        if not self.callers:
            return [[] for _ in feeds]
        with self.session.watching():
            crowded = self.run_at_once(feeds) if len(self.callers) > 1 else [[] for _ in feeds]
            return [self.run_alone(feed, state, results) for feed, results in zip(feeds, crowded)]

    def run_alone(self, feed: Feed, state: dict[str, int], crowded: list[list[np.ndarray]]) -> list[np.ndarray]:
        carried = {name: self.last[position] for name, position in state.items() if self.last}
        started = time.perf_counter()
        alone = self.callers[0]({**feed, **carried})
        self.seconds = time.perf_counter() - started
        self.last = alone if state else []
        return max(crowded, key=lambda outputs: distance(alone, outputs), default=alone)

    def run_at_once(self, feeds: list[Feed]) -> list[list[list[np.ndarray]]]:
        """For each feed, its first result and the one that is furthest from that."""
        kept: list[list[list[np.ndarray]]] = [[] for _ in feeds]
        start, lock = threading.Barrier(len(self.callers)), threading.Lock()

        def keep_calling(number: int, caller: Caller) -> None:
            start.wait()
            deadline = time.monotonic() + SECONDS_FOR_ROUNDS
            for turn in range(max(ROUNDS, len(feeds))):
                if turn >= len(feeds) and time.monotonic() > deadline:
                    return
                position = (number + turn) % len(feeds)  # so that neighbouring threads have different inputs
                outputs = caller(feeds[position])
                with lock:
                    first, *others = [*kept[position], outputs]
                    kept[position] = [first, max([first, *others], key=lambda other: distance(first, other))]

        with ThreadPoolExecutor(len(self.callers)) as threads:
            list(threads.map(keep_calling, range(len(self.callers)), self.callers))
        return kept


def distance(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return max((difference(one, other, Tolerance()).share for one, other in zip(first, second)), default=0.0)
