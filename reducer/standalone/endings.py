"""Say how a process ended."""

from __future__ import annotations

import signal


def crash_name(status: int) -> str:
    if -status in list(signal.Signals):
        return signal.Signals(-status).name
    return f"exit status {status:#x}" if status > 255 else f"exit status {status}"
