"""Count and time the sessions of one command, and end them once its time is up."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ..errors import OutOfTime

# Quick sessions may go on for some seconds, which is mostly enough to deliver a repro.
QUICK_SECONDS, OVERTIME_IF_QUICK = 0.5, 5


class Meter:
    def __init__(self) -> None:
        self.target_sessions = 0
        self.builds = 0  # of engines; a session can have several, or none
        self.busy_since: float | None = None  # the start of the session that the target is in
        self.last_seconds = 0.0  # of the target's last session
        self._longest = 0.0
        self._overtime = 0.0
        self._seconds_late: Callable[[], float] = lambda: 0.0

    def enforce(self, seconds_late: Callable[[], float]) -> None:
        """From now on, heed the time that has passed since the limit."""
        self._seconds_late = seconds_late

    def relax(self) -> None:
        """For the few sessions that a report needs in any case."""
        self._seconds_late, self._overtime = lambda: 0.0, 0.0

    def refuse_if_late(self) -> None:
        """A session that starts within one session's time of the limit ends within two."""
        allowed = max(self._longest, OVERTIME_IF_QUICK if self.last_seconds < QUICK_SECONDS else 0)
        if self._overtime > allowed:
            raise OutOfTime

    @contextlib.contextmanager
    def session(self, is_target: bool, builds: int) -> Iterator[None]:
        self.refuse_if_late()
        started = time.monotonic()
        self.busy_since = started if is_target else self.busy_since
        yield
        self.builds += builds
        seconds = time.monotonic() - started
        self._overtime += min(seconds, self._seconds_late())
        self._longest = max(self._longest, seconds)
        if is_target:
            self.busy_since = None
            self.target_sessions += 1
            self.last_seconds = seconds
