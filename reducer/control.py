"""The user's view of a running command, and their ways of stopping it."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any


class Control:
    def __init__(self, time_limit: float | None) -> None:
        self.started = time.monotonic()
        self.time_limit = time_limit
        self.interrupted = False
        self.has_work_to_save = False  # until a failure is found, Ctrl-C just stops
        self._show_progress = sys.stderr is not None and sys.stderr.isatty()
        self._bar: Any = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def should_stop(self) -> bool:
        return self.interrupted or (self.time_limit is not None and self.seconds > self.time_limit)

    def show(self, stage: str, nodes_left: int | None = None) -> None:
        if not self._show_progress:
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
        names = (
            ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if threading.current_thread() is threading.main_thread() else ()
        )
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        heeded = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
        before = {number: signal.signal(number, self._on_signal) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
            if self._bar is not None:
                self._bar.close()

    def _on_signal(self, *_: object) -> None:
        if self.interrupted or not self.has_work_to_save:
            raise KeyboardInterrupt
        self.interrupted = True
        with contextlib.suppress(OSError, RuntimeError):
            print("\nWrapping up with the best case so far; interrupt again to stop at once.", file=sys.stderr)
