"""Run cases ahead of time, side by side, where sessions are slow.

Whoever expects to need an outcome `start`s it. The session is counted only when that outcome is taken, so no budget and
no result depends on the number of lanes.
"""

import contextlib
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from ..model.case import Case
from . import room
from .pool import Pool
from .runner import SLOW_RUN_SECONDS, Outcome, Runner
from .sides import Side

SLOW_SECONDS = 0.25  # of the target
SESSIONS_TO_TELL = 3  # the first session is slow anywhere
KEPT_OUTCOMES = 32
BYTES_FOR_A_BYTE = 4  # what a session takes of memory for each byte of its model and feeds


@dataclass
class _Lane:
    """A lane is a pool of its own, with one thread, since Linux ties a worker's life to the thread that started it."""

    pool: Pool
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "ortreduce-lane"))
    latest: Future[Outcome] | None = None

    @property
    def is_free(self) -> bool:
        return self.latest is None or self.latest.done()


class Lanes:
    """Lanes holds one command's lanes, and the outcomes that they have been asked for."""

    def __init__(self, pool: Pool, jobs: int | None) -> None:
        self._pool, self._jobs = pool, jobs  # the user's --jobs, which counts the usual worker too
        self._lanes: list[_Lane] = []
        self._started: dict[Hashable, Future[Outcome]] = {}
        self._has_looked_ahead = False
        pool.at_end(self.close)

    @property
    def seconds_of_a_session(self) -> float:
        """This is the usual time of the target's latest sessions."""
        latest = self._pool.meter.target_seconds
        return statistics.median(latest) if len(latest) >= SESSIONS_TO_TELL else 0.0

    @property
    def are_in_use(self) -> bool:
        return bool(self._started)

    @property
    def _busy(self) -> int:
        return sum(not lane.is_free for lane in self._lanes)

    def free_for(self, runner: Runner) -> int:
        """Return how many more cases could start now. It is 0 unless this runner is worth running ahead."""
        side = runner.side
        if runner.fresh_process or side.threads > 1 or (side.check and not self._jobs):
            return 0
        if side.facts.is_slow_to_start and not self._jobs:
            return 0  # what is slow there is starting the device, which the pool's spares already do side by side
        if self._pool.meter.reference_seconds >= SLOW_RUN_SECONDS:
            return 0  # each guess is first run on the reference, and the search would wait for that
        # Once the lanes are at work, the sessions that they have spared look quick.
        if not (self._jobs or self._has_looked_ahead or self.seconds_of_a_session >= SLOW_SECONDS):
            return 0
        return self._free_cores(side)

    def start(self, key: Hashable, runner: Runner, case: Case, timeout: float | None) -> None:
        """Start to run a case on the target, if a lane is free and the case fits into memory beside the others."""
        if self.free_for(runner):
            self._has_looked_ahead = True
            self._start(key, runner, case, timeout)

    def run_all(self, runner: Runner, cases: Sequence[Case], timeout: float | None) -> Iterator[Outcome]:
        """Yield the outcome of each case, while as many of the later ones run as there is room for."""
        keys = [object() for _ in cases]
        try:
            for position, case in enumerate(cases):
                for key, later in list(zip(keys, cases))[position + 1 :]:
                    if self._free_cores(runner.side):
                        self._start(key, runner, later, timeout)
                yield runner.run(case, timeout, elsewhere=partial(self.take, keys[position]))
        finally:
            if not self._has_looked_ahead:
                self.close()  # their sessions hold memory

    def _free_cores(self, side: Side) -> int:
        return max(0, (self._jobs or room.by_cores(side)) - 1 - self._busy)

    def _start(self, key: Hashable, runner: Runner, case: Case, timeout: float | None) -> None:
        if key in self._started:
            return
        lane = next((lane for lane in self._lanes if lane.is_free), None)
        fed = sum(array.nbytes for feed in case.feeds for array in feed.values())
        needed = BYTES_FOR_A_BYTE * (len(case.serialized) + case.external_bytes + fed)
        # The busy lanes may not have taken their memory yet.
        if room.by_memory(runner.side, needed + (0 if lane else self._pool.bytes_of_largest_worker())) <= self._busy:
            return
        if lane is None:
            self._lanes.append(lane := _Lane(Pool(self._pool.has_timeout, self._pool)))
        in_lane = replace(runner, pool=lane.pool, _tally=Counter())
        self._started[key] = lane.latest = lane.thread.submit(in_lane.run, case, timeout)
        for oldest in list(self._started)[:-KEPT_OUTCOMES]:
            del self._started[oldest]

    def has_started(self, key: Hashable) -> bool:
        return key in self._started

    def take(self, key: Hashable) -> Outcome | None:
        """Wait for a case that was started, and return its outcome. Return None if it has to run alone.

        A hang, a lack of memory or an exception may be the fault of the other lanes, so they all end for good.
        """
        if key not in self._started:
            return None
        with contextlib.suppress(Exception):
            outcome = self._started.pop(key).result()
            if not (outcome.fault and (outcome.fault.kind == "hang" or outcome.fault.out_of_resources)):
                return outcome
        self.close()
        self._jobs = 1
        return None

    def close(self) -> None:
        """End all lanes, with whatever they are still running."""
        lanes, self._lanes, self._started = self._lanes, [], {}
        with ThreadPoolExecutor(max(len(lanes), 1)) as closing:
            list(closing.map(lambda lane: lane.pool.close(), lanes))
        for lane in lanes:
            lane.thread.shutdown(wait=False)
