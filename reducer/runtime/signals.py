"""Handle the signals that ask a command to end."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # each system has some of them


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Call the handler for each such signal that arrives during the block."""
    before = {number: signal.signal(number, handler) for number in _signals_to_heed()}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def _signals_to_heed() -> list[int]:
    """Return those that this thread may handle. One that is ignored, as under nohup, stays so; Ctrl-C never is."""
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = [getattr(signal, name) for name in SIGNALS if hasattr(signal, name)]
    return [number for number in numbers if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN]
