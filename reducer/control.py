"""The user's view of a running command, and their ways of stopping it."""

import contextlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger("ortreduce")
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # each system has some of them


class Control:
    def __init__(self, time_limit: float | None, verbose: bool = False) -> None:
        self._started = time.monotonic()
        self._time_limit = time_limit
        self._verbose = verbose
        self._interrupted = False
        self._has_work_to_save = False
        self._shows_bar = not verbose and sys.stderr is not None and sys.stderr.isatty()
        self._bar: Any = None
        self._stage = ""

    @property
    def interrupted(self) -> bool:
        return self._interrupted

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def should_stop(self) -> bool:
        return self._interrupted or (self._time_limit is not None and self.seconds > self._time_limit)

    def wrap_up_on_interrupt(self) -> None:
        """Until a failure is found, Ctrl-C just stops."""
        self._has_work_to_save = True

    def show(self, stage: str, nodes_left: int | None = None) -> None:
        if stage != self._stage:
            self._stage = stage
            logger.info("%s, at %.2f s", stage, self.seconds)
        if not self._shows_bar:
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(leave=False, bar_format="{desc:<12} {bar:24} {elapsed}{postfix}", total=1)
        if nodes_left is not None:
            self._bar.total = max(self._bar.total, nodes_left)
            self._bar.n = self._bar.total - nodes_left
            self._bar.set_postfix_str(f"{nodes_left} nodes left", refresh=False)
        self._bar.set_description_str(stage)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM ask the search to wrap up. A second one stops at once."""
        before = {number: signal.signal(number, self._on_signal) for number in _signals_to_heed()}
        try:
            with _logging_to_stderr() if self._verbose else contextlib.nullcontext():
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
            if self._bar is not None:
                self._bar.close()

    def _on_signal(self, *_: object) -> None:
        if self._interrupted or not self._has_work_to_save:
            raise KeyboardInterrupt
        self._interrupted = True
        with contextlib.suppress(OSError, RuntimeError):
            print("\nWrapping up with the best case so far; interrupt again to stop at once.", file=sys.stderr)


def _signals_to_heed() -> list[int]:
    """Only the main thread may handle any. One that is ignored, as under nohup, stays so; Ctrl-C never is."""
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = [getattr(signal, name) for name in SIGNALS if hasattr(signal, name)]
    return [number for number in numbers if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN]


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
