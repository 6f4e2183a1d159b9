"""Deal with other processes: say how one ended, read and repeat what it printed, and leave none behind.

`command_line` quotes a command for the user to paste.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import shlex
import signal
import subprocess
import sys
from typing import Any, Iterator, Sequence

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

PR_SET_PDEATHSIG = 1
RLIMIT_LOCKS = 10  # Linux has long ceased to enforce this limit, but every descendant still inherits it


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


def command_line(words: Sequence[str]) -> str:
    """For this system's shell. A line break is escaped as bash and zsh read it, so that it can be pasted."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        escaped = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()
        return "$'" + escaped.replace("'", "\\'") + "'"

    return subprocess.list2cmdline(words) if os.name == "nt" else " ".join(map(quoted, words))


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, even while native code holds the interpreter's lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def stamp(mark: dict[str, str], pid: int = 0) -> None:
    """Put a mark's number where it outlasts a cleared environment. The process 0 is this one."""
    if sys.platform == "linux":
        import resource

        for number in mark.values():
            with contextlib.suppress(OSError, ValueError):
                resource.prlimit(pid, RLIMIT_LOCKS, (int(number), resource.RLIM_INFINITY))


@contextlib.contextmanager
def process_tree(words: list[str], log: Any, mark: dict[str, str] | None) -> Iterator[subprocess.Popen[bytes]]:
    """Start a program. If it is still running after the block, it is killed with all that it has started."""
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    environment = {**os.environ, **(mark or {})}
    if sys.platform == "win32":
        child = subprocess.Popen(words, env=environment, **streams)
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # its members' children join it too
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(child._handle))
    else:

        def prepare() -> None:
            die_with_parent()
            stamp(mark or {})

        child = subprocess.Popen(words, env=environment, preexec_fn=prepare, start_new_session=True, **streams)
    try:
        yield child
    finally:
        if child.poll() is None:
            if sys.platform == "win32":
                kernel.TerminateJobObject(job, 1)
            else:
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.wait()
        if sys.platform == "win32":
            kernel.CloseHandle(job)
