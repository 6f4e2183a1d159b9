"""Show the user the progress of a running command, and let them stop it."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

from .runtime.owner import handling_signals
from .runtime.pool import Meter

logger = logging.getLogger("ortreduce")
BAR_SECONDS = 0.2  # between updates of the progress bar, on a terminal
LINE_SECONDS = 30  # between lines of progress, when no bar is shown
OVER_THE_BAR = "\r"


class Control:
    """A control shows one command's progress, and knows whether an interrupt or the time limit should stop it."""

    def __init__(self, time_limit: float | None, verbose: bool = False) -> None:
        self._started = time.monotonic()
        self._time_limit = time_limit
        self._verbose = verbose
        self._interrupted = False
        self._has_work_to_save = False
        self._must_stop_at_once = False
        self._shows_bar = not verbose and sys.stderr is not None and sys.stderr.isatty()
        self._stage = ""
        self._nodes_left: int | None = None
        self._meter = Meter()

    @property
    def interrupted(self) -> bool:
        return self._interrupted

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def should_stop(self) -> bool:
        if self._must_stop_at_once:  # Python drops an exception that is raised inside a finalizer
            raise KeyboardInterrupt
        return self.interrupted or self.seconds_late() > 0

    def seconds_late(self) -> float:
        """Return the seconds since the time limit passed, or 0 if it has not passed."""
        return 0 if self._time_limit is None else max(self.seconds - self._time_limit, 0)

    def wrap_up_on_interrupt(self) -> None:
        """Make Ctrl-C finish with the best case so far. Until a failure is found, Ctrl-C just stops."""
        self._has_work_to_save = True

    def show(self, stage: str, nodes_left: int | None = None) -> None:
        """Set the stage, and the number of nodes, that the progress line shows."""
        if stage != self._stage:
            self._stage = stage
            logger.info("%s, at %.2f s", stage, self.seconds)
        if nodes_left is not None:
            self._nodes_left = nodes_left

    def tell(self, line: str) -> None:
        """Print a line to stderr at once, since it may change what the user does."""
        with contextlib.suppress(OSError):
            print(f"{OVER_THE_BAR if self._shows_bar else ''}ortreduce: {line}", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def watching(self, meter: Meter) -> Iterator[None]:
        """Show progress and handle signals until the block ends.

        Ctrl-C and SIGTERM ask the search to wrap up. A second signal stops it at once.
        """
        self._meter = meter
        done = threading.Event()
        # A thread shows the progress, since one session can take minutes.
        progress_thread = threading.Thread(
            target=self._draw_bar if self._shows_bar else self._print_lines, args=[done], daemon=True
        )
        progress_thread.start()
        try:
            with handling_signals(self._on_signal), _logging_to_stderr() if self._verbose else contextlib.nullcontext():
                yield
        finally:
            done.set()
            progress_thread.join()

    def _state(self) -> str:
        parts = [self._stage]
        if self._nodes_left is not None:
            parts.append(f"{self._nodes_left:,} nodes left")
        meter, busy_since = self._meter, self._meter.busy_since
        if meter.builds and meter.target_seconds:
            parts.append(f"{meter.builds} builds, the last of {meter.target_seconds[-1]:.2f} s")
        elif meter.sessions:
            parts.append(f"{meter.sessions} sessions, the last of {meter.last_seconds:.2f} s")
        if busy_since and time.monotonic() - busy_since > LINE_SECONDS:
            parts.append(f"the target has been at work for {duration(time.monotonic() - busy_since)}")
        return ", ".join(parts)

    def _draw_bar(self, done: threading.Event) -> None:
        if done.wait(BAR_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(desc=self._state(), leave=False, bar_format="{elapsed} {desc}") as bar:
            while not done.wait(BAR_SECONDS):
                bar.set_description_str(self._state())

    def _print_lines(self, done: threading.Event) -> None:
        while not done.wait(LINE_SECONDS):
            with contextlib.suppress(OSError):
                print(f"ortreduce, after {self.seconds:.0f} s: {self._state()}", file=sys.stderr, flush=True)

    def _on_signal(self, *_: object) -> None:
        if self.interrupted or not self._has_work_to_save:
            self._must_stop_at_once = True
            raise KeyboardInterrupt
        self._interrupted = True
        with contextlib.suppress(OSError, RuntimeError):
            print("\nWrapping up with the best case so far; interrupt again to stop at once.", file=sys.stderr)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
