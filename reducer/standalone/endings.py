"""Say how a process ended, read what it printed, and print that again."""

from __future__ import annotations

import io
import signal
import sys

# Windows ends a process that crashes with the code of the exception as its exit status.
WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "running out of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort or a buffer overrun",
    0xE06D7363: "an uncaught C++ exception",
}


def exit_status(status: int) -> str:
    if status < 0:
        return f"signal {-status}"
    if status in WINDOWS_CRASHES:
        return f"{WINDOWS_CRASHES[status]}, 0x{status:08X}"
    return f"exit status 0x{status:08X}" if status >= 1 << 30 else f"exit status {status}"


def crash_name(status: int) -> str:
    return signal.Signals(-status).name if -status in list(signal.Signals) else exit_status(status)


def printed_text(output: bytes) -> str:
    """On Windows, ONNX Runtime logs in UTF-16 amid other UTF-8. Without the zero bytes, the English of both reads."""
    return output.replace(b"\0", b"").decode(errors="replace")


def print_any_character() -> None:
    """A console or a pipe may have an encoding that lacks some, which must not end the program."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
