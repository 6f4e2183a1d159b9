"""Leave no process behind."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from typing import Any, Iterator

PR_SET_PDEATHSIG = 1
RLIMIT_LOCKS = 10  # Linux has long ceased to enforce this limit, but every descendant still inherits it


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
